"""Detects an invocation that kills each host that resumes it, and backs it off.

Work that an earlier host left unfinished is counted in the store before it runs. The count is cleared once the
invocation finishes or makes progress, while it waits, and when its host stops in order. So only a death increases it.
Invocations that have such a count resume one at a time, so that a further death is attributed to the one that ran.

A backoff ends only on a host that has been up for its whole length. So it grows only if a host survives without the
invocation and then dies with it, and hosts that keep dying for another reason cannot extend it far beyond their uptime.
If a host dies during the first backoff while it runs no suspect, the cause is elsewhere, and the count is cleared.
"""

import asyncio
import logging
import secrets

from ..clock import Clock
from ..oplog import entries as e
from ..storage.journal import Journal

_MIN_CRASH_COUNT = 3
# Deaths closer together than a process takes to start count as one, as when several hosts fail at once.
_MIN_CRASH_INTERVAL_US = 500_000
# By the number of deaths beyond `_MIN_CRASH_COUNT`. The first few may be coincidences.
_BACKOFF_SECONDS = (1, 2, 4, 8, 16, 60, 600, 3600)
# The waits whose outcome a crash lost are repeated, so only further ones are progress.
_MAX_REPEATED_WAITS = 3
# A suspect that computes for longer no longer delays the next one.
_MAX_EXCLUSIVE_SECONDS = 1
# Longer than the first backoff, so that its end is committed before any suspect runs.
_PAUSE_SECONDS = 1.25
_log = logging.getLogger("perdure")


class HostAttempts:
    """What the guards of one host share."""

    def __init__(self, started_at_us: int) -> None:
        self.started_at_us = started_at_us
        self.host_id = secrets.randbits(63)
        self.suspect_lock = asyncio.Lock()
        #: The guards of the counted attempts whose guest is not waiting.
        self.running_guards: set[CrashLoopGuard] = set()
        self._pause_timer: asyncio.TimerHandle | None = None

    async def try_pause_suspects(self) -> bool:
        """Starts no suspect for `_PAUSE_SECONDS`. Returns False instead if one is running."""
        if self._pause_timer:
            self._pause_timer.cancel()
        elif self.running_guards or self.suspect_lock.locked():
            return False
        else:
            await self.suspect_lock.acquire()
        self._pause_timer = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._end_pause)
        return True

    def _end_pause(self) -> None:
        self._pause_timer = None
        self.suspect_lock.release()


class CrashLoopGuard:
    __slots__ = ("_clock", "_count", "_host", "_journal", "_release_timer", "_wait_count", "is_pending")

    def __init__(self, journal: Journal, clock: Clock, host: HostAttempts) -> None:
        self._journal = journal
        self._clock = clock
        self._host = host
        # Set while this guard holds `suspect_lock`.
        self._release_timer: asyncio.TimerHandle | None = None
        status, stored = journal.status, journal.stored_wait_state
        if status.has_work:
            due_at_us = stored.wake_at if stored else 0
        else:
            due_at_us = journal.get_summary().wake_at if status.timers else None
        #: Whether `begin_attempt` must precede the agent's next work.
        self.is_pending = journal.notes.crash_count > 0 or (due_at_us is not None and due_at_us < host.started_at_us)
        # The count that a crash of the running attempt leaves, or 0 if no attempt is watched.
        self._count = self._wait_count = 0

    async def check_backoff(self) -> int | None:
        """Returns the time until which the agent is backed off, or None if an attempt may begin."""
        notes, call, now_us = self._journal.notes, self._get_current_call(), self._clock.now()
        if notes.crash_call != call or notes.pausing_host not in (None, self._host.host_id):
            notes.crash_call, notes.crash_count, notes.pausing_host = call, 0, None
            self._end_backoff()
        if notes.crash_count < _MIN_CRASH_COUNT:
            return None
        seconds = _BACKOFF_SECONDS[min(notes.crash_count - _MIN_CRASH_COUNT, len(_BACKOFF_SECONDS) - 1)]
        if notes.backoff_until is None:
            notes.backoff_until = now_us + seconds * 1_000_000
            self._report_backoff(seconds)
        until_us = max(notes.backoff_until, self._host.started_at_us + seconds * 1_000_000)
        is_paused = (
            now_us < until_us and notes.crash_count == _MIN_CRASH_COUNT and await self._host.try_pause_suspects()
        )
        if (pausing_host := self._host.host_id if is_paused else None) != notes.pausing_host:
            notes.pausing_host = pausing_host
            self._journal.request_checkpoint()
            self._journal.flush()
        return until_us if now_us < until_us else None

    async def begin_attempt(self) -> None:
        """Commits the attempt. The guest must be ready to run, so that a death before that is not counted."""
        if self._journal.notes.crash_count:
            await self._host.suspect_lock.acquire()
            self._release_timer = asyncio.get_running_loop().call_later(_MAX_EXCLUSIVE_SECONDS, self._release_lock)
        journal, notes, now_us = self._journal, self._journal.notes, self._clock.now()
        self.is_pending, self._count = False, notes.crash_count
        self._end_backoff()
        if not self._count or abs(now_us - notes.crash_counted_at) >= _MIN_CRASH_INTERVAL_US:
            self._count, notes.crash_counted_at = self._count + 1, now_us
        self._store_count(self._count)
        await journal.sync()

    def _end_backoff(self) -> None:
        if (notes := self._journal.notes).backoff_until is not None:
            notes.backoff_until = notes.problem = None
            self._journal.request_checkpoint()

    def _release_lock(self) -> None:
        if self._release_timer:
            self._release_timer.cancel()
            self._release_timer = None
            self._host.suspect_lock.release()

    def _get_current_call(self) -> int:
        queue = self._journal.status.queue
        return queue[0] if queue else 0

    def _report_backoff(self, seconds: int) -> None:
        journal, notes = self._journal, self._journal.notes
        entry = journal.read_entry(notes.crash_call) if notes.crash_call else None
        method = entry.method if isinstance(entry, e.Queued) else "(an update or a snapshot)"
        notes.problem = (
            f"the host died {notes.crash_count} times in a row while it ran {journal.agent_id}.{method} "
            f"(index {notes.crash_call}), so that is backed off for {seconds} s; `perdure agent interrupt` stops it"
        )
        journal.request_checkpoint()
        _log.error("%s", notes.problem, extra={"fields": {"agent": journal.agent_id, "method": method}})

    def _store_count(self, count: int) -> None:
        if count:
            self._host.running_guards.add(self)
        else:
            self._host.running_guards.discard(self)
            self._release_lock()
        if self._journal.notes.crash_count != count:
            self._journal.notes.crash_count = count
            self._journal.request_checkpoint()
            self._journal.flush()

    def on_guest_parked(self) -> None:
        if self._count:
            self._store_count(0)
            self._wait_count += 1
            if self._wait_count > _MAX_REPEATED_WAITS:
                self._count = 0

    def on_guest_woken(self) -> None:
        if self._count:
            self._store_count(self._count)

    def on_task_finished(self) -> None:
        if self._count and self._get_current_call() != self._journal.notes.crash_call:
            self.end_attempt()

    def end_attempt(self) -> None:
        if self._count:
            self._count = 0
            self._store_count(0)
