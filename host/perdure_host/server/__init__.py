"""The HTTP server: an ASGI application over `Operations`, and an HTTP/1.1 server that runs it."""
