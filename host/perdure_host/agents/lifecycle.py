"""The states of an agent in memory, and the transitions between them.

`Agent._set_state` is the only writer. Whether an agent is interrupted or has failed is not a state here: both are
recorded in its oplog, and either one keeps it `IDLE`.
"""

import enum


class AgentState(enum.StrEnum):
    #: No task runs. The agent may keep its instance for the next invocation.
    IDLE = enum.auto()
    #: The task loads an instance, replays, runs an invocation, takes a snapshot or applies an update.
    RUNNING = enum.auto()
    #: The guest waits inside an invocation, and keeps its instance.
    PARKED = enum.auto()
    #: The task unwinds a parked guest in order to free its instance.
    SUSPENDING = enum.auto()
    #: The agent waits with no instance. Its in-flight host calls keep it in memory.
    SUSPENDED = enum.auto()
    #: The agent waits with no instance and no in-flight host call. Its wake time is stored, so it can be evicted.
    SLEEPING = enum.auto()
    #: The agent could not start. It is retried at a stored time, or at its next invocation.
    BLOCKED = enum.auto()
    #: The journal has failed or was closed. The next access opens a new `Agent` from the store.
    CLOSED = enum.auto()


IDLE, RUNNING, PARKED, SUSPENDING, SUSPENDED, SLEEPING, BLOCKED, CLOSED = AgentState

#: The states that can follow each state.
TRANSITIONS: dict[AgentState, set[AgentState]] = {
    IDLE: {RUNNING, CLOSED},
    RUNNING: {IDLE, PARKED, BLOCKED, CLOSED},
    PARKED: {RUNNING, SUSPENDING, CLOSED},
    SUSPENDING: {SUSPENDED, RUNNING, CLOSED},
    SUSPENDED: {SLEEPING, IDLE, CLOSED},
    SLEEPING: {IDLE, CLOSED},
    BLOCKED: {RUNNING, IDLE, CLOSED},
    CLOSED: set(),
}
#: The states in which the agent has a task.
TASK_STATES = frozenset({RUNNING, PARKED, SUSPENDING})
#: The states in which the agent has given up its instance, and replays to its wait when it is woken.
SUSPENDED_STATES = frozenset({SUSPENDING, SUSPENDED, SLEEPING})
