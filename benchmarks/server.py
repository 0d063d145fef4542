"""A real `perdure serve` with its default settings, called over HTTP from this machine."""

import asyncio
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import psutil
import uvloop
from measuring import APPS, measure_seconds, median_seconds, pss_mb, report

QUICK = "--quick" in sys.argv
APP = APPS / "served.py"
MIB = 1 << 20
_CLIENTS = 64
_LENGTH = re.compile(rb"content-length: (\d+)")


class ServerClient:
    """A minimal HTTP client. A library's client would use more CPU time for each call than the server does."""

    def __init__(self, pid: int, port: int, token: str) -> None:
        self.pid = pid
        self._port = port
        self._token = token
        self.idle_connections: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def post(self, path: str, body: str = "", header: str = "") -> bytes:
        reader, writer = streams = (
            self.idle_connections.pop()
            if self.idle_connections
            else await asyncio.open_connection("127.0.0.1", self._port, limit=MIB)
        )
        writer.write(
            f"POST {path} HTTP/1.1\r\nhost: localhost\r\n{header}content-length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        length = _LENGTH.search(head)
        assert length
        response_body = await reader.readexactly(int(length[1]))
        assert head.startswith(b"HTTP/1.1 20"), response_body
        self.idle_connections.append(streams)
        return response_body

    async def add(self, name: str, agent_type: str = "Counter") -> int:
        return int(await self.post(f"/call/{agent_type}/{name}/add", '{"by": 1}'))

    async def run_operation(self, operation: str, **arguments: object) -> Any:
        header = f"authorization: Bearer {self._token}\r\n"
        return json.loads(await self.post(f"/admin/{operation}", json.dumps(arguments), header))

    def get_cpu_seconds(self) -> float:
        return sum(psutil.Process(self.pid).cpu_times()[:2])

    def get_pss_mib(self) -> float:
        return pss_mb(self.pid) * 1e6 / MIB


@contextlib.asynccontextmanager
async def run_server(data: str | None = None, **env: str) -> AsyncIterator[ServerClient]:
    """Runs a server on `data`, or else on an empty directory under TMPDIR, which must be a real disk."""
    with tempfile.TemporaryDirectory(prefix="perdure-benchmark-") as empty:
        command = "-m", "perdure_host", "serve", APP, "--port", "0", "--data", data or empty
        process = await asyncio.create_subprocess_exec(
            sys.executable, *map(str, command), env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        try:
            assert process.stdout
            await process.stdout.readline()
            link = re.search(r":(\d+)/ui", (await process.stdout.readline()).decode())
            assert link, "the server did not start"
            server = ServerClient(process.pid, int(link[1]), Path(data or empty, "token").read_text().strip())
            yield server
            for _, writer in server.idle_connections:
                writer.close()
        finally:
            process.kill()
            await process.wait()


async def measure_start_seconds(data: str | None, name: str) -> float:
    async def measure_once() -> float:
        start_time = time.perf_counter()
        async with run_server(data) as server:
            await server.add(name)
            return time.perf_counter() - start_time

    return statistics.median([await measure_once() for _ in range(3 if QUICK else 9)])


async def measure_throughput(server: ServerClient, duration: float) -> None:
    async def run_client(name: str, deadline: float) -> int:
        first = value = await server.add(name)
        while time.perf_counter() < deadline:
            value += 1
            assert await server.add(name) == value
        return value - first + 1

    await asyncio.gather(*(run_client(f"load-{n}", 0) for n in range(_CLIENTS)))
    start_time, cpu = time.perf_counter(), server.get_cpu_seconds()
    calls = sum(await asyncio.gather(*(run_client(f"load-{n}", start_time + duration) for n in range(_CLIENTS))))
    report(f"calls with {_CLIENTS} clients", calls / (time.perf_counter() - start_time), "/s")
    report("the server's CPU time for each of them", (server.get_cpu_seconds() - cpu) / calls * 1e6, "µs")


async def measure_calls() -> None:
    runs = 500 if QUICK else 3000
    async with run_server() as server:
        await server.add("solo")
        await asyncio.sleep(1)
        report("idle memory (PSS)", server.get_pss_mib(), "MiB")
        memory = psutil.Process(server.pid).memory_info()
        report("of which is its own, and no clean page of a file", (memory.rss - memory.shared) / MIB, "MiB")
        report("a call, median", await median_seconds(lambda: server.add("solo"), runs) * 1e3, "ms")
        large = await median_seconds(lambda: server.post("/call/Counter/solo/text", f'{{"size": {MIB}}}'), 15)
        report("a call with a 1 MiB result, median", large * 1e3, "ms")
        await measure_throughput(server, 2 if QUICK else 5)
        await server.post("/send/Counter/spinning/spin", '{"seconds": 120}')
        await asyncio.sleep(0.2)
        contended_seconds = await median_seconds(lambda: server.add("solo"), runs)
        assert (await server.run_operation("get", agent='Counter("spinning")'))["status"] == "running"
        report("a call while another agent spins, median", contended_seconds * 1e3, "ms")


async def measure_wake_up() -> None:
    async with run_server(PERDURE_MAX_RESIDENT="0") as server:
        samples = []
        for _ in range(50 if QUICK else 500):
            samples.append(await measure_seconds(server.add("evicted", "Saved")))
            # For the snapshot and the eviction.
            await asyncio.sleep(0.02)
        recovery = (await server.run_operation("get", agent='Saved("evicted")'))["recovery"]
        assert recovery["snapshot"] and not recovery["replayed"], recovery
        report("a call that wakes an agent from a snapshot, median", statistics.median(samples) * 1e3, "ms")


async def run_in_parallel(function: Callable[[int], Awaitable[object]], numbers: range) -> None:
    remaining = iter(numbers)

    async def run_client() -> None:
        for number in remaining:
            await function(number)

    await asyncio.gather(*(run_client() for _ in range(_CLIENTS)))


async def measure_many_agents(count: int, called: int) -> None:
    """Measures a store of `count` agents, of which `called`, several times `max_resident`, are invoked.

    The agents are forks of one agent, so creating them needs no instances.
    """

    async def fork_agent(number: int) -> None:
        await server.run_operation("fork", agent='Counter("many")', phantom=str(uuid.UUID(int=number)))

    async def call_agent(number: int) -> None:
        assert await server.post(f"/call/Counter/many/add?phantom={uuid.UUID(int=number)}") == b"2"
        if number // step % 250 == 0:
            peaks.append(server.get_pss_mib())

    peaks: list[float] = []
    step = count // called
    with tempfile.TemporaryDirectory(prefix="perdure-benchmark-") as data:
        async with run_server(data) as server:
            await server.add("many")
            await run_in_parallel(fork_agent, range(1, count))
            report(f"memory after storing {count:,} agents (PSS)", server.get_pss_mib(), "MiB")
            await run_in_parallel(call_agent, range(step, count // 2, step))
            report(f"memory while {called // 2:,} of them are called, at its peak (PSS)", max(peaks), "MiB")
            await run_in_parallel(call_agent, range(count // 2, count, step))
            report("and while as many others are", max(peaks), "MiB")
        report(f"start to first answer with {count:,} stored", await measure_start_seconds(data, "many"), "s")
        async with run_server(data) as server:
            listed, after, pages = 0, "", []
            while True:
                start_time = time.perf_counter()
                if not (page := await server.run_operation("agents", after=after)):
                    break
                pages.append(time.perf_counter() - start_time)
                listed, after = listed + len(page), page[-1]["id"]
            assert listed == count
            report("a page of 1,000 agents, median", statistics.median(pages) * 1e3, "ms")
            report("memory after listing them all (PSS)", server.get_pss_mib(), "MiB")


async def main() -> None:
    # Fills the caches of built and compiled components.
    async with run_server():
        pass
    report("start to first answer on an empty directory, median", await measure_start_seconds(None, "a"), "s")
    await measure_calls()
    await measure_wake_up()
    await (measure_many_agents(8000, 4000) if QUICK else measure_many_agents(200_000, 20_000))


if __name__ == "__main__":
    uvloop.run(main())
