"""Records every file system access that a plan makes.

A plan reads the disk only through a `FileAccessTracker`, which stores a fingerprint for each access. The plan is valid
while all fingerprints are unchanged. Checking one takes one system call and reads no file.
"""

import os
import stat
import time
from collections.abc import Callable
from pathlib import Path

Fingerprints = dict[str, dict[str, str]]

# A second write within one tick of the file system's clock would leave a file's times as they were.
_FINE_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000


def _read_kind(path: str) -> str:
    try:
        mode = os.stat(path).st_mode
    except OSError, ValueError:
        return ""
    return "directory" if stat.S_ISDIR(mode) else "file" if stat.S_ISREG(mode) else ""


def _read_names(path: str) -> str:
    try:
        names = os.listdir(path)
    except OSError:
        return ""
    return "/".join(sorted(name for name in names if name[0] != "." and name != "__pycache__"))


def _format_stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read_stamp(path: str) -> str:
    try:
        return _format_stamp(os.stat(path))
    except OSError:
        return ""


def _read_link_target(path: str) -> str:
    return os.path.realpath(path) if os.path.islink(path) else ""


_READERS: dict[str, Callable[[str], str]] = {
    "stamp": _read_stamp,
    "names": _read_names,
    "kind": _read_kind,
    "target": _read_link_target,
}


def are_fingerprints_current(fingerprints: Fingerprints) -> bool:
    return all(
        read(path) == fingerprint
        for name, read in _READERS.items()
        for path, fingerprint in fingerprints.get(name, {}).items()
    )


class FileAccessTracker:
    def __init__(self) -> None:
        self.fingerprints: Fingerprints = {name: {} for name in _READERS}
        self.are_stamps_reliable = True
        """False if a file was read so soon after a write that its stamp could miss the next one."""
        self._contents: dict[Path, bytes] = {}

    def _get_fingerprint(self, kind: str, path: Path) -> str:
        recorded, name = self.fingerprints[kind], str(path)
        if name not in recorded:
            recorded[name] = _READERS[kind](name)
        return recorded[name]

    def is_file(self, path: Path) -> bool:
        return self._get_fingerprint("kind", path) == "file"

    def is_directory(self, path: Path) -> bool:
        return self._get_fingerprint("kind", path) == "directory"

    def get_link_target(self, path: Path) -> Path | None:
        """Return the final target of a symbolic link, or None if `path` is a broken link or not a link."""
        target = self._get_fingerprint("target", path)
        return Path(target) if target and self._get_fingerprint("kind", path) else None

    def list_names(self, directory: Path) -> list[str]:
        """Return the sorted entries of `directory`, without hidden names and `__pycache__`."""
        joined = self._get_fingerprint("names", directory)
        return joined.split("/") if joined else []

    def list_directories(self) -> list[str]:
        """Return the directories in which a change could alter a fingerprint."""
        parents = {os.path.dirname(path) for fingerprints in self.fingerprints.values() for path in fingerprints}
        return sorted(filter(os.path.isdir, parents | self.fingerprints["names"].keys()))

    def read_file(self, path: Path) -> bytes:
        if path not in self._contents:
            now_ns = time.time_ns()
            # This fingerprint remains if the file cannot be read.
            self._get_fingerprint("stamp", path)
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                self._contents[path] = file.read()
            tick_ns = _FINE_TICK_NS if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
            self.are_stamps_reliable &= abs(now_ns - status.st_ctime_ns) > tick_ns
            self.fingerprints["stamp"][str(path)] = _format_stamp(status)
            # The stamp makes the kind redundant.
            self.fingerprints["kind"].pop(str(path), None)
        return self._contents[path]
