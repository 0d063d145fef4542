"""Routes the usual HTTP libraries and `hmac` through the host, by patching each as it is imported.

A patched library keeps no connection between requests. A restored instance has none either, so both make the
same host calls.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from perdure._patches import process_state
from perdure._patches.adapters import hmac, httpx, stdlib, urllib3
from perdure._patches.libraries import LIBRARY_PATCHES
from perdure._patches.substitutes import SubstituteFinder

_PATCHES: dict[str, Callable[[Any], None]] = {
    "socket": stdlib.patch_socket,
    "hmac": hmac.patch_hmac,
    "http.client": stdlib.patch_client,
    "http.cookiejar": process_state.patch_cookiejar,
    "urllib.request": stdlib.patch_urllib,
    "urllib3.connection": urllib3.patch_connection,
    "urllib3.connectionpool": urllib3.patch_pool,
    "requests.adapters": urllib3.patch_requests,
    "httpx": httpx.patch_httpx,
    "httpx2": httpx.patch_httpx,
    **LIBRARY_PATCHES,
}


class _PatchingFinder:
    """An import hook that delegates to the other finders, and patches a module after its top-level code has run."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _PATCHES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _PATCHES[name](module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


def install_patches() -> None:
    """Patch the libraries that are already imported, and install the import hook for the others."""
    for name, patch in _PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])
    sys.meta_path[:0] = _PatchingFinder(), SubstituteFinder()
