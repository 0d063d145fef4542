"""Saves and restores the interpreter settings that app code commonly changes."""

import decimal
import os
import sys
from typing import Any

_DECIMAL_SETTINGS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_settings_after_build: dict[str, Any] | None = None


def read_settings() -> dict[str, Any]:
    context = decimal.getcontext()
    return {
        "directory": os.getcwd(),
        "decimal": {name: getattr(context, name) for name in _DECIMAL_SETTINGS},
        "traps": {signal.__name__: bool(trapped) for signal, trapped in context.traps.items()},
        "recursion_limit": sys.getrecursionlimit(),
    }


def finish_build() -> None:
    """Read the settings that every instance starts with."""
    global _settings_after_build
    _settings_after_build = read_settings()


class ProcessState:
    """The settings before the agent's creation. Only later changes are saved, so a new revision's settings apply."""

    def __init__(self) -> None:
        self._settings = _settings_after_build or read_settings()
        self._environment = dict(os.environ) if os.environ else {}

    def get_changes(self) -> dict[str, Any]:
        changes = {name: value for name, value in read_settings().items() if value != self._settings[name]}
        before, now = self._environment, dict(os.environ)
        if now != before:
            changes["environment"] = {name: now.get(name) for name in before | now if now.get(name) != before.get(name)}
        return changes


def apply_changes(changes: dict[str, Any]) -> None:
    if "directory" in changes:
        os.chdir(changes["directory"])
    if "recursion_limit" in changes:
        sys.setrecursionlimit(changes["recursion_limit"])
    context = decimal.getcontext()
    for name, value in changes.get("decimal", {}).items():
        setattr(context, name, value)
    for name, trapped in changes.get("traps", {}).items():
        context.traps[getattr(decimal, name)] = trapped
    for name, value in changes.get("environment", {}).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
