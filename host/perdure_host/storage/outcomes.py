"""The index of invocations' outcomes: two columns of each oplog row, with the time of its last outcome and failure."""

from collections.abc import Callable, Iterable
from typing import Any

from ..oplog import encoding
from ..oplog import entries as e
from ..replay.status import AGENT_FAILURE_CODES

_ROWS_PER_QUERY = 200


def is_listed_outcome(entry: e.Finished | e.Dropped) -> bool:
    """The constructor has no outcome of its own: its failure is that of the invocation that needed it."""
    return entry.call != e.CONSTRUCTOR and not (entry.failure and entry.failure.code == "constructed")


def is_failure(entry: e.Finished | e.Dropped) -> bool:
    return entry.failure is not None and entry.failure.code in AGENT_FAILURE_CODES


def find_outcome_times(entries: Iterable[e.Entry]) -> tuple[int | None, int | None]:
    outcome_time = failure_time = None
    for entry in entries:
        if (type(entry) is e.Finished or type(entry) is e.Dropped) and is_listed_outcome(entry):
            outcome_time = entry.time
            if entry.failure and is_failure(entry):
                failure_time = entry.time
    return outcome_time, failure_time


def index_stored_rows(run_statement: Callable[[str, list[Any]], list[Any]]) -> None:
    """Fills the columns for the rows of an earlier format. A corrupt row is left for its agent to report."""
    position, query = 0, "SELECT position, data FROM oplog WHERE position > ? ORDER BY position LIMIT ?"
    while rows := run_statement(query, [position, _ROWS_PER_QUERY]):
        for position, data in rows:
            try:
                times = find_outcome_times(encoding.decode_without_blobs(data))
            except ValueError, TypeError:
                continue
            if times[0] is not None:
                update = "UPDATE oplog SET outcome_time = ?, failure_time = ? WHERE position = ?"
                run_statement(update, [*times, position])
