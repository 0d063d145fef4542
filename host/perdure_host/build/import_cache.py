"""The imports of library modules, cached by content. Parsing libraries is most of a plan's time, and each edit makes a
plan.
"""

import contextlib
import functools
from pathlib import Path

import msgspec
import xxhash

from perdure_host.build import scan
from perdure_host.build.cache import open_entry
from perdure_host.build.layout import Module
from perdure_host.build.scan import Import, Scan
from perdure_host.disk import write_checksummed

_ImportsByKey = dict[str, list[Import]]

_process_cache: _ImportsByKey = {}


@functools.cache
def _hash_scanner() -> int:
    return xxhash.xxh3_64_intdigest(Path(scan.__file__).read_bytes())


class ImportCache:
    """The file at `path` has the entries that the previous plan of the same app used."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._stored: _ImportsByKey = {}
        self._used: _ImportsByKey = {}
        if path and (entry := open_entry(path)):
            with entry.file, contextlib.suppress(msgspec.DecodeError):
                self._stored = msgspec.json.decode(entry.data, type=_ImportsByKey)

    def get_imports(self, module: Module, source: bytes) -> list[Import]:
        key = f"{module.package} {xxhash.xxh3_128_hexdigest(source, _hash_scanner())}"
        if key not in _process_cache:
            _process_cache[key] = self._stored[key] if key in self._stored else _scan_imports(module, source)
        return self._used.setdefault(key, _process_cache[key])

    def save_entries(self) -> None:
        if self._path and self._used.keys() != self._stored.keys():
            with contextlib.suppress(OSError):  # The file only saves time.
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_checksummed(self._path, msgspec.json.encode(self._used))


def _scan_imports(module: Module, source: bytes) -> list[Import]:
    try:
        return Scan(source, str(module.path), module.package).imports
    except SyntaxError, ValueError:
        # If the guest fails to parse it too, it reports the error with the line of the app that imported it.
        return []
