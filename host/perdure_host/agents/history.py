"""Operations on an earlier point of an agent's oplog: its state at an index, revert, fork, and a dry-run update."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import NamedTuple

from ..capabilities.perdure.agents import withdraw_timers
from ..errors import AgentFailed, Conflict, Divergence, HistoryDropped, InvalidRequest
from ..files import Tree
from ..ids import encode_handle_id, format_agent_principal
from ..oplog import entries as e
from ..replay.status import Status
from ..storage.journal import Journal
from ..storage.store import StagedCopy
from ..time_slices import iterate_in_slices
from . import snapshots, updates
from .agent import Agent
from .recovery import DryRunReplayer
from .updates import has_state


class HistoryPoint(NamedTuple):
    """A point between two invocations."""

    end: int
    status: Status


class RevertResult(NamedTuple):
    #: The index that the agent was reverted to.
    to: int
    #: The remote writes after that index, which are not undone.
    remote_writes: list[tuple[int, e.Start]]
    #: The indexes of the open invocations that were dropped, and of the timers that will not fire again.
    dropped_calls: list[int]
    #: The number of invocations that stay queued.
    queued_count: int
    #: The reverted journal, for reading.
    journal: Journal


async def find_invocation_boundary(journal: Journal, index: int | None = None) -> HistoryPoint:
    """Returns the last point between invocations at or before `index`, which defaults to the end of the oplog."""
    if index is not None and not 1 <= index <= journal.last:
        raise InvalidRequest(f"the oplog of {journal.agent_id} has the indexes 1 to {journal.last}, not {index}")
    if index is not None and index < journal.status.compacted_index:
        raise HistoryDropped(journal.agent_id, journal.status.compacted_index)
    if index is None or index == journal.last:
        index, status = journal.last, journal.status.copy()
    else:
        if isinstance(entry := journal.read_entry(index), e.Snapshot) and entry.target:
            # A manual update's snapshot is unusable without the entry that follows it.
            index -= 1
        status = await journal.compute_status_at(index)
    if status.running is None and status.failure is None:
        return HistoryPoint(index, status)
    return HistoryPoint(
        status.last_invocation_index - 1, await journal.compute_status_at(status.last_invocation_index - 1)
    )


def _read_effective_entries(journal: Journal, first: int) -> AsyncIterator[tuple[int, e.Entry]]:
    return iterate_in_slices(journal.scan_entries(first, journal.last, journal.status))


async def find_revert_index(journal: Journal, count: int) -> int:
    """Returns the index to revert to in order to undo `count` invocations, finished or not."""
    invoked = [
        (index, entry.call)
        async for index, entry in _read_effective_entries(journal, journal.status.compacted_index + 1)
        if isinstance(entry, e.Invoked)
    ]
    starts = [index for index, call in invoked if call != e.CONSTRUCTOR or index == invoked[-1][0]]
    if count > len(starts) and journal.status.compacted_index:
        raise HistoryDropped(journal.agent_id, journal.status.compacted_index)
    if not 1 <= count <= len(starts):
        raise InvalidRequest(f"{journal.agent_id} has {len(starts)} invocations that can be undone, not {count}")
    return starts[-count] - 1


async def _check_not_inside_host_call(journal: Journal, status: Status, index: int) -> None:
    open_starts: dict[int, e.Start] = {}
    async for entry_index, entry in iterate_in_slices(
        journal.scan_entries(max(status.last_invocation_index, status.compacted_index, 1), index, status)
    ):
        if isinstance(entry, e.Start):
            open_starts[entry_index] = entry
        elif isinstance(entry, e.End):
            open_starts.pop(entry.start, None)
        elif isinstance(entry, e.OperationEnd):
            open_starts = {start: call for start, call in open_starts.items() if start < entry.start}
    if open_starts and index < journal.last:
        start = min(open_starts)
        raise InvalidRequest(
            f"index {index} lies between the Start of {open_starts[start].function} at index {start} and its End; "
            f"revert to {start - 1} or earlier, or to after its End"
        )


async def revert_agent(agent: Agent, replayer: DryRunReplayer, index: int, *, drop_queued: bool) -> RevertResult:
    """Reverts to `index`. Invocations that have not started stay queued, unless `drop_queued` is true."""
    journal, now = agent.journal, replayer.services.clock.now
    point = await find_invocation_boundary(journal, index)
    if point.end != index:
        await _check_not_inside_host_call(journal, await journal.compute_status_at(index), index)
    if has_state(replayer.catalog, point.status):
        try:
            async with replayer.open_replayed_instance(point.status, point.end):
                pass
        except (AgentFailed, Divergence) as error:
            raise Conflict(f"nothing was reverted, because the agent would not start from there: {error}") from None
    await agent.stop_instance()
    # This comes first, so that a revert that is repeated after a crash still finds the timers.
    calls = [item async for item in _read_effective_entries(journal, point.end + 1) if _may_be_timer(item[1])]
    undone = await withdraw_timers(replayer.services.message_router, calls)
    writes = [
        (start_index, start)
        async for start_index, start in _read_effective_entries(journal, point.end + 1)
        if isinstance(start, e.Start) and start.effect is e.Effect.WRITE_REMOTE and start_index not in undone
    ]
    start_indexes = await _find_receipts(journal, point, {start_index for start_index, _ in writes})
    # No await may follow until the entry is appended, since it lists the calls that are queued now.
    entry = await _build_reverted_entry(journal, point, now(), drop_queued=drop_queued)
    open_calls = {*journal.status.queue, *(call for _, call in (*journal.status.timers, *point.status.timers))}
    dropped_calls = sorted(open_calls - {*entry.queue, *(call for _, call in entry.timers or ())})
    if start_indexes:
        keys = (_read_queued_entry(journal, call).key or "" for call in dropped_calls)
        undone = {start_indexes.get(encode_handle_id(journal.agent_id, key), 0) for key in keys}
        writes = [write for write in writes if write[0] not in undone]
    retention = agent.worker.retention
    retained_indexes = retention.get_retained_indexes()
    _reset_journal(journal, point, entry)
    retention.collect_garbage(retained_indexes)
    agent.mailbox.fail_reverted_waiters()
    agent.promises.notify_waiters()
    await journal.sync()
    return RevertResult(point.end, writes, dropped_calls, len(entry.queue), journal)


def _may_be_timer(entry: e.Entry) -> bool:
    match entry:
        case e.Start(function="agents.schedule") | e.End(outcome=("ok", str())):
            return True
    return False


def _read_queued_entry(journal: Journal, call: int) -> e.Queued:
    entry = journal.read_entry(call)
    assert isinstance(entry, e.Queued)
    return entry


async def _build_reverted_entry(journal: Journal, point: HistoryPoint, now: int, *, drop_queued: bool) -> e.Reverted:
    """Returns the entry for a revert to `point`, which lists the invocations and timers that are kept.

    An invocation that has started never runs again, since it may have had effects. One that a reverted invocation sent
    to the agent itself is dropped too.
    """
    current, own_principal = journal.status, format_agent_principal(journal.agent_id)
    started_calls, earlier_timers = {current.running}, point.status.timers
    async for _, entry in iterate_in_slices(journal.read_all(point.end + 1, history=journal.history.omit_payloads())):
        if isinstance(entry, e.Invoked):
            started_calls.add(entry.call)
        elif isinstance(entry, e.Forked):
            # They belong to the fork's source.
            earlier_timers = []

    def is_kept(call: int) -> bool:
        is_undone = call > point.end or point.status.is_reverted(call)
        return call not in started_calls and not (
            is_undone and _read_queued_entry(journal, call).principal == own_principal
        )

    queued_calls = set(current.queue)
    timers = {
        timer for timer in (*earlier_timers, *current.timers) if timer[1] not in queued_calls and is_kept(timer[1])
    }
    return e.Reverted(now, point.end, [] if drop_queued else list(filter(is_kept, current.queue)), sorted(timers))


async def _find_receipts(journal: Journal, point: HistoryPoint, start_indexes: set[int]) -> dict[str, int]:
    """Returns the index of each of those Start entries after `point` that may have sent a call, by its receipt."""
    receipts = {}
    if start_indexes:
        async for _, entry in _read_effective_entries(journal, point.end + 1):
            match entry:
                case e.End(outcome=("ok", str(receipt))) if entry.start in start_indexes:
                    receipts[receipt] = entry.start
    return receipts


def _reset_journal(journal: Journal, point: HistoryPoint, entry: e.Reverted) -> None:
    """Resets the journal's status to that of `point`, and appends `entry`."""
    current, journal.status = journal.status, point.status
    point.status.baselines = current.baselines
    journal.append(entry)
    for snapshot in sorted(point.status.get_retained_snapshots() - current.get_retained_snapshots()):
        journal.append(e.SnapshotRejected(entry.time, snapshot, "its data was collected"))
    journal.notes.problem = None
    journal.request_checkpoint()


