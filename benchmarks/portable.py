"""Workloads that use only what every release offers, so that one run can compare this checkout with an earlier commit.

Each runs in a process of its own, which prints its figures as JSON.
"""

import asyncio
import importlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Awaitable
from pathlib import Path

import click
from measuring import APPS, measure_seconds, report, scratch_host

#: By title, a value and its unit.
type Figures = dict[str, tuple[float, str]]

ROW_BYTES = 1000
against_option = click.option("--against", metavar="COMMIT", help="Also runs the portable workloads on this commit.")


async def measure_file_speed(size_mib: int) -> Figures:
    figures: Figures = {}
    size, row_count, call_count = size_mib << 20, (size_mib << 20) // ROW_BYTES, 20 * size_mib

    async def measure_rate(title: str, amount: float, unit: str, call: Awaitable[object], expected: object) -> None:
        task = asyncio.ensure_future(call)
        figures[title] = amount / await measure_seconds(task), unit
        assert task.result() == expected, f"{title} returned {task.result()}, not {expected}"

    async with scratch_host(APPS / "disks.py") as host:
        for block_bytes, label in (1 << 20, "1 MiB"), (4096, "4 KiB"):
            disk, title = host.agent("Disk", label), f"a {size_mib} MiB file, {label} at a time"
            await disk.write(0, block_bytes)
            await measure_rate(f"write {title}", size / 1e6, "MB/s", disk.write(size, block_bytes), None)
            await measure_rate(f"read {title}", size / 1e6, "MB/s", disk.read(block_bytes), size)
            await host.admin.delete(f'Disk("{label}")')
        disk, title = host.agent("Disk", "small"), f"{call_count:,} files of {ROW_BYTES:,} bytes"
        await disk.write_files(0, 0)
        await measure_rate(f"write {title}", call_count, "/s", disk.write_files(call_count, ROW_BYTES), None)
        await measure_rate(f"read {title}", call_count, "/s", disk.read_files(call_count), call_count * ROW_BYTES)
        table, row_bytes = host.agent("Table", "a"), row_count * ROW_BYTES
        await table.scan()
        title = f"{row_count:,} rows of {ROW_BYTES:,} bytes"
        await measure_rate(f"SQLite: insert {title}", row_bytes / 1e6, "MB/s", table.fill(row_count, ROW_BYTES), None)
        await measure_rate("  scan them", row_bytes / 1e6, "MB/s", table.scan(), row_bytes)
        await measure_rate("  read random rows", call_count, "/s", table.read_rows(call_count), call_count * ROW_BYTES)
        await measure_rate("  commit changes to random rows", call_count, "/s", table.change_rows(call_count), None)
    return figures


def _read_private_kib() -> int:
    """Returns the process's anonymous memory and page tables. Linux only."""
    return sum(map(int, re.findall(r"(?:RssAnon|VmPTE):\s*(\d+)", Path("/proc/self/status").read_text())))


async def measure_agent_memory(agent_count: int) -> Figures:
    samples_kib = []
    async with scratch_host(APPS / "basics.py", max_resident=2 * agent_count) as host:
        # The first batch pays for what the process allocates once.
        for batch in "first", "second":
            for number in range(agent_count):
                assert await host.agent("Counter", f"{batch} {number}").add(1) == 1
            samples_kib.append(_read_private_kib())
    title = f"Private memory of each of {agent_count:,} loaded counters"
    return {title: ((samples_kib[1] - samples_kib[0]) / agent_count, "KiB")}


def compare_releases(workload_name: str, size: int, commit: str | None) -> None:
    """Reports the figures of the function `workload_name`, and those of `commit` if it is given."""
    arguments = [__file__, workload_name, str(size)]
    figures = json.loads(subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE).stdout)
    earlier_figures = _measure_commit(commit, arguments) if commit else {}
    for title, (value, unit) in figures.items():
        report(title, value, unit)
        if title in earlier_figures:
            report(f"    at {commit}", earlier_figures[title][0], unit)
            report("    the ratio", value / earlier_figures[title][0], "times")


def _measure_commit(commit: str, arguments: list[str]) -> Figures:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
    with tempfile.TemporaryDirectory(prefix="perdure-release-") as directory:
        process = importlib.import_module("support.releases").Release(commit, Path(directory)).start_python(*arguments)
        stdout, stderr = process.communicate()
    if process.returncode:
        raise click.ClickException(f"the workload failed at {commit}:\n{stderr}")
    return dict(json.loads(stdout))


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](int(sys.argv[2])))))
