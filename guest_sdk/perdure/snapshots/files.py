"""Detects buffered writes that have not reached the host, which a file snapshot would miss."""

import gc
import io
import sqlite3
from typing import Any, NoReturn

from perdure.errors import SnapshotError
from perdure.snapshots.connections import get_database_path

_BUFFERED_TYPES = frozenset({io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, sqlite3.Connection})
_NEWLINES = ("", "\n", "\r", "\r\n")
_LAST_STANDARD_STREAM = 2


class _Unflushed(Exception):
    pass


def reject_unflushed_files() -> None:
    # Objects from the build are frozen and not listed, so this is cheap for a small agent.
    for found in [candidate for candidate in gc.get_objects() if type(candidate) in _BUFFERED_TYPES]:
        try:
            if isinstance(found, sqlite3.Connection):
                name = found.in_transaction and get_database_path(found)
                reason = "has an open transaction; commit or roll back"
            else:
                name = _has_unflushed_data(found) and repr(found.name)
                reason = "has unflushed data; flush or close it"
        except ValueError, sqlite3.ProgrammingError:
            continue  # It is closed or detached.
        if name:
            raise SnapshotError(f"the file {name} {reason} before the method returns")


def _has_unflushed_data(file: Any) -> bool:
    raw = getattr(getattr(file, "buffer", file), "raw", None)
    if not isinstance(raw, io.FileIO) or raw.fileno() <= _LAST_STANDARD_STREAM or not raw.writable():
        return False
    if isinstance(file, io.TextIOWrapper):
        # Pending text has no accessor, and a flush that fails can drop it. `gc.get_referents` exposes it.
        settings = (file.encoding, file.errors)
        for referent in gc.get_referents(file):
            is_setting = any(referent is setting for setting in settings) or referent in _NEWLINES
            if isinstance(referent, str | bytes | list) and not is_setting:
                return True

    def reject_write(data: object) -> NoReturn:
        raise _Unflushed

    # A buffer keeps what it could not write, so this flush changes nothing.
    vars(raw)["write"] = reject_write
    try:
        file.flush()
    except _Unflushed:
        return True
    finally:
        del vars(raw)["write"]
    return False
