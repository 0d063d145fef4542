"""Formats agents and oplog entries as human-readable text."""

from typing import TYPE_CHECKING

from .terminal import escape_newlines, format_json
from .update import describe_update

if TYPE_CHECKING:
    from ..api.models import AgentInfo, EntryInfo, FailureInfo

_MAX_TEXT_CHARACTERS = 200
_LABEL_WIDTH = 13
_UNLABELED_FIELDS = ("function", "effect", "method", "stream")


def format_agent(agent: AgentInfo) -> list[str]:
    """Returns the lines of `perdure agent get`. Continuation lines are indented, so guest text cannot forge a field."""
    indent = "\n" + " " * _LABEL_WIDTH
    return [
        f"{label:<{_LABEL_WIDTH}}" + str(text).rstrip().replace("\n", indent)
        for label, text in _list_agent_fields(agent)
        if text
    ]


def _format_invocation_count(count: int) -> str:
    return f"{count:,} invocation{'' if count == 1 else 's'}"


def _describe_failure(failure: FailureInfo) -> str:
    cause = f"{failure['type'] or failure['code']}: {failure['message']}"
    return f"{failure['method']} at {failure['time']} (index {failure['index']}): {cause}\n{failure['traceback']}"


def _list_agent_fields(agent: AgentInfo) -> list[tuple[str, object]]:
    snapshots, recovery, newest = agent["snapshots"], agent["recovery"], agent["newest_revision"]
    wake_text = f", {'until' if agent['pending'] else 'next due'} {agent['wake_at']}" if agent["wake_at"] else ""
    start = f"the snapshot at index {recovery['snapshot']}" if recovery["snapshot"] else "the beginning"
    unlisted_queued, unlisted_scheduled = (
        agent["pending"] - len(agent["calls"]),
        agent["timers"] - len(agent["scheduled"]),
    )
    return [
        ("Agent", agent["id"]),
        ("Status", agent["status"] + wake_text),
        ("Failure", agent["failure"]),
        ("Last failure", agent["last_failure"] and _describe_failure(agent["last_failure"])),
        ("Problem", agent["problem"]),
        (
            "Revision",
            f"{agent['revision']}" + (f" (the newest is {newest})" if newest != agent["revision"] else ""),
        ),
        ("Created", agent["created"]),
        ("History", f"{_format_invocation_count(agent['invocations'])} in {agent['entries']:,} entries"),
        *(("Running" if c["running"] else "Queued", f"{c['method']} (key {c['key']})") for c in agent["calls"]),
        ("Queued", unlisted_queued > 0 and f"and {unlisted_queued:,} more"),
        *(
            ("Waiting for", f"{c['function']} {format_json(c['request'])[:_MAX_TEXT_CHARACTERS]}")
            for c in agent["waiting_for"]
        ),
        *(
            ("Cron", f"{s['method']}: {s['expression']} ({s['timezone']}), next {s['next']}")
            for s in agent["schedules"]
        ),
        *(("Scheduled", f"{c['method']} at {c['due']} (key {c['key']})") for c in agent["scheduled"]),
        ("Scheduled", unlisted_scheduled > 0 and f"and {unlisted_scheduled:,} more"),
        ("Snapshots", ", ".join(f"index {index}" for index in snapshots["usable"])),
        ("Baseline", snapshots["baseline"] and f"index {snapshots['baseline']}"),
        ("Skipped", snapshots["skipped"] and f"the last snapshot: {snapshots['skipped']}"),
        ("Last start", f"from {start}, replaying {_format_invocation_count(recovery['replayed'])}"),
        *(("Update", describe_update(update)) for update in agent["updates"]),
    ]


def format_entry(entry: EntryInfo) -> str:
    fields = {name: value for name, value in entry.items() if value not in (None, {"tag": "anonymous"})}
    prefix = f"{fields.pop('index'):>6}  {fields.pop('time')[:23].replace('T', ' ')}  {fields.pop('kind'):<13}"
    words = ["(reverted)"] if fields.pop("reverted", False) else []
    words += [fields.pop(name) for name in _UNLABELED_FIELDS if name in fields]
    error = fields.pop("error") if isinstance(fields.get("error"), dict) else None
    words += [f"{name}={format_json(value)}" for name, value in fields.items()]
    if error:
        words.append(f"{error['type'] or error['code']}: {error['message']}")
    text = " ".join(words)
    ellipsis = "..." if len(text) > _MAX_TEXT_CHARACTERS else ""
    return f"{prefix} {escape_newlines(text[:_MAX_TEXT_CHARACTERS])}{ellipsis}".rstrip()
