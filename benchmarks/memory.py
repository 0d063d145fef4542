"""The memory budget: peak memory under it, and the CPU time of work that should not grow, at N and 10 N. Linux only."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable, Iterator

import click
from measuring import APPS, pss_mb, report, scratch_host, serve_empty_responses
from portable import against_option, compare_releases

from perdure_host import Host, InvocationError
from perdure_host.process_memory import read_private_bytes
from perdure_host.testing.clock import ControllableClock

APP = APPS / "hogs.py"
MIB = 1 << 20


@contextlib.contextmanager
def sample_private_bytes() -> Iterator[list[int]]:
    """Yields a list to which a thread appends the process's private memory every millisecond."""
    samples, stop = [read_private_bytes()], threading.Event()

    def append_samples() -> None:
        while not stop.wait(0.001):
            samples.append(read_private_bytes())

    thread = threading.Thread(target=append_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()


async def measure_cpu_ms(step: Callable[[int], Awaitable[object]], count: int) -> float:
    start_time = time.process_time()
    for number in range(count):
        await step(number)
    return 1000 * (time.process_time() - start_time) / count


async def measure_peaks(budget_bytes: int) -> None:
    async def allocate_in_turn(host: Host, size: int, count: int) -> None:
        for number in range(count):
            await host.agent("Hog", str(number)).allocate(size)

    async def accumulate_at_once(host: Host, size: int, count: int) -> None:
        calls = [host.agent("Hog", str(number)).accumulate(size) for number in range(count)]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(outcome, InvocationError if size > budget_bytes else int), outcome

    async def allocate_at_once(host: Host, size: int, count: int) -> None:
        await asyncio.gather(*(host.agent("Hog", str(number)).allocate(size) for number in range(count)))

    for title, run, size, count in (
        ("small agents", allocate_in_turn, 1, budget_bytes // MIB),
        ("92 idle agents of 4% of the budget", allocate_in_turn, budget_bytes // 25, 92),
        ("20 agents that each freed 20% of the budget", allocate_in_turn, budget_bytes // 5, 20),
        ("16 concurrent allocations of 20% of the budget", allocate_at_once, budget_bytes // 5, 16),
        ("8 concurrent calls of 40% of the budget", accumulate_at_once, budget_bytes * 2 // 5, 8),
        ("4 concurrent calls that allocate without end", accumulate_at_once, 2 * budget_bytes, 4),
    ):
        async with scratch_host(APP, max_resident_bytes=budget_bytes) as host:
            await host.agent("Bystander", "a").add()
            initial_mb = pss_mb()
            with sample_private_bytes() as samples:
                await run(host, size, count)
            report(f"Peak growth, {title}", (max(samples) - samples[0]) / budget_bytes, "budgets")
            report("  afterwards, the metric", host.runtime.get_stats().instance_bytes / MIB, "MiB")
            report("  afterwards, the growth of PSS", (pss_mb() - initial_mb) * 1e6 / MIB, "MiB")


async def measure_polling(count: int) -> None:
    clock = ControllableClock()
    async with serve_empty_responses() as url, scratch_host(APP, clock=clock) as host:

        async def wake_agent(number: int) -> None:
            clock.jump_to(clock.now() + 15_000_000)
            await host.runtime.wake_due_agents()
            await host.runtime.wait_until_idle()

        await host.agent("Hog", "a").poll.send(url, 12 * count)
        await host.runtime.wait_until_idle()
        for wake_count, skipped_count in (count, count), (10 * count, 8 * count):
            await measure_cpu_ms(wake_agent, skipped_count)
            report(f"CPU of a polling loop's wake after {wake_count:,}", await measure_cpu_ms(wake_agent, count), "ms")


async def measure_queries(message_count: int, query_count: int) -> None:
    async with scratch_host(APP) as host:

        async def measure_chat(size: int) -> None:
            chat = host.agent("Chat", f"{size} messages")
            await chat.append(size)
            await chat.count_messages()
            cpu_ms = await measure_cpu_ms(lambda _: chat.count_messages(), query_count)
            report(f"CPU of a query of the length of {size:,} messages", cpu_ms, "ms")
            cpu_ms = await measure_cpu_ms(lambda _: chat.list_latest(10), query_count)
            report(f"CPU of a query of the last 10 of {size:,} messages", cpu_ms, "ms")

        await measure_chat(message_count)
        await measure_chat(10 * message_count)
        for count in 60, 70:

            async def query_agent(number: int, count: int = count) -> None:
                await host.agent("Chat", str(number % count)).count_messages()

            await measure_cpu_ms(query_agent, count)
            report(f"CPU of a query in turn over {count} agents", await measure_cpu_ms(query_agent, 3 * count), "ms")


async def measure_cyclic_scan(capacity: int) -> None:
    for count in capacity, capacity * 11 // 10:
        async with scratch_host(APP, max_resident=capacity) as host:
            hits: list[bool] = []

            async def call_agent(number: int, count: int = count, hits: list[bool] = hits) -> None:
                hits.append(host.runtime.is_agent_loaded(f'Hog("{number % count}")'))
                await host.agent("Hog", str(number % count)).add()

            await measure_cpu_ms(call_agent, 2 * count)
            cpu_ms = await measure_cpu_ms(call_agent, 4 * count)
            report(f"CPU of a call in turn over {count:,} agents, of which {capacity:,} fit", cpu_ms, "ms")
            report("  calls that hit", 100 * sum(hits[2 * count :]) / (4 * count), "%")


async def run_measurements(quick: bool) -> None:
    await measure_peaks((128 if quick else 512) * MIB)
    await measure_polling(24 if quick else 240)
    await measure_queries(1000, 30 if quick else 300)
    for capacity in (100,) if quick else (100, 1000):
        await measure_cyclic_scan(capacity)


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Smaller sizes, to see that everything works.")
@against_option
def main(quick: bool, against: str | None) -> None:
    compare_releases("measure_agent_memory", 50 if quick else 500, against)
    # The controllable clock needs the standard event loop.
    asyncio.run(run_measurements(quick))


if __name__ == "__main__":
    main()
