"""One run of one system, from an empty data directory under TMPDIR. compare.py starts it and reads its JSON."""

import asyncio
import contextlib
import importlib
import json
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import uvloop
import workloads
from processes import Processes
from systems.base import System
from workloads import Figures

_WORKLOAD_SECONDS = 300


def _read_other_cpu_seconds() -> dict[int, float]:
    """The CPU time so far of each process that is no part of this run."""
    own = {psutil.Process().pid, *(child.pid for child in psutil.Process().children(recursive=True))}
    return {
        process.pid: sum(process.info["cpu_times"][:2])
        for process in psutil.process_iter(["cpu_times", "cmdline"])
        # Kernel threads, which have no command line, work for the system under test.
        if process.pid not in own and process.info["cmdline"] and process.info["cpu_times"]
    }


async def _run(system: System, names: list[str], sizes: workloads.Sizes) -> Figures:
    system.prepare_app()
    before, began = _read_other_cpu_seconds(), time.monotonic()
    figures = await workloads.start(system)
    system.processes.require_loopback()
    for name, workload in workloads.WORKLOADS.items():
        if name in names:
            figures |= await asyncio.wait_for(workload(system, sizes), _WORKLOAD_SECONDS)
    others = sum(max(0.0, seconds - before.get(pid, 0.0)) for pid, seconds in _read_other_cpu_seconds().items())
    return figures | {"noise": others / (time.monotonic() - began)}


async def measure(system: str, installed: str, database: str | None, names: list[str], quick: bool) -> Figures:
    module, _, store = system.partition("-")
    kind: type[System] = getattr(importlib.import_module(f"systems.{module}"), module.title())
    async with contextlib.AsyncExitStack() as stack:
        processes = Processes(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=f"{system}-"))))
        stack.callback(processes.kill_all)
        url = None
        if store:
            import postgres

            if database:
                url = stack.enter_context(postgres.scratch_database(database))
            else:
                url = await stack.enter_async_context(postgres.own_server(Path(installed, "postgres/bin"), processes))
        try:
            sizes = workloads.QUICK if quick else workloads.Sizes()
            return await _run(kind(Path(installed), processes, url), names, sizes)
        except Exception:
            for log in processes.directory.glob("*.log"):
                print(f"--- {log.name}\n{log.read_text()[-2000:]}", file=sys.stderr)
            raise


if __name__ == "__main__":
    # The children are in sessions of their own, so only unwinding ends them.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    order: dict[str, Any] = json.load(sys.stdin)
    print(json.dumps(uvloop.run(measure(**order))))
