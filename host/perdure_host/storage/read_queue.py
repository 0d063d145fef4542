"""Reads of the store that wait for the writer's thread, which runs them in batches and in order."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..time_slices import SLICE_SECONDS, resolve_future


class ReadQueue:
    def __init__(self) -> None:
        self._pending: deque[tuple[Callable[[], Any], asyncio.Future[Any]]] = deque()
        self._finished: deque[tuple[asyncio.Future[Any], Any, Exception | None]] = deque()

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add_read[T](self, read: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._pending.append((read, future))
        return future

    def run_batch(self) -> None:
        """On the writer's thread, runs reads for about one time slice, since commits wait meanwhile."""
        deadline = perf_counter() + SLICE_SECONDS
        while self._pending and not (self._finished and perf_counter() > deadline):
            read, future = self._pending.popleft()
            try:
                self._finished.append((future, None if future.done() else read(), None))
            except Exception as error:
                self._finished.append((future, None, error))

    def resolve_finished(self) -> None:
        while self._finished:
            resolve_future(*self._finished.popleft())
