"""The replication barrier: waiting until standbys have flushed the write-ahead log up to now.

A standby counts as configured if it has a physical replication slot, since the slot stays while the standby
is down. A slot's restart_lsn follows what its standby reports as flushed, and any user may read it. A standby
without a slot counts while it is connected, and only a user with the role pg_read_all_stats may see its progress.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from ...errors import MissingPrivilege

_FIRST_POLL_SECONDS = 0.001
_LAST_POLL_SECONDS = 0.1
_POSITIONS = """SELECT (pg_current_wal_flush_lsn() - '0/0')::int8, ARRAY(
    SELECT CASE WHEN active THEN coalesce(restart_lsn - '0/0', 0) ELSE 0 END::int8
        FROM pg_replication_slots WHERE slot_type = 'physical' AND NOT temporary
    UNION ALL SELECT coalesce(flush_lsn - '0/0', 0)::int8 FROM pg_stat_replication
        WHERE state IN ('catchup', 'streaming')
        AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE active_pid = pid)),
    (SELECT count(*) FROM pg_stat_replication
        WHERE state IS NULL AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE active_pid = pid)),
    quote_ident(current_user)"""


class Standbys:
    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read
        self._flushed: list[int] = []
        # How many connected standbys have no slot and a progress that the user may not read.
        self._hidden_count = 0
        self._user = ""
        self._read_at = 0.0

    def _read_progress(self) -> int:
        primary, self._flushed, self._hidden_count, self._user = self._read(_POSITIONS)
        self._read_at = time.monotonic()
        return int(primary)

    async def wait_for_replicas(self, copies: int) -> int:
        if copies <= 1:
            return copies
        target, delay = self._read_progress(), _FIRST_POLL_SECONDS
        while True:
            expected = min(copies, 1 + len(self._flushed))
            if expected < copies and self._hidden_count:
                raise MissingPrivilege(
                    f"oplog_commit({copies}) cannot read the progress of a standby that has no replication slot; "
                    f"run `GRANT pg_read_all_stats TO {self._user}`, or give the standby a slot"
                )
            if 1 + sum(position >= target for position in self._flushed) >= expected:
                return expected
            await asyncio.sleep(delay)
            # Concurrent waiters share one query.
            if time.monotonic() - self._read_at >= delay / 2:
                self._read_progress()
            delay = min(delay * 1.5, _LAST_POLL_SECONDS)
