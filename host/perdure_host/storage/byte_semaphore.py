"""Limits the total size of the large values that are being replayed at one time."""

import asyncio
from collections import deque


class ByteSemaphore:
    """Serves its waiters in order. A request for more than the capacity is served when nothing else is held."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._held_bytes = 0
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def acquire_bytes(self, size: int) -> None:
        self._waiters.append((size, waiter := asyncio.get_running_loop().create_future()))
        self.release_bytes(0)
        try:
            await waiter
        except asyncio.CancelledError:
            self.release_bytes(0 if waiter.cancelled() else size)
            raise

    def release_bytes(self, size: int) -> None:
        self._held_bytes -= size
        while self._waiters:
            next_size, waiter = self._waiters[0]
            if not waiter.done():
                if self._held_bytes and self._held_bytes + next_size > self._capacity_bytes:
                    return
                self._held_bytes += next_size
                waiter.set_result(None)
            self._waiters.popleft()
