"""The server's lifecycle: listen, open the host, deploy, serve, and drain on shutdown."""

import asyncio
import contextlib
import fcntl
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from ..api.host import Host
from ..api.tokens import generate_token
from ..client.discovery import find_server
from ..client.server_info import ServerInfo, publish_server_info
from ..errors import Conflict, InvalidRequest
from ..settings import Settings
from .access import check_bind, load_admin_token
from .application import Application
from .full_collections import run_full_collections
from .heap_trimming import trim_heap
from .http_server import BACKLOG, HttpServer
from .metrics import Metrics

_OPEN_FILE_LIMIT = 65536
_RESERVED_DESCRIPTORS = 4096
_log = logging.getLogger("perdure")

#: Deploys the app, and calls its second argument once calls can be accepted. It may keep running afterwards.
Deployer = Callable[[Host, Callable[[], None]], Awaitable[None]]


async def serve(
    settings: Settings,
    deploy: Deployer,
    announce: Callable[[str, str], None],
    *,
    shared_listener: socket.socket | None = None,
    on_metrics_created: Callable[[Metrics], None] = lambda metrics: None,
    **hooks: Any,
) -> None:
    """Runs a server until SIGTERM or SIGINT. `announce` gets the URL and the admin token once calls are accepted.

    With `shared_listener`, it accepts connections from that socket, as other processes do.
    """
    check_bind(settings)
    if not settings.database and (other := await find_server(msgspec.structs.replace(settings, url=""))):
        await other.close()
        raise Conflict(
            f"the server at {other.url} holds {settings.data}; stop it, or set another directory with --data"
        )
    with shared_listener or create_listener(settings) as listener:
        url = format_url(listener)
        require_token, token = bool(settings.token), settings.token or load_admin_token(Path(settings.data))
        host_options: dict[str, Any] = msgspec.structs.asdict(settings) | hooks
        host_options |= {"token": token, "url": "", "serving": True}
        host = await Host(**host_options).__aenter__()
        try:
            server_info = ServerInfo(url, generate_token())
            application = Application(host, server_info, require_token=require_token)
            on_metrics_created(application.routes.metrics)

            def mark_ready() -> None:
                if not application.routes.ready.is_set():
                    application.routes.ready.set()
                    announce(url, token)

            with (
                contextlib.nullcontext() if settings.database else publish_server_info(server_info, Path(settings.data))
            ):
                deployer = asyncio.ensure_future(deploy(host, mark_ready))
                await _run_until_stopped(host, application, listener, deployer, is_worker=shared_listener is not None)
        finally:
            await host.close()


async def _run_until_stopped(
    host: Host, application: Application, listener: socket.socket, deployer: asyncio.Future[None], *, is_worker: bool
) -> None:
    stop, force_stop = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, lambda: (force_stop if stop.is_set() else stop).set())
    if is_worker:
        # A service manager may send SIGTERM to a worker as well as to its supervisor, which forwards it.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    deployer.add_done_callback(lambda _: stop.set() if not deployer.cancelled() and deployer.exception() else None)
    server = HttpServer(application, host.settings.client_seconds, application.admission.set_unsent_bytes)
    await server.start(listener)
    # Objects from start-up are never freed, so the garbage collector need not scan them.
    gc.freeze()
    gc.enable()
    # The event loop and the threads that write wait this long for each other's GIL, instead of 5 ms.
    sys.setswitchinterval(0.001)
    collections = asyncio.create_task(run_full_collections(host.settings.max_resident_bytes))
    trimming = asyncio.create_task(trim_heap(host.runtime.get_instance_bytes))
    await stop.wait()
    collections.cancel()
    trimming.cancel()
    deployer.cancel()
    server.begin_shutdown()
    host.begin_leaving()

    async def drain_work() -> None:
        await server.wait_until_drained()
        await host.runtime.wait_until_idle()

    if application.routes.ready.is_set():
        _log.info("stopping", extra={"fields": {"requests": application.admission.request_count}})
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(drain_work()), asyncio.create_task(force_stop.wait())]
        await asyncio.wait(tasks, timeout=host.settings.drain_seconds, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
    await server.close()
    with contextlib.suppress(asyncio.CancelledError):
        await deployer


def reserve_descriptors() -> None:
    """Raises the limit of open files, and grows their table, which takes about 20 ms once there are threads."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILE_LIMIT:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (_OPEN_FILE_LIMIT if hard < 0 else min(hard, _OPEN_FILE_LIMIT), hard)
        )
    with socket.socket() as source:
        highest = min(_RESERVED_DESCRIPTORS, os.sysconf("SC_OPEN_MAX")) - 1
        os.close(fcntl.fcntl(source, fcntl.F_DUPFD, highest))


def create_listener(settings: Settings) -> socket.socket:
    address = settings.bind.strip("[]")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, settings.port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise InvalidRequest(f"cannot listen: {error.strerror}; choose with --port and --bind") from None


def format_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
