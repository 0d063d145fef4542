"""Converts agents and oplog entries to the JSON values that operations return."""

import contextlib
import re
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from perdure import codec

from ..agents import updates
from ..agents.schedules import ScheduleState
from ..oplog import entries as e
from ..storage.journal import Journal
from .models import AgentInfo, EntryInfo, FailureInfo, InvocationInfo, UpdateResult

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_MICROSECONDS = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // timedelta(microseconds=1)
_MAX_HEX_BYTES = 64
_MAX_LISTED_CALLS = 20
_RECENT_ENTRIES = 2000
# `SnapshotSkipped` is `snapshot-skipped`.
_KIND_BY_CLASS = {
    cls: re.sub(r"(?<!^)(?=[A-Z])", "-", name).lower()
    for name, cls in vars(e).items()
    if isinstance(cls, type) and issubclass(cls, e.Entry) and cls.__struct_config__.tag is not None
}
KINDS = sorted(_KIND_BY_CLASS.values())


def format_time(microseconds: int) -> str:
    return (_EPOCH + timedelta(microseconds=min(microseconds, _MAX_MICROSECONDS))).isoformat(timespec="microseconds")


def describe_update_result(result: updates.UpdateResult) -> UpdateResult:
    return {
        "id": result.agent_id,
        "to": result.to,
        "mode": result.mode,
        "status": result.status,
        "code": result.code,
        "details": result.details,
    }


def describe_agent(
    journal: Journal, wake_at: int | None, newest_revision: int, schedules: list[ScheduleState]
) -> AgentInfo:
    status, notes = journal.status, journal.notes
    return {
        "id": journal.agent_id,
        "type": status.agent_type,
        "status": journal.get_summary()[0],
        "revision": status.revision,
        "created": format_time(status.created),
        "entries": journal.last,
        "compacted": status.compacted_index,
        "invocations": status.invocations,
        "pending": len(status.queue),
        "calls": [_describe_pending_invocation(journal, index) for index in status.queue[:_MAX_LISTED_CALLS]],
        "timers": len(status.timers),
        "scheduled": [
            {**_describe_pending_invocation(journal, index), "due": format_time(due)}
            for due, index in status.timers[:_MAX_LISTED_CALLS]
        ],
        "schedules": [
            {
                "method": method,
                "expression": schedule.expression,
                "timezone": schedule.timezone,
                "next": None if next_time is None else format_time(next_time),
            }
            for method, schedule, next_time in schedules
        ],
        "waiting_for": [
            describe_entry(journal, *start) for start in _find_open_host_calls(journal)[:_MAX_LISTED_CALLS]
        ],
        "wake_at": format_time(wake_at) if wake_at else None,
        "failure": status.failure,
        "last_failure": _describe_last_failure(journal),
        "problem": notes.problem,
        "snapshots": {
            "usable": status.snapshots,
            "baseline": status.baseline or None,
            "skipped": status.skip_reason,
        },
        "updates": [
            {
                "to": update.to,
                "mode": update.mode,
                "time": format_time(update.time),
                "status": update.status,
                "code": update.code,
                "details": update.details,
            }
            for update in status.updates
        ],
        "recovery": {"snapshot": notes.snapshot, "replayed": notes.replayed},
        "newest_revision": newest_revision,
    }


def _describe_last_failure(journal: Journal) -> FailureInfo | None:
    if not (index := journal.status.last_failure_index):
        return None
    outcome = journal.read_entry(index)
    assert isinstance(outcome, e.Finished | e.Dropped) and outcome.failure
    queued = journal.read_entry(outcome.call) if outcome.call else None
    method, key = (queued.method, queued.key) if isinstance(queued, e.Queued) else ("", None)
    return {
        "index": index,
        "time": format_time(outcome.time),
        "method": method or "__init__",
        "key": key,
        "code": outcome.failure.code,
        "type": outcome.failure.type,
        "message": outcome.failure.message,
        "traceback": outcome.failure.traceback,
    }


def _find_open_host_calls(journal: Journal) -> list[tuple[int, e.Start]]:
    """Returns the running invocation's unfinished host calls that started in its last `_RECENT_ENTRIES` entries."""
    status, starts = journal.status, {}
    if status.running is not None:
        for first, last in reversed(_find_recent_ranges(journal)):
            for index, entry in journal.scan_entries(first, last, status):
                if isinstance(entry, e.Start):
                    starts[index] = entry
                elif isinstance(entry, e.End | e.OperationEnd):
                    starts.pop(entry.start, None)
    return list(starts.items())


def _find_recent_ranges(journal: Journal) -> list[tuple[int, int]]:
    """Returns ranges of up to `_RECENT_ENTRIES` indexes in all, newest first, that omit queued calls and timers."""
    status = journal.status
    calls = (*status.queue, *(call for _, call in status.timers))
    boundaries = sorted((call for call in calls if call > status.last_invocation_index), reverse=True)
    ranges, last, remaining_count = [], journal.last, _RECENT_ENTRIES
    for boundary in (*boundaries, status.last_invocation_index):
        if count := min(last - boundary, remaining_count):
            ranges.append((last - count + 1, last))
            remaining_count -= count
        last = boundary - 1
    return ranges


