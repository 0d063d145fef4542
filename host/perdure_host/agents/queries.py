"""Answers `@query` methods on a replica: a dry-run instance that replays the agent's oplog.

A replica stops between invocations or inside a wait, answers there, and replays further for the next query. It is
discarded if a query changes it. The agent's own instance never runs a query.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

from ..errors import AgentFailed, Damaged, Divergence, HistoryDropped, InvocationError, PerdureError, Stopped, Trap
from ..files import Mark
from ..hostcalls.recorder import EffectAttempted, EndOfOplog
from ..hostcalls.services import Services
from ..oplog import entries as e
from ..replay.cursor import WAIT
from ..revisions.catalog import Catalog
from ..revisions.component import GUEST
from ..settings import format_limit_error
from ..storage.journal import Journal
from ..time_slices import resolve_future
from .agent import Agent
from .busy_counter import BusyCounter
from .eviction import EvictionPool
from .execution import Execution
from .lifecycle import PARKED
from .recovery import DryRunReplayer, list_usable_points, recover_instance

# With the agents' own instances, these stay within the number of memory maps that Linux allows.
_MAX_REPLICAS = 1000
# How long a query waits for earlier invocations: before it answers at a wait that the agent has left, and in total.
_STALE_WAIT_SECONDS = 1
_TIMEOUT_SECONDS = 5
# A replica this far behind the newest snapshot is restored from that snapshot.
_MAX_LAG_ENTRIES = 2000
_HAS_EFFECT = "ok", ""


class StateUnavailable(PerdureError):
    """A query cannot be answered with a current state. It may be repeated later."""

    code = "busy"


class Query(NamedTuple):
    method: str
    arguments: str
    principal: str | None
    #: Whether the method is not a query, and runs only to see if it would have any effect. If so, the answer is "".
    is_screening: bool = False


class _Replica:
    """A dry-run instance and the task that owns it. `run_query` passes it one query at a time."""

    def __init__(self, replayer: DryRunReplayer, end: int) -> None:
        self._replayer = replayer
        self._status = replayer.journal.status.copy()
        self._end = end
        self._query: Query | None = None
        self._query_submitted = asyncio.Event()
        self._result: asyncio.Future[tuple[str, Any]]
        self._read_only_scope = contextlib.ExitStack()
        self._execution: Execution | None = None
        self._is_modified = False
        self._file_mark: Mark | None = None
        self.task = asyncio.create_task(self._follow_oplog())

    def can_reach(self, end: int) -> bool:
        """Returns whether the replica can replay to `end`, and is not too far behind the newest snapshot."""
        initial, current = self._status, self._replayer.journal.status
        has_same_history = (
            initial.revision == current.revision
            and initial.constructor_index == current.constructor_index
            and initial.reverted == current.reverted
            and initial.rewinds == current.rewinds
            and initial.compacted_index == current.compacted_index
        )
        is_recent = current.start_points()[0] < self._end + _MAX_LAG_ENTRIES
        return has_same_history and is_recent and self._end <= end and not (self._is_modified or self.task.done())

    def get_reusable_execution(self) -> Execution | None:
        return None if self._is_modified or self.task.done() else self._execution

    def run_query(self, query: Query, end: int) -> asyncio.Future[tuple[str, Any]]:
        self._query, self._end = query, end
        self._result = asyncio.get_running_loop().create_future()
        self._query_submitted.set()
        return self._result

    async def _create_execution(self) -> Execution:
        execution = self._execution = await self._replayer.create_execution(
            self._replayer.catalog.get(self._status.revision)
        )
        execution.session.calls.follow_oplog(self._get_query_inside_wait, self._on_query_answered)
        return execution

    async def _follow_oplog(self) -> None:
        replayer, status = self._replayer, self._status
        try:
            points = list_usable_points(replayer.journal, status, replayer.services.settings.file_snapshots)
            execution = await recover_instance(self._create_execution, status, points, self._end)
            if execution.is_invoking:
                raise EndOfOplog
            while True:
                if query := await self._wait_for_query(execution):
                    await execution.instance.call(GUEST + "query", *query)
                else:
                    await execution.replay_oplog(execution.end, self._end, status)
        except EffectAttempted:
            resolve_future(self._result, _HAS_EFFECT, None)
        except Exception as error:
            resolve_future(self._result, ("", None), error)
        except asyncio.CancelledError:
            # A cancelled task keeps the exception, whose traceback would form a cycle with this replica.
            pass
        finally:
            resolve_future(self._result, ("", None), Stopped("the host stopped before the query was answered"))
            if self._execution:
                self._execution.close()

    async def _wait_for_query(self, execution: Execution) -> tuple[str, str] | None:
        """Returns the next query and makes the guest read-only until it answers. Returns None to replay first."""
        await self._query_submitted.wait()
        if execution.end < self._end:
            return None
        assert self._query is not None
        session = execution.session
        self._read_only_scope.enter_context(session.enter_read_only_mode("a query runs"))
        session.principal, session.stops_at_effect = self._query.principal or e.ANONYMOUS, self._query.is_screening
        session.tree.read_only = not self._query.is_screening
        self._file_mark = session.tree.create_mark() if self._query.is_screening else None
        return self._query.method, self._query.arguments

    async def _get_query_inside_wait(self) -> tuple[str, str] | None:
        assert self._execution is not None
        if not (query := await self._wait_for_query(self._execution)):
            self._execution.extend_replay(self._end)
        return query

    def _on_query_answered(self, outcome: tuple[str, Any], is_modified: bool) -> None:
        assert self._execution is not None
        self._read_only_scope.close()
        self._query_submitted.clear()
        session, file_mark, self._file_mark = self._execution.session, self._file_mark, None
        session.tree.read_only = session.stops_at_effect = False
        self._is_modified = is_modified or bool(file_mark and file_mark.touched)
        if file_mark and self._is_modified and outcome[0] == "ok":
            outcome = _HAS_EFFECT
        elif show_output := session.services.on_output:
            for stream, data in session.held_output:
                show_output(session.journal.agent_id, stream, data)
        session.held_output.clear()
        resolve_future(self._result, outcome, None)


class _ReplicaSlot:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.replica: _Replica | None = None
        #: What the slot last added to the eviction pool.
        self.execution: Execution | None = None
        self.user_count = 0

    def close_replica(self) -> None:
        if self.replica:
            self.replica.task.cancel()
            self.replica = None


class Queries:
    """The replicas of all agents. An agent with a replica slot stays in memory, though its instance can be evicted."""

    def __init__(
        self, services: Services, catalog: Catalog, busy_counter: BusyCounter, idle_replicas: EvictionPool
    ) -> None:
        self._idle_replicas = idle_replicas
        self._max_replicas = min(_MAX_REPLICAS, services.settings.max_resident)
        self._busy_counter = busy_counter
        self._services = services
        self._catalog = catalog
        self._slots: dict[Agent, _ReplicaSlot] = {}

    async def answer_query(self, agent: Agent, query: Query) -> str:
        if agent not in self._slots:
            self._slots[agent] = _ReplicaSlot()
            agent.pin_in_memory()
        slot = self._slots[agent]
        slot.user_count += 1
        self._busy_counter.begin()
        try:
            arrival_index = agent.journal.last
            await _wait_for_earlier_invocations(agent)
            async with slot.lock:
                case, value = await self._query_replica(agent, slot, query, arrival_index)
        finally:
            self._busy_counter.end()
            slot.user_count -= 1
            if not slot.user_count:
                self._release_slot(agent, slot)
        if agent.journal.buffer:
            await agent.journal.sync()
        if case == "err":
            raise InvocationError("exception", *value)
        size, limit = len(value.encode()), self._services.settings.max_payload_bytes
        if size > limit:
            raise InvocationError(
                "too-large", "", format_limit_error("the result", size, "max_payload_bytes", limit), ""
            )
        return str(value)

    async def _query_replica(
        self, agent: Agent, slot: _ReplicaSlot, query: Query, arrival_index: int
    ) -> tuple[str, Any]:
        journal, unusable_ends = agent.journal, set[int]()
        while True:
            status = journal.status
            if journal.error or status.failure is not None:
                raise journal.error or agent.get_failure().as_error()
            end = next((end for end in _find_query_points(agent, arrival_index) if end not in unusable_ends), None)
            if end is None:
                raise _create_unavailable_error(agent)
            reused = slot.replica if slot.replica and slot.replica.can_reach(end) else None
            if not reused:
                slot.close_replica()
            replica = slot.replica = reused or _Replica(DryRunReplayer(self._services, self._catalog, journal), end)
            points = status.start_points()
            try:
                outcome = await replica.run_query(query, end)
            except BaseException as error:
                slot.close_replica()
                if journal.error and isinstance(error, PerdureError):
                    # The oplog of a deleted agent looks corrupt to a replica that is reading it.
                    raise journal.error from None
                if isinstance(error, EndOfOplog):
                    # The guest computes there, or waits through WASI, which has no way to pass it a query.
                    unusable_ends.add(end)
                elif isinstance(error, Trap) and not reused:
                    raise AgentFailed(f"the query {query.method} of {agent.id} trapped: {error}") from None
                elif not (
                    (reused and isinstance(error, AgentFailed | Divergence | Trap))
                    or (isinstance(error, Damaged | HistoryDropped) and points != journal.status.start_points())
                ):
                    if isinstance(error, AgentFailed | Divergence):
                        agent.set_problem(str(error))
                    raise
            else:
                agent.set_problem(None)
                return outcome

    def _release_slot(self, agent: Agent, slot: _ReplicaSlot) -> None:
        execution = slot.replica.get_reusable_execution() if slot.replica else None
        if execution and not agent.journal.error:
            slot.execution = execution
            self._idle_replicas.add_instance(agent.id, execution, lambda: self._close_slot(agent))
            self._idle_replicas.evict_instances(len(self._idle_replicas) - self._max_replicas)
            self._services.memory_budget.reclaim_excess()
        else:
            self._close_slot(agent)

    def _close_slot(self, agent: Agent) -> bool:
        """Closes the agent's replica unless a query uses it. Returns whether it did."""
        if (slot := self._slots.get(agent)) is None or slot.user_count:
            return False
        if slot.execution:
            # The pool may have a newer replica under this id, if the agent was closed and opened again.
            self._idle_replicas.remove_instance(agent.id, slot.execution)
        self._slots.pop(agent).close_replica()
        agent.release_pin()
        return True

    def close_orphaned_replicas(self) -> None:
        """Closes the replicas of the agents that were deleted, have moved, or have failed to commit."""
        for agent in [agent for agent in self._slots if agent.journal.error]:
            self._close_slot(agent)

    async def close(self) -> None:
        tasks = [slot.replica.task for slot in self._slots.values() if slot.replica]
        for slot in self._slots.values():
            slot.close_replica()
        if tasks:
            await asyncio.wait(tasks)


