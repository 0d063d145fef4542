"""Entries as values, and their stored form. No I/O."""
