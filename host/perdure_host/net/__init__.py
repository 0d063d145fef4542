"""Outgoing connections, and the address guard."""
