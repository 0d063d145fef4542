"""One agent's oplog in memory: the stored entries, followed by a buffer of uncommitted ones.

`status` always covers both. After a failed commit the journal is ahead of the store, so it commits nothing more and
the agent must be opened again.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple, Protocol

import msgspec

from ..errors import AgentFailed, Damaged, HistoryDropped, LimitExceeded
from ..oplog import entries as e
from ..oplog.encoding import CHUNK_SIZE, blob_key
from ..replay.status import Status
from ..time_slices import resolve_future, run_steps
from .checkpoints import Notes as Notes
from .checkpoints import decode_checkpoint, encode_checkpoint
from .committer import Committer
from .history import Page, encode_row
from .journal_reader import JournalReader
from .store import MAX_INDEX, AgentMetadata, Row, StagedCopy, Write

_CHECKPOINT_ENTRIES = 256
_MAX_INLINE_STATUS_BYTES = 4 << 10
# Blobs beyond this size are stored before the transaction that has their entries.
_MAX_FINAL_BLOB_BYTES = 3 * CHUNK_SIZE
# The first byte of the key of a blob that holds a status.
_STATUS_BLOB = b"c"
# No work starts after this index. The indexes above it are for the entries that close open work.
_MAX_WORK_INDEX = MAX_INDEX - (1 << 24)


class WaitState(NamedTuple):
    """The stored status of an agent that has unfinished work and is not running."""

    state: str
    #: When to run the agent, in microseconds since 1970. 0 is immediately, and None only after an external event.
    wake_at: int | None


class Summary(NamedTuple):
    """The fields of `AgentMetadata` that the store can search."""

    state: str
    revision: int
    wake_at: int | None


class JournalOwner(Protocol):
    def get_wait_state(self) -> WaitState | None: ...

    def prepare_commit(self) -> None:
        """Runs before the buffered entries are taken for a commit, and may append more."""

    def on_journal_closed(self, error: Exception) -> None: ...


class _Batch:
    """The changes of one commit, from its preparation until it has ended. Large blobs precede it in other commits."""

    __slots__ = ("callbacks", "encoding", "entry_count", "is_final", "unstored_blobs", "write")

    def __init__(self, write: Write, callbacks: list[Callable[[Exception | None], None]], entry_count: int) -> None:
        self.write = write
        self.callbacks = callbacks
        self.entry_count = entry_count
        self.unstored_blobs = dict(write.blobs)
        self.encoding: Generator[None, None, Row] | None = None
        #: Whether the write in progress is the one that has the entries.
        self.is_final = False

    def encode_next_blob(self) -> None:
        """Adds a blob to `unstored_blobs` or, if the entries have no more, completes the row."""
        assert self.encoding
        try:
            next(self.encoding)
        except StopIteration as stop:
            self.write.row, self.encoding = stop.value, None


class Journal(JournalReader):
    def __init__(self, committer: Committer, agent_id: str) -> None:
        """Reads the agent's status, unless `agent_id` is empty. It may run on the writer's thread."""
        #: Without one, the journal reports the wait state that was stored when it was opened.
        self.owner: JournalOwner | None = None
        committer.block_while_writing(agent_id)
        stored_agent = committer.store.find_agent(agent_id) if agent_id else None
        super().__init__(committer, agent_id, stored_agent and stored_agent[0])
        self.status, self.notes = Status(), Notes()
        self.stored_wait_state: WaitState | None = None
        self.error: Exception | None = None
        self._checkpointed = self._commit_count = 0
        self._summary: tuple[str, int, int | None] | None = None
        self._write = Write(agent_id, self.history.number)
        # The callbacks of the next commit, and those of the one that just finished.
        self._callbacks: list[Callable[[Exception | None], None]] = []
        self._ready_callbacks: list[Callable[[Exception | None], None]] = []
        #: The key of the blob that holds the checkpoint's status, if that is large.
        self._status_key: bytes | None = None
        #: When retention next checks the agent, and until when its stored time covers queries.
        self.check_time: int | None = None
        self.queried_until = 0
        self._batch: _Batch | None = None
        # The latest result of `prefetch_key`, until the next commit.
        self._prefetched_key: tuple[str, tuple[int, int] | None] | None = None
        self._commit_waiters: list[asyncio.Future[Page | None]] = []
        if stored_agent:
            self._open(*stored_agent)

    def _open(self, number: int, head: AgentMetadata) -> None:
        # Read first, since another process may be appending.
        acknowledged = self.history.store.get_acknowledged_index(number)
        self._stored = self.history.store.last_index(number)
        self._summary, self.check_time = head[:3], head.check_time
        checkpoint = decode_checkpoint(head.checkpoint, self.history.read_blob)
        self._status_key = checkpoint.status_key
        if (expected := max(checkpoint.index, acknowledged)) > self._stored:
            raise Damaged(
                f"the oplog of {self.agent_id} is damaged: entries {self._stored + 1} to {expected} are missing; "
                "restore it from a backup, or run `perdure accept-loss ID` to continue without them"
            )
        if checkpoint.status is None:
            self.status = run_steps(self._fold_status(max(self._stored, 1)))
        else:
            self.status, self.notes, self._checkpointed = (
                checkpoint.status,
                checkpoint.notes,
                checkpoint.index,
            )
            for index, entry in self.read_all(checkpoint.index + 1):
                self.status.apply_entry(index, entry)
        if not self.status.agent_type:
            raise self.history.create_corruption_error("entry 1 is missing")
        if head.wake_at != 0 and self.status.has_work and not self.status.interrupted:
            self.stored_wait_state = WaitState(head.state, head.wake_at)
        elif head.state == "sleeping":
            self.stored_wait_state = WaitState(head.state, 0)

    @property
    def is_committed(self) -> bool:
        return not (self.buffer or self._callbacks or self._batch)

    @property
    def is_being_committed(self) -> bool:
        return self._batch is not None

    @property
    def is_storing_blobs(self) -> bool:
        """Whether the next write continues a commit whose blobs take several transactions."""
        return self._batch is not None and not self._batch.is_final

    def get_summary(self) -> Summary:
        return Summary(*self._compute_summary())

    def _compute_summary(self) -> tuple[str, int, int | None]:
        status = self.status
        if status.interrupted and status.failure is None:
            return "interrupted", status.revision, None
        if status.failure is not None:
            return "failed", status.revision, None
        is_blocked = self.notes.problem is not None
        if not status.has_work:
            wake_at = None if is_blocked else self.notes.snapshot_due_at
            if status.timers and (wake_at is None or status.timers[0][0] < wake_at):
                wake_at = status.timers[0][0]
            return "blocked" if is_blocked else "idle", status.revision, wake_at
        wait_state = self.owner.get_wait_state() if self.owner else self.stored_wait_state
        if wait_state is None or (is_blocked and wait_state.wake_at == 0):
            return "blocked" if is_blocked else "running", status.revision, 0
        return wait_state.state, status.revision, wait_state.wake_at

    def append(self, entry: e.Entry) -> int:
        index = self._stored + len(self.buffer) + 1
        if index > _MAX_WORK_INDEX and isinstance(entry, e.Queued | e.Invoked | e.Start):
            # LimitExceeded is a trap, which fails the running agent. A Queued entry comes from a caller.
            raise (AgentFailed if isinstance(entry, e.Queued) else LimitExceeded)(self._describe_full_oplog())
        self.buffer.append(entry)
        self.status.apply_entry(index, entry)
        return index

    def _describe_full_oplog(self) -> str:
        return f"the oplog of {self.agent_id} has reached the limit of {_MAX_WORK_INDEX:,} entries; use a new agent"

    def request_checkpoint(self) -> None:
        """Stores the status and the notes with the next commit."""
        self._summary = None

    def set_check_time(self, time: int | None) -> None:
        self.check_time = time
        self.request_checkpoint()

    def replace_rows(self, old_rows: Sequence[Row], new_rows: Sequence[Row]) -> None:
        """Replaces stored rows with the next commit."""
        self._write.replaced_rows |= dict.fromkeys(row.last for row in old_rows) | {row.last: row for row in new_rows}

    def drop_key(self, key: str) -> None:
        self._write.dropped_keys.append(key)

    def put_blobs(self, blobs: dict[bytes, bytes]) -> None:
        self._write.blobs.update(blobs)

    def read_blob(self, key: bytes) -> bytes:
        for write in self._list_pending_writes():
            if key in write.blobs:
                return write.blobs[key]
        return self.history.read_blob(key)

    def _list_pending_writes(self) -> tuple[Write, ...]:
        return (self._write, self._batch.write) if self._batch else (self._write,)

    def collect(self, keys: set[bytes]) -> None:
        for key in keys:
            self._write.blobs.pop(key, None)
        self._write.collected += keys

    def put_key(self, key: str, call: int, outcome: int) -> None:
        self._write.keys[key] = call, outcome

    def find_key(self, key: str) -> tuple[int, int] | None:
        for write in self._list_pending_writes():
            if key in write.keys:
                return write.keys[key]
        if self._prefetched_key and self._prefetched_key[0] == key:
            return self._prefetched_key[1]
        return None if self.history.number is None else self.history.store.find_key(self.history.number, key)

    def must_fetch_key(self, key: str | None) -> bool:
        """Returns whether `find_key` would make a round trip."""
        store = self.history.store
        if key is None or not store.is_remote or self.history.number is None or key in store.unused_keys:
            return False
        return not (self._prefetched_key and self._prefetched_key[0] == key)

    async def prefetch_key(self, key: str | None) -> None:
        """Reads `key` and its entries off the event loop, for reads that precede the caller's next await."""
        history = self.history
        if key is None or (number := history.number) is None or not self.must_fetch_key(key):
            return

        def read_key() -> tuple[int, tuple[int, int] | None, dict[int, e.Entry]]:
            indexes, entries = history.store.find_key(number, key), dict[int, e.Entry]()
            with contextlib.suppress(Damaged, HistoryDropped):
                entries = {index: history.read_entry(index) for index in indexes or () if index}
            return self._commit_count, indexes, entries

        commit_count, indexes, entries = await self._committer.run_read(read_key)
        # A commit may have ended since the read.
        if commit_count == self._commit_count:
            self._prefetched_key, self._prefetched_entries = (key, indexes), entries

    async def fetch_blobs(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Returns those of the blobs that would take a round trip to read."""
        return {
            key: await self._committer.run_read(functools.partial(self.history.read_blob, key))
            for key in (keys if self.history.store.is_remote else ())
            if not any(key in write.blobs for write in self._list_pending_writes())
        }

    def after_commit(self, callback: Callable[[Exception | None], None]) -> None:
        """Calls `callback` after the next commit, with its error if it failed. Does not request a commit."""
        self._callbacks.append(callback)

    def flush(self) -> None:
        """Requests a commit without waiting for it."""
        self._committer.add(self)

    def sync(self) -> asyncio.Future[None]:
        """Requests a commit, and resolves when all entries appended so far are on disk."""
        future = asyncio.get_running_loop().create_future()
        self._callbacks.append(lambda error: resolve_future(future, None, error))
        self._committer.add(self)
        return future

    def wait_for_entries(self) -> asyncio.Future[Page | None]:
        """Returns a future of the next entries that are committed. It requests no commit, and keeps no agent loaded."""
        future: asyncio.Future[Page | None] = asyncio.get_running_loop().create_future()
        self._commit_waiters = [*(waiter for waiter in self._commit_waiters if not waiter.done()), future]
        return future

    def initialize_from(self, source: Journal) -> None:
        """Makes this empty journal continue from the end of `source`, before `commit_copy`."""
        self.status, self._stored = source.status.copy(), source.last

    async def commit_copy(self, source: Journal, staged: StagedCopy | None) -> None:
        """Stores this journal with the entries of `source`. No write may be in progress."""
        store, number, done = self.history.store, source.history.number, asyncio.get_running_loop().create_future()
        assert number is not None
        self.after_commit(lambda error: resolve_future(done, None, error))
        self._committer.commit_alone(self, lambda writes: store.copy_agent(number, writes[0], staged))
        await done

    def prepare_write(self) -> Write | None:
        if self.last > MAX_INDEX:
            # Only this journal fails. The others in the group still commit.
            self.error = self.error or AgentFailed(self._describe_full_oplog())
        if self.error:
            return None
        is_resumed = self._batch is not None
        batch = self._batch = self._batch or self._begin_batch()
        write, blobs = batch.write, batch.unstored_blobs
        if is_resumed:
            # This commit may have been requested for entries that are not in the batch.
            self.flush()
        while batch.encoding and (write.number is None or sum(map(len, blobs.values())) <= _MAX_FINAL_BLOB_BYTES):
            batch.encode_next_blob()
        if blobs and write.number is not None and sum(map(len, blobs.values())) > _MAX_FINAL_BLOB_BYTES:
            return self._take_blobs(batch)
        batch.is_final = True
        if write.collected:
            write.collected = [key for key in write.collected if key not in write.blobs]
        write.blobs = blobs
        is_rewriting = write.number is not None and bool(write.replaced_rows or write.dropped_keys or write.keys)
        return write if write.row or write.head or write.collected or is_rewriting else None

    def _take_blobs(self, batch: _Batch) -> Write:
        """Returns a write of about `CHUNK_SIZE` of the batch's blobs, so that other agents' commits need not wait."""
        write, size = Write(self.agent_id, batch.write.number), 0
        while size < CHUNK_SIZE:
            key, data = batch.unstored_blobs.popitem()
            write.blobs[key], size = data, size + len(data)
        self.flush()
        return write

    def _begin_batch(self) -> _Batch:
        if self.owner and self.buffer:
            self.owner.prepare_commit()
        write, status, summary = self._write, self.status, self._compute_summary()
        batch = _Batch(write, self._callbacks, len(self.buffer))
        self._write, self._callbacks = Write(self.agent_id, write.number), []
        if self.buffer:
            batch.encoding = encode_row(self._stored + 1, self.buffer[:], batch.unstored_blobs)
            batch.encode_next_blob()
        tail_length = self.last - self._checkpointed
        # Opening an agent reads the entries after its checkpoint, so there must be few of them, with no blobs.
        max_tail_length = _CHECKPOINT_ENTRIES + len(status.queue) + len(status.timers)
        is_stale = self._summary is None or bool(batch.encoding) or tail_length > max_tail_length
        if self.last and (is_stale or summary != self._summary):
            # A change of the summary alone does not store a large status again.
            encoded = self._encode_status(batch) if is_stale or not (self._status_key and self._checkpointed) else None
            checkpoint = encode_checkpoint(self._checkpointed, encoded, self.notes, self._status_key)
            write.head, self._summary = AgentMetadata(*summary, checkpoint, self.check_time), summary
        return batch

    def _encode_status(self, batch: _Batch) -> msgspec.Raw | None:
        """Returns the encoded status or, if it is large, None after adding it to `batch` as a blob."""
        data, self._checkpointed = msgspec.msgpack.encode(self.status), self.last
        if self._status_key:
            batch.write.collected.append(self._status_key)
        self._status_key = blob_key(_STATUS_BLOB, data) if len(data) > _MAX_INLINE_STATUS_BYTES else None
        if self._status_key is None:
            return msgspec.Raw(data)
        batch.unstored_blobs[self._status_key] = batch.write.blobs[self._status_key] = data
        return None

    def close(self, error: Exception) -> None:
        """Stops all further commits, and passes `error` to the commit callbacks and the owner."""
        self.apply_commit_result(error)
        self.run_commit_callbacks()

    def apply_commit_result(self, error: Exception | None) -> None:
        """Applies the result of committing the write that `prepare_write` returned."""
        self.error, batch = self.error or error, self._batch
        self._commit_count, self._prefetched_key, self._prefetched_entries = self._commit_count + 1, None, {}
        if not self.error and not (batch and batch.is_final):
            return
        self._batch, entry_count = None, batch.entry_count if batch else 0
        if self._commit_waiters and (entry_count or self.error):
            waiters, self._commit_waiters, page = (
                self._commit_waiters,
                [],
                (self._stored + 1, self.buffer[:entry_count]),
            )
            for waiter in waiters:
                resolve_future(waiter, page, self.error)
        self._ready_callbacks += batch.callbacks if batch else ()
        if self.error:
            self._ready_callbacks, self._callbacks = self._ready_callbacks + self._callbacks, []
        elif batch:
            self._stored += entry_count
            del self.buffer[:entry_count]
            self.history.number = self._write.number = batch.write.number

    def run_commit_callbacks(self) -> None:
        callbacks, self._ready_callbacks = self._ready_callbacks, []
        for callback in callbacks:
            callback(self.error)
        if self.error and self.owner:
            self.owner.on_journal_closed(self.error)
