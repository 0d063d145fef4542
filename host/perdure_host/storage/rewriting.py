"""Rewrites stored rows for a compaction. Entries keep their indexes and their encoding, and no blob is read."""

import itertools
import zlib
from collections.abc import Callable

from ..oplog import encoding
from ..oplog.entries import Entry
from .outcomes import find_outcome_times
from .store import Row


def filter_row(row: Row, is_kept: Callable[[int, Entry], bool]) -> list[Row]:
    """Returns a row for each run of the entries of `row` that `is_kept` accepts."""
    entries = encoding.decode_without_blobs(row.data)
    items = zip(itertools.count(row.first), entries, encoding.split_entries(row.data))
    rows = []
    for is_run_kept, group in itertools.groupby(items, lambda item: is_kept(item[0], item[1])):
        if is_run_kept:
            indexes, kept_entries, arrays = zip(*group, strict=True)
            data = encoding.join_entries(arrays)
            rows.append(
                Row(indexes[0], indexes[-1], data, zlib.crc32(data, indexes[0]), *find_outcome_times(kept_entries))
            )
    return rows
