"""Combines a transaction's changes into one statement, so that a commit is one round trip.

The server then holds no lock while it waits for the host, which may be frozen.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..sql import DROP_BLOB, DROP_KEY, DROP_ROW, PUT_AGENT, PUT_BLOB, PUT_KEY, PUT_ROW, REPLACE_ROW, Change
from .schema import COLUMN_TYPES

# A message to the server holds at most a gigabyte, and an agent's files may be larger.
STATEMENT_BYTES = 64 << 20
_MIN_BYTES_PER_SECOND = 2 << 20
# The time to delete or copy an agent is proportional to the size of its oplog.
_WHOLE_AGENT_SECONDS = 600
PUT_ACKNOWLEDGED = "INSERT INTO acknowledged VALUES (?, ?) ON CONFLICT (agent) DO UPDATE SET last = excluded.last"
#: The statements that are batched, and the types of their parameters. Each parameter is sent as an array.
_COLUMNS = {
    PUT_AGENT: COLUMN_TYPES["agents"],
    PUT_ROW: COLUMN_TYPES["oplog"],
    REPLACE_ROW: COLUMN_TYPES["oplog"],
    DROP_ROW: "int8",
    DROP_KEY: "int8 text",
    PUT_BLOB: COLUMN_TYPES["blobs"],
    DROP_BLOB: "int8 bytea",
    PUT_KEY: COLUMN_TYPES["keys"],
    PUT_ACKNOWLEDGED: COLUMN_TYPES["acknowledged"],
}


class Statement(NamedTuple):
    #: A WITH clause, for a SELECT to follow.
    clause: str
    parameters: list[Any]
    extra_seconds: float


def combine_changes(changes: list[Change]) -> list[Statement]:
    """Combines `changes` into one statement, or several for a very large transaction."""
    return [_build_statement(*batch) for batch in _split_batches(changes)]


def _split_batches(changes: list[Change]) -> Iterator[tuple[dict[str, list[tuple[Any, ...]]], int]]:
    batch: dict[str, list[tuple[Any, ...]]] = {}
    size = 0
    for statement, parameters in changes:
        if size > STATEMENT_BYTES:
            yield batch, size
            batch, size = {}, 0
        batch.setdefault(statement, []).append(parameters)
        size += sum([len(parameter) for parameter in parameters if type(parameter) is bytes])
    yield batch, size


def _build_statement(batch: dict[str, list[tuple[Any, ...]]], size: int) -> Statement:
    shape, seconds = tuple(sorted(batch)), size / _MIN_BYTES_PER_SECOND
    parameters: list[Any] = []
    for statement in shape:
        if statement in _COLUMNS:
            parameters += map(list, zip(*batch[statement], strict=True))
        else:
            (only,) = batch[statement]
            parameters += only
            seconds = _WHOLE_AGENT_SECONDS if "oplog" in statement else seconds
    return Statement(_build_clause(shape), parameters, seconds)


@functools.cache
def _build_clause(shape: tuple[str, ...]) -> str:
    return "WITH " + ", ".join(
        f"change{n} AS ({_build_batch_statement(statement)})" for n, statement in enumerate(shape)
    )


def _build_batch_statement(statement: str) -> str:
    if statement not in _COLUMNS:
        return statement
    rows = f"SELECT * FROM unnest({', '.join(f'?::{column}[]' for column in _COLUMNS[statement].split())})"
    return re.sub(r"(VALUES|=) \([?, ]+\)", lambda match: rows if match[1] == "VALUES" else f"IN ({rows})", statement)
