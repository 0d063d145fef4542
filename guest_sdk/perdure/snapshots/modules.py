"""Tracks the state of the app's modules outside the agent: globals, class attributes and closures.

A restored instance starts with these as they were after the build, so a typed save fails once they differ.
"""

import contextlib
import enum
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from perdure._introspection.object_graph import ObjectGraphSnapshot
from perdure.definitions.annotations import is_transient, read_annotations
from perdure.definitions.declaration import CopiedDefault
from perdure.errors import SnapshotError

# Each instance of an overlay finds the root of every loaded module, and a library may have thousands.
_get_parent_directory: Callable[[str], str] = functools.cache(os.path.dirname)


def _get_import_root(module: str) -> str | None:
    """Return the directory from which the top-level package of `module` was imported."""
    top = sys.modules.get(module.partition(".")[0])
    locations = getattr(top, "__path__", None) or [getattr(top, "__file__", None)]
    location = next(iter(locations))
    return _get_parent_directory(location) if location else None


@functools.cache
def _list_transient_names(owner: Any) -> frozenset[str]:
    owners = reversed(owner.__mro__) if isinstance(owner, type) else [owner]
    return frozenset(
        name for each in owners for name, annotation in read_annotations(each).items() if is_transient(annotation)
    )


def list_function_members(function: types.FunctionType) -> dict[str, object]:
    named = dict(vars(function))
    code, defaults = function.__code__, function.__defaults__ or ()
    named.update(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False))
    named.update(function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            named[name] = cell.cell_contents
    return named


def is_interpreter_managed(owner: object, name: str, value: object) -> bool:
    """Return whether Python itself maintains this member of a module or class."""
    if name.startswith("__") and name.endswith("__"):
        return not inspect.isfunction(value) or name.startswith("__annotate")
    if isinstance(owner, enum.EnumType):
        return name.startswith("_") and name.endswith("_")
    if isinstance(owner, types.ModuleType) and isinstance(value, types.ModuleType):
        return value.__name__ == f"{owner.__name__}.{name}"  # Importing a submodule sets it.
    return name == "_abc_impl"


class ModuleState:
    """The initial state of the app's modules, which are those under the same import roots as its agents."""

    def __init__(self, agents: Sequence[type]) -> None:
        self._roots = {_get_import_root(cls.__module__) for cls in agents} - {None}
        self._graph = ObjectGraphSnapshot({}, self._list_members, self._is_own)
        for module in list(sys.modules.values()):
            self.add_module(module)

    def _is_own(self, module: object) -> bool:
        return (
            isinstance(module, str)
            and module.partition(".")[0] != "perdure"
            and _get_import_root(module) in self._roots
        )

    def add_module(self, module: object) -> None:
        """Capture a module's state. One that is imported after the build is added once its top-level code has run."""
        if isinstance(module, types.ModuleType):
            self._graph.add_root(module.__name__, module)

    def _list_members(self, owner: Any) -> Mapping[str, object] | None:
        if isinstance(owner, types.FunctionType):
            if self._is_own(owner.__globals__.get("__name__")):
                return list_function_members(owner)
            return {"__wrapped__": owner.__wrapped__} if hasattr(owner, "__wrapped__") else None
        if not self._is_own(owner.__module__ if isinstance(owner, type) else owner.__name__):
            return None
        if getattr(vars(owner).get("__spec__"), "_initializing", False):
            return None  # Reached through a circular import. It is added once its code has run.
        transient = _list_transient_names(owner)
        return {
            name: value.value if type(value) is CopiedDefault else value
            for name, value in vars(owner).items()
            if name not in transient and not is_interpreter_managed(owner, name, value)
        }

    def list_changes(self) -> list[str]:
        return sorted(set(self._graph.iterate_changes()))

    def check_unchanged(self) -> dict[int, str]:
        """Raise SnapshotError if a module has changed. Return the paths, by id, of objects that no field may alias."""
        if name := next(self._graph.iterate_changes(), None):
            caches = (value for value in self._graph.list_objects() if hasattr(type(value), "cache_info"))
            if any(self._graph.paths[id(cache)] == name for cache in caches):
                raise SnapshotError(
                    f"{name} has changed since its module was loaded: its cache holds a value that a second call "
                    "would not give, and a snapshot would lose that; keep the value in a field, or declare "
                    f"`{name.rpartition('.')[2]}: Transient[object]` beside the function if it need not be saved"
                )
            raise SnapshotError(
                f"{name} has changed since its module was loaded, and a snapshot would lose that; "
                "keep the value in a field, or annotate it Transient[...] if it need not be saved"
            )
        return dict(self._graph.paths)
