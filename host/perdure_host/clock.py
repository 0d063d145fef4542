"""The host's clock. All time readings and timers go through it, so that the test kit can advance it."""

import asyncio
import time
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        #: Nanoseconds since 1970.
        self.wall_ns: Callable[[], int] = time.time_ns
        self._anchor_ns = time.time_ns() - time.monotonic_ns()

    def now(self) -> int:
        """Returns microseconds since 1970, the unit of entries."""
        return self.wall_ns() // 1000

    def steady_ns(self) -> int:
        """Returns the wall time at start-up plus the elapsed time: it is monotonic, and includes downtime."""
        return self._anchor_ns + time.monotonic_ns()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, callback)

    async def sleep(self, seconds: float) -> None:
        done = asyncio.Event()
        timer = self.call_later(seconds, done.set)
        try:
            await done.wait()
        finally:
            timer.cancel()