def _describe_pending_invocation(journal: Journal, index: int) -> InvocationInfo:
    queued = journal.read_entry(index)
    assert isinstance(queued, e.Queued)
    return {
        "index": index,
        "method": queued.method,
        "key": queued.key,
        "running": index == journal.status.running,
    }


def get_entry_kind(entry: e.Entry) -> str:
    return _KIND_BY_CLASS[type(entry)]


def describe_entry(journal: Journal, index: int, entry: e.Entry) -> EntryInfo:
    view: EntryInfo = {"index": index, "time": format_time(entry.time), "kind": get_entry_kind(entry)}
    if journal.status.is_reverted(index) or journal.status.is_rewound(index, entry):
        view["reverted"] = True
    return view | _describe_fields(journal, index, entry)


def _describe_fields(journal: Journal, index: int, entry: e.Entry) -> EntryInfo:
    match entry:
        case e.Created():
            return {"type": entry.agent_type, "revision": entry.revision, "principal": _parse_json(entry.principal)}
        case e.Queued():
            principal = _parse_json(entry.principal or e.ANONYMOUS)
            return (
                {
                    "method": entry.method,
                    "arguments": _parse_json(entry.arguments),
                    "key": entry.key,
                    "principal": principal,
                }
                | ({"due": format_time(entry.due)} if entry.due else {})
                | ({"schedule": entry.schedule} if entry.schedule else {})
            )
        case e.Finished() | e.Dropped() if entry.failure:
            return {"call": entry.call, "error": msgspec.structs.asdict(entry.failure)}
        case e.Finished(result=e.STREAMED_RESULT):
            return {"call": entry.call, "streamed": True}
        case e.Yielded():
            return {"call": entry.call, "item": _parse_json(entry.item)}
        case e.Finished():
            return {"call": entry.call, "result": _parse_json(entry.result or "null")}
        case e.Read():
            effect, response = e.Effect.READ_LOCAL.value, _convert_to_json(entry.response)
            return {
                "function": entry.function,
                "effect": effect,
                "request": entry.request,
                "response": response,
            }
        case e.Start():
            return {"function": entry.function, "effect": entry.effect.value, "request": _parse_json(entry.request)}
        case e.End():
            return {"start": entry.start} | (
                {"outcome": _convert_to_json(entry.outcome)} if entry.outcome else {"cancelled": True}
            )
        case e.OperationEnd():
            if entry.outcome is not None:
                return {"start": entry.start, "outcome": _parse_json(entry.outcome)}
            return {"start": entry.start, "replayed" if entry.returned else "abandoned": entry.reason}
        case e.Output():
            return {"stream": entry.stream, "text": entry.data.decode(errors="replace")}
        case e.Snapshot():
            return {
                "revision": entry.revision,
                "mime_type": entry.mime_type,
                "size": entry.size,
            } | _describe_snapshot_state(journal, index, entry)
        case e.Attempt():
            return {
                "start": entry.start,
                "reason": entry.reason,
                "until": format_time(entry.until) if entry.until else None,
            }
        case e.Completed():
            return {"promise": entry.promise, "value": _parse_json(entry.value)}
        case e.Invoked():
            return {"call": entry.call}
        case e.Compacted():
            return {"to": entry.to}
        case e.Interrupted():
            return {}
        case e.Reverted():
            return {"to": entry.to} | ({"queue": entry.queue} if entry.queue else {})
        case e.Forked():
            return {"source": entry.source}
    return {name: value for name, value in msgspec.structs.asdict(entry).items() if name != "time"}


def _parse_json(text: str) -> Any:
    """Parses `text`, or returns it unchanged if the guest did not produce valid JSON."""
    try:
        return codec.loads(text)
    except codec.CodecError:
        return text


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if not isinstance(value, bytes):
        return value
    with contextlib.suppress(UnicodeDecodeError):
        return value.decode()
    return {"bytes": len(value), "hex": value[:_MAX_HEX_BYTES].hex()}


def _read_snapshot_payload(journal: Journal, snapshot: e.Snapshot) -> bytes:
    return (
        snapshot.payload if isinstance(snapshot.payload, bytes) else b"".join(map(journal.read_blob, snapshot.payload))
    )


def _describe_snapshot_state(journal: Journal, index: int, snapshot: e.Snapshot) -> EntryInfo:
    if isinstance(snapshot.payload, list) and index not in journal.status.get_retained_snapshots():
        return {"collected": True}
    media_type, _, boundary = snapshot.mime_type.partition("; boundary=")
    if media_type not in ("application/json", "multipart/mixed"):
        return {}
    envelope = _read_snapshot_payload(journal, snapshot)
    if boundary:
        # The envelope is the body of the first part.
        envelope = envelope[: envelope.find(f"\r\n--{boundary}".encode())].partition(b"\r\n\r\n")[2]
    parsed = _parse_json(envelope.decode(errors="replace"))
    return {"state": parsed.get("state")} if isinstance(parsed, dict) else {}
