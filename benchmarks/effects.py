"""Parallel requests, and custom operations: committed, replayed, large, and very many."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import AsyncIterator

from measuring import APPS, measure_seconds, median_seconds, pss_mb, report, scratch_host

from perdure_host import Host

MIB = 1 << 20


async def serve_slowly() -> None:
    from aiohttp import web

    async def answer(request: web.BaseRequest) -> web.Response:
        await asyncio.sleep(0.1)
        return web.Response(text="done")

    listening = await asyncio.get_running_loop().create_server(web.Server(answer), "127.0.0.1", 0, backlog=1024)
    print(listening.sockets[0].getsockname()[1], flush=True)
    await listening.serve_forever()


@contextlib.asynccontextmanager
async def slow_endpoint() -> AsyncIterator[str]:
    """In a process of its own, so that it does not take the host's time."""
    process = await asyncio.create_subprocess_exec(sys.executable, __file__, "--serve", stdout=asyncio.subprocess.PIPE)
    try:
        assert process.stdout is not None
        yield f"http://127.0.0.1:{int(await process.stdout.readline())}/"
    finally:
        process.kill()
        await process.wait()


async def measure_requests(host: Host) -> None:
    worker = host.agent("Worker", "requests")
    async with slow_endpoint() as url:
        for client, method in (("perdure.http", worker.fetch), ("httpx", worker.fetch_with_httpx)):
            await method(url, 1)
            taken = await median_seconds(functools.partial(method, url, 100), 5)
            report(f"100 parallel requests to a 100 ms endpoint, with {client}", taken * 1000, "ms")


async def measure_steps(host: Host, count: int) -> None:
    worker = host.agent("Worker", "steps")
    await worker.steps(0)
    report("committed operations", count / await measure_seconds(worker.steps(count)), "/s")

    async def recover_worker() -> None:
        await host.admin.crash('Worker("steps")')
        await worker.steps(0)

    report(f"replay of {count:,} operations", await median_seconds(recover_worker, 5) * 1000, "ms")


async def measure_results(host: Host, count: int) -> None:
    large = host.agent("Worker", "large")
    # The store keeps equal payloads once, so each has a size of its own. The guest makes them beforehand.
    sizes = [MIB + 4 * number for number in range(9)]
    await large.prepare(sizes)
    taken = await median_seconds(lambda: large.result(sizes.pop()), len(sizes))
    report("an operation with a 1 MiB result", taken * 1000, "ms")

    many = host.agent("Worker", "many")
    await many.read_many(count // 10, 2048)
    before = pss_mb()
    await many.read_many(count, 2048)
    report(f"memory gained over {count:,} results of 2 KiB", pss_mb() - before, "MB")


async def main(quick: bool) -> None:
    async with scratch_host(APPS / "effectful.py") as host:
        await measure_requests(host)
        await measure_steps(host, 1000 if quick else 5000)
        await measure_results(host, 20_000 if quick else 1_000_000)


if __name__ == "__main__":
    asyncio.run(serve_slowly() if "--serve" in sys.argv else main("--quick" in sys.argv))
