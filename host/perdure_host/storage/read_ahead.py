"""Reads an oplog ahead of a replay, whose host calls cannot await.

It is only a cache: what the replay reaches before `read_ahead` does is read on the event loop.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Generator

from ..errors import Damaged
from ..oplog import encoding
from ..oplog.entries import Entry
from .byte_semaphore import ByteSemaphore
from .committer import Committer
from .history import History
from .store import Row

_ROWS_PER_QUERY = 512
# Rows are decoded ahead until they have this many blobs. One value may have more.
_MAX_BLOBS_AHEAD = 16
# From a local store, a row with no more blobs than this is read on the event loop.
_MAX_INLINE_BLOBS = 3


class ReadAheadHistory(History):
    def __init__(
        self,
        history: History,
        committer: Committer,
        first: int,
        get_last_index: Callable[[], int],
        *,
        with_payloads: bool,
        semaphore: ByteSemaphore | None,
    ) -> None:
        """`get_last_index` returns the last stored index that the reader needs, which a commit may increase.

        Large values wait for their share of `semaphore`, which is held until `release_values`.
        """
        super().__init__(history.store, history.agent_id, history.number, with_payloads=with_payloads)
        self._committer = committer
        self._get_last_index = get_last_index
        self._semaphore = semaphore
        self._held_bytes = 0
        # The rows that the reader will request next, and the index after the rows that it has received.
        self._rows: list[Row] = []
        self._next_index = first
        self._is_full = False
        # The rows that are slow to decode, each with its number of blobs.
        self._slow_rows: deque[tuple[Row, int]] = deque()
        self._decoded: dict[int, tuple[list[Entry], int]] = {}

    async def read_ahead(self) -> None:
        """Fetches the next rows, and decodes the first of them that have blobs."""
        while self.number is not None and not self._is_full:
            first, last = self._rows[-1].last + 1 if self._rows else self._next_index, self._get_last_index()
            if first > last:
                break
            limit = min(_ROWS_PER_QUERY, last - first + 1)
            rows = await self._committer.run_read(functools.partial(super()._read_rows, first, limit))
            self._rows += rows
            self._is_full = not rows or rows[-1].last < last or len(self._rows) >= _ROWS_PER_QUERY
            self._note_slow_rows(rows)
        while self._slow_rows and sum(count for _, count in self._decoded.values()) < _MAX_BLOBS_AHEAD:
            if self._slow_rows[0][0].first > self._get_last_index():
                return
            row, blob_count = self._slow_rows.popleft()
            if blob_count > _MAX_INLINE_BLOBS:
                await self._reserve_bytes(blob_count * encoding.CHUNK_SIZE)
            # The reader raises the error, unless it skips the row.
            with contextlib.suppress(Damaged):
                self._decoded[row.last] = await self._run_on_writer(self._decode_row_in_steps(row)), blob_count

    async def _reserve_bytes(self, size: int) -> None:
        if self._semaphore and size > self._held_bytes:
            # Waiting while holding a share could deadlock.
            self.release_values()
            await self._semaphore.acquire_bytes(size)
            self._held_bytes = size

    def release_values(self) -> None:
        """Lets other replays decode their large values. It must be called once the reader has stopped or paused."""
        if self._semaphore and self._held_bytes:
            size, self._held_bytes = self._held_bytes, 0
            self._semaphore.release_bytes(size)

    def _note_slow_rows(self, rows: list[Row]) -> None:
        for row in rows if self._with_payloads else ():
            if (count := encoding.count_blob_references(row.data)) > (0 if self.store.is_remote else _MAX_INLINE_BLOBS):
                self._slow_rows.append((row, count))

    async def _run_on_writer[T](self, steps: Generator[None, None, T]) -> T:
        def run_step() -> list[T]:
            try:
                next(steps)
            except StopIteration as stop:
                return [stop.value]
            return []

        while True:
            if results := await self._committer.run_read(run_step, is_slow=True):
                return results[0]

    def _read_rows(self, index: int, limit: int) -> list[Row]:
        rows = [row for row in self._rows if row.last >= index]
        is_ahead = bool(rows) and (rows[0].first <= index or index == self._next_index)
        if not is_ahead:
            self._slow_rows.clear()
            self._note_slow_rows(rows := super()._read_rows(index, limit))
        self._rows, self._is_full, self._next_index = [], False, rows[-1].last + 1 if rows else index
        self._discard_decoded(index)
        return rows

    def _decode_row(self, row: Row) -> list[Entry]:
        entries, _ = self._decoded.get(row.last, (None, 0))
        self._discard_decoded(row.last + 1)
        return entries or super()._decode_row(row)

    def _discard_decoded(self, index: int) -> None:
        """Forgets the slow rows before `index`, which the reader has passed."""
        while self._slow_rows and self._slow_rows[0][0].last < index:
            self._slow_rows.popleft()
        if self._decoded:
            self._decoded = {last: value for last, value in self._decoded.items() if last >= index}
