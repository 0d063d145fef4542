"""`serve --workers`: several host processes behind one port."""
