"""DBOS: a library in one Python process, on SQLite in WAL mode or on PostgreSQL. Its calls cross no socket."""

import asyncio
import contextlib
import json
import sqlite3
import subprocess
from collections.abc import Sequence
from typing import Any

from .base import APPS, System


class Dbos(System):
    async def start(self) -> None:
        if not self.database:
            # The mode sticks to the file, and every commit is still synced.
            with contextlib.closing(sqlite3.connect(self.processes.directory / "dbos.sqlite")) as database:
                database.execute("PRAGMA journal_mode=WAL")
        await self.start_worker()

    async def start_worker(self) -> None:
        url = self.database or "sqlite:///dbos.sqlite"
        self.spawn_python_worker(APPS / "dbos_app.py", url, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        await self.mark("ready")

    async def _send_command(self, *command: object) -> Any:
        worker = self.processes.children["worker"]
        assert worker.stdin and worker.stdout
        worker.stdin.write(json.dumps(command).encode() + b"\n")
        worker.stdin.flush()
        return json.loads(await asyncio.to_thread(worker.stdout.readline))

    async def increment(self, key: str) -> int:
        return int(await self._send_command("increment", key))

    async def load(self, keys: Sequence[str], calls: int, seconds: float) -> list[list[float]]:
        return list(await self._send_command("load", keys, calls, seconds))

    async def increment_counters(self, keys: Sequence[str], client_count: int, timeout_seconds: float) -> list[int]:
        return list(await self._send_command("increment_counters", keys, client_count, timeout_seconds))

    async def steps(self, count: int) -> None:
        await self._send_command("steps", count)

    async def receive_items(self, count: int) -> list[int]:
        return list(await self._send_command("receive_items", count))

    async def payload(self, index: int) -> int:
        return int(await self._send_command("payload", index))

    async def start_parked_invocation(self, count: int) -> None:
        await self._send_command("park", count)

    async def release(self) -> float:
        return float(await self._send_command("release"))
