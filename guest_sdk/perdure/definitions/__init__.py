"""Validates the declarations of `@agent`, and resolves them into the definitions that invocations and snapshots use."""
