"""Runs an ASGI application on a listening socket."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable

from .asgi import AsgiApplication
from .protocol import CHECKS_PER_TIMEOUT, HttpProtocol, ServerState

BACKLOG = 4096
_FINAL_RESPONSES_TIMEOUT_SECONDS = 1


class HttpServer:
    """`report_unsent_bytes` periodically gets the total size of the connections' write buffers."""

    _server: asyncio.Server
    _timeout_task: asyncio.Task[None]

    def __init__(
        self, application: AsgiApplication, client_seconds: float, report_unsent_bytes: Callable[[int], None]
    ) -> None:
        self._state = ServerState(application)
        self._client_seconds = client_seconds
        self._report_unsent_bytes = report_unsent_bytes

    async def start(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: HttpProtocol(self._state), sock=listener, backlog=BACKLOG)
        self._timeout_task = asyncio.create_task(self._enforce_timeouts())

    async def _enforce_timeouts(self) -> None:
        while True:
            await asyncio.sleep(self._client_seconds / CHECKS_PER_TIMEOUT)
            try:
                connections = list(self._state.connections)
                self._report_unsent_bytes(sum(each.enforce_timeouts(self._client_seconds) for each in connections))
            except Exception:
                logging.getLogger("perdure").exception("checking connections for timeouts failed, and will be retried")

    def begin_shutdown(self) -> None:
        """Stops accepting connections, and closes each one once it has no request in progress."""
        self._state.is_shutting_down = True
        self._server.close()
        for connection in list(self._state.connections):
            connection.begin_shutdown()
        self._state.update_drained()

    async def wait_until_drained(self) -> None:
        """Returns when, after `begin_shutdown`, the last request has finished."""
        await self._state.drained.wait()

    async def close(self) -> None:
        """Cancels the requests in progress, lets them send their responses, and aborts the remaining connections."""
        self.begin_shutdown()
        for task in self._state.tasks:
            task.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FINAL_RESPONSES_TIMEOUT_SECONDS):
                await self.wait_until_drained()
        for connection in list(self._state.connections):
            connection.abort()
        self._timeout_task.cancel()
