"""Handlers of the backup operations. A backup is transferred in chunks, so neither side holds it in memory."""

import asyncio
import os
import weakref
from pathlib import Path
from typing import IO

from ..agents.runtime import Runtime
from ..errors import InvalidRequest, NotFound

_CHUNK_BYTES = 4 << 20
_IDLE_TIMEOUT_SECONDS = 300

#: Each backup's temporary file and expiry timer, by backup id.
type _OpenBackups = dict[str, tuple[IO[bytes], asyncio.TimerHandle]]
_open_backups: weakref.WeakKeyDictionary[Runtime, _OpenBackups] = weakref.WeakKeyDictionary()


async def begin_backup(runtime: Runtime) -> str:
    """Takes a backup of everything acknowledged so far, and returns its id for `read_backup`."""
    from ..storage.backup import take_backup

    if runtime.settings.database:
        raise InvalidRequest("back up PostgreSQL with its own tools, such as pg_dump")
    backup_id, file = os.urandom(16).hex(), await asyncio.to_thread(take_backup, Path(runtime.settings.data))
    _retain_backup(_open_backups.setdefault(runtime, {}), backup_id, file)
    return backup_id


async def read_backup(runtime: Runtime, backup: str, offset: int) -> bytes:
    """Returns the chunk at `offset`. An empty chunk marks the end, and closes the backup."""
    backups = _open_backups.get(runtime, {})
    if backup not in backups:
        raise NotFound(
            f"backup {backup[:100]!r} does not exist or expired after {_IDLE_TIMEOUT_SECONDS} s; "
            "call `begin_backup` again"
        )
    if not 0 <= offset < 1 << 62:
        raise NotFound(f"`offset` is out of range for backup {backup!r}")
    file, expiry_timer = backups.pop(backup)
    expiry_timer.cancel()
    file.seek(offset)
    if chunk := file.read(_CHUNK_BYTES):
        _retain_backup(backups, backup, file)
    else:
        file.close()
    return chunk


def _retain_backup(backups: _OpenBackups, backup_id: str, file: IO[bytes]) -> None:
    loop = asyncio.get_running_loop()
    backups[backup_id] = file, loop.call_later(_IDLE_TIMEOUT_SECONDS, lambda: backups.pop(backup_id)[0].close())
