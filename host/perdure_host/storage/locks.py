"""File locks that last as long as their descriptor.

A process loses its POSIX locks on a file, which are the kind that SQLite takes, when it closes any descriptor of
that file, as `shutil.copytree` does. `flock` locks and Linux's open file description (OFD) locks are not released
that way. OFD locks also conflict with POSIX locks, as `flock` locks do on macOS and the BSDs.
"""

import fcntl
import os
import struct
import sys
import weakref
from pathlib import Path

#: The start and length of the range on which each SQLite connection to a WAL database holds a read lock. The
#: connection that can lock it for writing concludes that it is the last one, and deletes the WAL.
_DATABASE_SHARED_RANGE = (0x4000_0002, 510)
#: Likewise in the `-shm` file. The connection that can lock it for writing truncates that file.
_WAL_INDEX_SHARED_RANGE = (128, 1)
_instances: weakref.WeakSet[FileLocks] = weakref.WeakSet()


class FileLocks:
    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._shared_descriptors: list[int] = []
        _instances.add(self)

    def _open(self, path: Path, flags: int) -> int:
        self._descriptors.append(os.open(path, flags, 0o600))
        return self._descriptors[-1]

    def try_lock_directory(self, directory: Path) -> bool:
        """Takes the writer's lock on a data directory. Returns False if another host holds it."""
        try:
            # The lock on the directory holds even if someone deletes the file `lock`.
            fcntl.flock(self._open(directory, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A format 1 host takes only a POSIX lock on that file.
            descriptor = self._open(directory / "lock", os.O_RDWR | os.O_CREAT)
            if sys.platform == "linux":
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _pack_lock(fcntl.F_WRLCK, 0, 0))
            else:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            return False
        return True

    def share_content_lock(self, directory: Path) -> None:
        """Keeps `gc` from deleting any content of a data directory. Blocks while it is doing so."""
        fcntl.flock(self._open(directory / "content", os.O_RDONLY), fcntl.LOCK_SH)

    def try_lock_content(self, directory: Path) -> bool:
        """Takes the lock for deleting content of a data directory. Returns False if another holder has it."""
        try:
            fcntl.flock(self._open(directory / "content", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            return False
        return True

    def duplicate_sqlite_locks(self, database: Path) -> None:
        """Adds an OFD lock to each POSIX lock that an open connection to `database` holds between transactions."""
        if sys.platform == "linux":
            for suffix, byte_range in ("", _DATABASE_SHARED_RANGE), ("-shm", _WAL_INDEX_SHARED_RANGE):
                if (path := Path(f"{database}{suffix}")).exists():
                    descriptor = self._open(path, os.O_RDONLY)
                    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, _pack_lock(fcntl.F_RDLCK, *byte_range))
                    self._shared_descriptors.append(descriptor)

    def release_sqlite_locks(self) -> None:
        """Undoes `duplicate_sqlite_locks`, so that the last connection can checkpoint and delete the WAL."""
        if sys.platform == "linux":
            for descriptor in self._shared_descriptors:
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _pack_lock(fcntl.F_UNLCK, 0, 0))

    def close(self) -> None:
        self._shared_descriptors.clear()
        while self._descriptors:
            os.close(self._descriptors.pop())


def _pack_lock(lock_type: int, start: int, length: int) -> bytes:
    """Returns Linux's `struct flock`. A `length` of 0 extends to the end of the file."""
    return struct.pack("hhqqi0q", lock_type, os.SEEK_SET, start, length, 0)


def _close_inherited_locks() -> None:
    """Keeps a forked child from holding its parent's locks after the parent has exited."""
    for locks in _instances:
        locks.close()


os.register_at_fork(after_in_child=_close_inherited_locks)
