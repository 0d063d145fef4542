"""`perdure accept-loss`."""

import contextlib
from pathlib import Path
from typing import Any

import click

from ..errors import InvalidRequest
from .context import Context, extract_settings, host_command, report_errors, store_options
from .terminal import Terminal


@host_command(writes=True)
async def _accept_agent_loss(context: Context, agent_id: str) -> None:
    _report_losses(context.terminal, await context.admin.accept_loss(agent_id))


def _accept_directory_loss(terminal: Terminal, options: dict[str, Any]) -> None:
    import asyncio

    from ..settings import load_settings
    from ..storage.sqlite import SqliteStore

    settings = load_settings(**extract_settings(options))
    if settings.database or settings.url:
        raise InvalidRequest("with --database or --url, give the ID of the agent whose loss you accept")
    if not Path(settings.data).is_dir():
        raise InvalidRequest(f"there is no data directory {settings.data}; name it with --data")
    open_coroutine = SqliteStore.open(
        Path(settings.data),
        writable=True,
        wait_seconds=settings.lock_seconds,
        report_progress=terminal.show_progress,
        allow_loss=True,
    )
    with contextlib.closing(asyncio.run(open_coroutine)) as store:
        _report_losses(terminal, store.accept_all_losses())


def _report_losses(terminal: Terminal, losses: list[str]) -> None:
    terminal.print_result("\n".join(f"Accepted: {loss}" for loss in losses) or "No acknowledged commit is missing")


@click.command()
@click.argument("agent_id", metavar="[ID]", required=False)
@store_options
@click.option("--url", metavar="URL", help="The server to use. Its admin token is read from PERDURE_TOKEN.")
def accept_loss(agent_id: str | None, **options: Any) -> None:
    """Let agents run again although acknowledged commits are missing: the agent ID, or all in a data directory."""
    if agent_id is not None:
        _accept_agent_loss(agent_id=agent_id, **options)
        return
    terminal = Terminal()
    with report_errors(terminal):
        _accept_directory_loss(terminal, options)
