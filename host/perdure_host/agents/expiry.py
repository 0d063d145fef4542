"""When an agent was last used, and when retention next checks it."""

import math

from ..revisions.manifest import AgentType
from ..storage.journal import Journal

#: History is compacted, and a query's time is stored, this many times in each retention period.
CHECKS_PER_PERIOD = 4
#: Its value is the time of a recent query, since a query leaves no entry.
_QUERIED_KEY = "\x1fqueried"
_MAX_QUERY_INTERVAL_MICROSECONDS = 3600 * 10**6


def has_pending_work(journal: Journal) -> bool:
    """A failed agent counts too, since an operator has yet to look at it."""
    status = journal.status
    return bool(status.has_work or status.timers or status.queue or status.failure is not None)


def get_active_time(journal: Journal) -> int:
    """Returns the time of the agent's last call. For a query it may be somewhat later than that."""
    return max(journal.status.active_time, (journal.find_key(_QUERIED_KEY) or (0, 0))[0])


def note_call(journal: Journal, agent_type: AgentType, now: int, *, is_query: bool) -> None:
    """Makes sure that an agent whose type has a retention option is checked."""
    periods = [period for period in (agent_type.retention, agent_type.history_retention) if period]
    if journal.check_time is None:
        journal.set_check_time(now + math.ceil(min(periods) * 1e6))
    if is_query and agent_type.retention and now > journal.queried_until:
        journal.queried_until = now + min(
            math.ceil(agent_type.retention * 1e6 / CHECKS_PER_PERIOD), _MAX_QUERY_INTERVAL_MICROSECONDS
        )
        journal.put_key(_QUERIED_KEY, journal.queried_until, 0)
        journal.flush()
