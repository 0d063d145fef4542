"""What the benchmarks share: a scratch host, a server, timing, memory, and printing a figure."""

import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from aiohttp import web

from perdure_host import Host

APPS = Path(__file__).parent / "apps"
COMMAND = [sys.executable, "-m", "perdure_host"]


@contextlib.asynccontextmanager
async def scratch_host(app: Path, **settings: Any) -> AsyncIterator[Host]:
    """Its data goes under TMPDIR, which must be a real disk."""
    with tempfile.TemporaryDirectory(prefix="perdure-benchmark-") as directory:
        async with Host(directory, allow_net=["127.0.0.1"], **settings) as host:
            await host.deploy(app)
            yield host


@contextlib.contextmanager
def start_server(*arguments: str, **env: str) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Yields a `perdure serve` process and its URL, and kills it on exit."""
    command = [*COMMAND, "serve", "--port", "0", *arguments]
    with subprocess.Popen(
        command, env=os.environ | env, text=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            assert process.stdout
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


@contextlib.asynccontextmanager
async def serve_empty_responses() -> AsyncIterator[str]:
    async def answer_request(request: web.BaseRequest) -> web.Response:
        return web.Response()

    async with await asyncio.get_running_loop().create_server(web.Server(answer_request), "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def measure_seconds(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def median_seconds(work: Callable[[], Awaitable[object]], runs: int) -> float:
    return statistics.median([await measure_seconds(work()) for _ in range(runs)])


def pss_mb(pid: int | str = "self") -> float:
    """Resident memory in which a shared page counts once. Linux only."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def report(what: str, value: float, unit: str) -> None:
    print(f"{what:<72}{value:>12,.{0 if value >= 100 else 2}f} {unit}", flush=True)
