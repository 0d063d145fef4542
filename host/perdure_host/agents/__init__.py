"""Runs agents. Other packages use `runtime.Runtime`, and never hold an `Agent`."""
