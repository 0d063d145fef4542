"""Reads a journal's entries: the stored ones, followed by those in its buffer."""

import contextlib
from collections.abc import Awaitable, Callable, Generator, Iterator

import msgspec

from ..errors import HistoryDropped
from ..oplog import entries as e
from ..replay.rewinds import skip_rewound
from ..replay.status import Status, fold_status
from ..time_slices import run_steps_in_slices
from .byte_semaphore import ByteSemaphore
from .committer import Committer
from .history import History, Page, enumerate_entries
from .read_ahead import ReadAheadHistory


class JournalReader:
    """The base class of `Journal`, which appends and commits."""

    def __init__(self, committer: Committer, agent_id: str, number: int | None) -> None:
        self._committer = committer
        self.agent_id = agent_id
        self.history = History(committer.store, agent_id, number)
        self._stored = 0
        #: Entries that change no status may be added here directly.
        self.buffer: list[e.Entry] = []
        #: The Queued entry of the invocation that an instance is running, with its index.
        self.running_entry: tuple[int, e.Queued] | None = None
        # The entries that `Journal.prefetch_key` has read, until the next commit.
        self._prefetched_entries: dict[int, e.Entry] = {}

    @property
    def last(self) -> int:
        return self._stored + len(self.buffer)

    @property
    def last_committed_index(self) -> int:
        return self._stored

    def _read_pages(self, first: int, last: int, allow_gaps: bool, history: History | None) -> Iterator[Page]:
        stored, first_buffered = self._stored, max(first, self._stored + 1)
        # Taken first, since a commit may empty the buffer while the stored entries are read.
        buffered = self.buffer[first_buffered - stored - 1 : max(last - stored, 0)]
        source = history if history and history.number is not None else self.history
        yield from source.read_pages(first, min(last, stored), allow_gaps=allow_gaps)
        if buffered:
            yield first_buffered, buffered

    def read_all(
        self, first: int, last: int | None = None, *, allow_gaps: bool = False, history: History | None = None
    ) -> Iterator[tuple[int, e.Entry]]:
        """`history` reads the stored entries in place of the journal's own."""
        return enumerate_entries(self._read_pages(first, self.last if last is None else last, allow_gaps, history))

    def read(
        self, first: int, last: int, status: Status, *, allow_gaps: bool = False, history: History | None = None
    ) -> Iterator[tuple[int, e.Entry]]:
        """Like `read_all`, but skips the entries that are reverted or rewound according to `status`."""

        def read_effective_pages(first: int) -> Iterator[Page]:
            for first_reverted, last_reverted in status.reverted:
                yield from self._read_pages(first, min(first_reverted - 1, last), allow_gaps, history)
                first = max(first, last_reverted + 1)
            yield from self._read_pages(first, last, allow_gaps, history)

        entries = enumerate_entries(read_effective_pages(first))
        return skip_rewound(entries, status.rewinds) if status.rewinds and first < status.rewinds[-1].index else entries

    def scan_entries(self, first: int, last: int, status: Status) -> Iterator[tuple[int, e.Entry]]:
        """Like `read`, but large arguments and results are replaced by `MISSING_BLOB_TEXT`, and are not read."""
        return self.read(first, last, status, history=self.history.omit_payloads())

    def create_read_ahead(
        self,
        first: int,
        get_end: Callable[[], int],
        *,
        with_payloads: bool = True,
        semaphore: ByteSemaphore | None = None,
    ) -> ReadAheadHistory:
        """`get_end` returns the last index that the reader needs, stored or not."""
        return ReadAheadHistory(
            self.history,
            self._committer,
            first,
            lambda: min(get_end(), self._stored),
            with_payloads=with_payloads,
            semaphore=semaphore,
        )

    async def fetch_entry(self, index: int) -> e.Entry:
        """Like `read_entry`, but a round trip or a large value does not block the event loop."""
        if index > self._stored:
            return self.read_entry(index)
        history = self.create_read_ahead(index, lambda: index)
        await history.read_ahead()
        return next(self.read_all(index, index, history=history))[1]

    def run_read[T](self, read: Callable[[History], T]) -> Awaitable[T]:
        """Returns the result of `read`, which runs on another thread if the store is remote."""
        return self._committer.run_read(lambda: read(self.history))

    def read_entry(self, index: int) -> e.Entry:
        if index > self._stored:
            return self.buffer[index - self._stored - 1]
        if self.running_entry and self.running_entry[0] == index:
            return self.running_entry[1]
        return self._prefetched_entries.get(index) or next(self.read_all(index, index))[1]

    async def compute_status_at(self, index: int) -> Status:
        return await run_steps_in_slices(self._fold_status(index))

    def _fold_status(self, index: int) -> Generator[None, None, Status]:
        compacted = self.history.read_compacted_entry() if self._stored else None
        history = self.history.omit_payloads()
        if compacted is None:
            return (yield from fold_status(lambda: self.read_all(1, history=history), index))
        with contextlib.suppress(LookupError):
            if index >= compacted.to:
                base = msgspec.msgpack.decode(compacted.status, type=Status)
                return (yield from fold_status(lambda: self.read_all(compacted.to + 1, history=history), index, base))
        raise HistoryDropped(self.agent_id, compacted.to)
