"""File speed, and what a small change adds to the next snapshot, each at a usual size and at ten times that."""

import asyncio
from collections.abc import Awaitable, Sequence

import click
from measuring import APPS, measure_seconds, report, scratch_host
from portable import ROW_BYTES, against_option, compare_releases

from perdure_host import Host
from perdure_host.storage.store import Write

MB = 1_000_000


class Meter:
    """Counts what the host commits."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._bytes = 0
        store = host.runtime.services.store
        commit = store.commit

        def count_commit(writes: Sequence[Write]) -> None:
            for write in writes:
                self._bytes += sum(map(len, write.blobs.values())) + (len(write.row.data) if write.row else 0)
            commit(writes)

        store.commit = count_commit  # type: ignore[method-assign]

    async def measure_save(self, call: Awaitable[object]) -> tuple[float, float]:
        """The megabytes and the seconds of a call and the snapshot after it."""
        await self._host.runtime.wait_until_idle()
        before = self._bytes
        took = await measure_seconds(call) + await measure_seconds(self._host.runtime.wait_until_idle())
        await asyncio.sleep(0)
        return (self._bytes - before) / MB, took


async def measure_database(host: Host, meter: Meter, megabytes: int) -> None:
    agent, rows = host.agent("Database", str(megabytes)), megabytes * MB // ROW_BYTES
    # In parts, as a database grows, since a snapshot holds its new data in memory.
    for _ in range(10):
        await meter.measure_save(agent.fill(rows // 10, ROW_BYTES))
    added, took = await meter.measure_save(agent.change(rows // 2))
    report(f"change one row of a {megabytes:,} MB database: added to the store", added, "MB")
    report("  the call and its snapshot", took * 1000, "ms")
    await host.admin.crash(f'Database("{megabytes}")')
    report("  the same after a restart", (await meter.measure_save(agent.change(rows // 3)))[1] * 1000, "ms")


async def small_files(host: Host, meter: Meter, count: int) -> None:
    directory = host.agent("Directory", str(count))
    await directory.read()
    _, took = await meter.measure_save(directory.write(count, "first"))
    report(f"write {count:,} small files and snapshot them", count / took, "files/s")
    report("  read them", count / await measure_seconds(directory.read()), "files/s")
    added, took = await meter.measure_save(directory.write(1, "second"))
    report("  change one: added to the store", added, "MB")
    report("  the call and its snapshot", took * 1000, "ms")
    await host.admin.crash(f'Directory("{count}")')
    report("  the same after a restart", (await meter.measure_save(directory.write(1, "third")))[1] * 1000, "ms")


async def measure_snapshots(quick: bool) -> None:
    async with scratch_host(APPS / "disks.py") as host:
        meter = Meter(host)
        for scale in (1, 10):
            await measure_database(host, meter, scale * (2 if quick else 100))
        for scale in (1, 10):
            await small_files(host, meter, scale * (300 if quick else 2000))


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Smaller sizes, to see that everything works.")
@against_option
def main(quick: bool, against: str | None) -> None:
    for scale in (1, 10):
        compare_releases("measure_file_speed", scale * (2 if quick else 16), against)
    asyncio.run(measure_snapshots(quick))


if __name__ == "__main__":
    main()
