"""Cancels an agent's invocation: drops one that has not started, or requests that a running one stops."""

from ..clock import Clock
from ..errors import Conflict
from ..oplog import entries as e
from ..revisions.catalog import Catalog
from .agent import Agent
from .mailbox import CANCELLATION


def cancel_if_not_started(agent: Agent, index: int, failure: e.Failure) -> bool:
    """Drops the invocation queued at `index` with `failure`. Returns False if it has started or finished."""
    if index == agent.journal.status.running or not agent.mailbox.is_open(index):
        return False
    agent.mailbox.drop_invocation(index, failure)
    agent.notify_changed()
    agent.schedule_run()
    return True


def cancel_even_if_running(agent: Agent, index: int, outcome_index: int, catalog: Catalog, clock: Clock) -> bool:
    """Cancels the invocation queued at `index`. Returns whether it is cancelled, now or earlier.

    A running invocation gets the cancellation once, at its present or next wait.
    """
    status = agent.journal.status
    if index != status.running:
        is_dropped = cancel_if_not_started(agent, index, CANCELLATION)
        return is_dropped or agent.mailbox.get_failure_code(outcome_index) == CANCELLATION.code
    if not catalog.get(status.revision).record.manifest.cancellable:
        raise Conflict(
            f"{agent.id} is on revision {status.revision}, whose SDK cannot cancel a running call; "
            "deploy the app again and update the agent"
        )
    if not status.is_cancel_requested:
        agent.journal.append(e.CancelRequested(clock.now(), index))
        agent.wake_up()
    return True
