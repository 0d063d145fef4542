"""Agents that call each other, keep timers, wait for promises and answer queries."""

from . import bank, calls, fan_out, generators, queries, retained, waits

__all__ = ["bank", "calls", "fan_out", "generators", "queries", "retained", "waits"]
