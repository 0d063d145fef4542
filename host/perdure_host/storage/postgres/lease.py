"""A host's right to write: its row in `hosts`, identified by a random epoch, and the shards that refer to that row.

- A shard changes owner only when its owner releases it or the owner's row is deleted.
- Each write increments a counter in the owner's row of `fences`, in the same transaction, and fails without that row.
  Deleting the row waits for a write in progress, so the next owner reads every committed write.
- After a broken connection the counter shows whether a write committed. If it has decreased, a standby that
  lacked some commits has been promoted, and the lease is abandoned, since memory is ahead of the store.
"""

import contextlib
import functools
import secrets
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import NamedTuple

from ...errors import StorageError, Unavailable
from ...settings import Settings
from ..sql import Change
from ..store import FORMAT_VERSION
from .connection import ReconnectingConnection
from .schema import FENCED, get_shard
from .statements import Statement, combine_changes


class Address(NamedTuple):
    """How other hosts reach a host, authenticate it, and prove to it that they can read this database."""

    host: str = ""
    port: int = 0
    certificate: str = ""
    token: bytes = b""


class Lease:
    def __init__(self, settings: Settings, name: str, *, writable: bool) -> None:
        #: The connection that fenced writes use. The store also reads through it.
        self.connection = ReconnectingConnection(
            settings, name, writable=writable, on_connect=self._on_reconnect, on_timeout=self._on_connection_timeout
        )
        self.seconds = settings.lease_seconds
        #: None until `join_cluster`, and again once the lease is lost.
        self.epoch: int | None = None
        self.shards: frozenset[int] = frozenset()
        #: Called, on any thread, when the lease is lost.
        self.on_lost: Callable[[], object] = lambda: None
        self._commit_count = 0
        self._is_writing = False

    def is_agent_owned(self, agent_id: str) -> bool:
        return get_shard(agent_id) in self.shards

    def join_cluster(self, address: Address, priority: int) -> None:
        """Acquires a new lease, with no shards, and ends any earlier one of this host. It makes one attempt."""
        assert self.epoch is None
        connection, epoch, duration = self.connection, secrets.randbits(63), timedelta(seconds=self.seconds)
        query = """WITH joined AS (INSERT INTO hosts VALUES (?, ?, ?, ?, ?, ?, ?, ?, now() + ?, ?)
            RETURNING epoch) INSERT INTO fences SELECT epoch, 0 FROM joined"""
        self._delete_own_row()
        connection.fetch_rows(
            query, [epoch, connection.name, *address, int(priority), duration, duration, FORMAT_VERSION]
        )
        self.epoch, self._commit_count, connection.unavailable_reason = epoch, 0, None

    def leave_cluster(self) -> None:
        """Frees the shards at once. If the database is unreachable, they are freed when the lease expires."""
        self.epoch, self.shards = None, frozenset()
        if not self.connection.unavailable_reason:
            with contextlib.suppress(StorageError):
                self._delete_own_row()

    def _delete_own_row(self) -> None:
        self.connection.fetch_rows("DELETE FROM hosts WHERE name = ?", [self.connection.name])

    def mark_lost(self) -> None:
        if self.epoch is not None:
            self.epoch, self.shards = None, frozenset()
            self.on_lost()

    def _on_connection_timeout(self) -> None:
        self.connection.unavailable_reason = f"{self.connection.display_name} does not answer"
        self.mark_lost()

    def claim_shards(self, shards: Collection[int]) -> None:
        """Claims those of `shards` that have no owner."""
        self._update_shards("UPDATE shards SET epoch = ? WHERE epoch IS NULL AND number = ANY (?)", shards)

    def release(self, shards: Collection[int]) -> None:
        self._update_shards("UPDATE shards SET epoch = NULL WHERE epoch = ? AND number = ANY (?)", shards)

    def _update_shards(self, statement: str, shards: Collection[int]) -> None:
        try:
            self.write([(statement, (self.epoch, sorted(shards)))])
            rows = self.connection.run_with_reconnect(
                lambda: self.connection.fetch_rows("SELECT number FROM shards WHERE epoch = ?", [self.epoch])
            )
        except StorageError:
            # The host no longer knows which shards it owns.
            self.mark_lost()
            raise
        self.shards = frozenset(shard for (shard,) in rows)

    def write(self, changes: list[Change]) -> None:
        """Commits `changes` at most once. After Unavailable the lease is lost, and they may have been committed."""
        with self.connection.lock:
            self._is_writing = True
            try:
                self.connection.run_with_reconnect(
                    functools.partial(self._try_commit, combine_changes(changes), self._commit_count + 1)
                )
            except StorageError:
                raise
            except BaseException:
                # An interrupt leaves the outcome unknown.
                self.mark_lost()
                raise
            finally:
                self._is_writing = False

    def _try_commit(self, statements: list[Statement], commit_number: int) -> None:
        self.connection.ensure_connected()
        if self.epoch is not None and self._commit_count < commit_number:
            try:
                self._send_transaction(statements, commit_number)
                self._commit_count = commit_number
            except StorageError as error:
                if getattr(error.__cause__, "sqlstate", None) != FENCED:
                    raise
                self._read_commit_count()
        if self.epoch is None or self._commit_count < commit_number:
            self.mark_lost()
            raise Unavailable("this host's lease is over, and its agents resume from their stored oplogs")

    def _send_transaction(self, statements: list[Statement], commit_number: int) -> None:
        connection, (first, *remaining) = self.connection, statements
        with connection.open_transaction(first.extra_seconds) if remaining else contextlib.nullcontext():
            parameters = [*first.parameters, self.epoch, commit_number]
            connection.fetch_rows(f"{first.clause} SELECT pass_fence(?, ?)", parameters, first.extra_seconds)
            for statement in remaining:
                connection.fetch_rows(f"{statement.clause} SELECT", statement.parameters, statement.extra_seconds)

    def _on_reconnect(self) -> None:
        if self.connection.connections > 1:
            self.connection.end_sessions(self.connection.name)
        if self.epoch is not None:
            self._read_commit_count()

    def _read_commit_count(self) -> None:
        # As a write, this waits for the earlier connection's transaction, and for synchronous standbys.
        rows = self.connection.fetch_rows(
            "UPDATE fences SET commits = commits WHERE epoch = ? RETURNING commits", [self.epoch]
        )
        if rows and self._commit_count <= rows[0][0] <= self._commit_count + self._is_writing:
            self._commit_count = rows[0][0]
        else:
            self.mark_lost()
