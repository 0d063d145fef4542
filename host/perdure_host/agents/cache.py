"""The agents that a host has in memory, and the limits on their instances."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from ..errors import Moved, NotFound, Stopped
from ..hostcalls.keys import derive_incarnation
from ..hostcalls.services import Services
from ..revisions.catalog import Catalog
from ..storage.committer import Committer
from ..storage.journal import Journal
from ..time_slices import has_waiting_calls
from .agent import LONG_WAIT_SECONDS, Agent
from .busy_counter import BusyCounter, ChangeEvent
from .crash_loops import HostAttempts
from .eviction import EvictionPool
from .lifecycle import PARKED

# An instance takes 7 memory maps, of the 65,530 that Linux allows.
_MAX_INSTANCES = 8000
_MAX_UNFINISHED_AGENT_IDS = 20
# The interval between starts while the budget is exceeded. The instances in memory may be waiting for a new one.
_THROTTLED_START_SECONDS = 0.1
# New memory costs about as much as two short replays. So while callers wait for starts, an agent that has had no more
# calls than that gives up its memory to the next one, unless it is among the latest such agents.
_MAX_PROBATION_INVOCATIONS = 2
_MAX_PROBATION_REPLAY_SECONDS = 0.01
_MIN_PROBATION_COUNT = 100


class AgentCache:
    def __init__(
        self,
        services: Services,
        catalog: Catalog,
        committer: Committer,
        busy_counter: BusyCounter,
        is_agent_owned: Callable[[str], bool],
    ) -> None:
        self._services = services
        self._catalog = catalog
        self._committer = committer
        self._busy_counter = busy_counter
        #: Returns whether this host may run the agent with an id.
        self.is_agent_owned = is_agent_owned
        self.attempts = HostAttempts(services.clock.now())
        self._max_resident = min(services.settings.max_resident, _MAX_INSTANCES // 2)
        self.agents: dict[str, Agent] = {}
        # The agents that had an instance when they last stopped running, and the query replicas that are not in use.
        self._idle_instances, self.idle_replicas = EvictionPool(services.clock), EvictionPool(services.clock)
        # Those that were parked on a stream are not among them, since eviction would cost a replay for each chunk.
        self._streaming_agents: set[Agent] = set()
        # The idle agents with few calls and a short replay, oldest first.
        self._probationary_agents: OrderedDict[str, Agent] = OrderedDict()
        self._budget = services.memory_budget
        self._budget.reclaim_bytes = self._reclaim_bytes
        self._start_throttle = asyncio.Lock()
        self._instance_slots = asyncio.Semaphore(_MAX_INSTANCES)
        self.instance_count = 0
        self._starting_count = 0
        self._start_finished = ChangeEvent()
        #: The scheduler has opened every agent that is due by this time, so such an agent must not be evicted.
        self.scanned_until_us = 0
        #: Whether the store may have due agents before the scheduler's position.
        self.needs_rescan = False
        #: A sample of the agents that were evicted with unfinished work.
        self.unfinished_agent_ids: set[str] = set()
        # The agents that `prefetch_agent` is reading. A token is removed if the result of that read may be stale.
        self._prefetch_tokens: dict[str, object] = {}
        self._is_closed = False

    def open(self, agent_id: str) -> Agent:
        """Returns the agent, which need not exist. Unless it has work, it may be evicted at the caller's next await."""
        if agent := self.agents.get(agent_id):
            return agent
        self._check_can_open(agent_id)
        return self._add_agent(Journal(self._committer, agent_id))

    async def prefetch_agent(self, agent_id: str, key: str | None = None) -> None:
        """Opens the agent if this host owns it, and looks up `key`, with no round trip on the event loop.

        The results are valid until the caller's next await.
        """
        if not self.is_agent_owned(agent_id):
            return
        if not self._services.store.is_remote:
            self.open(agent_id)
        elif agent_id not in self.agents:
            token = self._prefetch_tokens.setdefault(agent_id, object())
            try:
                journal, incarnation = await self._committer.run_read(lambda: self._read_agent(agent_id))
            finally:
                if is_current := self._prefetch_tokens.get(agent_id) is token:
                    del self._prefetch_tokens[agent_id]
            self._check_can_open(agent_id)
            if is_current:
                self._add_agent(journal).new_incarnation = incarnation
        if (agent := self.agents.get(agent_id)) and agent.journal.must_fetch_key(key):
            agent.pin_in_memory()
            try:
                await agent.journal.prefetch_key(key)
            finally:
                agent.release_pin()

    def invalidate_prefetch(self, agent_id: str) -> None:
        """Must precede a write to an agent that may not be in memory."""
        self._prefetch_tokens.pop(agent_id, None)

    def _read_agent(self, agent_id: str) -> tuple[Journal, bytes | None]:
        journal = Journal(self._committer, agent_id)
        return journal, None if journal.last else derive_incarnation(self._services.store, agent_id)

    def _check_can_open(self, agent_id: str) -> None:
        if self._is_closed:
            raise Stopped("the host is shutting down")
        if not self.is_agent_owned(agent_id):
            raise Moved(agent_id)

    def _add_agent(self, journal: Journal) -> Agent:
        agent = self.agents[journal.agent_id] = Agent(journal, self._services, self._catalog, self._busy_counter, self)
        self.unfinished_agent_ids.discard(agent.id)
        self.invalidate_prefetch(agent.id)
        asyncio.get_running_loop().call_soon(self._try_evict_agent, agent)
        return agent

    def open_existing(self, agent_id: str) -> Agent:
        """Like `open`, but raises NotFound if the agent does not exist."""
        agent = self.open(agent_id)
        if not agent.journal.last:
            raise NotFound(f"there is no agent {agent_id}")
        return agent

    def has_agent(self, agent_id: str) -> bool:
        agent = self.agents.get(agent_id)
        return bool(agent.journal.last if agent else self._services.store.find_agent(agent_id))

    async def fetch_existence(self, agent_id: str) -> bool:
        """Like `has_agent`, but makes no round trip on the event loop."""
        if agent := self.agents.get(agent_id):
            return bool(agent.journal.last)
        return bool(await self._committer.run_read(lambda: self._services.store.find_agent(agent_id)))

    async def acquire_instance_slot(self) -> None:
        self._starting_count += 1
        try:
            if self._budget.is_exceeded():
                await self._throttle_start()
            await self._instance_slots.acquire()
        finally:
            self._starting_count -= 1
            self._start_finished.notify_waiters()
        self.instance_count += 1
        if len(self._probationary_agents) > _MIN_PROBATION_COUNT and has_waiting_calls():
            _, agent = self._probationary_agents.popitem(last=False)
            if agent.task is None and agent.worker.execution:
                agent.evict_instance()
        self._evict_excess_instances()

    async def _throttle_start(self) -> None:
        async with self._start_throttle:
            self._budget.reclaim_excess()
            if self._budget.is_exceeded():
                await asyncio.sleep(_THROTTLED_START_SECONDS)

    def release_instance_slot(self) -> None:
        self.instance_count -= 1
        self._instance_slots.release()

    async def wait_for_starts(self, max_starting_count: int) -> None:
        """Returns when at most `max_starting_count` agents are waiting for an instance slot."""
        await self._start_finished.wait_until(lambda: self._starting_count <= max_starting_count)

    def on_agent_idle(self, agent: Agent) -> None:
        self._streaming_agents.discard(agent)
        self._probationary_agents.pop(agent.id, None)
        if agent.state is PARKED and agent.in_flight.is_reading_stream:
            self._idle_instances.remove_instance(agent.id)
            self._streaming_agents.add(agent)
        elif execution := agent.worker.execution:
            self._idle_instances.add_instance(agent.id, execution, agent.evict_instance)
            if (
                agent.journal.status.invocations <= _MAX_PROBATION_INVOCATIONS
                and execution.estimate_replay_seconds() < _MAX_PROBATION_REPLAY_SECONDS
            ):
                self._probationary_agents[agent.id] = agent
            self._evict_excess_instances()
        else:
            self._idle_instances.remove_instance(agent.id)
            if agent.task is None:
                agent.worker.unload_instance()
            self._evict_after_commit(agent)

    def on_agent_closed(self, agent: Agent) -> None:
        self.needs_rescan = True
        self._remove_agent(agent)

    def _evict_excess_instances(self) -> None:
        self._idle_instances.evict_instances(self.instance_count - self._max_resident)
        self._budget.reclaim_excess()

    def _reclaim_bytes(self, size: int) -> None:
        EvictionPool.evict_bytes((self._idle_instances, self.idle_replicas), size)
        while self._streaming_agents and self._budget.is_exceeded():
            agent = self._streaming_agents.pop()
            if (execution := agent.worker.execution) and agent.suspend_instance():
                execution.memory.close()

    def evict_expired_instances(self) -> None:
        """Frees the instances that have been idle or parked for too long."""
        now_us = self._services.clock.now()
        for agent in [agent for agent in self.agents.values() if agent.state is PARKED]:
            parked_seconds = (now_us - agent.parked_at_us) / 1e6
            if parked_seconds <= LONG_WAIT_SECONDS:
                continue
            if parked_seconds > agent.get_max_parked_seconds():
                agent.suspend_instance()
            elif agent in self._streaming_agents and (execution := agent.worker.execution):
                self._streaming_agents.remove(agent)
                self._idle_instances.add_instance(agent.id, execution, agent.evict_instance)
                self._evict_excess_instances()
        self._idle_instances.evict_expired_instances()
        self.idle_replicas.evict_expired_instances()
        self._budget.decay_headroom()

    def _evict_after_commit(self, agent: Agent) -> None:
        agent.journal.after_commit(lambda error: self._try_evict_agent(agent))
        agent.journal.flush()

    def _try_evict_agent(self, agent: Agent) -> None:
        journal = agent.journal
        # A journal with an error never commits again, and `on_agent_closed` removes its agent.
        if agent.is_referenced or journal.error:
            return
        if not journal.is_committed:
            self._evict_after_commit(agent)
            return
        if agent.timer_deadline_us is None or agent.timer_deadline_us > self.scanned_until_us:
            if journal.status.has_work and len(self.unfinished_agent_ids) < _MAX_UNFINISHED_AGENT_IDS:
                self.unfinished_agent_ids.add(agent.id)
            if self.agents.get(agent.id) is agent:
                self._remove_agent(agent)
                agent.break_reference_cycles()

    def _remove_agent(self, agent: Agent) -> None:
        self._streaming_agents.discard(agent)
        if self.agents.get(agent.id) is agent:
            self._idle_instances.remove_instance(agent.id)
            self._probationary_agents.pop(agent.id, None)
            del self.agents[agent.id]

    def commit_agents(self, is_selected: Callable[[str], bool]) -> None:
        """Commits, before it returns, the buffered entries of each agent whose id `is_selected` accepts."""
        for agent in self.agents.values():
            if is_selected(agent.id):
                # The agent is about to be stopped, which is no crash.
                agent.crash_loop_guard.end_attempt()
                agent.journal.flush()
        self._committer.commit()

    def close_unowned_agents(self) -> None:
        """Closes each agent that this host no longer owns, as a crash would. Its waiters get Moved."""
        self._prefetch_tokens.clear()
        for agent in list(self.agents.values()):
            if not self.is_agent_owned(agent.id):
                agent.journal.close(Moved(agent.id))

    async def close(self, *, commit: bool) -> None:
        """Stops every agent. If `commit` is false, uncommitted entries are lost, as in a crash."""
        self._is_closed = True
        agents = list(self.agents.values())
        if commit and (tasks := [agent.task for agent in agents if agent.task and agent.suspend_instance()]):
            await asyncio.wait(tasks)
        if commit:
            await self._committer.wait_until_not_writing()
            self.commit_agents(lambda _: True)
        tasks = [agent.task for agent in agents if agent.task]
        error = Stopped("the host stopped; the call resumes at its next start")
        for agent in agents:
            agent.journal.close(error)
        if tasks:
            await asyncio.wait(tasks)
        for agent in agents:
            agent.worker.unload_instance()
