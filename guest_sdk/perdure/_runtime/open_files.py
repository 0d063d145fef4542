"""Detaches the files that top-level code has left open from their descriptors.

A descriptor does not survive the build. In an instance its number would refer to whichever file is opened next.
"""

import gc
import io
import sqlite3
from pathlib import Path
from typing import cast

from perdure.snapshots.connections import fetch_rows

_LAST_STANDARD_STREAM = 2


def detach_open_files() -> None:
    """Move each database and buffered file that is being read into memory, and close any other file."""
    values = gc.get_objects()
    for value in values:
        if issubclass(type(value), sqlite3.Connection):
            _load_databases(value)
        elif type(value) is io.BufferedReader and _has_descriptor(value.raw):
            _load_file(value)
    for value in filter(_has_descriptor, values):
        value.close()


def _has_descriptor(value: object) -> bool:
    return type(value) is io.FileIO and not value.closed and value.fileno() > _LAST_STANDARD_STREAM


def _load_file(file: io.BufferedReader) -> None:
    position = file.tell()
    file.seek(0)
    copy = io.BytesIO(file.read())
    copy.name = file.name
    copy.seek(position)
    # A text wrapper still asks the raw file whether it is closed, so that becomes a second handle of stdin.
    io.FileIO.__init__(cast(io.FileIO, file.raw), 0, closefd=False)
    # In place, since the app or a text wrapper references it.
    io.BufferedReader.__init__(file, copy)


def _load_databases(connection: sqlite3.Connection) -> None:
    try:
        schemas = fetch_rows(connection, "PRAGMA database_list")
    except sqlite3.ProgrammingError:
        return  # It is closed.
    for _, name, path in schemas:
        if "/" in path:
            connection.deserialize(Path(path).read_bytes(), name=name)
            if name == "main":
                # Like the bundled file, the copy is read-only.
                fetch_rows(connection, "PRAGMA query_only = ON")
