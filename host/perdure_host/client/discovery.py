"""Finds the server that a command should use. The client's modules are imported only if there is one."""

import asyncio
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..errors import Unreachable
from ..settings import Settings
from .server_info import read_server_info

if TYPE_CHECKING:
    from .remote import Remote

_CONNECT_TIMEOUT_SECONDS = 10


async def find_server(settings: Settings) -> Remote | None:
    """Returns a client for `settings.url`, or else for the server that holds `settings.data`, if there is one."""
    server_info = None if settings.url or settings.database else read_server_info(Path(settings.data))
    if not (settings.url or (server_info and await _is_listening(server_info.url))):
        return None
    from .remote import Remote, create_remote

    if server_info is None:
        return create_remote(settings.url, settings)
    remote = Remote(server_info.url, server_info.token, server_info)
    with contextlib.suppress(Unreachable):
        await remote.connect()
        return remote
    return None


async def _is_listening(url: str) -> bool:
    """Returns whether `url` accepts connections. A killed server leaves its `server.json` behind."""
    try:
        parts = urlsplit(url)
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
            _, writer = await asyncio.open_connection(parts.hostname, parts.port)
    except OSError, ValueError:
        return False
    writer.close()
    return True
