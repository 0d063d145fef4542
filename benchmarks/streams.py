"""Responses that stream through an agent to a subscriber: the latency of a line, concurrent relays, and a download."""

import asyncio
import contextlib
import os
import statistics
import sys
import time
from collections.abc import AsyncIterator

from measuring import APPS, measure_seconds, median_seconds, pss_mb, report, scratch_host

from perdure_host import Host

MIB = 1 << 20


async def serve_upstream() -> None:
    """/lines/COUNT/RATE sends the monotonic time in each line. /bytes/COUNT sends that many MiB."""
    from aiohttp import web

    async def answer_request(request: web.BaseRequest) -> web.StreamResponse:
        kind, count, *rate = request.path.split("/")[1:]
        await (response := web.StreamResponse()).prepare(request)
        start_time = time.monotonic()
        for number in range(1, int(count) + 1):
            if kind == "lines":
                await asyncio.sleep(start_time + number / int(rate[0]) - time.monotonic())
            await response.write(b"%f\n" % time.monotonic() if kind == "lines" else os.urandom(MIB))
        return response

    server = await asyncio.get_running_loop().create_server(web.Server(answer_request), "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


@contextlib.asynccontextmanager
async def start_upstream() -> AsyncIterator[str]:
    """Yields the URL of a server in a process of its own, so that it does not take the host's time."""
    process = await asyncio.create_subprocess_exec(sys.executable, __file__, "--serve", stdout=asyncio.subprocess.PIPE)
    try:
        assert process.stdout is not None
        yield f"http://127.0.0.1:{int(await process.stdout.readline())}"
    finally:
        process.kill()
        await process.wait()


async def measure_delays(host: Host, name: str, url: str) -> list[float]:
    """Returns the seconds that each line took from the upstream to the subscriber."""
    return [time.monotonic() - float(line) async for line in host.agent("Relay", name).relay.stream(url)]


async def measure_latency(host: Host, url: str, line_count: int) -> None:
    ping = host.agent("Relay", "latency").ping
    call_seconds = await median_seconds(ping, line_count)
    paced_call_seconds = []
    for _ in range(line_count):
        await asyncio.sleep(1 / 200)
        paced_call_seconds.append(await measure_seconds(ping()))
    line_seconds = statistics.median(await measure_delays(host, "latency", f"{url}/lines/{line_count}/200"))
    report("a durable call, back to back", call_seconds * 1e6, "µs")
    report("a durable call, 200 a second", statistics.median(paced_call_seconds) * 1e6, "µs")
    report("a line from upstream to the subscriber, 200 a second", line_seconds * 1e6, "µs")


async def measure_relays(host: Host, url: str, seconds: int) -> None:
    names = [f"relay {number}" for number in range(100)]
    await asyncio.gather(*(host.agent("Relay", name).ping() for name in names))
    relays = await asyncio.gather(*(measure_delays(host, name, f"{url}/lines/{50 * seconds}/50") for name in names))
    percentiles = statistics.quantiles([delay for delays in relays for delay in delays], n=100)
    report("100 relays of 50 lines a second: median delay", percentiles[49] * 1000, "ms")
    report("100 relays of 50 lines a second: 99th percentile", percentiles[98] * 1000, "ms")
    report("100 relays of 50 lines a second: longest delay of a last line", max(d[-1] for d in relays) * 1000, "ms")


async def measure_download(host: Host, url: str, size_mib: int) -> None:
    relay = host.agent("Relay", "download")
    await relay.download(f"{url}/bytes/16")
    initial_mb = pss_mb()
    seconds = await measure_seconds(relay.download(f"{url}/bytes/{size_mib}"))
    report(f"a download of {size_mib:,} MiB", size_mib / seconds, "MiB/s")
    report("memory gained over it", pss_mb() - initial_mb, "MB")
    await host.admin.crash('Relay("download")')
    report("its replay", size_mib / await measure_seconds(relay.ping()), "MiB/s")


async def main(quick: bool) -> None:
    async with scratch_host(APPS / "relays.py") as host, start_upstream() as url:
        await measure_latency(host, url, 200 if quick else 2000)
        await measure_download(host, url, 128 if quick else 1024)
        await measure_relays(host, url, 3 if quick else 20)


if __name__ == "__main__":
    asyncio.run(serve_upstream() if "--serve" in sys.argv else main("--quick" in sys.argv))
