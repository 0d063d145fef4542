"""The default store: a data directory with an SQLite database, synced at every commit.

perdure.db     oplogs, blobs, revisions and named values
content/       components and initial files, each named by its SHA-256
watermarks     how far the database has been committed
migrated       present once `perdure migrate` has copied the data to PostgreSQL
reserve        disk space that a deletion may use on a full disk
lock           held by the one process that may write
"""

import asyncio
import contextlib
import itertools
import os
import sqlite3
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from ..disk import sync_directory, write_atomically
from ..errors import Conflict, Damaged, NotFound, ReadOnly, StorageError
from .batches import BatchingStore
from .erasure import Eraser
from .inserts import combine_inserts
from .locks import FileLocks
from .outcomes import index_stored_rows
from .space import FreeSpace
from .sql import FORMAT_3_STATEMENTS, PAGE_BYTES, Change, Dialect, check_format
from .store import FORMAT_VERSION, INDEX_BITS, Row, StagedCopy, Write
from .watermarks import Header, Watermarks

#: The file that names the PostgreSQL database to which a data directory was migrated.
MIGRATED_FILE_NAME = "migrated"
_MAX_REPORTED_LOSSES = 10
_BUSY_SECONDS = 30
_LOCK_POLL_SECONDS = 0.02
_SCHEMA = (
    """CREATE TABLE agents (number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
        state TEXT NOT NULL, revision INTEGER NOT NULL, wake_at INTEGER, checkpoint BLOB NOT NULL)""",
    "CREATE INDEX waking ON agents (wake_at) WHERE wake_at IS NOT NULL",
    """CREATE TABLE oplog (position INTEGER PRIMARY KEY, first INTEGER NOT NULL,
        checksum INTEGER NOT NULL, data BLOB NOT NULL)""",
    "CREATE TABLE blobs (agent INTEGER NOT NULL, key BLOB NOT NULL, data BLOB NOT NULL, UNIQUE (agent, key))",
    """CREATE TABLE keys (agent INTEGER, key TEXT, call INTEGER NOT NULL, outcome INTEGER NOT NULL,
        PRIMARY KEY (agent, key)) WITHOUT ROWID""",
    "CREATE TABLE revisions (number INTEGER PRIMARY KEY, record BLOB NOT NULL)",
    "CREATE TABLE named (kind TEXT, name BLOB, value BLOB NOT NULL, PRIMARY KEY (kind, name)) WITHOUT ROWID",
)
#: At index N, the statements that turn format N into format N + 1. An empty database has format 0.
_MIGRATIONS = (
    _SCHEMA,
    (
        "CREATE TABLE store_state (change_count INTEGER NOT NULL, erasure_pending INTEGER NOT NULL)",
        # Format 1 left deleted data in free pages.
        "INSERT INTO store_state SELECT 0, freelist_count > 0 FROM pragma_freelist_count",
    ),
    FORMAT_3_STATEMENTS,
)


