"""Handlers of the read-only operations on agents and revisions. None of them starts an agent."""

from collections.abc import Callable
from typing import Any

from perdure import codec

from ..agents.references import Target
from ..agents.runtime import Runtime
from ..agents.schedules import list_schedules
from ..errors import InvalidRequest, NotFound
from ..oplog import entries as e
from ..storage.journal import Journal
from . import timeline, views
from .models import (
    AgentInfo,
    AgentSummary,
    EntryInfo,
    EntryPage,
    EntrySummary,
    FileInfo,
    LogPage,
    Outline,
    RevisionInfo,
    UpdateResult,
)
from .syntax import parse_id, require_text

PAGE_SIZE = 1000
_MAX_PAGE_CHARACTERS = 4 << 20
_MAX_SCANNED_ENTRIES = 10 * PAGE_SIZE


async def resolve_agent_id(runtime: Runtime, agent: str) -> str:
    """Returns the canonical form of the id `agent`."""
    return agent if runtime.is_agent_loaded(agent) else await runtime.resolve_agent_id(parse_id(agent))


async def identify_target(runtime: Runtime, target: Target) -> str:
    """Returns the id under which the agent is stored, or would be."""
    return await runtime.resolve_agent_id(target)


async def open_journal(runtime: Runtime, agent: str) -> Journal:
    return await runtime.inspector.open_committed_journal(await resolve_agent_id(runtime, agent))


async def list_revisions(runtime: Runtime) -> list[RevisionInfo]:
    """Returns all revisions that `gc` has not removed, oldest first."""
    removed_numbers = runtime.catalog.list_removed_numbers()
    return [
        {"revision": revision.number, "time": views.format_time(revision.record.time), "types": list(revision.types)}
        for revision in runtime.catalog.list_revisions()
        if revision.number not in removed_numbers
    ]


async def list_agents(
    runtime: Runtime, after: str = "", limit: int = PAGE_SIZE, status: str | None = None, contains: str = ""
) -> list[AgentSummary]:
    """Returns one page of the agents whose id follows `after` and has the substring `contains`, ordered by id."""
    require_text(after, status, contains)
    agents = runtime.store.list_agents(after, max(0, min(limit, PAGE_SIZE)), status, contains)
    return [{"id": agent.id, "status": agent.state, "revision": agent.revision} for agent in agents]


async def count_agents(runtime: Runtime) -> dict[str, int]:
    """Returns the number of agents by status."""
    return runtime.store.count_agents()


async def get_agent(runtime: Runtime, agent: str) -> AgentInfo:
    """Returns the agent's status, pending work, last failure, snapshots and updates."""
    journal = await open_journal(runtime, agent)
    newest_revision = runtime.catalog.get_newest(journal.status.agent_type).number
    schedules = list_schedules(runtime.catalog, journal.status, runtime.clock.now())
    return views.describe_agent(journal, runtime.inspector.get_wake_time(journal), newest_revision, schedules)


async def list_unawaited_keys(runtime: Runtime, agent: str, prefix: str) -> list[str]:
    """Returns the idempotency keys that start with `prefix`, of unfinished invocations that no caller awaits."""
    try:
        return await runtime.inspector.list_unawaited_keys(await resolve_agent_id(runtime, agent), prefix)
    except NotFound:
        return []


async def read_oplog(runtime: Runtime, agent: str, first: int = 1, limit: int = PAGE_SIZE) -> list[EntryInfo]:
    """Returns one page of entries: fewer than `limit` if they are large, and none past the end of the oplog."""
    journal = await open_journal(runtime, agent)
    # Before a compaction's index, entries are sparse.
    last = max(first, 1, journal.status.compacted_index) + min(limit, PAGE_SIZE) - 1
    return _read_page(journal, first, last, lambda entry: True)[0][: max(limit, 0)]


