"""Spreads the starts of an agent's jobs over iterations of the event loop, since one commit may release thousands."""

import asyncio
from collections import deque

STARTS_PER_ITERATION = 6


class StartQueue:
    """Jobs start in the order in which they wait, which is the order of delivery of calls to other agents."""

    def __init__(self) -> None:
        self._waiters: deque[asyncio.Future[None]] = deque()
        #: Whether a job waits, or has been woken and has yet to run.
        self.is_active = False

    def wait_for_start(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        self._waiters.append(waiter := loop.create_future())
        if not self.is_active:
            self.is_active = True
            loop.call_soon(self._wake_waiters)
        return waiter

    def _wake_waiters(self) -> None:
        self.is_active = bool(self._waiters)
        for _ in range(min(len(self._waiters), STARTS_PER_ITERATION)):
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)
        if self.is_active:
            asyncio.get_running_loop().call_soon(self._wake_waiters)
