"""Shared by all commands: common options, connecting to a host or server, and exit statuses."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ..errors import InvalidRequest, InvocationError, PerdureError
from .terminal import Terminal

if TYPE_CHECKING:
    from ..api.host import Host
    from ..api.operations import Operations
    from ..client.remote import Remote
    from ..settings import Settings

_CHAIN_SEPARATOR = re.compile(r"\n\n(?:The above exception was the direct|During handling of the above) .*:\n\n")
_VARIABLE_NAME = re.compile(r"\b[A-Z][A-Z0-9]*_[A-Z0-9_]+\b")
_MAX_READABLE_LINES = 24
_STORE_OPTIONS = (
    click.option("--data", metavar="DIR", help="The data directory.  [default: .perdure]"),
    click.option("--database", metavar="URL", help="A PostgreSQL database, instead of the data directory."),
    click.option("--allow-net", metavar="HOST[:PORT]", multiple=True, help="Let agents reach a non-public address."),
    click.option("--allow-activities", is_flag=True, help="Run the activities of components and remote deployments."),
    click.option("--no-file-snapshots", is_flag=True, help="Exclude agents' files from snapshots."),
)
_url_option = click.option(
    "--url", metavar="URL", help="The server to use. Its admin token is read from PERDURE_TOKEN."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_SERVER_POLL_SECONDS = 0.2


class Context(NamedTuple):
    admin: Operations
    terminal: Terminal
    settings: Settings
    #: None if the command goes through a server.
    host: Host | None

    @property
    def cache_dir(self) -> Path:
        return self.settings.cache_dir


def parse_pairs(option: str, pairs: Sequence[str]) -> dict[str, str]:
    if invalid := [pair for pair in pairs if "=" not in pair]:
        raise InvalidRequest(f"{option} takes NAME=VALUE, not {invalid[0]!r}")
    return dict(pair.split("=", 1) for pair in pairs)


@contextlib.contextmanager
def report_errors(terminal: Terminal) -> Iterator[None]:
    try:
        yield
    except PerdureError as error:
        traceback = _append_first_cause(error.traceback.rstrip()) if isinstance(error, InvocationError) else ""
        terminal.print_note(traceback or f"error: {error}")
        if traceback and (names := [name for name in _VARIABLE_NAME.findall(str(error)) if name in os.environ]):
            terminal.print_note(
                f"Agents do not see this shell's {names[0]}. "
                "Give them a variable with --env, or a credential with `perdure secret set` and secret(name)"
            )
        raise SystemExit(2 if isinstance(error, InvalidRequest) else 1) from None
    except KeyboardInterrupt:
        if terminal.interrupt_message:
            terminal.print_note(terminal.interrupt_message)
        raise SystemExit(130) from None
    finally:
        terminal.end_progress()


def _append_first_cause(traceback: str) -> str:
    """Repeats the first exception of a long chain, which a library's own error, such as a connection error, hides."""
    first, *others = _CHAIN_SEPARATOR.split(traceback)
    if not others or traceback.count("\n") < _MAX_READABLE_LINES:
        return traceback
    lines = (line for line in first.splitlines() if line[:1].strip() and not line.startswith("Traceback ("))
    return f"{traceback}\n\nThe first cause was {next(lines, 'unknown')}"


def store_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_STORE_OPTIONS):
        command = option(command)
    return command


def extract_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that `options` sets. A store named by an option overrides the environment's."""
    settings = {name: value for name, value in options.items() if value is not False and value not in (None, ())}
    if settings.pop("no_file_snapshots", False):
        settings["file_snapshots"] = False
    if "database" in settings and ("data" in settings or "url" in settings):
        raise click.UsageError("--database cannot be combined with --data or --url")
    if "data" in settings or "database" in settings:
        settings = {"database": "", "url": ""} | settings
    return settings


def host_command(
    *, writes: bool | Callable[[dict[str, Any]], bool], creates_data: bool = False
) -> Callable[[Callable[..., Awaitable[int | None]]], Callable[..., None]]:
    """Adds the host options to an async command and passes it a Context. It may return an exit status.

    Without `creates_data`, a missing data directory is an error.
    """

    def decorate_command(body: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
        @functools.wraps(body)
        def run_command(**options: Any) -> None:
            import asyncio

            _enable_lazy_imports()
            names = "data", "database", "url", "allow_net", "allow_activities", "no_file_snapshots"
            settings = extract_settings({name: options.pop(name) for name in names})
            terminal = Terminal()
            is_writing = writes(options) if callable(writes) else writes
            with report_errors(terminal):
                # A read-only host reports that the directory is missing.
                is_writing = is_writing and (creates_data or not _is_data_missing(settings))
                raise SystemExit(
                    asyncio.run(_run_command(functools.partial(body, **options), terminal, settings, is_writing))
                )

        return store_options(_url_option(run_command))

    return decorate_command


def _enable_lazy_imports() -> None:
    """Lets a command load only the part of the host that it uses. Call it after importing asyncio.

    The filter also turns off the `lazy import` statements of any module that is loaded later.
    """
    if sys.version_info >= (3, 15):
        sys.set_lazy_imports_filter(lambda importer, name, fromlist: str(importer).startswith("perdure_host."))
        sys.set_lazy_imports("all")


def _is_data_missing(options: dict[str, Any]) -> bool:
    from ..settings import load_settings

    settings = load_settings(**options)
    return not (settings.database or os.path.exists(settings.data))


async def _run_command(
    body: Callable[[Context], Awaitable[int | None]], terminal: Terminal, settings: dict[str, Any], writes: bool
) -> int | None:
    from ..api.host import Host

    host = Host(
        resume=False,
        read_only=not writes,
        on_progress=terminal.show_progress,
        on_output=terminal.print_guest_output,
        **settings,
    )
    async with contextlib.AsyncExitStack() as stack:
        if server := await _find_server_or_open_host(host, stack):
            stack.push_async_callback(server.close)
            terminal.interrupt_message = "Interrupted. The server continues the calls that it has accepted."
            if settings.keys() & {"allow_net", "allow_activities", "file_snapshots"}:
                terminal.print_note(
                    f"The server at {server.url} runs the agents, with the options that it was started with"
                )
            return await body(Context(server.admin, terminal, host.settings, None))
        try:
            with report_errors(terminal):
                status = await body(Context(host.admin, terminal, host.settings, host))
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else 1
        await host.runtime.wait_until_idle()
        for agent_id in host.runtime.list_unfinished_agents():
            terminal.print_note(
                f"{agent_id} still has work pending; it resumes under `perdure serve` or at its next call"
            )
        return status


async def _find_server_or_open_host(host: Host, stack: contextlib.AsyncExitStack) -> Remote | None:
    """Returns the server that holds the data directory, or opens `host` and returns None.

    A server may acquire the directory while `host` waits for its lock, so this keeps checking for one.
    """
    import asyncio

    from ..client.discovery import find_server

    if server := await find_server(host.settings):
        return server
    open_task = asyncio.create_task(stack.enter_async_context(host))
    try:
        while not (await asyncio.wait([open_task], timeout=_SERVER_POLL_SECONDS))[0]:
            if server := await find_server(host.settings):
                return server
        open_task.result()
        return None
    finally:
        open_task.cancel()
