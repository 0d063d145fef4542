"""The HTTP API of an embedded host, as an application that another ASGI application mounts.

The outer server's address is unknown, so the command line reaches the host through a loopback listener of its own.
"""

import asyncio
import contextlib
import socket
from pathlib import Path

from ..api.host import Host
from ..api.tokens import generate_token
from ..client.server_info import ServerInfo, publish_server_info
from ..errors import Stopped
from ..net.loopback import is_loopback
from .access import get_host_name, load_admin_token
from .application import Application, send_response
from .asgi import Receive, Scope, Send
from .http_server import HttpServer
from .responses import build_error_response


class MountedApplication:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._application: Application | None = None
        self._cleanup = contextlib.AsyncExitStack()

    def start(self) -> None:
        """Starts to accept requests. The host must be open, on the running event loop."""
        settings, url = self._host.settings, ""
        if not settings.database:
            listener = self._cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server_info, admin_token = ServerInfo(url, generate_token()), settings.token
        application = self._application = Application(
            self._host,
            server_info,
            require_token=bool(admin_token),
            mounted_admin_token=admin_token or load_admin_token(Path(settings.data)),
        )
        application.routes.ready.set()
        if url:
            server = HttpServer(self, settings.client_seconds, application.admission.set_unsent_bytes)
            starting = asyncio.create_task(server.start(listener))

            async def close_server() -> None:
                await starting
                await server.close()

            self._cleanup.push_async_callback(close_server)
            self._cleanup.enter_context(publish_server_info(server_info, Path(settings.data)))

    async def stop(self) -> None:
        self._application = None
        await self._cleanup.aclose()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif self._application is None:
            error = Stopped("the host is not open; enter `async with host` in the application's lifespan")
            await send_response(send, build_error_response(error))
        elif scope["type"] != "http" or _is_local_request(scope):
            await self._application(scope, receive, send)
        else:
            # To the access check, the outer server is a proxy.
            await self._application({**scope, "headers": [*scope["headers"], (b"via", b"1.1 asgi")]}, receive, send)


def _is_local_request(scope: Scope) -> bool:
    """Returns whether a request comes from this machine, and not from a page whose name resolves to it."""
    client, host_name = scope.get("client"), get_host_name(dict(scope["headers"]).get(b"host", b""))
    return bool(client and is_loopback(client[0]) and is_loopback(host_name))
