"""The entries of an agent's oplog.

An entry is stored as an array: its tag, then its fields in order. Tags and field order are part of the format. A field
may be added only at the end, with a default. `time` is microseconds since 1970.

Replay matches the guest's steps in order. The host appends all other entries between them, and replay skips those.
"""

import enum
from typing import Any, Literal

import msgspec

from ..errors import InvocationError

UpdateMode = Literal["auto", "manual"]
ANONYMOUS = '{"tag":"anonymous"}'
#: In place of a queued call's index, marks the constructor's invocation.
CONSTRUCTOR = 0
#: The result of a generator method, which stands for the array of the invocation's items.
STREAMED_RESULT = ""
#: The response of a wait or a yield that delivers a cancellation, and the code of the invocation's failure.
CANCELLED = "cancelled"
#: The code with which an update drops the timer of a schedule that it changes or removes.
UNSCHEDULED = "unscheduled"
#: The version of what the host computes without recording it. Replay uses the version that an entry names.
#: In version 2, each file change gets a later time than the one before, `O_SYNC` is accepted, a directory named
#: `NAME.lock` does not lock the SQLite database `NAME`, and `context.process-time` has its own clock.
SEMANTICS_VERSION = 2


class Effect(enum.StrEnum):
    READ_LOCAL = "read-local"
    READ_REMOTE = "read-remote"
    WRITE_LOCAL = "write-local"
    WRITE_REMOTE = "write-remote"

    @property
    def writes(self) -> bool:
        return self.startswith("write")


