"""The errors that the host reports to its users. Each has a stable, machine-readable `code`."""


class PerdureError(Exception):
    """The base class of expected errors. Any other exception is a bug in the host."""

    code = "error"


class InvalidRequest(PerdureError):
    """The caller's input is invalid. Nothing was stored."""

    code = "invalid-request"


class NotFound(InvalidRequest):
    """No such agent, agent type, method, revision or snapshot."""

    code = "not-found"


class TooLarge(InvalidRequest):
    """A value exceeds one of the host's limits."""

    code = "too-large"


class ReadOnly(InvalidRequest):
    """A read-only host was asked to write."""

    code = "read-only"

    def __init__(self, action: str) -> None:
        super().__init__(f"{action} can write to the store, but the host was opened with read_only=True")


class Conflict(PerdureError):
    """The request conflicts with the stored state."""

    code = "conflict"


class HistoryDropped(Conflict):
    """A compaction has dropped the part of an agent's history that was asked for."""

    def __init__(self, agent_id: str, compacted_index: int) -> None:
        super().__init__(f"the history of {agent_id} before index {compacted_index} was dropped by a compaction")


class Overloaded(PerdureError):
    """An agent's queue is full."""

    code = "overloaded"


class InvalidComponent(PerdureError):
    """A component cannot be deployed."""

    code = "invalid-component"


class StorageError(PerdureError):
    """The store cannot be opened, read or written. The failed work was not acknowledged."""

    code = "storage"


class Damaged(StorageError):
    """Stored data is corrupt or missing."""

    code = "damaged"


class Unavailable(StorageError):
    """The database or another host is unreachable. A call may be retried with its idempotency key."""

    code = "unavailable"


class Moved(Unavailable):
    """Another host owns the agent, or is taking it over."""

    def __init__(self, agent_id: str) -> None:
        super().__init__(f"{agent_id} has moved to another host")
        self.agent_id = agent_id


class MissingPrivilege(PerdureError):
    """The database user lacks a privilege. The agent resumes once it is granted."""

    code = "missing-privilege"


class ActivitiesNotAllowed(MissingPrivilege):
    """The host may not run the activities of a revision. The agent resumes on a host that may."""

    code = "activities-not-allowed"


class Divergence(PerdureError):
    """Replay diverged from the oplog."""

    code = "divergence"

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        #: The index of the entry that the guest did not match, or 0 if the error came from another host.
        self.index = index


class InvocationRewound(Exception):
    """A Rewound entry has dropped steps that the instance has replayed, so a new instance must replace it."""


class Trap(PerdureError):
    """The guest aborted with an error that it cannot catch."""

    code = "trap"


class LimitExceeded(Trap):
    """The guest exceeded its memory or CPU limit. This does not imply that its snapshot is invalid."""


class AgentFailed(PerdureError):
    """The agent trapped earlier, or cannot be started."""

    code = "agent-failed"


class Stopped(PerdureError):
    """The host shut down before the invocation finished. The invocation resumes at the next start."""

    code = "stopped"


class Unauthorized(PerdureError):
    """A request has no token, or one that does not authorize it."""

    code = "unauthorized"


class Unreachable(PerdureError):
    """A server did not respond. If `sent` is true, it may have run the request."""

    code = "unreachable"
    sent = False


class InvocationError(PerdureError):
    """An invocation's recorded outcome is a failure, usually an exception from the agent's code."""

    def __init__(self, code: str, type: str, message: str, traceback: str) -> None:
        super().__init__(f"{type}: {message}" if type else message)
        self.code = code
        self.type = type
        self.message = message
        self.traceback = traceback
