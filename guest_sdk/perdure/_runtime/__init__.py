"""Runs an agent inside a component: the host bindings, host calls, the event loop and the invocation context."""
