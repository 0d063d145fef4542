"""Cache directories, shared by all processes of a user. Any file in them may be deleted or corrupted at any time.

An entry is a file with a checksum file beside it. Its modification time is its last use, and the least recently used
entries are evicted when a directory exceeds its limit.
"""

import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path

from perdure_host.disk import CHECKSUM_SUFFIX, ChecksummedFile, open_checksummed

# An entry that was used this recently may not have been read yet, or its build may still be running.
_IN_USE_SECONDS = 15 * 60


def open_entry(path: Path) -> ChecksummedFile | None:
    """Open an entry and record its use, or return None if it is missing or corrupt. The caller closes the file."""
    if entry := open_checksummed(path):
        record_use(path)
    return entry


def record_use(path: Path) -> None:
    # A read-only cache is still usable.
    with contextlib.suppress(OSError):
        os.utime(path)


def evict_entries(directory: Path, limit_bytes: int) -> None:
    """Remove the least recently used entries over `limit_bytes`, and the staging directories of killed builds."""
    import shutil

    entries: defaultdict[str, dict[Path, os.stat_result]] = defaultdict(dict)
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries[path.name.removesuffix(CHECKSUM_SUFFIX)][path] = status
    used = {name: max(status.st_mtime for status in files.values()) for name, files in entries.items()}
    total_bytes = 0
    for name in sorted(used, key=used.__getitem__, reverse=True):
        total_bytes += sum(status.st_size for status in entries[name].values())
        if time.time() - used[name] < _IN_USE_SECONDS:
            continue
        for path in entries[name]:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif total_bytes > limit_bytes:
                path.unlink(missing_ok=True)
