"""Lists the finished invocations of all agents, newest first, from the index of outcomes."""

from datetime import UTC, datetime

import msgspec

from perdure._runtime.durations import parse_duration

from ..agents.runtime import Runtime
from ..errors import InvalidRequest
from ..oplog import encoding
from ..oplog import entries as e
from ..storage.history import History
from ..storage.outcomes import is_failure, is_listed_outcome
from ..time_slices import iterate_in_slices
from . import views
from .models import InvocationPage, InvocationSummary
from .syntax import require_text

_MAX_PAGE_SIZE = 1000
_MAX_TEXT_CHARACTERS = 16_000
_MAX_INTEGER = 2**63 - 1


def parse_since(text: str, now: int) -> int:
    """Returns the time that `text` names: a duration before `now`, or an ISO 8601 time, by default in UTC."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        try:
            return now - round(parse_duration(text) * 1e6)
        except ValueError:
            raise InvalidRequest(
                f"since takes a duration such as 24h, or a time such as 2030-01-31T09:00Z; not {text[:100]!r}"
            ) from None
    return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1e6)


async def list_invocations(
    runtime: Runtime,
    failed: bool = False,
    since: str | None = None,
    type: str | None = None,
    limit: int = 100,
    before: tuple[int, int] | None = None,
) -> InvocationPage:
    """Returns about `limit` finished invocations of all agents, newest first. Pass a page's `next` as `before`.

    `since` is a duration such as "24h", or an ISO 8601 time. `failed` omits results, cancellations and reverts.
    """
    require_text(type)
    if type:
        runtime.catalog.load_new_revisions()
        runtime.catalog.get_newest(type)
    if before and not (len(before) == 2 and all(0 <= number <= _MAX_INTEGER for number in before)):
        raise InvalidRequest("before must be the `next` of an earlier page")
    since_time, limit = (
        0 if since is None else parse_since(since, runtime.clock.now()),
        min(max(limit, 1), _MAX_PAGE_SIZE),
    )
    rows = runtime.store.list_outcome_rows(
        since_time, before or (_MAX_INTEGER, 0), f"{type}(" if type else "", limit, failed=failed
    )
    invocations: list[InvocationSummary] = []
    async for row in iterate_in_slices(rows):
        history = History(runtime.store, row.agent_id, row.number)
        invocations += _describe_outcomes(history, row.index, since_time, failed=failed)
        if len(invocations) >= limit or row is rows[-1]:
            return {"invocations": invocations, "next": (row.time, row.position)}
    return {"invocations": [], "next": None}


def _describe_outcomes(history: History, index: int, since_time: int, *, failed: bool) -> list[InvocationSummary]:
    """Returns the outcomes in the row that ends at `index`, which may have been dropped meanwhile."""
    summaries: list[InvocationSummary] = []
    for row in [row for row in history.read_checked_rows(index, 1) if row.last == index]:
        entries = dict(enumerate(encoding.decode_without_blobs(row.data), row.first))
        for outcome_index, outcome in reversed(entries.items()):
            if not (isinstance(outcome, e.Finished | e.Dropped) and is_listed_outcome(outcome)):
                continue
            if outcome.time < since_time or (failed and not is_failure(outcome)):
                continue
            queued = entries.get(outcome.call) or _read_entry(history, outcome.call)
            summary: InvocationSummary = {
                "agent": history.agent_id,
                "method": (queued.method or "__init__") if isinstance(queued, e.Queued) else "",
                "time": views.format_time(outcome.time),
                "index": outcome_index,
                "key": queued.key if isinstance(queued, e.Queued) else None,
            }
            if failure := outcome.failure:
                if encoding.MISSING_BLOB_TEXT in failure.message + failure.traceback:
                    failure = getattr(history.read_entry(outcome_index), "failure")  # noqa: B009
                fields = msgspec.structs.asdict(failure)
                summary["error"] = {name: text[:_MAX_TEXT_CHARACTERS] for name, text in fields.items()}
            summaries.append(summary)
    return summaries


def _read_entry(history: History, index: int) -> e.Entry | None:
    for row in history.read_checked_rows(index, 1):
        if row.first <= index:
            return encoding.decode_without_blobs(row.data)[index - row.first]
    return None
