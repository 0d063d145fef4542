"""Classifies code: whether the app defines it, and whether a decorated function is async."""

import asyncio
import contextlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import perdure

# The directories of the standard library, and the one that the SDK shares with the installed packages. A frozen module,
# such as `os`, has a path of its own.
_LIBRARY_PATHS = (os.__file__, os.path.dirname(json.__file__), os.path.dirname(perdure.__file__))
# componentize-py mounts the WIT bindings and its own modules here.
_BINDING_PREFIXES = ("/world/", "/bundled/")
_LIBRARY_PREFIXES = (*(os.path.dirname(path) + "/" for path in _LIBRARY_PATHS), *_BINDING_PREFIXES)


def is_app_code(code: object) -> bool:
    """Return whether the app defines this module, class or function, rather than the SDK or a library."""
    if isinstance(code, FunctionType):
        path = code.__globals__.get("__file__")
    else:
        module = sys.modules.get(code.__module__) if isinstance(code, type) else code
        path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(path, str) and is_app_file(path)


def is_app_file(path: str) -> bool:
    """Return whether `path` is a file of the app. Frozen and generated code has a name such as `<string>`."""
    return not path.startswith((*_LIBRARY_PREFIXES, "<"))


def is_async_function(function: Callable[..., Any]) -> bool:
    """Return whether `function` returns a coroutine: it is an `async def`, or wraps one with `functools.wraps`.

    A wrapper that runs an event loop, as with `asyncio.run`, returns the coroutine's result instead.
    """
    return inspect.iscoroutinefunction(
        inspect.unwrap(function, stop=lambda wrapper: inspect.iscoroutinefunction(wrapper) or _can_run_loop(wrapper))
    )


def _can_run_loop(wrapper: Callable[..., Any]) -> bool:
    """Return whether `wrapper`, or a function that it references other than the wrapped one, can run an event loop."""
    functions = [wrapper] if inspect.isfunction(wrapper) else []
    for function in functions:
        names = function.__code__.co_names
        values = [function.__globals__.get(name) for name in names]
        values += [vars(module).get(name) for module in values if inspect.ismodule(module) for name in names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                values.append(cell.cell_contents)
        if "run_until_complete" in names or any(value is asyncio.run or value is asyncio.Runner for value in values):
            return True
        for value in values:
            is_new = value is not getattr(wrapper, "__wrapped__", None) and not any(value is f for f in functions)
            if inspect.isfunction(value) and is_new and not inspect.iscoroutinefunction(value):
                functions.append(value)
    return False
