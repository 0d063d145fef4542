"""One module for each system under test. Each has a subclass of `base.System`."""
