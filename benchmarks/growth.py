"""The host's CPU time for N and for 10 N of each kind of work that should be linear."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import click
from measuring import APPS, report, scratch_host, serve_empty_responses

from perdure_host import Host
from perdure_host.testing.clock import ControllableClock

type Workload = Callable[[Host, int], Awaitable[object]]


async def measure_growth(title: str, workload: Workload, count: int) -> None:
    cpu_seconds = []
    for size in count, 10 * count:
        async with scratch_host(APPS / "hogs.py", clock=ControllableClock()) as host:
            await host.agent("Hog", "a").add()
            start_time = time.process_time()
            await workload(host, size)
            await host.runtime.wait_until_idle()
            cpu_seconds.append(time.process_time() - start_time)
        report(f"CPU of {size:,} {title}", cpu_seconds[-1], "s")
    report("  growth", cpu_seconds[1] / cpu_seconds[0], "times")


async def fire_timers(host: Host, count: int) -> None:
    clock, hog = host.runtime.services.clock, host.agent("Hog", "a")
    assert isinstance(clock, ControllableClock)
    due_seconds = clock.now() // 10**6 + 3600
    await hog.set_timers(count, due_seconds)
    clock.jump_to(due_seconds * 10**6)
    # A query is refused behind a long queue, so each follows a wait.
    while True:
        await host.runtime.wake_due_agents()
        await host.runtime.wait_until_idle()
        if await hog.read() > count:
            return


async def run_measurements(count: int) -> None:
    async with serve_empty_responses() as url:
        workloads: dict[str, Workload] = {
            "parallel requests": lambda host, size: host.agent("Hog", "a").fetch_all(url, size),
            "distinct children": lambda host, size: host.agent("Hog", "a").call_children(size),
            "calls in as_completed": lambda host, size: host.agent("Hog", "a").iterate_completed(size),
            "calls in a loop of races": lambda host, size: host.agent("Hog", "a").race_calls(size),
        }
        for title, workload in workloads.items():
            await measure_growth(title, workload, count)
    # The call that sets the timers also counts towards `max_queue`.
    await measure_growth("timers due together", fire_timers, 10 * count - 1)


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Smaller sizes, to see that everything works.")
def main(quick: bool) -> None:
    # The controllable clock needs the standard event loop.
    asyncio.run(run_measurements(20 if quick else 1000))


if __name__ == "__main__":
    main()
