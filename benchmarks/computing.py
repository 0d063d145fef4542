"""The same methods in an agent and on this Python."""

import asyncio
import runpy
import statistics
import sys
import timeit

from measuring import APPS, median_seconds, report, scratch_host

APP = APPS / "computations.py"


async def main(runs: int) -> None:
    native = runpy.run_path(str(APP))["Computer"]()
    async with scratch_host(APP) as host:
        for name in ("loop", "words", "json", "sqlite", "sha256"):
            here, there = getattr(native, name), getattr(host.agent("Computer"), name)
            assert await there() == here()
            plain = statistics.median(timeit.repeat(here, "import gc; gc.enable()", number=1, repeat=runs))
            report(f"{name}: time in an agent over native time", await median_seconds(there, runs) / plain, "times")


if __name__ == "__main__":
    asyncio.run(main(1 if "--quick" in sys.argv else 5))