def _find_query_points(agent: Agent, arrival_index: int) -> Iterator[int]:
    """Yields the indexes at which a replica may answer a query that arrived at `arrival_index`, newest first."""
    journal, status = agent.journal, agent.journal.status
    if status.running is None:
        yield journal.last
        return
    if agent.last_wait_index > status.last_invocation_index:
        yield agent.last_wait_index
    else:
        if status.interrupted and not status.interrupted_computing:
            yield journal.last
        if wait_index := _find_last_completed_wait(journal):
            yield wait_index
    if status.last_invocation_index > arrival_index:
        yield status.last_invocation_index - 1


def _find_last_completed_wait(journal: Journal) -> int:
    """Returns the index before the entry that ended the running invocation's last recorded wait, or 0."""
    wait_index = 0
    for index, entry in journal.scan_entries(journal.status.last_invocation_index, journal.last, journal.status):
        # A wait for one call with no deadline has no entry of its own.
        if (isinstance(entry, e.Read) and entry.function == WAIT) or (isinstance(entry, e.End) and entry.outcome):
            wait_index = index - 1
    return wait_index


def _create_unavailable_error(agent: Agent) -> StateUnavailable:
    if agent.journal.status.interrupted:
        return StateUnavailable(
            f"{agent.id} was interrupted in an invocation that has no wait at which to answer a query; "
            "run `perdure agent resume`, or `perdure agent state` for the state before that invocation"
        )
    return StateUnavailable(
        f"{agent.id} is still running the calls that came before the query, and has reached no wait at which to "
        "answer it; try again later"
    )


async def _wait_for_earlier_invocations(agent: Agent) -> None:
    """Waits until the invocations accepted before a query have finished or reached a wait, so that it sees them."""
    journal, arrival_index, start_time = agent.journal, agent.journal.last, monotonic()
    was_recovering = False
    agent.schedule_run()
    while agent.task and not (journal.error or (agent.state is PARKED and not agent.in_flight.is_checking_ready)):
        status = journal.status
        if not status.queue or status.queue[0] > arrival_index:
            return
        is_recovering = agent.is_recovering()
        if is_recovering or was_recovering:
            # The timeouts start after recovery, because `last_wait_index` may be stale until then.
            start_time = monotonic()
        was_recovering, elapsed = is_recovering, monotonic() - start_time
        is_stale = elapsed >= _STALE_WAIT_SECONDS
        if is_stale and status.running is not None and agent.last_wait_index > status.last_invocation_index:
            return
        if elapsed >= _TIMEOUT_SECONDS:
            if status.running is None or not _find_last_completed_wait(journal):
                raise _create_unavailable_error(agent)
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout((_TIMEOUT_SECONDS if is_stale else _STALE_WAIT_SECONDS) - elapsed):
                await agent.changed.wait()
