"""Handlers of the read-only operations that prepare an action: an agent's methods, and the dry run of a revert."""

from ..agents import history
from ..agents.runtime import Runtime
from ..errors import InvalidRequest
from ..oplog import entries as e
from ..time_slices import iterate_in_slices
from . import timeline, wire
from .inspection import open_journal
from .models import MethodList, RevertPreview
from .syntax import parse_id

_MAX_LISTED_ENTRIES = 20


async def list_methods(runtime: Runtime, agent: str) -> MethodList:
    """Returns the methods of the agent's own revision, with the JSON Schema of each parameter."""
    journal = await open_journal(runtime, agent)
    revision = runtime.catalog.get(journal.status.revision)
    return {
        "target_json": wire.encode_json(parse_id(journal.agent_id)).decode(),
        "methods": [
            {
                "name": method.name,
                "doc": method.doc,
                "query": method.query,
                "parameters": [
                    {"name": parameter.name, "schema": parameter.schema, "required": parameter.required}
                    for parameter in method.parameters
                ],
            }
            for method in revision.types[journal.status.agent_type].methods
        ],
        "schemas": revision.record.manifest.schemas,
    }


async def preview_revert(
    runtime: Runtime, agent: str, to: int | None = None, invocations: int | None = None
) -> RevertPreview:
    """Returns what `revert` would undo, and the remote writes whose effects would remain. It changes nothing."""
    if to is not None and invocations is not None:
        raise InvalidRequest("revert to an index or by a number of invocations, not both")
    journal = await open_journal(runtime, agent)
    if to is None:
        to = await history.find_revert_index(journal, 1 if invocations is None else invocations)
    point = await history.find_invocation_boundary(journal, to)
    calls: list[int] = []
    writes: list[int] = []
    async for index, entry in iterate_in_slices(journal.scan_entries(point.end + 1, journal.last, journal.status)):
        if isinstance(entry, e.Invoked):
            calls.append(entry.call or index)
        elif isinstance(entry, e.Start) and entry.effect is e.Effect.WRITE_REMOTE:
            writes.append(index)
    return {
        "to": point.end,
        "revision": point.status.revision,
        "invocation_count": len(calls),
        "invocations": [
            timeline.summarize_entry(journal, i, journal.read_entry(i)) for i in calls[:_MAX_LISTED_ENTRIES]
        ],
        "write_count": len(writes),
        "writes": [timeline.summarize_entry(journal, i, journal.read_entry(i)) for i in writes[:_MAX_LISTED_ENTRIES]],
    }
