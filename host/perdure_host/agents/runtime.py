"""The interface through which the rest of the host uses its agents."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import NamedTuple

from .. import wasm
from ..clock import Clock
from ..errors import InvalidRequest, PerdureError
from ..hostcalls.keys import load_incarnation_seed
from ..hostcalls.limiter import RequestLimiter
from ..hostcalls.messaging import ItemPage, MessageRouter
from ..hostcalls.services import Services
from ..ids import format_agent_id
from ..net.client import HttpClient
from ..oplog import entries as e
from ..oplog.entries import CONSTRUCTOR
from ..revisions.activities import RevisionActivities
from ..revisions.catalog import Catalog, Revision
from ..revisions.deployment import Deployment, Files
from ..settings import Settings
from ..storage.byte_semaphore import ByteSemaphore
from ..storage.committer import Committer
from ..storage.store import Store
from ..tracing import create_tracer
from .busy_counter import BusyCounter
from .cache import AgentCache
from .control import AgentController
from .dispatcher import Dispatcher
from .inspection import AgentInspector
from .items import read_items
from .messaging import LocalMessageRouter
from .queries import Queries, Query
from .references import Call as Call
from .references import Target
from .retention import RetentionEnforcer
from .scheduler import TimerScheduler
from .webhooks import Webhooks

# Replays decode large values of at most this fraction of the memory budget at one time, or else a single one.
_REPLAYED_VALUES_SHARE = 32
# More would be no faster, since one thread reads them.
_MAX_REPLAYED_BYTES = 16 << 20


class RuntimeStats(NamedTuple):
    instance_count: int
    #: The memory that instances and query replicas use.
    instance_bytes: int
    #: The number of unfinished invocations of the agents in memory.
    queued_invocation_count: int
    #: The number of invocations that failed with no waiting caller, by agent type and method.
    background_failure_counts: Mapping[tuple[str, str], int]


class SchedulerHealth(NamedTuple):
    #: Whether the timer loop's latest iteration raised an unexpected exception.
    is_failing: bool
    error_count: int


class BusyAgent(NamedTuple):
    id: str
    #: Whether stopping it now would repeat an effect, or fail an ephemeral agent's invocation.
    has_unrepeatable_work: bool


class Runtime:
    """Runs a host's agents. Other packages refer to an agent by id, and never hold an `Agent`.

    `services`, `committer` and `agent_cache` are only for this package and for tests.
    """

    def __init__(
        self,
        settings: Settings,
        store: Store,
        clock: Clock,
        on_progress: Callable[[str], None],
        on_output: Callable[[str, str, bytes], None] | None,
        *,
        resume: bool = False,
        is_agent_owned: Callable[[str], bool] = lambda agent_id: True,
        get_message_router: Callable[[], MessageRouter] | None = None,
    ) -> None:
        """With `resume`, stored agents that have work run without being invoked.

        In a cluster, `is_agent_owned` says which agents this host may run, and `get_message_router` returns a router
        that forwards to an agent's owner.
        """
        self.settings = settings
        self.store = store
        self.clock = clock
        self.on_progress = on_progress
        self._resume = resume
        get_message_router = get_message_router or (lambda: self.local_message_router)
        busy_counter = self._busy_counter = BusyCounter()
        committer = self.committer = Committer(store, busy_counter)
        self.limiter = RequestLimiter(committer, clock, busy_counter, is_shared=bool(settings.database))
        self.tracer = create_tracer()
        services = Services(
            settings,
            clock,
            store,
            HttpClient(settings),
            on_progress,
            on_output,
            get_message_router,
            lambda: self.activities,
            wasm.MemoryBudget(settings.max_resident_bytes),
            ByteSemaphore(min(settings.max_resident_bytes // _REPLAYED_VALUES_SHARE, _MAX_REPLAYED_BYTES)),
            limiter=self.limiter,
            tracer=self.tracer,
        )
        self.services = services
        catalog = self.catalog = Catalog(services)
        cache = self.agent_cache = AgentCache(services, catalog, committer, busy_counter, is_agent_owned)
        self.activities: RevisionActivities = RevisionActivities(services, catalog, self._wake_blocked_agent)
        self._queries = Queries(services, catalog, busy_counter, cache.idle_replicas)
        self._dispatcher = Dispatcher(services, catalog, cache, self._queries, busy_counter)
        self._scheduler = TimerScheduler(services, cache, committer, busy_counter)
        #: Delivers messages to the agents that this host owns.
        self.local_message_router: MessageRouter = LocalMessageRouter(
            services, catalog, cache, self._dispatcher, busy_counter, resume=resume
        )
        self.webhooks = Webhooks(services, catalog, cache, self._dispatcher)
        self.inspector = AgentInspector(services, catalog, committer, cache)
        self.controller = AgentController(services, catalog, committer, cache, self.inspector)
        self._retention = RetentionEnforcer(services, catalog, committer, cache, self.controller)
        self._cleanup = contextlib.ExitStack()

    def start(self) -> None:
        self._cleanup.enter_context(wasm.defer_interrupts())
        scheduler_task = asyncio.create_task(self._scheduler.run(self._evict_idle_instances, resume=self._resume))
        self._cleanup.callback(scheduler_task.cancel)
        if self._resume:
            self._cleanup.callback(asyncio.create_task(self._retention.run()).cancel)

    def _wake_blocked_agent(self, agent_id: str) -> None:
        # It may have been deleted or have moved to another host.
        with contextlib.suppress(PerdureError):
            self.agent_cache.open_existing(agent_id).wake_up()

    def _evict_idle_instances(self) -> None:
        self.agent_cache.evict_expired_instances()
        self._queries.close_orphaned_replicas()

    async def close(self, *, commit: bool = True) -> None:
        """Stops every agent. If `commit` is false, uncommitted entries are lost, as in a crash."""
        self.limiter.close()
        with self._cleanup:
            await self.agent_cache.close(commit=commit)
            await self.committer.wait_until_not_writing()
            await self.activities.close()
            await self._queries.close()
            self.catalog.close()
        await self.services.http.close()
        if self.tracer:
            await asyncio.to_thread(self.tracer.close)

    # Revisions

    def create_deployment(
        self, source: str, env: dict[str, str] | None, files: Files | None, *, allow_overlay: bool
    ) -> Deployment:
        load_incarnation_seed(self.store)
        return Deployment(self.services, self.catalog, self.activities, source, env, files, allow_overlay=allow_overlay)

    async def create_scheduled_agents(self, revision: Revision) -> None:
        """Creates the agent of each type in `revision` that has a schedule and a constructor with no parameters."""
        for name, agent_type in revision.types.items():
            if not agent_type.parameters and any(method.schedules for method in agent_type.methods):
                await self.services.message_router.create_agent(format_agent_id(name, (), None), name)

    # Invocations

    async def resolve_agent_id(self, target: Target) -> str:
        """Returns the id under which the agent is stored, or would be."""
        return (await self._dispatcher.identify_agent(target))[0]

    def call(self, call: Call) -> Awaitable[str]:
        """Runs an invocation or a query and returns its result as JSON. Cancelling the wait does not cancel it."""
        return self._dispatcher.call(call)

    def send(self, call: Call) -> Awaitable[None]:
        """Queues an invocation and returns once that is committed."""
        return self._dispatcher.send(call)

    def open_stream(self, call: Call) -> Awaitable[tuple[str, str | None]]:
        """Returns the agent's id once a generator's invocation is committed. For another method, also its result."""
        return self._dispatcher.open_stream(call)

    async def query_state(self, agent_id: str) -> str:
        """Returns the state as JSON, as a query sees it."""
        agent = self.agent_cache.open_existing(agent_id)
        if agent.journal.status.running in (None, CONSTRUCTOR):
            return await self.inspector.read_state(agent_id)
        if not self.catalog.get(agent.journal.status.revision).record.manifest.state_query:
            raise InvalidRequest(f"the revision of {agent_id} cannot show its state during an invocation")
        return await self._queries.answer_query(agent, Query("", "{}", None))

    async def read_items(self, agent_id: str, key: str, after: int, principal: str | None) -> ItemPage:
        """Waits for the items after the position `after` of the invocation with `key`, and of `principal` if given."""
        agent = self.agent_cache.open_existing(agent_id)
        with self._busy_counter:
            return await read_items(agent, *agent.mailbox.find_invocation(key, principal), after, self._busy_counter)

    def is_agent_loaded(self, agent_id: str) -> bool:
        return agent_id in self.agent_cache.agents

    # Work in progress

    @property
    def is_busy(self) -> bool:
        """Whether any work can progress without a timer or an external event."""
        return self._busy_counter.is_busy

    async def wait_until_idle(self) -> None:
        """Returns when every agent is idle or waiting."""
        await self._busy_counter.wait_until_idle()

    def wait_for_busy_change(self) -> asyncio.Future[None]:
        """Returns a future that resolves when `is_busy` next changes."""
        return self._busy_counter.changed.wait()

    def has_waiting_host_call(self, function: str) -> bool:
        """Returns whether any agent's call of the host function `function` waits for an external event."""
        return any(
            isinstance(entry := agent.journal.read_entry(start_index), e.Start) and entry.function == function
            for agent in self.agent_cache.agents.values()
            for start_index, in_flight_call in agent.in_flight.calls.items()
            if in_flight_call.state == "waiting"
        )

    def list_unfinished_agents(self) -> list[str]:
        """Returns the ids of the agents that this host has run and that still have work."""
        waiting = (agent.id for agent in self.agent_cache.agents.values() if agent.journal.status.has_work)
        return sorted({*waiting, *self.agent_cache.unfinished_agent_ids})

    def get_instance_bytes(self) -> int:
        return self.services.memory_budget.get_used_bytes()

    def get_stats(self) -> RuntimeStats:
        cache = self.agent_cache
        queued_count = sum(len(agent.journal.status.queue) for agent in cache.agents.values())
        instance_bytes = self.get_instance_bytes()
        return RuntimeStats(cache.instance_count, instance_bytes, queued_count, self.services.background_failure_counts)

    # The store

    @property
    def is_store_responsive(self) -> bool:
        return self.committer.can_read_promptly

    def wait_for_store(self) -> Awaitable[None]:
        """Returns when a read of the store is unlikely to block the event loop."""
        return self.committer.wait_for_reads()

    def run_read[T](self, read: Callable[[], T]) -> Awaitable[T]:
        """Returns the result of `read`, which runs on another thread if the store is remote."""
        return self.committer.run_read(read)

    def get_commit_error(self) -> Exception | None:
        """Returns the error of the latest commit, unless a write has succeeded since."""
        return self.committer.last_error

    # Timers

    async def wake_due_agents(self) -> None:
        """Resumes the stored agents that are due, without waiting for the scheduler's next iteration."""
        await self._scheduler.wake_due_agents()
        await self._retention.check_due_agents()

    def get_next_due_time(self) -> int | None:
        """Returns the earliest wake time among the stored agents that `wake_due_agents` has not resumed."""
        times = self._scheduler.get_next_due_time(), self._retention.get_next_due_time()
        return min((time for time in times if time is not None), default=None)

    def get_scheduler_health(self) -> SchedulerHealth:
        return SchedulerHealth(self._scheduler.is_failing, self._scheduler.error_count)

    # Ownership in a cluster

    def iterate_busy_agents(self) -> Iterator[BusyAgent]:
        for agent in self.agent_cache.agents.values():
            if (has_unrepeatable_work := agent.has_unrepeatable_work()) or agent.is_busy:
                yield BusyAgent(agent.id, has_unrepeatable_work)

    def commit_agents(self, is_selected: Callable[[str], bool]) -> None:
        """Commits, before it returns, the buffered entries of each agent whose id `is_selected` accepts."""
        self.agent_cache.commit_agents(is_selected)

    def close_unowned_agents(self) -> None:
        """Stops each agent that this host no longer owns, as a crash would."""
        self.agent_cache.close_unowned_agents()

    def request_rescan(self) -> None:
        """Makes the scheduler search the store for due agents from the beginning, after this host gained some."""
        self.agent_cache.needs_rescan = True
