"""The timed workloads. Each verifies its responses, and returns its measurements by name."""

import asyncio
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from systems.base import System, assert_equal

Figures = dict[str, float]
_CLIENTS = 64
_AGENT_CLIENTS = 32


class Sizes(NamedTuple):
    calls: int = 1000
    load_seconds: float = 5
    steps: int = 1000
    parked_steps: int = 5000
    payloads: int = 16
    items: int = 2000
    idle_seconds: float = 3
    agents: int = 3000
    #: The largest fraction of those agents that may still be in memory when their second calls begin.
    max_loaded_fraction: float = 0.35
    #: The timeout of each pass over the agents. A slow system is measured on those that it reaches.
    pass_seconds: float = 60


QUICK = Sizes(
    calls=20,
    load_seconds=0.5,
    steps=20,
    parked_steps=50,
    payloads=2,
    items=20,
    idle_seconds=0.5,
    agents=64,
    max_loaded_fraction=1,
)


async def _measure_seconds(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def start(system: System) -> Figures:
    began = time.perf_counter()
    await system.start()
    assert_equal(await system.first_answer(), 1, "the first answer")
    return {"start": time.perf_counter() - began}


async def measure_memory(system: System, sizes: Sizes) -> Figures:
    await asyncio.sleep(sizes.idle_seconds)
    return {"memory": sum(process.memory_full_info().pss for process in system.processes.all()) / 2**20}


async def measure_latency(system: System, sizes: Sizes) -> Figures:
    await system.load(["warm"], sizes.calls // 20, 10)
    (samples,) = await system.load(["solo"], sizes.calls, 120)
    assert_equal(len(samples), sizes.calls, "calls")
    return {"latency": statistics.median(samples) * 1e3}


async def measure_steps(system: System, sizes: Sizes) -> Figures:
    await system.steps(10)
    return {"steps": sizes.steps / await _measure_seconds(system.steps(sizes.steps))}


async def measure_activities(system: System, sizes: Sizes) -> Figures:
    await system.run_activities(10)
    return {"activities": sizes.steps / await _measure_seconds(system.run_activities(sizes.steps))}


async def measure_items(system: System, sizes: Sizes) -> Figures:
    if await system.receive_items(10) is None:
        return {}
    began = time.perf_counter()
    items = await system.receive_items(sizes.items)
    seconds = time.perf_counter() - began
    assert_equal(items, list(range(sizes.items)), "the items")
    return {"items": sizes.items / seconds}


async def measure_payload(system: System, sizes: Sizes) -> Figures:
    for index in range(sizes.payloads // 2):
        assert_equal(await system.payload(index), 1 << 20, "the payload's size")
    samples = [await _measure_seconds(system.payload(sizes.payloads + index)) for index in range(sizes.payloads)]
    return {"payload": statistics.median(samples) * 1e3}


async def measure_recovery(system: System, sizes: Sizes) -> Figures:
    await system.start_parked_invocation(sizes.parked_steps)
    total = await system.wait_for_parked_sum()
    await asyncio.sleep(2)  # The wait itself must reach the disk.
    system.processes.kill("worker")
    began = time.perf_counter()
    await system.start_worker()
    assert_equal(await system.release(), total, "the replayed sum")
    return {"restart": time.perf_counter() - began, "replay": await system.replay_seconds()}


async def measure_throughput(system: System, sizes: Sizes) -> Figures:
    keys = [f"key{number}" for number in range(_CLIENTS)]
    await system.load(keys, 2, sizes.load_seconds)
    began = time.perf_counter()
    clients = await system.load(keys, 1_000_000, sizes.load_seconds)
    return {"throughput": sum(1 + len(samples) for samples in clients) / (time.perf_counter() - began)}


async def measure_agents(system: System, sizes: Sizes) -> Figures:
    async def measure_pass(keys: list[str], expected: int) -> tuple[int, float]:
        began = time.perf_counter()
        values = await system.increment_counters(keys, _AGENT_CLIENTS, sizes.pass_seconds)
        seconds = time.perf_counter() - began
        assert_equal(set(values), {expected}, "the counters' values")
        return len(values), len(values) / seconds

    await measure_pass([f"warm{number}" for number in range(_AGENT_CLIENTS)], 1)
    keys = [f"agent{number}" for number in range(sizes.agents)]
    agent_count, creation_rate = await measure_pass(keys, 1)
    figures = {"new agents": creation_rate, "agent count": agent_count}
    if (loaded_count := await system.count_loaded_agents()) is not None:
        figures["loaded agents"] = loaded_count = min(loaded_count, agent_count)
        if loaded_count > sizes.max_loaded_fraction * agent_count:
            raise AssertionError(f"{loaded_count} of {agent_count} agents are in memory, so too few were evicted")
    _, figures["evicted agents"] = await measure_pass(keys[:agent_count], 2)
    return figures


async def measure_syncs(system: System, sizes: Sizes) -> Figures:
    """Shows that a system syncs what it commits. Needs strace."""
    trace, count = system.processes.directory / "syncs.trace", 50

    async def count_syncs(work: Awaitable[object]) -> float:
        targets = [f"-p{process.pid}" for process in system.processes.all()]
        with subprocess.Popen(["strace", "-fqq", "-etrace=fsync,fdatasync", f"-o{trace}", *targets]) as tracer:
            try:
                await asyncio.sleep(0.5)
                await work
            finally:
                tracer.send_signal(signal.SIGINT)
        return len(re.findall(r"sync\(", trace.read_text())) / count

    return {
        "call syncs": await count_syncs(system.load(["traced"], count - 1, 60)),
        "step syncs": await count_syncs(system.steps(count)),
        "activity syncs": await count_syncs(system.run_activities(count)),
    }


#: In running order: idle memory first, and the heavy load late, so that its backlog disturbs no timing.
WORKLOADS: dict[str, Callable[[System, Sizes], Awaitable[Figures]]] = {
    workload.__name__.removeprefix("measure_"): workload
    for workload in (
        measure_memory,
        measure_latency,
        measure_steps,
        measure_activities,
        measure_items,
        measure_payload,
        measure_recovery,
        measure_throughput,
        measure_agents,
        measure_syncs,
    )
}
