"""Free space in a data directory: returning it to the file system, and keeping enough to delete on a full disk."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from .batches import ORPHANS
from .store import INDEX_BITS

# More than the largest blob, whose erasure passes through the WAL.
_RESERVE_BYTES = 12 << 20
_PAGES_PER_STEP = 512
_INCREMENTAL_VACUUM = 2


class FreeSpace:
    def __init__(self, connection: sqlite3.Connection, directory: Path) -> None:
        self._execute = connection.execute
        self._reserve_path = directory / "reserve"
        self._allocate_reserve()
        for (name,) in self._execute("SELECT name FROM named WHERE kind = ?", [ORPHANS]).fetchall():
            with contextlib.suppress(sqlite3.OperationalError), self.use_reserve():
                self.delete_orphaned_rows(int(name))

    def _allocate_reserve(self) -> None:
        # Without the space, or on a system that cannot allocate it, a deletion uses what is free.
        with (
            contextlib.suppress(OSError, AttributeError),
            open(self._reserve_path, "ab", opener=_open_privately) as file,
        ):
            if file.tell() < _RESERVE_BYTES:
                os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)

    @contextlib.contextmanager
    def use_reserve(self) -> Iterator[None]:
        self._reserve_path.unlink(missing_ok=True)
        try:
            yield
        finally:
            self._truncate_wal()
            self._allocate_reserve()

    def _truncate_wal(self) -> None:
        # A checkpoint needs space if the database has grown since the last one.
        with contextlib.suppress(sqlite3.OperationalError):
            self._execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def delete_orphaned_rows(self, number: int) -> None:
        """Deletes the data of an agent that has no row in `agents`, in transactions that need little space."""
        positions = f"BETWEEN {number << INDEX_BITS} AND {(number + 1 << INDEX_BITS) - 1}"
        for statement in (
            f"DELETE FROM blobs WHERE rowid = (SELECT rowid FROM blobs WHERE agent = {number} LIMIT 1)",
            f"DELETE FROM oplog WHERE position IN (SELECT position FROM oplog WHERE position {positions} LIMIT 32)",
            f"DELETE FROM keys WHERE (agent, key) IN (SELECT agent, key FROM keys WHERE agent = {number} LIMIT 512)",
        ):
            while self._execute(statement).rowcount:
                self._truncate_wal()
        self._execute("UPDATE store_state SET erasure_pending = 1")
        self._execute("DELETE FROM named WHERE kind = ? AND name = ?", [ORPHANS, b"%d" % number])

    def reclaim_pages(self) -> bool:
        """Shortens the database file by some of its free pages. Returns whether any are left."""
        if self._execute("PRAGMA auto_vacuum").fetchone()[0] != _INCREMENTAL_VACUUM:
            # A database of an earlier format is converted once, which rewrites it.
            self._execute("PRAGMA auto_vacuum = INCREMENTAL")
            self._execute("VACUUM")
        self._execute(f"PRAGMA incremental_vacuum({_PAGES_PER_STEP})").fetchall()
        if self._execute("PRAGMA freelist_count").fetchone()[0]:
            return True
        self._truncate_wal()
        return False


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
