"""Patches that make the standard library and the HTTP libraries deterministic and route their I/O through the host."""
