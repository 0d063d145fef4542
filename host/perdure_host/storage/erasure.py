"""Removes deleted data from the files of an SQLite database.

`secure_delete` zeroes deleted rows and freed pages. That leaves their earlier versions in the WAL, and the copies
that page splits left in the unused part of other pages, which only VACUUM removes.
"""

import logging
import sqlite3
import time

#: VACUUM rewrites the whole database and blocks the host meanwhile, so a larger database is not vacuumed.
MAX_VACUUM_BYTES = 64 << 20
#: The pause after each erasure as a multiple of its duration, which bounds the cost of a series of deletions.
_PAUSE_FACTOR = 10
_log = logging.getLogger("perdure")


class Eraser:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        #: Mirrors `store_state.erasure_pending`, which is set in the transaction that deletes.
        self.pending = bool(connection.execute("SELECT erasure_pending FROM store_state").fetchone()[0])
        self._not_before = 0.0

    def erase_deleted_data(self, *, force: bool = False) -> None:
        """Erases if that is pending, unless a reader blocks it or, without `force`, the pause has not elapsed."""
        if not self.pending or (not force and time.monotonic() < self._not_before):
            return
        started, execute = time.monotonic(), self._connection.execute
        try:
            if self._truncate_wal():
                (size,) = execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()
                if size <= MAX_VACUUM_BYTES:
                    execute("VACUUM")
                if self._truncate_wal():
                    execute("UPDATE store_state SET erasure_pending = 0")
                    self.pending = False
        except sqlite3.Error as error:
            _log.warning("cannot erase deleted data from the database file, and will retry: %s", error)
        finished = time.monotonic()
        self._not_before = finished + _PAUSE_FACTOR * (finished - started)

    def _truncate_wal(self) -> bool:
        """Checkpoints and empties the WAL. Returns False at once if a reader, such as a backup, is using it."""
        execute = self._connection.execute
        (timeout,) = execute("PRAGMA busy_timeout").fetchone()
        execute("PRAGMA busy_timeout = 0")
        try:
            return not execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        finally:
            execute(f"PRAGMA busy_timeout = {timeout}")
