"""What outlasts a host that is crashed and started again in this process."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from perdure_host.revisions import programs

_cached_results: dict[object, Any] = {}


def _cache_results(function: Callable[..., Any]) -> Callable[..., Any]:
    def call_once(*arguments: Any) -> Any:
        if _cached_results.get(arguments) is None:
            _cached_results[arguments] = function(*arguments)
        return _cached_results[arguments]

    return call_once


@contextlib.contextmanager
def cache_compiled_code() -> Iterator[None]:
    """Checking and linking a component takes most of a restart, and holds no state of any agent."""
    with mock.patch.object(programs, "open_cached_program", _cache_results(programs.open_cached_program)):
        try:
            yield
        finally:
            _cached_results.clear()


@contextlib.contextmanager
def preserve_wal(data: Path) -> Iterator[None]:
    """SQLite's last connection tidies up the write-ahead log, which a host that crashes could not do."""
    with contextlib.ExitStack() as stack:
        if (path := data / "perdure.db").exists():
            stack.enter_context(contextlib.closing(sqlite3.connect(path))).execute("PRAGMA user_version").fetchall()
        yield
