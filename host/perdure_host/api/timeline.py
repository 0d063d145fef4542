"""Outlines and summaries of an oplog, with which the inspector shows one of any length without loading its values."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from perdure import codec

from ..errors import InvalidRequest
from ..oplog import entries as e
from ..storage.journal import Journal
from . import views
from .models import EntryInfo, EntrySummary, Outline

GROUPS = ("invocation", *(effect.value for effect in e.Effect), "output", "snapshot", "lifecycle", "error", "compacted")
_MARKS = {group: str(number) for number, group in enumerate(GROUPS)}
#: Their requests and results are already text, which a summary shows without quoting it again.
_FUNCTIONS_WITH_JSON_RESULTS = "activities.start", "agents.invoke", "promises.join"
_PAGE_SECONDS = 0.02
_MAX_SUMMARIES = 200
_MAX_TEXT_CHARACTERS = 200


class _TimeBudget:
    """Limits how long a request blocks the event loop. It starts at the first check, after one commit has been read."""

    def __init__(self) -> None:
        self._deadline = 0.0

    def is_exhausted(self) -> bool:
        now = time.monotonic()
        self._deadline = self._deadline or now + _PAGE_SECONDS
        return now > self._deadline


def build_outline(journal: Journal, first: int) -> Outline:
    """Returns the group of each entry from the index `first`, for as many entries as the time budget allows."""
    first, budget = max(first, 1), _TimeBudget()
    marks: list[str] = []
    open_starts: dict[int, e.Entry] = {}
    for index, entry in journal.read_all(first, allow_gaps=True):
        subject = entry
        marks += _MARKS["compacted"] * (index - first - len(marks))
        if isinstance(entry, e.Start):
            open_starts[index] = entry
        elif isinstance(entry, e.End | e.OperationEnd) and entry.start > journal.status.compacted_index:
            subject = open_starts.pop(entry.start) if entry.start in open_starts else journal.read_entry(entry.start)
        marks.append(_MARKS["error" if _is_failed_outcome(entry) else _classify_entry(subject)])
        if budget.is_exhausted():
            break
    return {
        "groups": list(GROUPS),
        "marks": "".join(marks),
        "reverted": journal.status.reverted,
        "done": first + len(marks) > journal.last,
    }


def _is_failed_outcome(entry: e.Entry) -> bool:
    match entry:
        case e.End(outcome=("err", _)):
            return True
        case e.OperationEnd(outcome=str(outcome)):
            return outcome.startswith('{"error"')
    return False


def _classify_entry(entry: e.Entry) -> str:
    match entry:
        case e.Read():
            return e.Effect.READ_LOCAL.value
        case e.Start():
            return entry.effect.value
        case e.Finished() if entry.failure:
            return "error"
        case e.Queued() | e.Due() | e.Invoked() | e.Finished() | e.Yielded():
            return "invocation"
        case e.Output():
            return "output"
        case e.Snapshot() | e.SnapshotSkipped() | e.SnapshotRejected():
            return "snapshot"
        case e.Dropped() | e.Attempt() | e.Rewound() | e.Failed() | e.UpdateFailed():
            return "error"
    return "lifecycle"


def summarize_entries(journal: Journal, indexes: Sequence[int]) -> list[EntrySummary]:
    """Returns a summary for each of `indexes`, or only for the lowest ones if the time budget runs out."""
    if len(indexes) > _MAX_SUMMARIES or not all(1 <= index <= journal.last for index in indexes):
        raise InvalidRequest(f"give at most {_MAX_SUMMARIES} indexes of {journal.agent_id}, from 1 to {journal.last}")
    summaries: list[EntrySummary] = []
    budget = _TimeBudget()
    # Each read decodes a whole commit, so adjacent entries are read together.
    for _, run in itertools.groupby(enumerate(sorted(set(indexes))), lambda pair: pair[1] - pair[0]):
        adjacent_indexes = [index for _, index in run]
        entries = journal.read_all(adjacent_indexes[0], adjacent_indexes[-1], allow_gaps=True)
        entry_index, entry = next(entries, (0, None))
        for index in adjacent_indexes:
            if entry and entry_index == index:
                summaries.append(summarize_entry(journal, index, entry))
                entry_index, entry = next(entries, (0, None))
            else:
                created = views.format_time(journal.status.created)
                summaries.append(
                    {"index": index, "time": created, "kind": "compacted", "subject": "", "text": "dropped"}
                )
            if budget.is_exhausted():
                return summaries
    return summaries


def summarize_entry(journal: Journal, index: int, entry: e.Entry) -> EntrySummary:
    view = views.describe_entry(journal, index, entry)
    cause = view.get("start") or view.get("call")
    origin = next((found for _, found in journal.read_all(cause, cause, allow_gaps=True)), entry) if cause else entry
    subject = getattr(origin, "method", None) or getattr(origin, "function", None) or view.get("stream", "")
    if view.get("call") == e.CONSTRUCTOR:
        subject = "__init__"
    text = _format_details(view)
    if isinstance(origin, e.Start) and origin.function in _FUNCTIONS_WITH_JSON_RESULTS:
        request = origin.request
        if origin.function == "activities.start":
            name, _, request = request.partition(" ")
            subject = f"activity {name}"
        match entry:
            case e.Start():
                text = _truncate_text(request)
            case e.End(outcome=("ok", str(result))):
                text = _truncate_text(result)
    summary: EntrySummary = {
        "index": index,
        "time": view["time"],
        "kind": view["kind"],
        "subject": subject[:_MAX_TEXT_CHARACTERS],
        "text": text,
    }
    if origin is not entry and not isinstance(entry, e.Invoked | e.Due):
        summary["seconds"] = (entry.time - origin.time) / 1e6
    return summary


def _format_details(view: EntryInfo) -> str:
    if error := view.get("error"):
        return _truncate_text(f"{error['type'] or error['code']}: {error['message']}")
    match view.get("outcome"):
        case {"result": value} | ["ok", value]:
            return _truncate_text(codec.dumps(value))
        case ["err", [str(code), str(kind), str(message), *_]]:
            return _truncate_text(f"{kind or code}: {message}")
    if view["kind"] == "compacted":
        return f"history before index {view['to']} was dropped"
    for name in ("arguments", "item", "result", "outcome", "response", "request", "state", "value"):
        if name in view:
            return _truncate_text(codec.dumps(view[name]))
    if "text" in view:
        return _truncate_text(view["text"].removesuffix("\n"))
    omitted = ("index", "time", "kind", "start", "call", "principal", "reverted")
    return _truncate_text(
        ", ".join(f"{name}: {_format_value(value)}" for name, value in view.items() if name not in omitted)
    )


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else codec.dumps(value)


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_CHARACTERS else text[:_MAX_TEXT_CHARACTERS] + "…"
