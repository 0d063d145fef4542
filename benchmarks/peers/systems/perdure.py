"""Perdure: `perdure serve` with its default settings, called over HTTP. The server is the worker."""

import asyncio
import re
import subprocess
import sys
import tempfile
import time
from typing import Any

from json_client import HttpError, JsonClient
from processes import free_port

from .base import APPS, System, assert_equal

_COMMAND = sys.executable, "-m", "perdure_host"
_APP = APPS / "perdure_app.py"
_PARKED = 'Jobs("parked")'
_KEY = "idempotency-key: parked"
# Waking the invocation and finishing it take a few entries. Any steps that ran again would take more.
_ENTRIES_TO_FINISH = 8


class Perdure(System):
    def prepare_app(self) -> None:
        """Fills the cache of built and compiled components."""
        with tempfile.TemporaryDirectory() as data:
            subprocess.run([*_COMMAND, "deploy", _APP, "--data", data], check=True, stdout=subprocess.DEVNULL)

    async def start_worker(self) -> None:
        port = free_port()
        database = ("--database", self.database) if self.database else ()
        self.processes.spawn_process("worker", *_COMMAND, "serve", _APP, "--port", port, *database)
        self._http = JsonClient(port)
        await self.processes.retry(lambda: self._http.call("/healthz"), OSError, HttpError)

    def _read_authorization_header(self) -> str:
        token = (self.processes.directory / ".perdure/token").read_text().strip()
        return f"authorization: Bearer {token}"

    async def _call_admin(self, operation: str, **arguments: object) -> Any:
        header = self._read_authorization_header()
        return await self._http.call(f"/admin/{operation}", {"agent": _PARKED, **arguments}, header)

    async def increment(self, key: str) -> int:
        return int(await self._http.call(f"/call/Counter/{key}/add", {"amount": 1}))

    async def count_loaded_agents(self) -> int:
        metrics = await self._http.fetch_body("/metrics", header=self._read_authorization_header())
        return int(float(re.findall(rb"^perdure_instances (.*)", metrics, re.MULTILINE)[0]))

    async def steps(self, count: int) -> None:
        await self._http.call("/call/Jobs/one/steps", {"count": count})

    async def run_activities(self, count: int) -> None:
        await self._http.call("/call/Jobs/native/activities", {"count": count})

    async def receive_items(self, count: int) -> list[int]:
        return await asyncio.to_thread(self._http.read_events, "/call/Jobs/stream/items", {"count": count})

    async def payload(self, index: int) -> int:
        return int(await self._http.call("/call/Jobs/one/payload", {"index": index}))

    async def start_parked_invocation(self, count: int) -> None:
        self._arguments = {"count": count}
        await self._http.call("/send/Jobs/parked/parked", self._arguments, _KEY)

    async def wait_for_parked_sum(self) -> float:
        printed, first = "", 1
        while not printed.endswith("\n"):
            await asyncio.sleep(0.05)
            page = await self._call_admin("logs", first=first)
            printed, first = printed + "".join(entry["text"] for entry in page["output"]), page["next"]
        self._promise, total = printed.split()
        self._entries = (await self._call_admin("get"))["entries"]
        return float(total)

    async def release(self) -> float:
        await self._http.call(f"/promise/{self._promise}", True)
        return float(await self._http.call("/call/Jobs/parked/parked", self._arguments, _KEY))

    async def replay_seconds(self) -> float:
        """A guest cannot see that it replays, so this times a whole call to the agent once its instance is gone.

        That counts against Perdure what the peers' marks leave out: HTTP, a new instance, reading the log, a commit.
        """
        grown = (await self._call_admin("get"))["entries"] - self._entries
        assert_equal(grown <= _ENTRIES_TO_FINISH, True, f"no step ran again in {grown} new entries")
        await self._call_admin("crash")
        began = time.perf_counter()
        await self._http.call("/call/Jobs/parked/steps", {"count": 0})
        seconds = time.perf_counter() - began
        assert_equal((await self._call_admin("get"))["recovery"], {"snapshot": None, "replayed": 1}, "the recovery")
        return seconds