async def find_entries(
    runtime: Runtime,
    agent: str,
    first: int = 1,
    last: int | None = None,
    kinds: list[str] | None = None,
    function: str = "",
    effect: e.Effect | None = None,
) -> EntryPage:
    """Scans a bounded number of entries from the index `first`, and returns those that match.

    `function`, a substring of the name, and `effect` select host calls together with their attempts and outcomes.
    """
    journal = await open_journal(runtime, agent)
    if unknown := set(kinds or ()) - set(views.KINDS):
        raise InvalidRequest(f"there is no kind {min(unknown)!r}; the kinds are {', '.join(views.KINDS)}")

    def is_match(entry: e.Entry) -> bool:
        if kinds and views.get_entry_kind(entry) not in kinds:
            return False
        if not (function or effect):
            return True
        call = entry
        if isinstance(entry, e.End | e.Attempt | e.OperationEnd) and entry.start > journal.status.compacted_index:
            call = journal.read_entry(entry.start)
        if not isinstance(call, e.Read | e.Start):
            return False
        return function in call.function and effect in (None, getattr(call, "effect", e.Effect.READ_LOCAL))

    end = journal.last if last is None else min(last, journal.last)
    entries, next_index = _read_page(
        journal,
        first,
        min(end, max(first, 1, journal.status.compacted_index) + _MAX_SCANNED_ENTRIES),
        is_match,
        with_payloads=kinds != ["output"],
    )
    return {"entries": entries, "next": next_index, "done": next_index > end}


def _read_page(
    journal: Journal, first: int, last: int, predicate: Callable[[e.Entry], bool], *, with_payloads: bool = True
) -> tuple[list[EntryInfo], int]:
    """Returns the matching entries that fit in one page, and the index at which the next page starts."""
    page, size, first, last = [], 0, max(first, 1), min(last, journal.last)
    history = None if with_payloads else journal.history.omit_payloads()
    for index, entry in journal.read_all(first, last, allow_gaps=True, history=history):
        if predicate(entry):
            page.append(views.describe_entry(journal, index, entry))
            size += len(codec.dumps(page[-1]))
            if len(page) == PAGE_SIZE or size > _MAX_PAGE_CHARACTERS:
                return page, index + 1
    return page, last + 1


async def read_outline(runtime: Runtime, agent: str, first: int = 1) -> Outline:
    """Returns the group of each entry, for one page of entries from the index `first`."""
    return timeline.build_outline(await open_journal(runtime, agent), first)


async def read_summaries(runtime: Runtime, agent: str, indexes: list[int]) -> list[EntrySummary]:
    """Returns a one-line summary of each entry in `indexes`."""
    return timeline.summarize_entries(await open_journal(runtime, agent), indexes)


async def read_logs(runtime: Runtime, agent: str, first: int = 1) -> LogPage:
    """Returns one page of output entries from the index `first`."""
    page = await find_entries(runtime, agent, first, kinds=["output"])
    return {"output": page["entries"], "next": page["next"], "done": page["done"]}


async def follow_logs(runtime: Runtime, agent: str, first: int = 1) -> LogPage:
    """Like `logs`, but waits until the page has output. The agent need not exist yet."""
    agent_id = await resolve_agent_id(runtime, agent)
    while True:
        await runtime.inspector.wait_for_entries(agent_id, first - 1)
        page = await read_logs(runtime, agent_id, first)
        if page["output"] or not page["done"]:
            return page
        first = page["next"]


async def read_state(runtime: Runtime, agent: str, at: int | None = None) -> Any:
    """Returns the state as of the last invocation that had finished by the index `at`."""
    return codec.loads(await runtime.inspector.read_state(await resolve_agent_id(runtime, agent), at))


async def query_state(runtime: Runtime, agent: str) -> Any:
    """Returns the state as a query sees it, with the changes that a waiting invocation has made."""
    return codec.loads(await runtime.query_state(await resolve_agent_id(runtime, agent)))


async def read_snapshot(runtime: Runtime, agent: str) -> tuple[str, bytes]:
    """Returns the MIME type and the payload of the newest snapshot."""
    return await runtime.inspector.read_snapshot(await resolve_agent_id(runtime, agent))


async def verify_agent(runtime: Runtime, agent: str) -> list[str]:
    """Returns the differences between recovery from a snapshot and full replay."""
    return await runtime.inspector.verify_agent(await resolve_agent_id(runtime, agent))


async def list_files(runtime: Runtime, agent: str) -> list[FileInfo]:
    """Returns the agent's files and directories."""
    files = await runtime.inspector.list_files(await resolve_agent_id(runtime, agent))
    return [{"path": file.path, "type": file.kind, "size": file.size} for file in files]


async def read_file(runtime: Runtime, agent: str, path: str) -> bytes:
    """Returns the content of the agent's file at `path`."""
    return await runtime.inspector.read_file(await resolve_agent_id(runtime, agent), path)


async def try_update(runtime: Runtime, agent: str, to: int | None = None, mode: e.UpdateMode = "auto") -> UpdateResult:
    """Returns the result that `update` would give, from a dry run that has no effect and appends no entry."""
    result = await runtime.inspector.try_update(await resolve_agent_id(runtime, agent), to, mode)
    return views.describe_update_result(result)
