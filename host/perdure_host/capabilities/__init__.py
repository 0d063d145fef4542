"""The handler of every function that a guest can import, with a module for each WIT interface."""

import importlib
import pkgutil

from ..hostcalls.registry import TABLE as TABLE

# Importing a capability registers its functions in `TABLE`.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
