"""The handlers of the WASI 0.2 interfaces."""
