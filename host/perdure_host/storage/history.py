"""Reads one agent's stored oplog and blobs, and verifies their checksums."""

import itertools
import zlib
from collections.abc import Generator, Iterator, Sequence

from ..errors import Damaged, HistoryDropped
from ..oplog import encoding
from ..oplog.entries import Compacted, Entry
from ..time_slices import run_steps
from .outcomes import find_outcome_times
from .store import Row, Store

# The first query is small, because a reader that wants one page stops early.
_MIN_ROWS_PER_QUERY, _MAX_ROWS_PER_QUERY = 32, 512
# Small enough that the entries are replayed while they are still in the CPU cache.
_ROWS_PER_BATCH = 32

Page = tuple[int, Sequence[Entry]]


def encode_row(first: int, entries: Sequence[Entry], blobs: dict[bytes, bytes]) -> Generator[None, None, Row]:
    """Pauses after each blob that it adds to `blobs`."""
    data = yield from encoding.encode_in_steps(entries, blobs)
    return Row(first, first + len(entries) - 1, data, zlib.crc32(data, first), *find_outcome_times(entries))


class History:
    def __init__(self, store: Store, agent_id: str, number: int | None, *, with_payloads: bool = True) -> None:
        """Without `with_payloads`, the large arguments and results of the entries are not read."""
        self._with_payloads = with_payloads
        self.store = store
        self.agent_id = agent_id
        #: None until the agent's first commit.
        self.number = number

    def omit_payloads(self) -> History:
        return History(self.store, self.agent_id, self.number, with_payloads=False)

    def create_corruption_error(self, what: str) -> Damaged:
        return Damaged(
            f"the oplog of {self.agent_id} is damaged: {what}; restore it from a backup, or delete the agent"
        )

    def read_blob(self, key: bytes) -> bytes:
        data = None if self.number is None else self.store.read_blob(self.number, key)
        if data is None:
            raise self.create_corruption_error(f"blob {key[1:9].hex()} is missing")
        if encoding.blob_key(key[:1], data) != key:
            raise self.create_corruption_error(f"blob {key[1:9].hex()} fails its checksum")
        return data

    def read_pages(self, first: int, last: int, *, allow_gaps: bool = False) -> Iterator[Page]:
        """Yields the entries from `first` to `last` in batches, each with the index of its first entry.

        With `allow_gaps`, it skips the entries that a compaction has dropped. Otherwise they raise HistoryDropped.
        """
        compacted_index = 0
        row_limit = _MIN_ROWS_PER_QUERY
        while first <= last:
            rows = self._read_rows(first, min(row_limit, last - first + 1))
            row_limit = min(4 * row_limit, _MAX_ROWS_PER_QUERY)
            if not rows:
                raise self.create_corruption_error(f"entry {first} is missing")
            for row_first, entries in self._decode_rows(rows):
                if not 0 < row_first <= first:
                    if row_first > compacted_index and first > 1:
                        compacted_index = getattr(self.read_compacted_entry(), "to", 0)
                    if not 0 < row_first <= compacted_index:
                        raise self.create_corruption_error(f"entry {first} is missing")
                    if not allow_gaps:
                        raise HistoryDropped(self.agent_id, compacted_index)
                    if (first := row_first) > last:
                        return
                yield first, entries[first - row_first : last - row_first + 1]
                first = row_first + len(entries)
                if first > last:
                    return

    def _read_rows(self, index: int, limit: int) -> list[Row]:
        assert self.number is not None
        return self.store.read_rows(self.number, index, limit)

    def read_entry(self, index: int) -> Entry:
        return next(self.read_pages(index, index))[1][0]

    def read_compacted_entry(self) -> Compacted | None:
        entry = self.read_entry(1)
        return entry if isinstance(entry, Compacted) else None

    def read_checked_rows(self, index: int, limit: int) -> list[Row]:
        """Returns undecoded rows, from the first one that ends at or after `index`."""
        rows = self._read_rows(index, limit)
        for row in rows:
            if not _has_valid_checksum(row):
                raise self.create_corruption_error(f"entries {row.first} to {row.last} fail their checksum")
        return rows

    def _decode_rows(self, rows: list[Row]) -> Iterator[Page]:
        for start in range(0, len(rows), _ROWS_PER_BATCH):
            some = rows[start : start + _ROWS_PER_BATCH]
            if len(some) > 1 and (entries := _decode_row_batch(some)):
                yield some[0].first, entries
            else:
                yield from ((row.first, self._decode_row(row)) for row in some)

    def _decode_row(self, row: Row) -> list[Entry]:
        return run_steps(self._decode_row_in_steps(row))

    def _decode_row_in_steps(self, row: Row) -> Generator[None, None, list[Entry]]:
        if not _has_valid_checksum(row):
            raise self.create_corruption_error(f"entries {row.first} to {row.last} fail their checksum")
        try:
            entries = yield from encoding.decode_in_steps(row.data, self.read_blob, with_payloads=self._with_payloads)
        except ValueError as error:
            raise self.create_corruption_error(f"entries {row.first} to {row.last} cannot be read ({error})") from None
        if len(entries) != row.last - row.first + 1:
            raise self.create_corruption_error(f"entries {row.first} to {row.last} are misplaced")
        return entries


def _decode_row_batch(rows: list[Row]) -> list[Entry] | None:
    """Decodes rows as one batch if they are valid, contiguous and refer to no blob.

    Otherwise each must be decoded separately.
    """
    expected = rows[0].first
    for row in rows:
        if row.first != expected or not _has_valid_checksum(row):
            return None
        expected = row.last + 1
    runs = encoding.decode_plain([row.data for row in rows])
    if runs is None or list(map(len, runs)) != [row.last - row.first + 1 for row in rows]:
        return None
    return list(itertools.chain.from_iterable(runs))


def _has_valid_checksum(row: Row) -> bool:
    return type(row.first) is int and zlib.crc32(row.data, row.first) == row.checksum


def enumerate_entries(pages: Iterator[Page]) -> Iterator[tuple[int, Entry]]:
    return itertools.chain.from_iterable(enumerate(entries, first) for first, entries in pages)
