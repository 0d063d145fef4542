"""A limited number of connections, of which no agent can take all."""

import asyncio
import contextlib
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncIterator


class Slots:
    """An agent gets a slot only while it holds fewer than are free, so one takes at most half and leaves the rest."""

    def __init__(self, size: int) -> None:
        self._free_count = size
        self._held_counts: Counter[str] = Counter()
        self._waiters: OrderedDict[str, deque[asyncio.Future[None]]] = OrderedDict()

    @contextlib.asynccontextmanager
    async def hold_slot(self, agent_id: str) -> AsyncIterator[None]:
        if agent_id not in self._waiters and self._held_counts[agent_id] < self._free_count:
            self._take_slot(agent_id)
        else:
            self._waiters.setdefault(agent_id, deque()).append(waiter := asyncio.get_running_loop().create_future())
            try:
                await waiter
            except asyncio.CancelledError:
                if not waiter.cancelled():
                    self._release_slot(agent_id)
                raise
        try:
            yield
        finally:
            self._release_slot(agent_id)

    def _take_slot(self, agent_id: str) -> None:
        self._free_count -= 1
        self._held_counts[agent_id] += 1

    def _release_slot(self, agent_id: str) -> None:
        """Frees a slot, and serves the agents that wait in rotation."""
        self._free_count += 1
        self._held_counts[agent_id] -= 1
        if not self._held_counts[agent_id]:
            del self._held_counts[agent_id]
        while self._free_count and (waiting_id := self._find_eligible_agent()) is not None:
            waiters = self._waiters.pop(waiting_id)
            if not (waiter := waiters.popleft()).done():
                self._take_slot(waiting_id)
                waiter.set_result(None)
            if waiters:
                self._waiters[waiting_id] = waiters

    def _find_eligible_agent(self) -> str | None:
        # Each agent that is passed over holds a slot, so the search is no longer than the pool.
        return next((agent_id for agent_id in self._waiters if self._held_counts[agent_id] < self._free_count), None)
