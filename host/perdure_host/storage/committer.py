"""Group commit: all journals that request a commit while none is in progress share the next transaction."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from ..errors import StorageError
from ..time_slices import end_slice
from .read_queue import ReadQueue
from .store import Store, Write
from .writer import Writer

_log = logging.getLogger("perdure")


class Committable(Protocol):
    @property
    def is_storing_blobs(self) -> bool: ...

    def prepare_write(self) -> Write | None: ...

    def apply_commit_result(self, error: Exception | None) -> None: ...

    def run_commit_callbacks(self) -> None: ...


class BusyCounter(Protocol):
    def begin(self) -> None: ...

    def end(self) -> None: ...


class Committer:
    def __init__(self, store: Store, busy_counter: BusyCounter | None = None) -> None:
        """`busy_counter` counts each requested commit until after its callbacks."""
        self.store = store
        self._busy_counter = busy_counter
        self._writer = Writer()
        self._waiting: dict[Committable, None] = {}
        self._idle_waiters: list[asyncio.Future[None]] = []
        self._writes_in_progress: Sequence[Write] = ()
        self._reads = ReadQueue()
        self._is_job_scheduled = self._was_reading = False
        # Whether the latest transaction had a part of a large value.
        self._has_stored_blobs = False
        #: The error of the latest commit, or None if it succeeded.
        self.last_error: Exception | None = None

    @property
    def due(self) -> bool:
        return bool(self._waiting) or self._writer.is_busy

    @property
    def is_writing(self) -> bool:
        return self._writer.is_busy

    def add(self, journal: Committable) -> None:
        if not self._waiting:
            self._schedule_job()
            if self._busy_counter:
                self._busy_counter.begin()
        self._waiting[journal] = None

    def _schedule_job(self) -> None:
        if not self._is_job_scheduled:
            self._is_job_scheduled = True
            asyncio.get_running_loop().call_soon(self._start_job)

    def _start_job(self) -> None:
        """Starts at most one job in each iteration of the event loop. Reads and commits alternate."""
        self._is_job_scheduled = False
        if self._writer.is_busy:
            return
        self._was_reading = bool(self._reads) and not (self._was_reading and self._waiting)
        if self._was_reading:
            self._writer.start_job(self._reads.run_batch, self._finish_reads)
        else:
            self._commit_waiting()

    def _commit_waiting(self) -> None:
        if self._waiting and not self._writer.is_busy:
            group, self._waiting = self._waiting, {}
            if self._has_stored_blobs:
                group, self._has_stored_blobs = self._defer_blobs(group), False
            self._commit_group(group, self.store.commit)

    def _defer_blobs(self, group: dict[Committable, None]) -> dict[Committable, None]:
        """Returns the journals to commit now. Small commits have a transaction between any two of large blobs."""
        others = {journal: None for journal in group if not journal.is_storing_blobs}
        if not others:
            return group
        for journal in group.keys() - others.keys():
            self.add(journal)
        return others

    def commit(self) -> None:
        """Blocks until every requested commit has ended."""
        self._writer.finish_job()
        while self._waiting:
            self._commit_waiting()
            self._writer.finish_job()

    def commit_alone(self, journal: Committable, commit: Callable[[Sequence[Write]], None]) -> None:
        """Starts to commit `journal` with `commit` in place of the store's. No write may be in progress."""
        if self._busy_counter:
            self._busy_counter.begin()
        self._commit_group([journal], commit)

    def _commit_group(self, group: Collection[Committable], commit: Callable[[Sequence[Write]], None]) -> None:
        try:
            writes = [write for journal in group if (write := journal.prepare_write())]
        except Exception as error:
            self._finish_group(group, error)
            return
        if writes:
            self._writes_in_progress = writes
            self._has_stored_blobs = any(write.has_only_blobs for write in writes)
            self._writer.start_job(functools.partial(commit, writes), functools.partial(self._finish_group, group))
        else:
            self._finish_group(group, None)

    def _finish_group(self, group: Collection[Committable], error: Exception | None) -> None:
        if self._writes_in_progress:
            if error and not self.last_error:
                _log.error("a commit failed: %s", error)
            self.last_error = error
        try:
            for journal in group:
                journal.apply_commit_result(error)
            self._continue_after_write()
            # A separate loop, because a callback may append to any journal.
            for journal in group:
                journal.run_commit_callbacks()
        finally:
            if self._busy_counter:
                self._busy_counter.end()

    def _continue_after_write(self) -> None:
        """Lets the tasks that wait for an idle writer run before the next job."""
        self._writes_in_progress = ()
        if waiters := self._idle_waiters:
            self._idle_waiters = []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
        if self._waiting or self._reads:
            self._schedule_job()

    async def run_read[T](self, read: Callable[[], T], *, is_slow: bool = False) -> T:
        """Returns the result of `read`, which runs on the writer's thread if the store is remote or `is_slow` is true.

        On that thread it sees every commit that began before it.
        """
        if not (self.store.is_remote or is_slow):
            return read()
        self._schedule_job()
        return await self._reads.add_read(read)

    def _finish_reads(self, _error: Exception | None) -> None:
        self._reads.resolve_finished()
        self._continue_after_write()

    async def wait_until_not_writing(self) -> None:
        """Returns when no write is in progress. None starts before the caller's next await."""
        while self._writer.is_busy:
            self._idle_waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    @property
    def can_read_promptly(self) -> bool:
        return self.store.can_read_promptly(is_writing=self._writer.is_busy)

    async def wait_for_reads(self) -> None:
        """Returns when a read is unlikely to block the event loop, which continues while a database is stalled."""
        while not self.can_read_promptly:
            await self.wait_until_not_writing()
            if not self.can_read_promptly:
                with contextlib.suppress(StorageError):
                    await self.run_write(self.store.check_connection)
                return

    def block_while_writing(self, agent_id: str | None = None) -> None:
        """Blocks while a write, or one of `agent_id`, is in progress, so that a read cannot miss it."""
        if agent_id is None or any(write.agent_id == agent_id for write in self._writes_in_progress):
            self._writer.block_until_written()

    async def run_write[T](self, write: Callable[[], T], agent_id: str | None = None) -> T:
        """Runs another operation of the store on the writer's thread. `agent_id` names the agent that it changes."""
        await self.wait_until_not_writing()
        results: list[T] = []
        done: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

        def report_result(error: Exception | None) -> None:
            if not done.done():
                done.set_result(error)
            self._continue_after_write()

        self._writes_in_progress = [Write(agent_id, None)] if agent_id else ()
        self._writer.start_job(lambda: results.append(write()), report_result)
        if error := await done:
            raise error
        return results[0]

    async def run_batches(self, write_batch: Callable[[], bool]) -> None:
        """Repeats `write_batch` on the writer's thread until it returns False. Waiting commits run in between."""
        while await self.run_write(write_batch):
            await end_slice()
