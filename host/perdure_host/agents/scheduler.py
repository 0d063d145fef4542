"""Finds the stored agents whose work is due, and resumes them."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable

from ..errors import Damaged, Moved, Stopped, StorageError, Unavailable
from ..hostcalls.services import Services
from ..storage.committer import Committer
from ..time_slices import Priority, Turn
from .busy_counter import BusyCounter
from .cache import AgentCache

_PERIOD_SECONDS = 0.5
# Agents are opened this long before they are due, and their own timers then wake them on time.
_LOOKAHEAD_MICROSECONDS = 1_000_000
# More would all wake in one iteration of the event loop. The others are opened when they are due.
_MAX_EARLY_AGENTS = 256
_BATCH_SIZE = 16
_MAX_STARTING_AGENTS = 200
_MAX_RETRY_SECONDS = 30
_PROBE_BYTES = 32 << 10
_START_POSITION = (-1, 0)
_MAX_TIMESTAMP = 2**63 - 1
_log = logging.getLogger("perdure")


class TimerScheduler:
    def __init__(self, services: Services, cache: AgentCache, committer: Committer, busy_counter: BusyCounter) -> None:
        self._committer = committer
        self._busy_counter = busy_counter
        self._services = services
        self._cache = cache
        self._position = _START_POSITION
        self._delay_seconds = _PERIOD_SECONDS
        #: The number of unexpected exceptions that the loop has caught, and whether its latest iteration ended in one.
        self.error_count = 0
        self.is_failing = False
        # When the agents that raised are retried, in monotonic time.
        self._rescan_at: float | None = None

    async def run(self, evict_idle_instances: Callable[[], None], *, resume: bool) -> None:
        """Periodically calls `evict_idle_instances` and, with `resume`, wakes due agents. Survives any exception."""
        steps: list[Callable[[], Awaitable[None] | None]] = [evict_idle_instances, self._maintain_store]
        steps += [self.wake_due_agents] if resume else []
        logged_at = 0.0
        while True:
            errors: list[Exception] = []
            for step in steps:
                try:
                    if awaitable := step():
                        await awaitable
                except Unavailable as error:
                    _log.warning("%s", error)
                except Exception as error:
                    errors.append(error)
            if errors and (not self.is_failing or time.monotonic() - logged_at > _MAX_RETRY_SECONDS):
                logged_at = time.monotonic()
                for cause in errors:
                    _log.error("the timer loop failed, and will be restarted", exc_info=cause)
            self.error_count += len(errors)
            self.is_failing = bool(errors)
            await asyncio.sleep(self._delay_seconds)
            self._delay_seconds = _PERIOD_SECONDS

    async def _maintain_store(self) -> None:
        store, committer = self._services.store, self._committer
        if store.needs_maintenance:
            await committer.run_write(store.run_maintenance)
        if committer.last_error:
            # A host that reports itself as unhealthy gets no calls, whose commits would show that it has recovered.
            with contextlib.suppress(StorageError):
                await committer.run_write(lambda: store.set_value("health", "probe", os.urandom(_PROBE_BYTES).hex()))
                committer.last_error = None

    def get_next_due_time(self) -> int | None:
        """Returns the earliest stored wake time that `wake_due_agents` has not processed."""
        return next(
            (wake_at for wake_at, *_ in self._services.store.list_due_agents(self._position, _MAX_TIMESTAMP, 1)), None
        )

    async def wake_due_agents(self) -> None:
        with self._busy_counter:
            await self._open_due_agents()

    async def _open_due_agents(self) -> None:
        cache, early_count = self._cache, 0
        if cache.needs_rescan or (self._rescan_at is not None and time.monotonic() >= self._rescan_at):
            self._position, cache.needs_rescan, self._rescan_at = _START_POSITION, False, None
        until = cache.scanned_until_us = max(
            cache.scanned_until_us, self._services.clock.now() + _LOOKAHEAD_MICROSECONDS
        )
        list_due_agents = self._services.store.list_due_agents
        while due := await self._committer.run_read(lambda: list_due_agents(self._position, until, _BATCH_SIZE)):
            for wake_at, number, agent_id in due:
                remaining_seconds = (wake_at - self._services.clock.now()) / 1e6
                if remaining_seconds > 0 and (early_count := early_count + 1) > _MAX_EARLY_AGENTS:
                    self._delay_seconds = min(remaining_seconds, _PERIOD_SECONDS)
                    return
                try:
                    await cache.prefetch_agent(agent_id)
                    cache.open(agent_id).schedule_run()
                except Damaged as error:
                    _log.warning("%s", error)
                except Moved:
                    pass
                except Stopped:
                    return
                except Unavailable:
                    raise
                except Exception:
                    # One agent must not delay the timers of the following ones.
                    _log.exception("waking %s failed, and will be retried", agent_id)
                    self.error_count += 1
                    delay = min(_PERIOD_SECONDS * self.error_count, _MAX_RETRY_SECONDS)
                    self._rescan_at = self._rescan_at or time.monotonic() + delay
                self._position = wake_at, number
            await Turn(Priority.BACKGROUND).wait(must_yield=True)
            with self._busy_counter.pause_work():
                await cache.wait_for_starts(_MAX_STARTING_AGENTS)
