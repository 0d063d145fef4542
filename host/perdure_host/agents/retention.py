"""Deletes the agents that have expired, and compacts histories, as their types' options ask.

Each such agent has a time at which it is next checked. It may be early, so a call need not change it.
"""

import asyncio
import functools
import logging
import math

from ..errors import Conflict, PerdureError, StorageError, Unavailable
from ..hostcalls.services import Services
from ..revisions.catalog import Catalog
from ..storage.committer import Committer
from ..time_slices import Priority, Turn
from .cache import AgentCache
from .control import AgentController
from .expiry import CHECKS_PER_PERIOD, get_active_time, has_pending_work

_BATCH_SIZE = 64
_PERIOD_SECONDS, _FAILURE_DELAY_SECONDS = 1, 30
_RETRY_MICROSECONDS = 3600 * 10**6
_log = logging.getLogger("perdure")


class RetentionEnforcer:
    def __init__(
        self, services: Services, catalog: Catalog, committer: Committer, cache: AgentCache, controller: AgentController
    ) -> None:
        self._clock = services.clock
        self._catalog = catalog
        self._committer = committer
        self._cache = cache
        self._controller = controller
        self._lock = asyncio.Lock()

    def get_next_due_time(self) -> int | None:
        return next((time for time, _ in self._committer.store.list_agents_to_check(2**63 - 1, 1)), None)

    async def run(self) -> None:
        """Checks the due agents periodically. It has a task of its own, so that a compaction delays no timer."""
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            try:
                await self.check_due_agents()
            except StorageError as error:
                _log.warning("%s", error)
            except Exception:
                _log.exception("applying retention failed, and will be retried")
                await asyncio.sleep(_FAILURE_DELAY_SECONDS)

    async def check_due_agents(self) -> None:
        async with self._lock:
            await self._controller.orphans.delete_abandoned()
            checked_ids: set[str] = set()
            while True:
                list_due_agents = self._committer.store.list_agents_to_check
                due = await self._committer.run_read(functools.partial(list_due_agents, self._clock.now(), _BATCH_SIZE))
                if not (agent_ids := [agent_id for _, agent_id in due if agent_id not in checked_ids]):
                    return
                checked_ids = {agent_id for _, agent_id in due}
                for agent_id in agent_ids:
                    await Turn(Priority.BACKGROUND).wait()
                    try:
                        await self._check_agent(agent_id)
                    except Unavailable:
                        raise
                    except PerdureError as error:
                        _log.warning("retention cannot be applied to %s: %s", agent_id, error)
                        await self._postpone_check(agent_id)

    async def _postpone_check(self, agent_id: str) -> None:
        store, time = self._committer.store, self._clock.now() + _RETRY_MICROSECONDS
        await self._committer.run_write(lambda: store.set_check_time(agent_id, time), agent_id)

    async def _check_agent(self, agent_id: str) -> None:
        # No call can arrive between the decision and the deletion.
        await self._committer.wait_until_not_writing()
        journal = self._cache.open_existing(agent_id).journal
        status, now = journal.status, self._clock.now()
        agent_type, check_times = self._catalog.get(status.revision).types[status.agent_type], []
        if status.pending_update:
            # The target revision may have options that this one lacks.
            check_times.append(now + _RETRY_MICROSECONDS)
        if agent_type.retention:
            period = math.ceil(agent_type.retention * 1e6)
            expiry_time = now + period if has_pending_work(journal) else get_active_time(journal) + period
            if expiry_time <= now:
                await self._controller.delete_agent(agent_id)
                return
            check_times.append(expiry_time)
        if agent_type.history_retention:
            period = math.ceil(agent_type.history_retention * 1e6)
            try:
                await self._controller.compact_agent(agent_id, now - period)
                is_finished = get_active_time(journal) < now - period
            except Conflict:
                is_finished = False
            if not is_finished:
                check_times.append(now + period // CHECKS_PER_PERIOD + 1)
            elif has_pending_work(journal):
                # A timer or a wait adds history with no call, which would set the next check.
                check_times.append(now + period)
        journal = self._cache.open_existing(agent_id).journal
        is_active = journal.status.active_time >= now
        journal.set_check_time(min(check_times, default=now + 1 if is_active else None))
        await journal.sync()
