"""Lets a task wait for a state change, or for the whole runtime to be idle, without polling."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator


class ChangeEvent:
    """An event that wakes its current waiters on each `notify_waiters`, and has no state of its own."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] | None = None

    def notify_waiters(self) -> None:
        if waiters := self._waiters:
            self._waiters = None
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

    def wait(self) -> asyncio.Future[None]:
        """Returns a future that the next `notify_waiters` resolves."""
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if self._waiters is None:
            self._waiters = []
        self._waiters.append(waiter)
        return waiter

    async def wait_until(self, predicate: Callable[[], object]) -> None:
        while not predicate():
            await self.wait()


class BusyCounter:
    """Counts the units of work in progress that finish without a timer or an external event.

    Those are busy agents, a requested commit, argument validation, queries and message deliveries. One unit hands
    over to the next by resolving a future. The task that awaits it must call `begin` before it awaits again.
    """

    def __init__(self) -> None:
        self._count = 0
        self._busy_period_count = 0
        #: Notified when `is_busy` changes.
        self.changed = ChangeEvent()

    @property
    def is_busy(self) -> bool:
        return self._count > 0

    def begin(self) -> None:
        self._count += 1
        if self._count == 1:
            self._busy_period_count += 1
            self.changed.notify_waiters()

    def end(self) -> None:
        self._count -= 1
        if not self._count:
            self.changed.notify_waiters()

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, *_: object) -> None:
        self.end()

    @contextlib.contextmanager
    def pause_work(self) -> Iterator[None]:
        """Excludes a wait for another agent from the caller's work."""
        self.end()
        try:
            yield
        finally:
            self.begin()

    async def wait_until_idle(self) -> None:
        while True:
            await self.changed.wait_until(lambda: not self._count)
            busy_period_count = self._busy_period_count
            # The event loop runs callbacks in order, so each task that the last unit woke runs before this one.
            await asyncio.sleep(0)
            if self._busy_period_count == busy_period_count:
                return
