"""The operations of a host, shared by the Python API, the command line and the server."""
