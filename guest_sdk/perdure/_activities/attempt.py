"""The context of the activity attempt that runs in this process, outside any guest."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple


class AttemptContext(NamedTuple):
    agent_id: str
    #: The JSON of the invocation's principal.
    principal: str
    idempotency_key: str
    get_config: Callable[[str], str | None]


#: Set in a worker process, which runs one attempt at a time, so that the threads of an activity share it.
process_attempt: AttemptContext | None = None
#: Set for a test's replacement of an activity. Several of those may run in one process.
thread_attempt: ContextVar[AttemptContext | None] = ContextVar("activity attempt", default=None)


def get_attempt() -> AttemptContext | None:
    return thread_attempt.get() or process_attempt
