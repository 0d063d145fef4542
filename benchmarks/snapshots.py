"""Large snapshots, manual updates, recovery after a long history, and waking an evicted agent."""

import asyncio
import multiprocessing
import re
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from measuring import APPS, measure_seconds, report, scratch_host

from perdure_host import Host

APP = APPS / "saving.py"
MIB = 1 << 20
AT_ONCE = 32


async def save_and_load(agent_type: str, size: int) -> tuple[int, float, float]:
    async with scratch_host(APP) as host:
        agent, agent_id = host.agent(agent_type), f"{agent_type}()"
        await agent.fill(size)
        await agent.touch()
        saving = await measure_seconds(stored(host, agent_id))
        [snapshot] = (await host.admin.get(agent_id))["snapshots"]["usable"]
        await host.admin.crash(agent_id)
        loading = await measure_seconds(agent.touch())
        assert (await host.admin.get(agent_id))["recovery"] == {"snapshot": snapshot, "replayed": 0}
        return peak_bytes(), saving, loading


async def stored(host: Host, agent_id: str) -> None:
    await host.runtime.wait_until_idle()
    # It answers once all that the agent has appended is on disk.
    await host.admin.get(agent_id)


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def in_own_process(agent_type: str, size: int) -> tuple[int, float, float]:
    return asyncio.run(save_and_load(agent_type, size))


def large_snapshots(mebibytes: int) -> None:
    """The peak is that of a whole host process, with its guest."""
    size = mebibytes * MIB
    for agent_type in ("Bytes", "Multipart", "Database", "Typed"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak, saving, loading = pool.submit(in_own_process, agent_type, size).result()
        what = f"{mebibytes} MiB snapshot, {agent_type.lower()}"
        report(f"{what}: save", size / saving / 1e6, "MB/s")
        report(f"{what}: load", size / loading / 1e6, "MB/s")
        report(f"{what}: peak memory over its size", peak / size, "times")


async def manual_update(count: int) -> None:
    """No agent is in memory at first, as when the command line updates them."""
    async with scratch_host(APP, max_resident=0) as host:
        for first in range(0, count, 100):
            await asyncio.gather(*(host.agent("Counter", number).increment() for number in range(first, first + 100)))
        await host.deploy(APP, env={"REVISION": "2"})
        numbers = iter(range(count))

        async def run_worker() -> None:
            for number in numbers:
                assert (await host.admin.update(f"Counter({number})", mode="manual"))["status"] == "succeeded"

        took = await measure_seconds(asyncio.gather(*(run_worker() for _ in range(AT_ONCE))))
    report(f"manual update of {count:,} small agents", took, "s")


async def recovery_seconds(invocations: int) -> float:
    """From nothing in memory to the answer of a call. The tail is from 1 to 20 invocations."""
    async with scratch_host(APP) as host:
        for _ in range(invocations // 100):
            await asyncio.gather(*(host.agent("Counter", 0).increment() for _ in range(100)))
        times = []
        for _ in range(21):
            await evict(host, "Counter(0)")
            times.append(await measure_seconds(host.agent("Counter", 0).increment()))
        assert (await host.admin.get("Counter(0)"))["recovery"]["replayed"] == 20
        return statistics.median(times)


async def evict(host: Host, agent_id: str) -> None:
    await stored(host, agent_id)
    await host.admin.crash(agent_id)
    while agent_id in host.runtime.agent_cache.agents:
        await asyncio.sleep(0)


async def long_history(invocations: int) -> None:
    short, long = await recovery_seconds(1000), await recovery_seconds(invocations)
    report("recovery after 1,000 invocations, with every(100)", short * 1000, "ms")
    report(f"recovery after {invocations:,} invocations, over that", long / short, "times")


async def measure_wake_up() -> None:
    async with scratch_host(APP) as host:
        for size in (100, 1000, 10_000):
            times = []
            for _ in range(101):
                times.append(await measure_seconds(host.agent("Sleeper", size).size()))
                await evict(host, f"Sleeper({size})")
            median = statistics.median(times) * 1000
            report(f"a call to an evicted agent that holds {size:,} ints", median, "ms")


def main() -> None:
    quick = "--quick" in sys.argv
    # This comes first, so that no process whose memory is measured has to build or compile.
    asyncio.run(measure_wake_up())
    asyncio.run(long_history(10_000 if quick else 100_000))
    for count in (100,) if quick else (100, 1000, 10_000):
        asyncio.run(manual_update(count))
    for mebibytes in (13,) if quick else (13, 128):
        large_snapshots(mebibytes)


if __name__ == "__main__":
    main()
