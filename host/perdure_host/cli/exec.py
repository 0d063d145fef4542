"""`perdure exec`.

Each unfinished command has its own store under the data directory. So commands can run concurrently with a server and
with each other, as the two ends of a pipe must, and a finished command leaves no files.
"""

import contextlib
import fcntl
import math
import os
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import Conflict, InvalidComponent, InvalidRequest, StorageError, Trap
from .context import parse_pairs, report_errors
from .terminal import Terminal

if TYPE_CHECKING:
    from ..agents.commands import Command
    from ..settings import Settings

_TRAP_EXIT_STATUS = 128 + signal.SIGABRT


@click.command()
@click.argument("file", metavar="FILE.wasm", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", metavar="[-- ARGS]", nargs=-1)
@click.option("--env", metavar="K=V", multiple=True, help="An environment variable for the command.")
@click.option("--files", metavar="SRC:DEST[:rw]", multiple=True, help="A file or directory that it starts with.")
@click.option("--fresh", is_flag=True, help="Discard an unfinished run of this command, and start again.")
@click.option("--data", metavar="DIR", help="The data directory.  [default: .perdure]")
@click.option("--allow-net", metavar="HOST[:PORT]", multiple=True, help="Let it reach a non-public address.")
def execute(
    file: Path,
    arguments: Sequence[str],
    env: Sequence[str],
    files: Sequence[str],
    fresh: bool,
    data: str | None,
    allow_net: Sequence[str],
) -> None:
    """Run a wasi:cli command. If it is killed, the same command resumes it."""
    import asyncio

    from ..settings import load_settings

    # Termination is safe at any point, and also ends a blocked write to a full pipe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    terminal = Terminal()
    with report_errors(terminal):
        # The CPU limit exists to stop unattended agents that loop forever. A command is attended.
        settings = load_settings(data=data, allow_net=allow_net or None, max_cpu_seconds=math.inf)
        command = _load_command(file, arguments, env, files)
        with _lock_directory(Path(settings.data, "commands", command.key)) as directory:
            if fresh:
                shutil.rmtree(directory / "store", ignore_errors=True)
            try:
                outcome = asyncio.run(_run_in_directory(settings, directory, command, terminal))
            except InvalidComponent as error:
                shutil.rmtree(directory)
                raise InvalidRequest(f"cannot run {file}: {error}") from None
            shutil.rmtree(directory)
        if isinstance(outcome, Trap):
            terminal.print_note(f"error: {file} trapped: {outcome}")
        raise SystemExit(_TRAP_EXIT_STATUS if isinstance(outcome, Trap) else outcome)


def _load_command(file: Path, arguments: Sequence[str], env: Sequence[str], files: Sequence[str]) -> Command:
    from ..agents.commands import Command
    from ..api.deployment import read_initial_files

    try:
        return Command(file.read_bytes(), [file.name, *arguments], parse_pairs("--env", env), read_initial_files(files))
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"WASI takes only UTF-8 text, which {error.object!r} is not") from None


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[Path]:
    """Locks `directory` itself. The store's lock is not enough, since it is deleted with the store."""
    with contextlib.ExitStack() as stack:
        try:
            directory.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(descriptor), directory.stat()):
                raise BlockingIOError
        except BlockingIOError:
            raise Conflict("the same command is running; wait for it, or set another directory with --data") from None
        except OSError as error:
            raise StorageError(f"the data directory cannot be used: {error}") from None
        yield directory


async def _run_in_directory(settings: Settings, directory: Path, command: Command, terminal: Terminal) -> int | Trap:
    from ..agents.commands import run_command
    from ..agents.runtime import Runtime
    from ..clock import Clock
    from ..storage.sqlite import SqliteStore
    from .console import Console

    def report_progress(text: str) -> None:
        # If stderr is redirected, it gets only the command's own output.
        if sys.stderr and sys.stderr.isatty():
            terminal.print_note(f"{text}...")

    if (directory / "store").exists():
        report_progress("Continuing the unfinished run of this command")
    async with contextlib.AsyncExitStack() as stack:
        store = await SqliteStore.open(
            directory / "store", writable=True, wait_seconds=settings.lock_seconds, report_progress=report_progress
        )
        stack.callback(store.close)
        console = stack.enter_context(contextlib.closing(Console(directory / "written")))
        runtime = Runtime(settings, store, Clock(), report_progress, console.show_output)
        stack.push_async_callback(runtime.close)
        return await run_command(runtime, command, console)
