"""Copies a data directory into an empty database, in one transaction."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from ...disk import write_atomically
from ...errors import Conflict, Damaged, StorageError
from ...settings import Settings
from ..sqlite import MIGRATED_FILE_NAME, SqliteStore
from .connection import ReconnectingConnection
from .schema import COLUMN_TYPES, prepare_schema

_TABLE_SECONDS = 24 * 3600


def describe_destination(settings: Settings) -> str:
    """Names the schema that `settings` select, without any credential."""
    with contextlib.closing(ReconnectingConnection(settings, "perdure migrate")) as link:
        return f"the schema {settings.database_schema} of {link.display_name}"


def migrate_store(source: SqliteStore, settings: Settings, report_progress: Callable[[str], None]) -> dict[str, int]:
    """Returns how many rows each table got."""
    with contextlib.closing(ReconnectingConnection(settings, "perdure migrate")) as link:
        prepare_schema(link, settings, writable=True)
        with link.open_transaction(_TABLE_SECONDS):
            link.fetch_rows(f"LOCK {', '.join(COLUMN_TYPES)} IN EXCLUSIVE MODE")
            if used := [table for table in COLUMN_TYPES if link.fetch_rows(f"SELECT FROM {table} LIMIT 1")]:
                raise Conflict(f"{link.display_name} already holds data (in {used[0]}); migrate into an empty one")
            counts = {table: _copy(source, link, table, report_progress) for table in COLUMN_TYPES}
            last_orphan = max(source.list_orphans(), default=None)
            link.fetch_rows("SELECT setval('agent_numbers', greatest(max(number), ?::int8)) FROM agents", [last_orphan])
            # Before the commit, so that no crash leaves both copies usable.
            marker = Path(settings.data, MIGRATED_FILE_NAME)
            try:
                write_atomically(marker, describe_destination(settings).encode(), sync=True)
            except OSError as error:
                raise StorageError(f"cannot write {marker}: {error.strerror}") from None
        return counts


def _copy(source: SqliteStore, link: ReconnectingConnection, table: str, report_progress: Callable[[str], None]) -> int:
    report_progress(f"Copying {table}")
    with link.open_cursor(_TABLE_SECONDS) as cursor:
        with cursor.copy(f"COPY {table} FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(COLUMN_TYPES[table].split())
            for row in source.dump(table):
                try:
                    copy.write_row(row)
                except TypeError:
                    raise Damaged(
                        f"the row {row[0]!r} of {table} is damaged; restore the directory from a backup"
                    ) from None
        return cursor.rowcount
