"""The conformance agents. Their docstrings are the contract for a build with another SDK."""

from core import calls, effects, limits, snapshots

__all__ = ["calls", "effects", "limits", "snapshots"]
