"""Modules that replace those which cannot work in a guest. Each is imported under the name of the original."""

import importlib.util
import os
from collections.abc import Sequence
from importlib.machinery import ModuleSpec

_MODULE_NAMES = frozenset({"ssl", "truststore", "uuid_utils"})


class SubstituteFinder:
    """An import hook that loads each of `_MODULE_NAMES` from the file of that name in this package."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _MODULE_NAMES:
            return None
        return importlib.util.spec_from_file_location(name, os.path.join(os.path.dirname(__file__), f"{name}.py"))
