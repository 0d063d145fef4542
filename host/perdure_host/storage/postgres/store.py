"""The PostgreSQL implementation of the SQL store. It writes only to agents in the shards that its lease covers."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any, Self

from psycopg import sql

from ...errors import ReadOnly, Unavailable
from ...settings import Settings
from ..batches import BatchingStore
from ..sql import PAGE_BYTES, Change, Dialect
from ..store import INDEX_BITS, Row, Write
from . import schema
from .connection import ReconnectingConnection
from .lease import Lease
from .standbys import Standbys
from .statements import PUT_ACKNOWLEDGED

_NUMBERS_PER_RESERVATION = 64
_RECENT_ANSWER_SECONDS = 0.02
# Added to the timeout for a blob or a component, which may be hundreds of megabytes.
_TRANSFER_SECONDS = 60
_VACUUM_SECONDS = 24 * 3600


class PostgresStore(BatchingStore):
    is_remote = True

    def __init__(self, settings: Settings, *, writable: bool) -> None:
        super().__init__(Dialect(id_order=schema.ID_ORDER, as_bytes="{}"))
        self._settings = settings
        self._writable = writable
        self._format_version = 0
        self.lease = Lease(settings, self.host_name, writable=writable)
        self.link = self.lease.connection
        self._standbys = Standbys(self._fetch_one)
        self._numbers: list[int] = []
        self._numbers_connection = 0

    @classmethod
    def open(cls, settings: Settings, *, writable: bool) -> Self:
        store = cls(settings, writable=writable)
        try:
            store._format_version = schema.prepare_schema(store.link, settings, writable=writable)
        except BaseException:
            store.link.close()
            raise
        return store

    def close(self) -> None:
        if self.lease.epoch is not None:
            self.lease.leave_cluster()
        self.link.unavailable_reason = "the host has stopped"
        self.link.close()

    def _fetch_all(self, query: str, *parameters: object) -> list[Any]:
        extra_seconds = _TRANSFER_SECONDS if query.startswith("SELECT data") else 0
        return self.link.run_with_reconnect(lambda: self.link.fetch_rows(query, parameters, extra_seconds))

    def _execute_transaction(self, changes: list[Change]) -> None:
        if not self._writable:
            raise ReadOnly("a commit")
        if changes:
            self.lease.write(changes)

    def _build_statements(self, writes: Sequence[Write]) -> list[Change]:
        if not self._writable:
            raise ReadOnly("a commit")
        for write in writes:
            if not self.lease.is_agent_owned(write.agent_id):
                raise Unavailable(f"this host holds no lease on {write.agent_id}")
        changes = super()._build_statements(writes)
        return changes + [(PUT_ACKNOWLEDGED, (write.number, write.row.last)) for write in writes if write.row]

    def _change_catalog(self, statement: str, *parameters: object, erase: bool = False) -> None:
        self._fetch_all(statement, *parameters)

    def _remove_history(self, number: int, changes: list[Change], last_index: int) -> None:
        deletion = "DELETE FROM acknowledged WHERE agent = ?", (number,)
        self._execute_transaction([*changes, (PUT_ACKNOWLEDGED, (number, last_index)) if last_index else deletion])

    def _get_owner_id(self) -> str:
        return str(self.lease.epoch)

    def _list_owner_ids(self) -> set[str]:
        # An expired lease can be renewed until its row is deleted.
        return {str(epoch) for (epoch,) in self._fetch_all("SELECT epoch FROM hosts")}

    def get_acknowledged_index(self, number: int) -> int:
        row = self._format_version >= 2 and self._fetch_one("SELECT last FROM acknowledged WHERE agent = ?", number)
        return int(row[0]) if row else 0

    def _select_truncated(self, numbers: list[int]) -> set[int]:
        query = f"""SELECT agent FROM acknowledged WHERE agent = ANY (?::int8[])
            AND NOT EXISTS (SELECT FROM oplog WHERE position = (agent << {INDEX_BITS}) + last)"""
        return {row[0] for row in self._fetch_all(query, numbers)} if numbers and self._format_version >= 2 else set()

    @property
    def needs_maintenance(self) -> bool:
        return False

    def can_read_promptly(self, *, is_writing: bool) -> bool:
        is_recent = time.monotonic() < self.link.answered_at + _RECENT_ANSWER_SECONDS
        return bool(self.link.unavailable_reason) or (is_recent and not is_writing)

    def check_connection(self) -> None:
        self._fetch_all("SELECT 1")

    def run_maintenance(self) -> None:
        """Does nothing, since PostgreSQL's autovacuum reclaims deleted rows."""

    def _new_number(self) -> int:
        # A promoted standby may not know that these numbers are in use.
        if not self._numbers or self._numbers_connection != self.link.connections:
            rows = self._fetch_all(
                f"SELECT nextval('agent_numbers') FROM generate_series(1, {_NUMBERS_PER_RESERVATION})"
            )
            self._numbers, self._numbers_connection = [row[0] for row in reversed(rows)], self.link.connections
        return self._numbers.pop()

    def _fetch_page(self, query: str, *parameters: object) -> list[Row]:
        bounded = f"""SELECT first, last, data, checksum FROM (
            SELECT *, sum(length(data)) OVER (ORDER BY last) - length(data) AS before FROM ({query}) AS found
        ) AS sized WHERE before <= {PAGE_BYTES} ORDER BY last"""
        return [Row(*row) for row in self._fetch_all(bounded, *parameters)]

    def list_due_agents(self, after: tuple[int, int], until: int, limit: int) -> list[tuple[int, int, str]]:
        if not self.lease.shards:
            return []
        return self._select_due_agents(f"{schema.SHARD_OF_ID} = ANY (?)", list(self.lease.shards), *after, until, limit)

    def list_agents_to_check(self, until: int, limit: int) -> list[tuple[int, str]]:
        if not (shards := list(self.lease.shards)):
            return []
        return self._select_agents_to_check(f"{schema.SHARD_OF_ID} = ANY (?)", shards, until, limit)

    def measure_size(self) -> int:
        query = "SELECT sum(pg_total_relation_size(name::regclass))::int8 FROM unnest(?::text[]) AS name"
        return int(self._fetch_one(query, list(schema.COLUMN_TYPES))[0])

    def reclaim_space(self) -> bool:
        """Makes the space of deleted rows reusable, and returns what is free at the end of each table."""
        with contextlib.closing(ReconnectingConnection(self._settings, "perdure gc")) as link:
            link.run_script(sql.Composed([sql.SQL(f"VACUUM {', '.join(schema.COLUMN_TYPES)}")]), _VACUUM_SECONDS)
        return False

    def has_content(self, digest: str) -> bool:
        return self._fetch_one("SELECT 1 FROM content WHERE digest = ?", digest) is not None

    def delete_content(self, digest: str) -> None:
        self._fetch_all("DELETE FROM content WHERE digest = ?", digest)

    def list_live_hosts(self) -> set[str]:
        return {row[0] for row in self._fetch_all(f"SELECT name FROM hosts WHERE NOT {schema.LEASE_EXPIRED}")}

    async def wait_for_replicas(self, copies: int) -> int:
        return await self._standbys.wait_for_replicas(copies)

    def put_content(self, digest: str, data: bytes | memoryview) -> None:
        query = "INSERT INTO content VALUES (?, ?) ON CONFLICT (digest) DO UPDATE SET data = excluded.data"
        with contextlib.closing(
            ReconnectingConnection(self._settings, "perdure deploy", writable=self._writable)
        ) as link:
            link.run_with_reconnect(lambda: link.fetch_rows(query, [digest, data], _TRANSFER_SECONDS))

    def read_content(self, digest: str) -> bytes | None:
        row = self._fetch_one("SELECT data FROM content WHERE digest = ?", digest)
        return None if row is None else bytes(row[0])
