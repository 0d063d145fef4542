"""Combines the inserts of a group commit, since `sqlite3` releases and acquires the GIL for each statement."""

import functools
import itertools
import re
from collections.abc import Iterator

from .sql import PUT_AGENT, PUT_KEY, PUT_ROW, Change

# This bounds the number of distinct statements, of which a connection caches 128.
_MAX_ROW_COUNT = 16


@functools.cache
def _repeat_values(statement: str, row_count: int) -> str:
    return re.sub(r"(?<=VALUES )\([?, ]+\)", lambda values: ", ".join([values[0]] * row_count), statement)


def combine_inserts(changes: list[Change]) -> Iterator[Change]:
    """Yields `changes` with the inserts into `agents`, `oplog` and `keys` last, in statements of several rows."""
    rows_by_statement: dict[str, list[tuple[object, ...]]] = {PUT_AGENT: [], PUT_ROW: [], PUT_KEY: []}
    for change in changes:
        if (rows := rows_by_statement.get(change[0])) is None:
            yield change
        else:
            rows.append(change[1])
    for statement, rows in rows_by_statement.items():
        for batch in itertools.batched(rows, _MAX_ROW_COUNT, strict=False):
            yield _repeat_values(statement, len(batch)), tuple(itertools.chain.from_iterable(batch))
