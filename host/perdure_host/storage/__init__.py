"""The stores of oplogs, blobs and revisions."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

from ..errors import InvalidRequest
from ..settings import Settings
from .store import Store


async def open_store(settings: Settings, *, writable: bool, report_progress: Callable[[str], None]) -> Store:
    """Opens the database if the settings name one, or else the data directory. Only the driver in use is imported."""
    if settings.database:
        require_driver()
        from .postgres.store import PostgresStore

        return PostgresStore.open(settings, writable=writable)
    from .sqlite import SqliteStore

    return await SqliteStore.open(
        Path(settings.data), writable=writable, wait_seconds=settings.lock_seconds, report_progress=report_progress
    )


def require_driver() -> None:
    if importlib.util.find_spec("psycopg") is None:
        raise InvalidRequest('--database needs the PostgreSQL driver; install Perdure with its extra, "[postgres]"')
