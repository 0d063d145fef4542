"""The store's size under steady load with retention, and the time of a search for failures as the store grows."""

import asyncio
import contextlib
import os

import click
from measuring import APPS, median_seconds, report, scratch_host

from perdure_host import Host, InvocationError
from perdure_host.testing.clock import ControllableClock

APP = APPS / "hogs.py"
CLIENT_COUNT = 50
CALLS_PER_FAILURE = 100
STEPS_PER_DAY = 4


async def measure_steady_size(day_count: int) -> None:
    """Every 6 hours, 10 agents get 200 calls of 10 kB, and 10 new agents get one each."""
    clock = ControllableClock()
    async with scratch_host(APP, clock=clock) as host:
        for step in range(1, day_count * STEPS_PER_DAY + 1):
            agents = [host.agent("Account", str(number % 10)) for number in range(200)]
            agents += [host.agent("Visit", f"{step}-{number}") for number in range(10)]
            await asyncio.gather(*(agent.echo(os.urandom(5000).hex()) for agent in agents))
            await host.runtime.wait_until_idle()
            clock.jump_to(clock.now() + 86_400 * 10**6 // STEPS_PER_DAY)
            await host.runtime.wake_due_agents()
            await host.runtime.wait_until_idle()
            if step % (2 * STEPS_PER_DAY) == 0:
                size = host.runtime.store.measure_size()
                report(f"The data directory after {step // STEPS_PER_DAY} days", size / 1e6, "MB")


async def make_calls(host: Host, name: str, count: int) -> None:
    hog = host.agent("Hog", name)
    for _ in range(count // CALLS_PER_FAILURE):
        await asyncio.gather(*(hog.add() for _ in range(CALLS_PER_FAILURE - 1)))
        with contextlib.suppress(InvocationError):
            await hog.fail()


async def measure_failure_search(count: int) -> None:
    async with scratch_host(APP) as host:
        stored_count = 0
        for total in count, 10 * count:
            share = (total - stored_count) // CLIENT_COUNT
            await asyncio.gather(*(make_calls(host, str(number), share) for number in range(CLIENT_COUNT)))
            stored_count = total
            seconds = await median_seconds(lambda: host.admin.invocations(failed=True, since="24h"), 21)
            report(f"The newest 100 failures among {total:,} invocations", 1000 * seconds, "ms")


async def run_measurements(quick: bool) -> None:
    await measure_steady_size(6 if quick else 16)
    await measure_failure_search(10_000 if quick else 100_000)


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Smaller sizes, to see that everything works.")
def main(quick: bool) -> None:
    # The controllable clock needs the standard event loop.
    asyncio.run(run_measurements(quick))


if __name__ == "__main__":
    main()
