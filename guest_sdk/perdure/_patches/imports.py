"""Keeps an import after the build from changing what an agent records.

An instance restored from a snapshot imports a module at a different time than the live instance did. So the host
records nothing while a module's top-level code runs, and that code draws from a separate generator.
"""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from perdure._introspection.code import is_app_code
from perdure._patches import entropy, identity_hash
from perdure._runtime import bindings

# componentize-py clears the environment when the build ends, which is the only way to detect that.
_BUILD_MARKER = "perdure is building"


def install_patches(on_loaded: Callable[[ModuleType], None]) -> None:
    # Every way to import a module ends in this function, whichever finder and loader it uses.
    machinery: Any = importlib.import_module("importlib._bootstrap")
    load: Callable[[ModuleSpec], ModuleType] = machinery._load_unlocked

    def load_isolated(spec: ModuleSpec) -> ModuleType:
        if _BUILD_MARKER in os.environ:
            return load(spec)
        bindings.context.begin_import(spec.name)
        try:
            with entropy.isolate_import(), identity_hash.isolate_import():
                module = load(spec)
                if is_app_code(module):
                    identity_hash.number_module_objects(module)
        finally:
            bindings.context.end_import()
        on_loaded(module)
        return module

    # componentize-py's runtime imports this after it clears the environment, before the host is available.
    importlib.import_module("weakref")
    os.environ[_BUILD_MARKER] = "1"
    machinery._load_unlocked = load_isolated


@contextlib.contextmanager
def simulate_build(time: int, seed: str) -> Iterator[None]:
    """Run the block as in a build, independent of the agent and the current time. For an app that each instance
    imports.
    """
    environment = dict(os.environ)
    bindings.context.begin_setup(time, seed)
    os.environ.clear()
    os.environ[_BUILD_MARKER] = "1"
    try:
        with entropy.isolate_import():
            yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        bindings.context.end_import()
