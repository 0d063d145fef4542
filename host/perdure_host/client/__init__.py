"""Clients that run a server's operations over HTTP."""
