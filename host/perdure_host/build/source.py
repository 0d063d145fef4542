"""An app's path, and the cache key of its build.

The key is a hash of all inputs of the build, and of no path outside the app. Computing it requires following every
import, so it is memoized with the fingerprints of the files that it depends on.
"""

import contextlib
import hashlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from perdure_host.build.cache import open_entry
from perdure_host.build.errors import BuildError
from perdure_host.build.file_tracker import FileAccessTracker, are_fingerprints_current
from perdure_host.disk import write_checksummed

if TYPE_CHECKING:
    from perdure_host.build.plan import Plan

#: Increment this when the same files give another plan.
_MEMO_VERSION = 6


def get_builds_directory(cache_dir: Path) -> Path:
    return cache_dir / "builds"


def get_search_path() -> list[str]:
    """Return the search path for dependencies: `sys.path`, without the entry that depends on how Python was started."""
    directories = [os.path.abspath(directory) for directory in sys.path]
    started_in = {os.getcwd(), os.path.dirname(os.path.realpath(sys.argv[0]))}
    if directories and directories[0] in started_in and not sys.flags.safe_path:
        del directories[0]
    return directories


class Source:
    """The source of a build. `app` is a .py file, a package or project directory, or a built .wasm.

    With a `cache_dir`, the key of an unchanged app is found without reading its files. Without one, `tracker`
    records all that the key or the error depends on.
    """

    key: str

    def __init__(self, app: Path, cache_dir: Path | None = None, tracker: FileAccessTracker | None = None) -> None:
        self._tracker = tracker or FileAccessTracker()
        self.app = Path(os.path.abspath(app))
        self.prebuilt = self.app.suffix == ".wasm" and not self.app.is_dir()
        self._search_path = get_search_path()
        self._plan: Plan | None = None
        self._credential_files: list[str] = []
        self._memo: Path | None = None
        if cache_dir is not None:
            memo_key = json.dumps([str(self.app), __file__, sys.version, self._search_path])
            self._memo = get_builds_directory(cache_dir) / f"{hashlib.sha256(memo_key.encode()).hexdigest()}.json"
        self.key = self._load_memo() or (self._hash_component() if self.prebuilt else self.make_plan().key)
        for file in self._credential_files:
            logging.getLogger("perdure").warning(
                "%s holds a private key or a credential, so it is left out of the build; "
                "give agents credentials with `perdure secret set`",
                file,
            )

    def make_plan(self) -> Plan:
        """Return the build plan. This updates `key` if the files changed after the memo was read."""
        from perdure_host.build.import_cache import ImportCache
        from perdure_host.build.plan import make_plan

        if self._plan is None:
            import_cache = ImportCache(self._memo and self._memo.with_suffix(".imports"))
            with _translate_read_errors():
                self._plan = make_plan(self.app, list(map(Path, self._search_path)), self._tracker, import_cache)
            import_cache.save_entries()
            self.key = self._plan.key
            self._credential_files = list(map(str, self._plan.credential_files))
            self._save_memo(self.key)
        return self._plan

    def _hash_component(self) -> str:
        with _translate_read_errors():
            key = hashlib.sha256(self._tracker.read_file(self.app)).hexdigest()
        self._save_memo(key)
        return key

    def _load_memo(self) -> str | None:
        # A memo that is missing or corrupt only costs time.
        if self._memo is not None and (entry := open_entry(self._memo)):
            with entry.file:
                memo = json.load(entry.file)
            if memo.get("version") == _MEMO_VERSION and are_fingerprints_current(memo["fingerprints"]):
                self._credential_files = memo["credential_files"]
                return str(memo["key"])
        return None

    def _save_memo(self, key: str) -> None:
        if self._memo is not None and self._tracker.are_stamps_reliable:
            with contextlib.suppress(OSError):
                self._memo.parent.mkdir(parents=True, exist_ok=True)
                memo = {"version": _MEMO_VERSION, "key": key, "credential_files": self._credential_files}
                write_checksummed(self._memo, json.dumps(memo | {"fingerprints": self._tracker.fingerprints}).encode())


@contextlib.contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot read {error.filename}: {error.strerror}") from None
