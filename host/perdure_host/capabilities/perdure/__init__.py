"""The handlers of the `perdure:agent` interfaces."""
