"""`perdure migrate`."""

import contextlib
from pathlib import Path

import click

from .context import report_errors
from .terminal import Terminal


@click.command()
@click.option("--data", metavar="DIR", help="The data directory to copy.  [default: .perdure]")
@click.option("--database", metavar="URL", help="The destination PostgreSQL database. It must have no agents.")
def migrate(data: str | None, database: str | None) -> None:
    """Copy a data directory into a database atomically. Hosts reject the directory afterwards."""
    import asyncio

    from ..errors import InvalidRequest
    from ..settings import load_settings
    from ..storage import require_driver
    from ..storage.sqlite import SqliteStore

    terminal = Terminal()
    with report_errors(terminal):
        settings = load_settings(data=data, database=database)
        if not settings.database:
            raise InvalidRequest("set the destination with --database")
        require_driver()
        from ..storage.postgres import migration

        def open_source(*, writable: bool) -> SqliteStore:
            open_coroutine = SqliteStore.open(
                Path(settings.data),
                writable=writable,
                wait_seconds=settings.lock_seconds,
                report_progress=terminal.show_progress,
                migrating_to=migration.describe_destination(settings),
            )
            return asyncio.run(open_coroutine)

        # The read-only open fails if the directory is missing. The writable one locks out hosts, whose writes would be
        # lost.
        open_source(writable=False).close()
        with contextlib.closing(open_source(writable=True)) as source:
            counts = migration.migrate_store(source, settings, terminal.show_progress)
        terminal.print_result(f"Copied {settings.data}: agents {counts['agents']:,}, revisions {counts['revisions']:,}")
