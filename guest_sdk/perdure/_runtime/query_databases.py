"""Lets SQLite sort large results in a query, which cannot create the temporary files that it would use."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator

from perdure.snapshots.connections import fetch_rows

_MEMORY_STORE = 2
_is_query_running = False


def prepare_new_connection(connection: sqlite3.Connection) -> None:
    if _is_query_running:
        fetch_rows(connection, f"PRAGMA temp_store = {_MEMORY_STORE}")


@contextlib.contextmanager
def keep_temporary_data_in_memory(values: Iterable[object]) -> Iterator[None]:
    """Within the block, this applies to the connections among `values`, and to new ones."""
    global _is_query_running
    with contextlib.ExitStack() as stack:
        for connection in [value for value in values if isinstance(value, sqlite3.Connection)]:
            # The connection may be closed, or have an authorizer.
            with contextlib.suppress(sqlite3.Error):
                setting = fetch_rows(connection, "PRAGMA temp_store")[0][0]
                _set_temporary_store(connection, _MEMORY_STORE)
                stack.callback(_set_temporary_store, connection, setting)
        _is_query_running = True
        try:
            yield
        finally:
            _is_query_running = False


def _set_temporary_store(connection: sqlite3.Connection, setting: int) -> None:
    with contextlib.suppress(sqlite3.Error):
        # The pragma would drop the temporary tables.
        if all(row[1] != "temp" for row in fetch_rows(connection, "PRAGMA database_list")):
            fetch_rows(connection, f"PRAGMA temp_store = {setting}")
