"""Keeps one open invocation for each `@cron` method of an agent: the timer of its next occurrence.

The next timer is set when that invocation closes, so runs never overlap or accumulate. `Schedules.update_timers` runs
before each commit, so no stored state of an agent lacks a timer, whichever entry closed the previous one.
"""

import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from ..clock import Clock
from ..errors import Damaged, PerdureError
from ..ids import format_agent_principal
from ..oplog import entries as e
from ..replay.status import Status
from ..revisions.catalog import Catalog
from ..revisions.manifest import AgentType, Schedule
from ..storage.journal import Journal
from .mailbox import Mailbox

_UNSCHEDULED = e.Failure(e.UNSCHEDULED, "", "an update changed or removed the method's schedule")


class ScheduleState(NamedTuple):
    method: str
    schedule: Schedule
    #: None while the agent has no timer for the method.
    next_time: int | None


def _compute_next_time(schedules: Sequence[Schedule], after: int) -> int | None:
    from ..replay.cron import compute_next_occurrence

    times = (compute_next_occurrence(schedule.expression, schedule.timezone, after) for schedule in schedules)
    return min((time for time in times if time is not None), default=None)


def list_schedules(catalog: Catalog, status: Status, now: int) -> list[ScheduleState]:
    """Returns each schedule with its next occurrence, which is in the past if its invocation is overdue."""
    try:
        agent_type = catalog.get(status.revision).types[status.agent_type]
    except Damaged:
        return []
    states = []
    for method in agent_type.methods:
        for schedule in method.schedules:
            next_time = None
            if call := status.cron_calls.get(method.name):
                is_pending = call.index and call.index != status.running
                next_time = _compute_next_time([schedule], call.due - 1 if is_pending else max(now, call.due))
            states.append(ScheduleState(method.name, schedule, next_time))
    return states


class Schedules:
    __slots__ = ("_catalog", "_clock", "_journal", "_mailbox", "_unscheduled_revision")

    def __init__(self, catalog: Catalog, clock: Clock, journal: Journal, mailbox: Mailbox) -> None:
        self._catalog = catalog
        self._clock = clock
        self._journal = journal
        self._mailbox = mailbox
        #: A revision in which the agent's type is known to have no schedule. An agent that does not exist is on 0.
        self._unscheduled_revision = 0

    def update_timers(self) -> None:
        """Makes the agent's cron timers match the schedules of its revision."""
        status = self._journal.status
        if (status.revision != self._unscheduled_revision or status.cron_calls) and not self._journal.error:
            # A corrupt revision or a full oplog is reported when the agent runs.
            with contextlib.suppress(PerdureError):
                self._apply_schedules(self._catalog.get(status.revision).types[status.agent_type])

    def _apply_schedules(self, agent_type: AgentType) -> None:
        status, now = self._journal.status, self._clock.now()
        declared = {method.name: method.schedules for method in agent_type.methods if method.schedules}
        if not declared:
            self._unscheduled_revision = status.revision
        for method, call in list(status.cron_calls.items()):
            # An occurrence that is already due still runs, unless its method is no longer scheduled.
            is_obsolete = method not in declared or (call.due > now and call.schedule != _describe(declared[method]))
            if is_obsolete and call.index and call.index != status.running:
                self._mailbox.drop_invocation(call.index, _UNSCHEDULED)
        # A constructor that rejects its arguments must not leave an agent that fails at every occurrence.
        if status.constructed or status.cron_calls or not agent_type.parameters:
            for method, schedules in declared.items():
                previous = status.cron_calls.get(method)
                if not (previous and previous.index):
                    self._add_timer(method, schedules, max(now, previous.due) if previous else now)

    def _add_timer(self, method: str, schedules: Sequence[Schedule], after: int) -> None:
        if (due := _compute_next_time(schedules, after)) is None:
            return
        journal = self._journal
        # The idempotency keys of the run's requests derive from this key, so they are the same after a restore.
        key = f"cron:{method}:{datetime.fromtimestamp(due // 1_000_000, UTC):%Y-%m-%dT%H:%M:%SZ}"
        # With the agent's own principal, a revert drops the timers that were set after its target.
        principal = format_agent_principal(journal.agent_id)
        index = journal.append(e.Queued(self._clock.now(), method, "{}", key, principal, due, _describe(schedules)))
        journal.put_key(key, index, 0)


def _describe(schedules: Sequence[Schedule]) -> str:
    return "; ".join(f"{schedule.expression} {schedule.timezone}" for schedule in schedules)
