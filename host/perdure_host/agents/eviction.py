"""Chooses which idle instance to evict: the one that saves the least replay time for each byte and second it stays.

Only a random sample is compared. That takes constant time, and it lets most calls hit when agents are called in a
cycle that is slightly larger than the cache, where evicting the least recently used one would make every call miss.
"""

import random
from collections import OrderedDict
from collections.abc import Callable, Sequence

from ..clock import Clock
from .execution import Execution

_SAMPLE_SIZE = 6
_MAX_HISTORY_LENGTH = 16_384
# After a longer pause, two uses in quick succession show that the agent is active again.
_MAX_REUSE_INTERVAL_US = 10_000_000
_MIN_IDLE_SECONDS = 300
_MAX_IDLE_SECONDS = 86_400
# An instance is kept for a wait of up to this many times its replay cost.
_IDLE_SECONDS_PER_REPLAY_SECOND = 5000
# The cost of any recovery besides the guest's own time: opening the journal and reading the oplog.
_RECOVERY_OVERHEAD_SECONDS = 0.002


def compute_idle_timeout(execution: Execution) -> float:
    """Returns for how many seconds an unused instance is worth its memory, even if the budget has room."""
    seconds = execution.estimate_replay_seconds() * _IDLE_SECONDS_PER_REPLAY_SECOND
    return min(max(seconds, _MIN_IDLE_SECONDS), _MAX_IDLE_SECONDS)


class _Candidate:
    __slots__ = ("agent_id", "evict", "execution", "index", "reuse_interval_us", "used_at_us")
    execution: Execution
    evict: Callable[[], bool]

    def __init__(self, agent_id: str, index: int, used_at_us: int, reuse_interval_us: int) -> None:
        self.agent_id = agent_id
        self.index = index
        self.used_at_us = used_at_us
        self.reuse_interval_us = reuse_interval_us

    def compute_value(self, now_us: int) -> float:
        execution = self.execution
        expected_idle_us = max(now_us - self.used_at_us, self.reuse_interval_us, 1)
        cost_seconds = execution.estimate_replay_seconds() + _RECOVERY_OVERHEAD_SECONDS
        return cost_seconds / (execution.memory.size * expected_idle_us)


class EvictionPool:
    """The instances that may be evicted, at most one for each agent."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._random = random.Random(0)
        self._candidates: list[_Candidate] = []
        self._candidates_by_id: dict[str, _Candidate] = {}
        # The last use and the reuse interval of agents that have left the pool, oldest first.
        self._history: OrderedDict[str, tuple[int, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._candidates)

    def add_instance(self, agent_id: str, execution: Execution, evict: Callable[[], bool]) -> None:
        """Records a use of `execution`. `evict` frees it, or returns False if that is not possible at the moment."""
        now_us, candidate = self._clock.now(), self._candidates_by_id.get(agent_id)
        if candidate is None:
            candidate = _Candidate(agent_id, len(self._candidates), *self._history.pop(agent_id, (now_us, 0)))
            self._candidates_by_id[agent_id] = candidate
            self._candidates.append(candidate)
        # A burst of uses shortens the interval only by its own duration.
        gap_us = abs(now_us - candidate.used_at_us)
        candidate.reuse_interval_us = max(gap_us, min(candidate.reuse_interval_us - gap_us, _MAX_REUSE_INTERVAL_US))
        candidate.used_at_us, candidate.execution, candidate.evict = now_us, execution, evict

    def remove_instance(self, agent_id: str, execution: Execution | None = None) -> None:
        """Removes the agent's instance or, if `execution` is given, only that one."""
        candidate = self._candidates_by_id.get(agent_id)
        if candidate and execution in (None, candidate.execution):
            del self._candidates_by_id[agent_id]
            last = self._candidates.pop()
            if last is not candidate:
                self._candidates[candidate.index], last.index = last, candidate.index
            self._history[agent_id] = candidate.used_at_us, candidate.reuse_interval_us
            if len(self._history) > _MAX_HISTORY_LENGTH:
                self._history.popitem(last=False)

    def evict_instances(self, count: int) -> None:
        while count > 0 and self._candidates:
            count -= self._evict_candidate(self._choose_candidate()[1]) > 0

    def evict_expired_instances(self) -> None:
        now_us = self._clock.now()
        cutoff_us = now_us - _MIN_IDLE_SECONDS * 1_000_000
        for candidate in [candidate for candidate in self._candidates if candidate.used_at_us < cutoff_us]:
            if now_us - candidate.used_at_us > compute_idle_timeout(candidate.execution) * 1e6:
                self._evict_candidate(candidate)

    @staticmethod
    def evict_bytes(pools: Sequence[EvictionPool], size: int) -> int:
        """Evicts instances of at least `size` bytes from `pools`. Returns how many bytes are left to free."""
        while size > 0 and (choices := [(*pool._choose_candidate(), pool) for pool in pools if pool]):
            _, candidate, pool = min(choices, key=lambda choice: choice[0])
            size -= pool._evict_candidate(candidate)
        return size

    def _choose_candidate(self) -> tuple[float, _Candidate]:
        now_us, sample = self._clock.now(), self._candidates
        if len(sample) > _SAMPLE_SIZE:
            sample = self._random.choices(sample, k=_SAMPLE_SIZE)
        return min([(candidate.compute_value(now_us), candidate) for candidate in sample], key=lambda pair: pair[0])

    def _evict_candidate(self, candidate: _Candidate) -> int:
        """Returns the freed size. A candidate that cannot be evicted is added again when it is next idle."""
        self.remove_instance(candidate.agent_id)
        if not candidate.evict():
            return 0
        candidate.execution.memory.close()
        return candidate.execution.memory.size
