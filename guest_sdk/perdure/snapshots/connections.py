"""Reads the settings of a SQLite connection, and applies them to another."""

import contextlib
import pkgutil
import sqlite3
from typing import Any

from perdure.errors import SnapshotError

_PRAGMAS = (
    "analysis_limit",
    "automatic_index",
    "busy_timeout",
    "cache_size",
    "cell_size_check",
    "foreign_keys",
    "ignore_check_constraints",
    "legacy_alter_table",
    "locking_mode",
    "journal_mode",
    "max_page_count",
    "recursive_triggers",
    "reverse_unordered_selects",
    "secure_delete",
    "synchronous",
    "temp_store",
    "trusted_schema",
    "query_only",
)


def fetch_rows(connection: sqlite3.Connection, sql: str) -> list[Any]:
    """Run `sql` and return tuples, ignoring the connection's row and text factories."""
    text_factory, connection.text_factory = connection.text_factory, str
    try:
        return sqlite3.Cursor(connection).execute(sql).fetchall()
    finally:
        connection.text_factory = text_factory


def get_database_path(connection: sqlite3.Connection) -> str | None:
    """Return the database's file path, or None for an in-memory or temporary database."""
    path: str = fetch_rows(connection, "PRAGMA database_list")[0][2]
    return path if "/" in path else None


def describe_database(connection: sqlite3.Connection) -> str:
    """Return a summary with the database's path and each table's row count."""
    try:
        tables = [name for (name,) in fetch_rows(connection, "SELECT name FROM sqlite_master WHERE type = 'table'")]
        sizes = [f"{name}: {_count_rows(connection, name)} rows" for name in sorted(tables)]
        return f"<database {get_database_path(connection) or 'in memory'}; {', '.join(sizes) or 'no tables'}>"
    except sqlite3.Error as error:
        return f"<database: {error}>"


def _count_rows(connection: sqlite3.Connection, table: str) -> int:
    quoted = table.replace('"', '""')
    return int(fetch_rows(connection, f'SELECT count(*) FROM "{quoted}"')[0][0])


def list_callbacks(connection: sqlite3.Connection) -> set[str]:
    """Return the names of the functions, aggregates and collations that Python code has registered."""
    with contextlib.closing(sqlite3.connect(":memory:")) as new_connection:
        return _list_routines(connection) - _list_routines(new_connection)


def _list_routines(connection: sqlite3.Connection) -> set[str]:
    functions = {row[0] for row in fetch_rows(connection, "PRAGMA function_list") if not row[1]}
    return functions | {row[1] for row in fetch_rows(connection, "PRAGMA collation_list")}


def _detect_types(connection: sqlite3.Connection) -> int:
    """Return the connection's `detect_types`. It has no getter, so this observes which converters a query calls."""
    before = dict(sqlite3.converters)
    sqlite3.converters.update(INT=lambda _: sqlite3.PARSE_DECLTYPES, PROBE=lambda _: sqlite3.PARSE_COLNAMES)
    try:
        probe = 'SELECT rootpage, 0 AS "x [probe]" FROM sqlite_master WHERE 0 UNION ALL SELECT 0, 0'
        return int(sum(fetch_rows(connection, probe)[0]))
    finally:
        sqlite3.converters.clear()
        sqlite3.converters.update(before)


def _get_factory_name(factory: Any, setting: str) -> str | None:
    if factory is None:
        return None
    name = f"{getattr(factory, '__module__', None)}:{getattr(factory, '__qualname__', None)}"
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if pkgutil.resolve_name(name) is factory:
            return name
    raise SnapshotError(f"its {setting} cannot be found by name; use a module-level function or class")


def read_settings(connection: sqlite3.Connection) -> dict[str, Any]:
    pragmas = {name: rows[0][0] for name in _PRAGMAS if (rows := fetch_rows(connection, f"PRAGMA {name}"))}
    ignores_case, last_rowid = fetch_rows(connection, "SELECT 'a' LIKE 'A', last_insert_rowid()")[0]
    if not ignores_case:
        pragmas["case_sensitive_like"] = 1
    return {
        "detect_types": _detect_types(connection),
        "isolation_level": connection.isolation_level,
        "autocommit": connection.autocommit is True,
        "row_factory": _get_factory_name(connection.row_factory, "row_factory"),
        "text_factory": _get_factory_name(connection.text_factory, "text_factory"),
        "pragmas": pragmas,
        "last_rowid": last_rowid,
        # The pragma above redefines `like`, which is not a callback.
        "callbacks": sorted(list_callbacks(connection) - (set() if ignores_case else {"like"})),
    }


def apply_settings(connection: sqlite3.Connection, settings: dict[str, Any]) -> None:
    connection.isolation_level = None
    if settings["last_rowid"]:
        # Only an insert sets it, and this one leaves no trace in the database.
        connection.executescript(
            "ATTACH ':memory:' AS scratch; CREATE TABLE scratch.t (x);"
            f"INSERT INTO scratch.t (rowid) VALUES ({settings['last_rowid']:d}); DETACH scratch"
        )
    for name, value in settings["pragmas"].items():
        fetch_rows(connection, f"PRAGMA {name} = {value}")
    connection.isolation_level = settings["isolation_level"]
    if settings["autocommit"]:
        connection.autocommit = True
    for setting in ("row_factory", "text_factory"):
        setattr(connection, setting, settings[setting] and pkgutil.resolve_name(settings[setting]))