async def fork_agent(source: Journal, copy: Journal, point: HistoryPoint, now: int, staged: StagedCopy | None) -> None:
    """Makes the empty journal `copy` a stored copy of `source` at `point`.

    `source` must have no uncommitted entries, and no write may be in progress.
    """
    retained_indexes = source.status.get_retained_snapshots()
    copy.initialize_from(source)
    if point.end < source.last:
        _reset_journal(copy, point, e.Reverted(now, point.end))
    copy.check_time = source.check_time and now
    copy.append(e.Forked(now, source.agent_id, os.urandom(16)))
    await copy.commit_copy(source, staged)
    snapshots.Retention(copy).collect_garbage(retained_indexes)
    copy.flush()


async def read_state(replayer: DryRunReplayer, index: int | None) -> str:
    """Returns the state as JSON, as of the last invocation finished by `index`."""
    point = await find_invocation_boundary(replayer.journal, index)
    if not has_state(replayer.catalog, point.status):
        raise InvalidRequest(f"{replayer.journal.agent_id} has no state at index {point.end}")
    async with replayer.open_replayed_instance(point.status, point.end) as execution:
        return await execution.inspect_state()


@contextlib.asynccontextmanager
async def open_file_tree(replayer: DryRunReplayer) -> AsyncIterator[Tree]:
    """Yields the agent's files at the end of its oplog or, if it has failed, before the failed invocation."""
    journal = replayer.journal
    point = (
        await find_invocation_boundary(journal)
        if journal.status.failure
        else HistoryPoint(journal.last, journal.status.copy())
    )
    if not has_state(replayer.catalog, point.status):
        raise InvalidRequest(f"{journal.agent_id} keeps no files: it is ephemeral, or its constructor has not run")
    async with replayer.open_replayed_instance(point.status, point.end) as execution:
        yield execution.session.tree


async def try_update(replayer: DryRunReplayer, to: int, mode: e.UpdateMode) -> None:
    """Raises UpdateRefused if the update would fail. A manual one is validated after the last finished invocation."""
    journal = replayer.journal
    updates.check_not_failed(journal.status)
    target = updates.find_target(replayer.catalog, journal.status, to)
    if mode == "auto":
        await updates.validate_replay_update(replayer, target)
    elif has_state(replayer.catalog, (point := await find_invocation_boundary(journal)).status):
        try:
            async with replayer.open_replayed_instance(point.status, point.end) as source:
                (await updates.validate_snapshot_update(source, target, replayer.create_execution))[1].close()
        except (AgentFailed, Divergence) as error:
            raise updates.create_save_error(error) from None