class Value(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class Failure(Value, frozen=True):
    """Why an invocation has no result. `type` and `traceback` are empty unless it is an exception."""

    code: str
    type: str
    message: str
    traceback: str = ""

    def as_error(self) -> InvocationError:
        return InvocationError(self.code, self.type, self.message, self.traceback)


class Entry(Value, frozen=True):
    time: int


class Step(Entry, frozen=True):
    """An action of the guest, which replay matches in order."""


class Created(Entry, tag=0, frozen=True):
    agent_type: str
    identity: str
    revision: int
    principal: str
    #: Unguessable. Idempotency keys and the digests of requests derive from it.
    incarnation: bytes


class Queued(Entry, tag=1, frozen=True):
    """A call was accepted. Other entries refer to the call by this entry's index."""

    method: str
    arguments: str
    key: str | None = None
    #: None stands for the anonymous principal.
    principal: str | None = None
    #: If not 0, the call is a timer, which joins the queue with a Due entry at this time.
    due: int = 0
    #: For an occurrence of a `@cron` method, the expressions and time zones from which `due` was computed.
    schedule: str | None = None
    #: The caller's W3C traceparent and, after a space, any tracestate. It is stored only while traces are on.
    trace_context: str | None = None


class Invoked(Step, tag=2, frozen=True):
    call: int
    #: The file quota in force. Refused writes are not recorded, so replay needs it to refuse the same ones.
    max_files_bytes: int = 4 << 30
    #: The memory limit in force, for the same reason. Entries of format 1 have 0.
    max_memory_bytes: int = 0
    semantics_version: int = 1
    #: Whether the guest could read `context.invocation-seed`. If not, a later revision gets none on replay either.
    has_seed: bool = False


class Finished(Step, tag=3, frozen=True):
    call: int
    result: str | None
    failure: Failure | None = None


class Dropped(Entry, tag=4, frozen=True):
    """A queued or running call was closed without the guest finishing it."""

    call: int
    failure: Failure


class Read(Step, tag=5, frozen=True):
    """A local read, with its result."""

    function: str
    request: Any
    response: Any


class Start(Step, tag=6, frozen=True):
    """A host call that takes time, or a custom operation, began."""

    function: str
    effect: Effect
    #: The part of the request that may be displayed, and a salted hash of the whole request.
    request: str
    digest: bytes
    #: How the call's idempotency key is derived. Entries of format 1 lack this field.
    key_version: int = 1
    #: Short hashes of the request's parts, with which a divergence names those that differ.
    part_hashes: bytes = b""


class End(Entry, tag=7, frozen=True):
    """The outcome of a host call. None if it was cancelled."""

    start: int
    outcome: Any


class Attempt(Entry, tag=8, frozen=True):
    """The call or operation at `start` is retried."""

    start: int
    reason: str
    #: The earliest time of the retry.
    until: int = 0
    #: The response's status or the error's kind, or "" if nothing failed. Format 1 has it only in `reason`.
    cause: int | str | None = None
    #: Whether the request may have reached the peer by the time of this entry.
    may_be_sent: bool = True
    #: The seconds that the response's Retry-After asked to wait.
    retry_after: float = 0


class OperationEnd(Step, tag=9, frozen=True):
    """A custom operation's outcome and file changes or, with no outcome, why it was abandoned."""

    start: int
    outcome: str | None
    files: bytes | None = None
    reason: str = ""
    #: With no outcome: the body returned, but it changed state that only running it again restores.
    returned: bool = False
    #: With no outcome: the body returned, but its outcome or its file changes were over a limit.
    is_too_large: bool = False


class Output(Entry, tag=10, frozen=True):
    """What the guest wrote to `stdout` or `stderr`, or the `host` wrote about it."""

    stream: str
    data: bytes
    #: Whether an activity wrote it, so that replay of the guest does not write it again.
    is_from_activity: bool = False


class Snapshot(Entry, tag=11, frozen=True):
    revision: int
    mime_type: str
    size: int
    #: A small payload inline; otherwise the keys of its chunks, which are collected when no longer needed.
    payload: bytes | list[bytes]
    #: Keys of the SDK's own state and of the file tree's manifest.
    runtime: bytes
    files: bytes
    #: The last reading of the monotonic clock, in nanoseconds.
    clock: int
    #: Whether the tree holds more than the revision's read-only files.
    needs_files: bool
    #: The revision that this snapshot was taken for by a manual update, or 0.
    target: int = 0
    #: The snapshot from which the saving instance was recovered, or 0.
    origin: int = 0
    #: The last reading of the process time, in nanoseconds.
    process_time: int = 0
    semantics_version: int = 1
    #: Whether its data stays stored until a compaction passes it, although newer snapshots replace it.
    is_pinned: bool = False


class SnapshotSkipped(Entry, tag=12, frozen=True):
    reason: str


class SnapshotRejected(Entry, tag=13, frozen=True):
    snapshot: int
    reason: str


class Failed(Entry, tag=14, frozen=True):
    """The guest trapped."""

    cause: str


class UpdateRequested(Entry, tag=15, frozen=True):
    to: int
    mode: UpdateMode


class Updated(Entry, tag=16, frozen=True):
    to: int
    #: The snapshot that becomes the baseline, or 0 to keep the present one.
    baseline: int


class UpdateFailed(Entry, tag=17, frozen=True):
    code: str
    details: str


class Reverted(Entry, tag=18, frozen=True):
    """The entries after `to` and before this one no longer count, except the Queued entries that it lists."""

    to: int
    #: The calls that stay queued, in order.
    queue: list[int] = []
    #: The time and index of each call that stays scheduled. None keeps the timers as of `to`.
    timers: list[tuple[int, int]] | None = None


class Forked(Entry, tag=19, frozen=True):
    """The entries before this one were copied from `source`."""

    source: str
    incarnation: bytes


class Interrupted(Entry, tag=20, frozen=True):
    """The agent does nothing more until it is resumed."""

    #: Whether the guest was stopped outside a wait, so that replay to this entry would not end in one.
    computing: bool = False


class Resumed(Entry, tag=21, frozen=True):
    pass


class Due(Entry, tag=22, frozen=True):
    call: int


class Promised(Entry, tag=23, frozen=True):
    """The agent made a promise. Only the guest can read `value_type`."""

    value_type: str


class Completed(Entry, tag=24, frozen=True):
    promise: int
    value: str
    #: Identifies the call that completed the promise, which makes its retry idempotent.
    by: str


class Yielded(Step, tag=25, frozen=True):
    """A generator method produced an item, which is JSON."""

    call: int
    item: str


class CancelRequested(Entry, tag=26, frozen=True):
    """The running invocation is to be cancelled. A Read entry with the response `CANCELLED` records the delivery."""

    call: int


class Rewound(Entry, tag=40, frozen=True):
    """A response was cut off or items were withdrawn, so the running invocation's steps after `to` no longer count."""

    to: int
    #: The Start of each earlier call that is made again, whose End no longer counts either.
    calls: list[int]


class Patched(Entry, tag=41, frozen=True):
    """`is_patched(name)` returned true. It is not a step, so that a later revision can omit the call."""

    name: str


class Compacted(Entry, tag=27, frozen=True):
    """Replaces entry 1. Entries before `to` may be missing, and `status` is the MessagePack of the status at `to`."""

    to: int
    status: bytes


AnyEntry = (
    Created
    | Queued
    | Invoked
    | Finished
    | Dropped
    | Read
    | Start
    | End
    | Attempt
    | OperationEnd
    | Output
    | Snapshot
    | SnapshotSkipped
    | SnapshotRejected
    | Failed
    | UpdateRequested
    | Updated
    | UpdateFailed
    | Reverted
    | Forked
    | Interrupted
    | Resumed
    | Due
    | Promised
    | Completed
    | Yielded
    | CancelRequested
    | Compacted
    | Rewound
    | Patched
)
