"""The child processes of one system under test, and waiting for them."""

import asyncio
import contextlib
import ipaddress
import os
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import psutil

HOST = "127.0.0.1"
_QUEUE_WAIT_TIMEOUT_SECONDS = 120
# Shorter than any difference that matters, and long enough to leave the cores to what is starting.
_POLL_SECONDS = 0.002


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind((HOST, 0))
        return int(listener.getsockname()[1])


class Processes:
    """Each child runs in `directory` and logs to NAME.log there."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.children: dict[str, subprocess.Popen[bytes]] = {}

    def spawn_process(self, name: str, *command: object, env: dict[str, str] | None = None, **options: Any) -> None:
        with self.log(name).open("wb") as log:
            self.children[name] = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.directory,
                env=os.environ | (env or {}),
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **options},
            )

    def log(self, name: str) -> Path:
        return self.directory / f"{name}.log"

    def kill(self, name: str) -> None:
        """SIGKILL for a child and its descendants."""
        child = self.children.pop(name)
        for process in _list_process_tree(child.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()

    def kill_all(self) -> None:
        for name in reversed(list(self.children)):
            self.kill(name)

    def all(self) -> list[psutil.Process]:
        return [process for child in self.children.values() for process in _list_process_tree(child.pid)]

    async def retry[T](self, attempt: Callable[[], Awaitable[T]], *errors: type[Exception]) -> T:
        """Repeats `attempt` until it stops raising one of `errors`, for as long as every child lives."""
        deadline = time.monotonic() + _QUEUE_WAIT_TIMEOUT_SECONDS
        while True:
            try:
                return await attempt()
            except errors:
                if time.monotonic() > deadline or any(child.poll() is not None for child in self.children.values()):
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    async def listening(self, port: int) -> None:
        _, writer = await self.retry(lambda: asyncio.open_connection(HOST, port), OSError)
        writer.close()

    def require_loopback(self) -> None:
        for process in self.all():
            for connection in process.net_connections("tcp"):
                if (
                    connection.status == psutil.CONN_LISTEN
                    and not ipaddress.ip_address(connection.laddr.ip).is_loopback
                ):
                    raise RuntimeError(f"{process.name()} listens on {connection.laddr}, not on loopback")


def _list_process_tree(pid: int) -> list[psutil.Process]:
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []
