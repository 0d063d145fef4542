"""Recorded reads, calls, queries and sleeping agents, through the Python API."""

import asyncio
import functools
import sys
import time

from measuring import APPS, measure_seconds, median_seconds, pss_mb, report, scratch_host

from perdure_host import Host

QUICK = "--quick" in sys.argv
APP = APPS / "basics.py"


async def measure_reads(host: Host, times: int) -> None:
    worker = host.agent("Worker", f"reads-{times}")
    await worker.read_clock(0)
    live = await measure_seconds(worker.read_clock(times))
    report(f"a recorded time.time(), live, of {times:,}", live / times * 1e6, "µs")
    await host.admin.crash(f'Worker("reads-{times}")')
    replay = await measure_seconds(worker.read_clock(0))
    report(f"a recorded time.time(), on replay, of {times:,}", replay / times * 1e6, "µs")


async def measure_calls(host: Host) -> None:
    counter, worker, runs = host.agent("Counter", "a"), host.agent("Worker", "caller"), 300 if QUICK else 3000
    await worker.call("b", 1)
    report("a call", await median_seconds(lambda: counter.add(1), runs) * 1e3, "ms")
    report("a query", await median_seconds(counter.read, runs) * 1e3, "ms")
    for megabytes in (1, 10):
        echo = functools.partial(counter.echo, "x" * (megabytes << 20))
        report(f"a call with {megabytes} MiB each way", await median_seconds(echo, 5) * 1e3, "ms")
    report("a waiting call between two agents", await measure_seconds(worker.call("b", runs)) / runs * 1e3, "ms")


async def put_to_sleep(host: Host, count: int, moment: float) -> float:
    """Returns the peak of the host's memory."""
    peak = 0.0
    for first in range(0, count, 200):
        batch = [host.agent("Worker", str(n)) for n in range(first, first + 200)]
        await asyncio.gather(*(worker.sleep_until.send(moment) for worker in batch))
        await host.runtime.wait_until_idle()
        peak = max(peak, pss_mb())
    return peak


async def measure_sleepers(count: int) -> None:
    # A calibration run gives the delay that this machine needs.
    async with scratch_host(APP) as host:
        each = await measure_seconds(put_to_sleep(host, 2000, time.time() + 3600)) / 2000
    async with scratch_host(APP) as host:
        began = time.time()
        moment = began + 30 + 1.4 * each * count
        peak = await put_to_sleep(host, count, moment)
        report(f"putting {count:,} agents to sleep", time.time() - began, "s")
        assert time.time() < moment, "some woke before all were asleep"
        report(f"host memory with {count:,} asleep, at its peak (PSS)", peak, "MB")
        await asyncio.sleep(moment - time.time())
        while await host.admin.agents(limit=1, status="sleeping") or host.runtime.is_busy:
            await asyncio.sleep(0.5)
            peak = max(peak, pss_mb())
        report("waking them all, at one moment", time.time() - moment, "s")
        report("host memory until then, at its peak (PSS)", peak, "MB")
        idle, after = 0, ""
        while page := await host.admin.agents(after, status="idle"):
            idle, after = idle + len(page), page[-1]["id"]
        assert idle >= count, f"only {idle} of {count} agents woke"


async def main() -> None:
    async with scratch_host(APP) as host:
        for times in (100_000,) if QUICK else (100_000, 1_000_000):
            await measure_reads(host, times)
        await measure_calls(host)
    await measure_sleepers(2000 if QUICK else 100_000)


if __name__ == "__main__":
    asyncio.run(main())
