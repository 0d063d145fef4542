"""Keeps the `module:qualname` of a public class independent of the file that defines it.

That name is stored data. It occurs in the recorded errors of operations, in the value types of promises, which replay
compares, and in snapshots that an app pickles.
"""

import sys
from collections.abc import Callable
from types import ModuleType

import perdure


def pin_module_name[Class: type](name: str) -> Callable[[Class], Class]:
    """Return a decorator that sets a class's `__module__` to `name`, and makes it importable from there."""

    def register_class(cls: Class) -> Class:
        module = sys.modules.setdefault(name, ModuleType(name))
        setattr(perdure, name.removeprefix("perdure."), module)
        setattr(module, cls.__name__, cls)
        cls.__module__ = name
        return cls

    return register_class
