"""Accounts for the memory of instances, and keeps computing guests within the budget.

Most of a linear memory is shared or untouched. An instance's size is therefore the growth of the process's private
memory while its guest ran. A guest's memory never shrinks.
"""

import asyncio
import sys
from collections.abc import Callable

from ..process_memory import is_fault_size_exact, read_private_bytes, read_thread_faulted_bytes

# Page tables, and the objects of wasmtime and the host, which may reuse freed memory or come from another thread.
_OVERHEAD_BYTES = 512 << 10
# Above this multiple of the budget, paused guests give up their instances.
_RESTART_RATIO = 1.05
# A guest with less than this share of the budget is never paused.
_MIN_PAUSED_SHARE = 1 / 64
_POLL_SECONDS = 0.005
_HEADROOM_DECAY = 0.9


class MemoryReclaimed(Exception):
    """Unwinds a computing guest, so that the larger guest with the account `winner` can continue."""

    def __init__(self, winner: MemoryAccount) -> None:
        self.winner = winner


class MemoryBudget:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        #: A guest on another thread reports its growth after this many bytes.
        self.step_bytes = limit_bytes // 128
        #: Evicts idle instances of at least the given total size, if there are any.
        self.reclaim_bytes: Callable[[int], None] = lambda size: None
        #: The sum of the open accounts, and the memory that closing instances has returned so far.
        self.accounted_bytes = self.freed_bytes = 0
        #: Kept free, since one allocation cannot be preempted: the largest recent growth within one poll.
        self.headroom_bytes = 0
        #: The expected growth of the polls that are about to make a large allocation.
        self.reserved_bytes = 0
        self._is_reclaiming = False
        #: The accounts of the guests that were preempted, and have not waited or returned since.
        self.computing_accounts: set[MemoryAccount] = set()

    def get_used_bytes(self) -> int:
        # Both are upper bounds: an account includes what its host calls allocated, even if that was freed later.
        return min(self.accounted_bytes, read_private_bytes())

    def is_exceeded(self, extra_bytes: int = 0) -> bool:
        limit_bytes = self.limit_bytes - extra_bytes
        return self.accounted_bytes > limit_bytes and self.get_used_bytes() > limit_bytes

    def reclaim_excess(self) -> None:
        target_bytes = self.limit_bytes - self.headroom_bytes
        if self.accounted_bytes > target_bytes and (excess_bytes := self.get_used_bytes() - target_bytes) > 0:
            if self._is_reclaiming:
                return
            self._is_reclaiming = True
            try:
                self.reclaim_bytes(excess_bytes)
            finally:
                self._is_reclaiming = False

    def raise_headroom(self, size: int) -> None:
        """Raises the headroom to `size`, and evicts idle instances for it."""
        self.headroom_bytes = max(self.headroom_bytes, min(size, self.limit_bytes // 2))
        self.reclaim_excess()

    def reclaim_for_growth(self, size: int) -> bool:
        """Evicts idle instances so that `size` bytes fit beside the reserved ones. Returns whether they do."""
        self.raise_headroom(size := self.reserved_bytes + size)
        return not self.is_exceeded(size)

    def has_large_computation(self) -> bool:
        return any(account.size > self.limit_bytes * _MIN_PAUSED_SHARE for account in self.computing_accounts)

    def decay_headroom(self) -> None:
        self.headroom_bytes = int(self.headroom_bytes * _HEADROOM_DECAY)

    def read_allocated_bytes(self) -> int:
        """Returns a counter that grows with the process's private memory, and that closing an instance leaves as is."""
        return read_private_bytes() + self.freed_bytes


class MemoryAccount:
    """One instance's part of a budget."""

    __slots__ = (
        "_allocated_bytes",
        "_faulted_bytes",
        "_is_open",
        "_reserved_bytes",
        "budget",
        "can_restart",
        "may_have_faulted",
        "size",
    )

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.size = _OVERHEAD_BYTES
        #: Returns whether the instance's owner handles `MemoryReclaimed` now.
        self.can_restart: Callable[[], bool] | None = None
        self._is_open = True
        budget.accounted_bytes += self.size
        #: False while no poll has caused a page fault, so that the guest has written only to resident pages.
        self.may_have_faulted = False
        # The readings before the poll in progress. Each is 0 if it was not taken.
        self._faulted_bytes = self._allocated_bytes = 0
        self._reserved_bytes = 0

    async def reserve_growth(self, size: int) -> None:
        """Waits until the next poll can allocate `size` bytes, or until no other guest would free memory by ending."""
        budget = self.budget
        # A heap never shrinks, so a guest that has made such an allocation reuses its memory.
        if self.size >= size:
            return
        while (budget.reserved_bytes or budget.has_large_computation()) and not budget.reclaim_for_growth(size):
            await asyncio.sleep(_POLL_SECONDS)
        self._set_reservation(size)

    def _set_reservation(self, size: int) -> None:
        if self._is_open:
            self.budget.reserved_bytes += size - self._reserved_bytes
            self._reserved_bytes = size

    def begin_poll(self) -> None:
        """Until the first page fault, their count measures the growth, which is cheaper than the process's size."""
        self._faulted_bytes = 0 if self.may_have_faulted else read_thread_faulted_bytes()
        is_counted = self._faulted_bytes and is_fault_size_exact()
        self._allocated_bytes = 0 if is_counted else self.budget.read_allocated_bytes()
        self.may_have_faulted = True

    def end_poll(self, max_growth: int | None) -> int:
        """Charges and returns the growth since `begin_poll`. `max_growth` is given if the poll used another thread."""
        if self._reserved_bytes:
            self._set_reservation(0)
        growth = max_growth
        if growth is None:
            growth = read_thread_faulted_bytes() - self._faulted_bytes if self._faulted_bytes else sys.maxsize
            self.may_have_faulted = growth > 0
        if growth and self._allocated_bytes:
            growth = min(growth, self.budget.read_allocated_bytes() - self._allocated_bytes)
        if growth > 0:
            self.add_growth(growth)
        return growth

    def add_growth(self, size: int) -> None:
        if self._is_open:
            budget = self.budget
            self.size += size
            budget.accounted_bytes += size
            budget.raise_headroom(size)

    def close(self) -> None:
        """Returns the memory to the budget. The instance must be closed now, or at its task's next step."""
        if self._is_open:
            self._set_reservation(0)
            self._is_open, self.can_restart = False, None
            self.budget.accounted_bytes -= self.size

    async def wait_for_memory(self, expected_growth: int) -> None:
        """Pauses a preempted guest until `expected_growth` fits. The largest runs to its end or its limit."""
        budget = self.budget
        while self.size > budget.limit_bytes * _MIN_PAUSED_SHARE and not budget.reclaim_for_growth(expected_growth):
            largest = max(budget.computing_accounts, key=lambda account: account.size)
            if largest is self:
                break
            if (
                self.can_restart
                and self.can_restart()
                and budget.get_used_bytes() > budget.limit_bytes * _RESTART_RATIO
            ):
                raise MemoryReclaimed(largest)
            await asyncio.sleep(_POLL_SECONDS)
        self._set_reservation(expected_growth)

    async def wait_while_computing(self) -> None:
        while self in self.budget.computing_accounts:
            await asyncio.sleep(10 * _POLL_SECONDS)
