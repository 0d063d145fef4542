"""The worker processes of one host. They start on demand, and each serves the source of one revision."""

import asyncio
import os

from .attempts import AttemptFailure, AttemptOutcome, AttemptRequest
from .process import AttemptListener, WorkerProcess
from .source import ActivitySource

_IDLE_SECONDS = 60
# An activity's timeout may be shorter than the imports of its module, which are not part of an attempt.
_MIN_IMPORT_TIMEOUT_SECONDS = 120


class WorkerPool:
    def __init__(self, max_workers: int) -> None:
        self._max_workers = max_workers
        self._loop = asyncio.get_running_loop()
        self._workers: set[WorkerProcess] = set()
        #: Each with the loop time at which it became idle, oldest first.
        self._idle_workers: dict[WorkerProcess, float] = {}
        self._idle_timer: asyncio.TimerHandle | None = None
        # Starting is CPU-bound. With this limit, a burst of short attempts shares the workers that are ready first.
        self._max_starting_count = max(2, os.process_cpu_count() or 1)
        self._starting_count = 0
        #: Serves attempts in order of arrival. Its holder waits for `_changed`.
        self._queue_lock = asyncio.Lock()
        self._changed = asyncio.Event()

    async def run_attempt(
        self, source: ActivitySource, request: AttemptRequest, listener: AttemptListener, timeout: float
    ) -> AttemptOutcome:
        """Runs `request` once a worker is available. A cancellation or the `timeout` kills that worker."""
        try:
            worker, is_new = await self._acquire_worker(source)
        except OSError as error:
            return AttemptFailure("worker-died", "", f"cannot start a worker process: {error}", "", None, True)
        try:
            if is_new:
                try:
                    failure = await worker.wait_until_ready(listener, max(timeout, _MIN_IMPORT_TIMEOUT_SECONDS))
                finally:
                    self._starting_count -= 1
                    self._changed.set()
                if failure:
                    return failure
            return await worker.run_attempt(request, listener, timeout)
        finally:
            if not worker.is_killed:
                self._release_worker(worker)

    async def _acquire_worker(self, source: ActivitySource) -> tuple[WorkerProcess, bool]:
        """Returns a worker for `source`, and whether it has just been started."""
        async with self._queue_lock:
            while True:
                # The most recently used one, so that the others time out after a burst.
                for worker in reversed(self._idle_workers):
                    if worker.source is source:
                        del self._idle_workers[worker]
                        return worker, False
                if len(self._workers) < self._max_workers:
                    if self._starting_count < self._max_starting_count:
                        self._workers.add(worker := WorkerProcess(source, self._remove_worker))
                        self._starting_count += 1
                        return worker, True
                elif self._idle_workers and not any(worker.is_killed for worker in self._workers):
                    self._stop_oldest_idle_worker()
                self._changed.clear()
                await self._changed.wait()

    def _release_worker(self, worker: WorkerProcess) -> None:
        self._idle_workers[worker] = self._loop.time()
        self._changed.set()
        if self._idle_timer is None:
            self._idle_timer = self._loop.call_later(_IDLE_SECONDS, self._stop_expired_workers)

    def _stop_oldest_idle_worker(self) -> None:
        worker = next(iter(self._idle_workers))
        del self._idle_workers[worker]
        worker.kill()

    def _stop_expired_workers(self) -> None:
        self._idle_timer = None
        while self._idle_workers:
            if (remaining := next(iter(self._idle_workers.values())) + _IDLE_SECONDS - self._loop.time()) > 0:
                self._idle_timer = self._loop.call_later(remaining, self._stop_expired_workers)
                return
            self._stop_oldest_idle_worker()

    def _remove_worker(self, worker: WorkerProcess) -> None:
        self._workers.discard(worker)
        self._idle_workers.pop(worker, None)
        self._changed.set()

    async def close(self) -> None:
        """Kills all workers, and waits until they have exited."""
        self._max_workers = 0
        self._idle_workers.clear()
        if self._idle_timer:
            self._idle_timer.cancel()
        for worker in self._workers:
            worker.kill()
        while self._workers:
            self._changed.clear()
            await self._changed.wait()