class SqliteStore(BatchingStore):
    def __init__(self, directory: Path, *, writable: bool) -> None:
        super().__init__(Dialect(id_order="{}", as_bytes="CAST({} AS BLOB)"))
        self._directory = directory
        self._writable = writable
        self._cleanup = contextlib.ExitStack()
        self._locks = self._cleanup.enter_context(contextlib.closing(FileLocks()))
        self._db: sqlite3.Connection
        # Guards `_db`. While another thread holds it, reads use a second connection, which WAL mode never blocks.
        self._lock = threading.RLock()
        self._reader: sqlite3.Connection | None = None
        self._watermarks: Watermarks
        self._free_space: FreeSpace
        self._eraser: Eraser | None = None
        self._last_number = self._change_count = 0
        # The results of `list_values` and `get_value`. Only the process that holds the lock may cache them.
        self._cached_values: dict[str, dict[str, str]] = {}
        self._found_values: dict[tuple[str, str], str] = {}

    @classmethod
    async def open(
        cls,
        directory: Path,
        *,
        writable: bool,
        wait_seconds: float,
        report_progress: Callable[[str], None],
        allow_loss: bool = False,
        migrating_to: str | None = None,
    ) -> Self:
        """Opens the data directory `directory`. With `writable`, creates it if need be and waits for its lock.

        Raises Damaged if acknowledged commits are missing, unless `allow_loss` is set. A directory that has been
        migrated is writable only to repeat that migration, whose destination is `migrating_to`.
        """
        if not writable and not (directory / "perdure.db").exists():
            raise NotFound(f"there is no data in {directory}; name the data directory with --data")
        store = cls(directory, writable=writable)
        try:
            with store._translate_errors():
                if writable:
                    await store._acquire_lock(wait_seconds, report_progress)
                    store._check_not_migrated(migrating_to)
                    store._restrict_permissions()
                store._prepare_database(allow_loss)
        except BaseException:
            store.close()
            raise
        return store

    async def _acquire_lock(self, wait_seconds: float, report_progress: Callable[[str], None]) -> None:
        if not (self._directory / "content").is_dir():
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._directory / "content").mkdir(mode=0o700, exist_ok=True)
            sync_directory(self._directory.resolve().parent)
        for attempt in range(int(wait_seconds / _LOCK_POLL_SECONDS) + 1):
            if self._locks.try_lock_directory(self._directory):
                return
            if attempt == 0:
                report_progress(
                    f"Waiting for the process that uses {self._directory} (to share it, run `perdure serve`)"
                )
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        raise StorageError(f"another host is using {self._directory}; stop it, or name another directory with --data")

    def _check_not_migrated(self, migrating_to: str | None) -> None:
        marker = self._directory / MIGRATED_FILE_NAME
        if marker.exists() and (destination := marker.read_text("utf-8", "replace")) != migrating_to:
            raise Conflict(
                f"{self._directory} was migrated to {destination}, and running its agents here would repeat their "
                f"effects; use --database, or delete {marker} if no host has run or will run on that database"
            )

    def _restrict_permissions(self) -> None:
        """Makes the data private to its owner, unless the operator has already excluded other users."""
        if not (database := self._directory / "perdure.db").exists():
            # SQLite gives the `-wal` and `-shm` files the mode of the database.
            database.touch(mode=0o600)
        for name in "perdure.db", "perdure.db-wal", "perdure.db-shm", "content":
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if (mode := os.stat(self._directory / name).st_mode) & stat.S_IRWXO:
                    os.chmod(self._directory / name, mode & stat.S_IRWXU)

    def _prepare_database(self, allow_loss: bool) -> None:
        self._watermarks = Watermarks(self._directory, writable=self._writable)
        self._cleanup.callback(self._watermarks.close)
        # Read before the database, to which another process may be committing.
        header = self._watermarks.read_header()
        self._db = self._connect()
        self._cleanup.callback(self._db.close)
        self._cleanup.callback(self._locks.release_sqlite_locks)
        self._db.execute(f"PRAGMA query_only = {not self._writable}")
        version = self._fetch_one("PRAGMA user_version")[0]
        check_format(version, self._directory)
        self._db.execute("PRAGMA synchronous = FULL")
        # On macOS fsync alone leaves data in the drive's cache.
        self._db.execute("PRAGMA fullfsync = ON")
        self._db.execute(f"PRAGMA journal_size_limit = {64 << 20}")
        self._db.execute("PRAGMA secure_delete = ON")
        has_lost_commits = self._has_lost_commits(header, version)
        if has_lost_commits and not allow_loss:
            # Closing would delete the WAL, whose later frames a recovery tool can still read.
            self._db.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)
            raise self._make_loss_error(header, version)
        if self._writable:
            self._migrate_schema(version)
            self._change_count = self._read_change_count(FORMAT_VERSION)
            if not has_lost_commits and self._change_count != header.change_count:
                self._watermarks.write_header(self._change_count)
            self._free_space = FreeSpace(self._db, self._directory)
            self._eraser = Eraser(self._db)
            self._cleanup.callback(self._eraser.erase_deleted_data, force=True)
        elif version == 0:
            raise NotFound(f"there is no data in {self._directory} yet")
        self._locks.duplicate_sqlite_locks(self._directory / "perdure.db")

    def _connect(self) -> sqlite3.Connection:
        path = self._directory.absolute() / "perdure.db"
        return sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)

    def _acquire_connection(self) -> sqlite3.Connection:
        """Returns a connection for a read. If that is `_db`, the caller must release `_lock`."""
        if self._lock.acquire(blocking=False):
            return self._db
        if self._reader is None:
            self._reader = self._connect()
            self._reader.execute("PRAGMA query_only = ON")
        return self._reader

    def _migrate_schema(self, version: int) -> None:
        if version == 0:
            self._db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            self._db.execute("PRAGMA journal_mode = WAL")
        if version < FORMAT_VERSION:
            with self._open_transaction():
                for statement in itertools.chain.from_iterable(_MIGRATIONS[version:]):
                    self._db.execute(statement)
                if version < 3:
                    index_stored_rows(lambda statement, parameters: self._db.execute(statement, parameters).fetchall())
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _read_change_count(self, version: int) -> int:
        """Returns -1 for a format that has no count, since its migration is a change too."""
        return int(self._fetch_one("SELECT change_count FROM store_state")[0]) if version >= 2 else -1

    def _has_lost_commits(self, header: Header, version: int) -> bool:
        """Checks only the newest commit, since a corrupt WAL loses all commits from some point on."""
        if header == Header():
            return False
        # In this order, a concurrent deletion of the row is seen in the count.
        row_exists = version > 0 and self._fetch_one("SELECT 1 FROM oplog WHERE position = ?", header.position)
        change_count = self._read_change_count(version)
        if change_count != header.change_count:
            return change_count < header.change_count
        return bool(header.position and not row_exists)

    def _describe_catalog_loss(self, header: Header, version: int) -> list[str]:
        count = header.change_count - max(self._read_change_count(version), 0)
        subject = "changes to revisions, configuration, secrets or tokens, or deletions of agents"
        return [f"{count} {subject}, are missing"] if count > 0 else []

    def _make_loss_error(self, header: Header, version: int) -> Damaged:
        losses = self._describe_catalog_loss(header, version) if version else ["the database is empty"]
        for number in self._select_truncated(list(self._watermarks.read_indexes())) if version else ():
            losses += self._describe_loss(number)
        if len(losses) > _MAX_REPORTED_LOSSES:
            losses[_MAX_REPORTED_LOSSES:] = [f"and {len(losses) - _MAX_REPORTED_LOSSES} more agents"]
        return Damaged(
            f"the database in {self._directory} is damaged and has lost acknowledged commits: {'; '.join(losses)}. "
            "Restore a backup, or run `perdure accept-loss` to continue without them"
        )

    def accept_all_losses(self) -> list[str]:
        """Lets the store and all its agents run from the commits that remain. Returns what was lost."""
        header = self._watermarks.read_header()
        losses = self._describe_catalog_loss(header, FORMAT_VERSION)
        numbers = {*self._watermarks.read_indexes(), *(row[0] for row in self._fetch_all("SELECT number FROM agents"))}
        for number in sorted(numbers):
            losses += self.accept_loss(number)
        self._watermarks.write_header(self._change_count)
        return losses

    @property
    def needs_maintenance(self) -> bool:
        return bool(self._eraser and self._eraser.pending)

    def can_read_promptly(self, *, is_writing: bool) -> bool:
        return True

    def check_connection(self) -> None:
        """Does nothing, since the database is in this process."""

    def run_maintenance(self) -> None:
        with self._lock:
            if self._eraser:
                self._eraser.erase_deleted_data()

    def close(self) -> None:
        with self._lock:
            if self._reader:
                self._reader.close()
            self._cleanup.close()
        self._eraser = None
        self._cached_values, self._found_values = {}, {}

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._create_storage_error(error) from error

    def _create_storage_error(self, cause: Exception) -> ReadOnly | StorageError:
        if not self._writable and getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_READONLY:
            return ReadOnly("this statement")
        return StorageError(f"the data directory {self._directory} cannot be used: {cause}")

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[None]:
        try:
            with self._lock, self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error as error:
            raise self._create_storage_error(error) from error

    def _fetch_all(self, query: str, *parameters: object) -> list[Any]:
        return self._run_query(query, parameters, sqlite3.Cursor.fetchall)

    def _run_query[T](self, query: str, parameters: Sequence[object], fetch: Callable[[sqlite3.Cursor], T]) -> T:
        connection = None
        try:
            return fetch((connection := self._acquire_connection()).execute(query, parameters))
        except sqlite3.Error as error:
            raise self._create_storage_error(error) from error
        finally:
            if connection is self._db:
                self._lock.release()

    def _execute_transaction(self, changes: list[Change]) -> None:
        if len(changes) == 1:
            # A single statement is its own transaction, and BEGIN and COMMIT would add 10% to a committed step.
            with self._lock:
                self._fetch_all(changes[0][0], *changes[0][1])
            return
        with self._open_transaction():
            for statement, parameters in combine_inserts(changes):
                self._db.execute(statement, parameters)

    def commit(self, writes: Sequence[Write]) -> None:
        with self._lock:
            super().commit(writes)
            self._advance_watermarks(writes)
            if any(write.has_only_blobs for write in writes):
                # The automatic checkpoint would copy several such writes at once, within some other agent's commit.
                with contextlib.suppress(sqlite3.Error):
                    self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def copy_agent(self, number: int, write: Write, staged: StagedCopy | None = None) -> None:
        with self._lock:
            super().copy_agent(number, write, staged)
            self._advance_watermarks([write])

    def _advance_watermarks(self, writes: Sequence[Write]) -> None:
        position = 0
        for write in writes:
            if write.row and write.number is not None:
                self._watermarks.write_index(write.number, write.row.last)
                position = write.number << INDEX_BITS | write.row.last
        if position:
            self._watermarks.write_header(self._change_count, position)

    def _commit_counted(self, changes: list[Change], *, erase: bool) -> None:
        """Commits `changes` that append to no oplog, and counts them so that their loss can be detected."""
        count = "UPDATE store_state SET change_count = ?, erasure_pending = erasure_pending OR ?"
        with self._lock:
            self._execute_transaction([*changes, (count, (self._change_count + 1, erase))])
            self._change_count += 1
            self._watermarks.write_header(self._change_count)
        if erase and self._eraser:
            self._eraser.pending = True

    def _change_catalog(self, statement: str, *parameters: object, erase: bool = False) -> None:
        try:
            self._commit_counted([(statement, parameters)], erase=erase)
        finally:
            # New dicts, so that a read which began before the commit cannot cache its result.
            self._cached_values, self._found_values = {}, {}

    def _remove_history(self, number: int, changes: list[Change], last_index: int) -> None:
        self._commit_counted(changes, erase=not last_index)
        self._watermarks.write_index(number, last_index)

    def _get_owner_id(self) -> str:
        return self.host_name

    def _list_owner_ids(self) -> set[str]:
        return {self.host_name}

    def _build_marking(self, number: int) -> list[Change]:
        # An orphan has no row in `agents` that would keep its number from being used again.
        reservation = "UPDATE sqlite_sequence SET seq = max(seq, ?) WHERE name = 'agents'", (number,)
        return [*super()._build_marking(number), reservation]

    def delete_agent(self, number: int) -> bool:
        try:
            if super().delete_agent(number):
                return True
        except StorageError as error:
            if not self._writable or not _is_disk_full(error):
                raise
            # Erasing the rows in one transaction would take as much space in the WAL as they have in the database.
            with self._lock, self._translate_errors(), self._free_space.use_reserve():
                self._orphan_agent(number)
                self._free_space.delete_orphaned_rows(number)
        self.run_maintenance()
        return False

    def delete_orphan_batch(self, number: int) -> bool:
        try:
            if super().delete_orphan_batch(number):
                return True
        except StorageError as error:
            if not _is_disk_full(error):
                raise
            with self._lock, self._translate_errors(), self._free_space.use_reserve():
                self._free_space.delete_orphaned_rows(number)
                self._remove_history(number, [], 0)
        self.run_maintenance()
        return False

    def set_value(self, kind: str, name: str, value: str | None) -> None:
        try:
            super().set_value(kind, name, value)
        except StorageError as error:
            # A deletion renews a seed first.
            if kind != "seed" or not _is_disk_full(error):
                raise
            with self._lock, self._translate_errors(), self._free_space.use_reserve():
                super().set_value(kind, name, value)

    def measure_size(self) -> int:
        with self._translate_errors():
            paths = [*self._directory.glob("perdure.db*"), *(self._directory / "content").glob("[!.]*")]
            return sum(path.stat().st_size for path in paths)

    def reclaim_space(self) -> bool:
        try:
            with self._lock, self._translate_errors():
                return self._free_space.reclaim_pages()
        except StorageError as error:
            if not _is_disk_full(error):
                raise
            with self._lock, self._translate_errors(), self._free_space.use_reserve():
                return self._free_space.reclaim_pages()

    def get_acknowledged_index(self, number: int) -> int:
        with self._translate_errors():
            return self._watermarks.read_index(number)

    def _select_truncated(self, numbers: list[int]) -> set[int]:
        return {number for number in numbers if self.get_acknowledged_index(number) > self.last_index(number)}

    def get_value(self, kind: str, name: str) -> str | None:
        # A missing value is not cached, since a caller can choose its name.
        found_values = self._found_values
        if (value := found_values.get((kind, name))) is not None:
            return value
        if (value := super().get_value(kind, name)) is not None and self._writable:
            found_values[kind, name] = value
        return value

    def list_values(self, kind: str) -> dict[str, str]:
        cached_values = self._cached_values
        if not self._writable or kind not in cached_values:
            cached_values[kind] = super().list_values(kind)
        return dict(cached_values[kind])

    def _new_number(self) -> int:
        # AUTOINCREMENT records the highest agent number ever used, and only this process writes.
        last = self._last_number or self._fetch_one("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")[0]
        self._last_number = last + 1
        return self._last_number

    def _fetch_page(self, query: str, *parameters: object) -> list[Row]:
        return self._run_query(query, parameters, _read_page)

    async def wait_for_replicas(self, copies: int) -> int:
        return min(copies, 1)

    def put_content(self, digest: str, data: bytes | memoryview) -> None:
        if not self._writable:
            raise ReadOnly("put_content")
        with self._translate_errors():
            write_atomically(self._directory / "content" / digest, data, sync=True, mode=0o600)

    def read_content(self, digest: str) -> bytes | None:
        path = self._directory / "content" / digest
        with self._translate_errors():
            return path.read_bytes() if path.exists() else None

    def has_content(self, digest: str) -> bool:
        return (self._directory / "content" / digest).exists()

    def delete_content(self, digest: str) -> None:
        with self._translate_errors():
            (self._directory / "content" / digest).unlink(missing_ok=True)

    def dump(self, table: str) -> Iterator[tuple[Any, ...]]:
        """Yields every row of a table, or of `content` or `acknowledged` as if they were tables."""
        with self._translate_errors():
            if table == "content":
                # A name that begins with a dot is an unfinished atomic write.
                yield from ((path.name, path.read_bytes()) for path in (self._directory / table).glob("[!.]*"))
            elif table == "acknowledged":
                numbers = {row[0] for row in self._db.execute("SELECT number FROM agents")}
                yield from (row for row in self._watermarks.read_indexes().items() if row[0] in numbers)
            else:
                yield from self._db.execute(f"SELECT * FROM {table}")


def _read_page(cursor: sqlite3.Cursor) -> list[Row]:
    rows, size = [], 0
    with contextlib.closing(cursor):
        for row in cursor:
            rows.append(Row(*row))
            if (size := size + len(row[2])) > PAGE_BYTES:
                break
    return rows


def _is_disk_full(error: StorageError) -> bool:
    return getattr(error.__cause__, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
