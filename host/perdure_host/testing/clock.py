"""A clock that can be frozen and advanced. The caller decides when advancing it is safe."""

import asyncio
import heapq
import itertools
from collections.abc import Callable

from ..clock import Clock


class ControllableClock(Clock):
    """Counts whole microseconds, as entries do, so that a wait of an hour ends exactly an hour later."""

    def __init__(self, start: int | None = None) -> None:
        super().__init__()
        self.wall_ns = self.steady_ns
        self._offset = 0 if start is None else start - self._read_real_time()
        self._frozen_at = start
        self._timers: list[tuple[int, int, asyncio.TimerHandle, Callable[[], object]]] = []
        #: How many timers have fired.
        self.fired_count = 0
        self._sequence = itertools.count()
        self._loop_timer: asyncio.TimerHandle | None = None

    def _read_real_time(self) -> int:
        return super().steady_ns() // 1000

    def now(self) -> int:
        return self._read_real_time() + self._offset if self._frozen_at is None else self._frozen_at

    def steady_ns(self) -> int:
        return self.now() * 1000

    @property
    def is_frozen(self) -> bool:
        return self._frozen_at is not None

    def freeze_time(self) -> None:
        self._frozen_at = self.now()

    def resume_time(self) -> None:
        self._offset, self._frozen_at = self.now() - self._read_real_time(), None
        self._fire_due_timers()

    def jump_to(self, to: int) -> None:
        """Advances to the time `to`, if that is in the future, and fires the timers that are then due."""
        step = max(0, to - self.now())
        self._offset += step
        if self._frozen_at is not None:
            self._frozen_at += step
        self._fire_due_timers()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        # The loop never runs this handle. It only records a cancellation.
        handle = asyncio.TimerHandle(0, callback, (), asyncio.get_running_loop())
        delay = max(1, round(seconds * 1e6)) if seconds > 0 else 0
        heapq.heappush(self._timers, (self.now() + delay, next(self._sequence), handle, callback))
        self._schedule_loop_timer()
        return handle

    def get_next_timer_deadline(self) -> int | None:
        while self._timers and self._timers[0][2].cancelled():
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    def _fire_due_timers(self) -> None:
        try:
            while (due := self.get_next_timer_deadline()) is not None and due <= self.now():
                self.fired_count += 1
                heapq.heappop(self._timers)[3]()
        finally:
            self._schedule_loop_timer()

    def _schedule_loop_timer(self) -> None:
        if self._loop_timer:
            self._loop_timer.cancel()
        if (due := self.get_next_timer_deadline()) is not None and (not self.is_frozen or due <= self.now()):
            self._loop_timer = asyncio.get_running_loop().call_later((due - self.now()) / 1e6, self._fire_due_timers)
