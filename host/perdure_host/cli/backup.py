"""`perdure backup` and `perdure restore`."""

import os
import tempfile
from pathlib import Path

import click

from ..disk import sync_directory
from ..errors import InvalidRequest
from .context import Context, host_command, report_errors
from .terminal import Terminal


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@host_command(writes=False)
async def backup(context: Context, file: Path) -> None:
    """Write all agents and revisions to FILE, as a consistent snapshot. A server keeps serving meanwhile."""
    if file.resolve().is_relative_to(Path(context.settings.data).resolve()):
        raise InvalidRequest(f"a backup cannot go into the data directory itself, {context.settings.data}")
    try:
        # An existing file is replaced only once the new backup is complete.
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".perdure-backup-") as temporary_directory:
            descriptor, temporary_path = tempfile.mkstemp(dir=temporary_directory)
            with open(descriptor, "wb") as output:
                backup_id = await context.admin.begin_backup()
                while chunk := await context.admin.read_backup(backup_id, output.tell()):
                    output.write(chunk)
                output.flush()
                os.fsync(descriptor)
            os.replace(temporary_path, file)
        sync_directory(file.parent)
    except OSError as error:
        raise InvalidRequest(f"cannot write {file}: {error.strerror}") from None
    context.terminal.print_note(f"Wrote {file} ({file.stat().st_size / 1e6:,.1f} MB)")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--data", metavar="DIR", help="The data directory to create.  [default: .perdure]")
def restore(file: Path, data: str | None) -> None:
    """Create a new data directory from the backup FILE."""
    from ..settings import load_settings
    from ..storage.backup import restore_backup

    terminal = Terminal()
    with report_errors(terminal):
        directory = Path(load_settings(data=data).data)
        restore_backup(file, directory)
        terminal.print_note(f"Restored {file} to {directory}")
