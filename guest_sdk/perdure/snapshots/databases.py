"""Managed SQLite fields.

An in-memory or temporary database is saved as an image. A file-backed one is only listed, because the
host's file snapshot holds its content. Each open database is in exactly one of the two lists.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

from perdure.codec import DroppedField
from perdure.definitions.definition import Definition
from perdure.definitions.fields import UNSET, Field, FieldKind
from perdure.errors import SnapshotError
from perdure.snapshots.connections import apply_settings, fetch_rows, get_database_path, list_callbacks, read_settings
from perdure.snapshots.parts import create_schema_error
from perdure.snapshots.payload import Contents

Settings = dict[str, dict[str, Any]]


@contextlib.contextmanager
def _report_field_errors(name: str, verb: str) -> Iterator[None]:
    try:
        yield
    except (SnapshotError, sqlite3.Error) as error:
        raise SnapshotError(f"database field {name!r} cannot be {verb}: {error}") from None


def reject_cursors(definition: Definition, instance: object) -> None:
    for name, value in definition.get_persistent_attributes(instance).items():
        if isinstance(value, sqlite3.Cursor):
            raise SnapshotError(f"field {name!r} holds a cursor, which cannot be saved; use a local variable")


def save_databases(definition: Definition, instance: object, contents: Contents, seen: dict[int, str]) -> Settings:
    """Add the agent's databases to `contents`, and return their connections' settings."""
    settings = {}
    for field in definition.list_fields(FieldKind.DATABASE):
        name, connection = field.name, field.get(instance)
        if connection is None and (field.optional or field.default):
            continue
        with _report_field_errors(name, "saved"):
            _check_connection(connection)
            if (holder := seen.setdefault(id(connection), name)) != name:
                raise SnapshotError(f"{holder} holds the same connection; keep it in one place")
            if (path := get_database_path(connection)) and not os.path.isfile(path):
                raise SnapshotError(f"its file {path} no longer exists")
            settings[name] = read_settings(connection)
            if settings[name]["callbacks"] and not hasattr(definition.cls, "on_restore"):
                names = ", ".join(settings[name]["callbacks"])
                raise SnapshotError(f"{names} would be lost; define on_restore, and register them again there")
            if path:
                contents.file_databases[name] = path
            else:
                has_pages = fetch_rows(connection, "PRAGMA page_count")[0][0] > 0
                contents.images[name] = connection.serialize() if has_pages else b""
    return settings


def _check_connection(connection: Any) -> None:
    if connection is UNSET:
        raise SnapshotError("it has no value; open it in __init__")
    if type(connection) is not sqlite3.Connection:
        raise SnapshotError(f"it holds a {type(connection).__name__}, not a plain sqlite3.Connection")
    if connection.in_transaction:
        raise SnapshotError("a transaction is open; commit or roll back before the method returns")
    for _, schema, _ in fetch_rows(connection, "PRAGMA database_list")[1:]:
        if schema != "temp":
            raise SnapshotError(f"the schema {schema!r} is attached; detach it before the method returns")
        if temporary := fetch_rows(connection, "SELECT name FROM temp.sqlite_master"):
            raise SnapshotError(f"{temporary[0][0]!r} is temporary; drop it before the method returns")


def check_inventory(definition: Definition, contents: Contents, settings: Settings, *, strict: bool) -> None:
    """Check the saved databases against the fields, before any app code runs. A removed field is ignored unless
    `strict`.
    """
    listed = contents.images.keys() | contents.file_databases.keys()
    for field in definition.list_fields(FieldKind.DATABASE):
        name = field.name
        if name not in listed and (name in settings or not (field.optional or field.default)):
            raise create_schema_error(f"{name}: the database is missing; a new one needs `| None = None`")
        path = contents.file_databases.get(name)
        if path is not None and not os.path.isfile(path):
            raise SnapshotError(f"database field {name!r} cannot be loaded: its file {path} does not exist")
    if strict and (dropped := listed - {field.name for field in definition.list_fields(FieldKind.DATABASE)}):
        error = DroppedField(definition.name, min(dropped))
        raise create_schema_error(str(error)) from error


def restore_databases(definition: Definition, instance: object, contents: Contents, settings: Settings) -> None:
    for field in definition.list_fields(FieldKind.DATABASE):
        if field.name in contents.images or field.name in contents.file_databases:
            with _report_field_errors(field.name, "loaded"):
                field.set(instance, _reopen_connection(field, instance, contents, settings.get(field.name)))
        elif field.get(instance) is UNSET:
            field.set(instance, None)


def _reopen_connection(
    field: Field, instance: object, contents: Contents, settings: dict[str, Any] | None
) -> sqlite3.Connection:
    path = contents.file_databases.get(field.name)
    # A connection that the loader opened is kept, since other objects that it created may refer to it.
    connection: sqlite3.Connection = field.get(instance)
    if not isinstance(connection, sqlite3.Connection):
        connection = sqlite3.connect(path or ":memory:", detect_types=settings["detect_types"] if settings else 0)
    elif get_database_path(connection) != path:
        raise SnapshotError(f"the loader opened another database than the saved one, {path or ':memory:'}")
    if image := contents.images.pop(field.name, b""):
        # A deserialized database has a size cap and another journal, so it is copied into an ordinary one.
        with contextlib.closing(sqlite3.connect(":memory:")) as source:
            source.deserialize(image)
            del image
            source.backup(connection)
    if settings:
        apply_settings(connection, settings)
    return connection


def check_callbacks(definition: Definition, instance: object, settings: Settings) -> None:
    """Check that `on_restore` has registered the saved functions and collations again."""
    for field in definition.list_fields(FieldKind.DATABASE):
        expected = set(settings.get(field.name, {}).get("callbacks", ()))
        with _report_field_errors(field.name, "loaded"):
            if expected and (missing := expected - list_callbacks(field.get(instance))):
                raise SnapshotError(f"on_restore did not register {', '.join(sorted(missing))} again")
