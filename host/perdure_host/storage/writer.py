"""The thread that writes to the store, one transaction at a time.

The event loop blocks for a write that is expected to be short, because that is faster than being woken for it, and
lets the next group of commits grow. It continues without one that takes longer, or while instances wait to start.
"""

import asyncio
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from time import perf_counter

from ..time_slices import has_waiting_calls

_MAX_BLOCKING_SECONDS = 0.004


class _Job:
    __slots__ = ("error", "is_finished", "notify_loop", "on_done", "seconds", "work")

    def __init__(self, work: Callable[[], object], on_done: Callable[[Exception | None], None]) -> None:
        self.work = work
        self.on_done = on_done
        self.error: Exception | None = None
        self.seconds = 0.0
        self.is_finished = False
        #: Set once the event loop has continued, so that it must be notified.
        self.notify_loop: Callable[[_Job], object] | None = None


class Writer:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] | None = None
        # Released by the thread after each job.
        self._finished = threading.Lock()
        self._finished.acquire()
        self._job: _Job | None = None
        self._recent_seconds = 0.0
        #: Whether a job has been started, and its `on_done` has not been called.
        self.is_busy = False

    def start_job(self, work: Callable[[], object], on_done: Callable[[Exception | None], None]) -> None:
        """Runs `work` on the thread, and then `on_done` on the event loop, which may be before this returns."""
        assert not self.is_busy
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(
                target=_run_jobs, args=(self._jobs, self._finished), name="perdure-writer", daemon=True
            ).start()
            weakref.finalize(self, self._jobs.put, None)
        job = self._job = _Job(work, on_done)
        self.is_busy = True
        self._jobs.put(job)
        is_finished = False
        try:
            should_block = self._recent_seconds < _MAX_BLOCKING_SECONDS / 2 and not has_waiting_calls()
            timeout = _MAX_BLOCKING_SECONDS if should_block else 0
            is_finished = self._finished.acquire(timeout=timeout)
        finally:
            if not is_finished:
                # A reference to `job` here would form a cycle, which keeps its data until a garbage collection.
                loop = asyncio.get_running_loop()
                job.notify_loop = lambda finished_job: loop.call_soon_threadsafe(self._collect_job, finished_job)
        if is_finished:
            self._report_result(job)
        elif job.is_finished:
            self.finish_job()

    def _collect_job(self, job: _Job) -> None:
        if self._job is job:
            self.finish_job()

    def finish_job(self) -> None:
        """Blocks until the job in progress, if any, has ended, and calls its `on_done`."""
        if job := self._job:
            self._finished.acquire()
            self._report_result(job)

    def block_until_written(self) -> None:
        """Blocks until the job in progress has ended. Its `on_done` is called later."""
        if self._job:
            with self._finished:
                pass

    def _report_result(self, job: _Job) -> None:
        self._job, self.is_busy = None, False
        self._recent_seconds = (self._recent_seconds + min(job.seconds, 3 * _MAX_BLOCKING_SECONDS)) / 2
        job.on_done(job.error)


def _run_jobs(jobs: queue.SimpleQueue[_Job | None], finished: threading.Lock) -> None:
    while job := jobs.get():
        start_time = perf_counter()
        try:
            job.work()
        except Exception as error:
            job.error = error
        job.seconds, job.is_finished = perf_counter() - start_time, True
        finished.release()
        if job.notify_loop:
            # The event loop may have closed meanwhile.
            with contextlib.suppress(RuntimeError):
                job.notify_loop(job)
        del job
