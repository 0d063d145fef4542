"""Shares the event loop among work that can wait, so that each iteration stays short for the work that cannot.

Such work waits for a turn before each slice. An iteration admits slices, in order of priority, until they have used
its budget.
"""

import asyncio
import enum
import importlib
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterable
from time import perf_counter

#: The time after which long work gives up the event loop, and an iteration admits no further slice.
SLICE_SECONDS = 0.002
#: Converting a larger value takes more than one slice.
LARGE_PAYLOAD_BYTES = 256 << 10
# While higher priorities fill every iteration, the lowest still leads in one of this many.
_STARVATION_ITERATIONS = 4
# `sys.modules` also has the modules that another thread is still loading.
_imported_names: set[str] = set()


class Priority(enum.IntEnum):
    #: The start of an instance for a caller that waits.
    CALL = 0
    #: The next slice of a computation, a replay or a scan.
    CONTINUATION = 1
    #: Timers, recoveries, and invocations that only other agents wait for.
    BACKGROUND = 2


class _TurnQueue:
    def __init__(self) -> None:
        self.waiters: tuple[deque[asyncio.Future[None]], ...] = tuple(deque() for _ in Priority)
        self._deadline = 0.0
        self._admitted_count = self._iteration_count = 0
        self._is_scheduled = self.has_call_backlog = False

    def try_admit(self) -> bool:
        now = perf_counter()
        self._deadline = self._deadline or now + SLICE_SECONDS
        self._admitted_count += now < self._deadline
        self.schedule_next_iteration()
        return now < self._deadline

    def schedule_next_iteration(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._begin_iteration)

    def _begin_iteration(self) -> None:
        """Wakes somewhat more waiters than the last budget admitted. Those that find it used return to their queue."""
        wake_count, self._admitted_count = 2 * self._admitted_count + 1, 0
        self._deadline, self._is_scheduled = 0.0, False
        self._iteration_count += 1
        self.has_call_backlog = len(self.waiters[Priority.CALL]) > wake_count
        for queue in self.waiters if self._iteration_count % _STARVATION_ITERATIONS else self.waiters[::-1]:
            while queue and wake_count:
                if not (waiter := queue.popleft()).done():
                    waiter.set_result(None)
                    wake_count -= 1
        if any(self.waiters):
            self.schedule_next_iteration()


_queues: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _TurnQueue] = weakref.WeakKeyDictionary()


def has_waiting_calls() -> bool:
    """Returns whether callers wait for turns, so that the event loop has work for its next iterations."""
    queue = _queues.get(asyncio.get_running_loop())
    return queue is not None and queue.has_call_backlog


class Turn:
    """One task's claim on the event loop."""

    __slots__ = ("_waiter", "priority")

    def __init__(self, priority: Priority) -> None:
        self.priority = priority
        self._waiter: asyncio.Future[None] | None = None

    def raise_priority(self, priority: Priority) -> None:
        self.priority = priority
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, *, must_yield: bool = False) -> None:
        """Returns when the task may run a slice. Unless `must_yield` is true, that may be at once."""
        loop = asyncio.get_running_loop()
        queue = _queues.get(loop) or _queues.setdefault(loop, _TurnQueue())
        if not (must_yield or any(queue.waiters)) and queue.try_admit():
            return
        enqueue = deque.append
        while True:
            self._waiter = loop.create_future()
            enqueue(queue.waiters[self.priority], self._waiter)
            queue.schedule_next_iteration()
            await self._waiter
            if queue.try_admit():
                return
            enqueue = deque.appendleft


async def end_slice() -> None:
    """Gives up the event loop in the middle of long work."""
    await Turn(Priority.CONTINUATION).wait(must_yield=True)


async def run_conversion[T](size: int, convert: Callable[[], T]) -> T:
    """Runs `convert`, whose input has `size` bytes, on a thread if that is large."""
    return await asyncio.to_thread(convert) if size > LARGE_PAYLOAD_BYTES else convert()


async def import_on_thread(name: str) -> None:
    """Imports a module that takes many slices to load. The caller then imports from it as usual."""
    if name not in _imported_names:
        await asyncio.to_thread(importlib.import_module, name)
        _imported_names.add(name)


async def iterate_in_slices[T](items: Iterable[T]) -> AsyncIterator[T]:
    deadline = perf_counter() + SLICE_SECONDS
    for item in items:
        yield item
        if perf_counter() > deadline:
            await end_slice()
            deadline = perf_counter() + SLICE_SECONDS


def run_steps[T](steps: Generator[None, None, T]) -> T:
    """Runs a generator that yields wherever it may pause, without a pause, and returns its result."""
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            result: T = stop.value
            return result


async def run_steps_in_slices[T](steps: Generator[None, None, T]) -> T:
    results: list[T] = []

    def record_result() -> Generator[None]:
        results.append((yield from steps))

    async for _ in iterate_in_slices(record_result()):
        pass
    return results[0]


def resolve_future[T](future: asyncio.Future[T], value: T, error: BaseException | None) -> None:
    """Sets `error` or else `value` on `future`, unless it is already done or cancelled."""
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(value)
