"""An agent's status: a fold of its oplog."""

import bisect
import contextlib
import operator
from collections.abc import Callable, Generator, Iterable
from typing import Literal

import msgspec

from ..oplog import entries as e
from .rewinds import Rewind

KEPT_SNAPSHOTS = 2
_get_call_index = operator.itemgetter(1)
_ENTRIES_PER_STEP = 64
#: The codes of unintended failures, as opposed to a cancellation or a revert.
AGENT_FAILURE_CODES = frozenset({"exception", "too-large", "agent-failed", "interrupted"})

# The most frequent entries, which `apply_entry` skips before it tries each pattern.
_ENTRIES_WITHOUT_STATUS = frozenset({e.Start, e.End, e.OperationEnd, e.Read, e.Output, e.Yielded})

_ACTIVITY_ENTRIES = frozenset({e.Created, e.Queued, e.Finished, e.Dropped, e.Completed, e.Reverted, e.Forked})

#: Entries in order, each with its index.
Indexed = Iterable[tuple[int, e.Entry]]


class Update(msgspec.Struct):
    to: int
    mode: e.UpdateMode
    time: int
    status: Literal["pending", "succeeded", "failed"] = "pending"
    code: str | None = None
    details: str | None = None


class CronCall(msgspec.Struct):
    """The latest occurrence of a `@cron` method."""

    #: The index of its Queued entry, or 0 once it is closed.
    index: int
    due: int
    schedule: str


class Status(msgspec.Struct):
    """A Compacted entry stores this by its fields' names. So a field may be added, but never renamed or redefined."""

    agent_type: str = ""
    identity: str = ""
    principal: str = e.ANONYMOUS
    created: int = 0
    revision: int = 0
    #: Salts the hashes of requests. A fork keeps it, since it replays them.
    salt: bytes = b""
    #: Seeds idempotency keys. A fork gets its own.
    incarnation: bytes = b""
    #: Calls accepted and not yet closed, oldest first. The running one is among them.
    queue: list[int] = []
    running: int | None = None
    #: The time and index of each scheduled call that is not due yet, in order.
    timers: list[tuple[int, int]] = []
    #: The index of the latest Invoked entry.
    last_invocation_index: int = 0
    #: The index and revision of the constructor's latest invocation. Each has a fresh instance, so
    #: nothing before it is ever replayed.
    constructor_index: int = 0
    constructor_revision: int = 0
    constructed: bool = False
    interrupted: bool = False
    #: Whether the guest was outside a wait when it was interrupted.
    interrupted_computing: bool = False
    invocations: int = 0
    #: The index of the latest outcome that is a failure of the agent, or 0.
    last_failure_index: int = 0
    failure: str | None = None
    #: The usable automatic snapshots, oldest first.
    snapshots: list[int] = []
    #: The snapshot from which the instance that saved the newest one was recovered, or 0. That instance may have held
    #: unsaved state, such as a Transient cache, which only replay from there reproduces.
    origin: int = 0
    baseline: int = 0
    #: All past baselines. A revert may need any of them again.
    baselines: list[int] = []
    #: Successful invocations since a snapshot was last taken or skipped, and when that was.
    invocations_since_snapshot: int = 0
    saved_time: int = 0
    skip_reason: str | None = None
    updates: list[Update] = []
    #: The first and last index of each range of entries that a revert has dropped, in order.
    reverted: list[tuple[int, int]] = []
    #: Every Rewound entry that no revert has dropped, in order.
    rewinds: list[Rewind] = []
    #: The index before which a compaction may have dropped entries, or 0.
    compacted_index: int = 0
    #: The snapshots at which a later compaction can cut, oldest first, and the time of the newest.
    pinned_snapshots: list[int] = []
    pinned_time: int = 0
    #: When the agent was created, or last accepted or closed an invocation.
    active_time: int = 0
    #: Whether the latest invocation has a CancelRequested entry.
    is_cancel_requested: bool = False
    #: The number of invocations that have failed since the last success or update.
    consecutive_failure_count: int = 0
    #: By method.
    cron_calls: dict[str, CronCall] = {}

    @property
    def pending_update(self) -> Update | None:
        return self.updates[-1] if self.updates and self.updates[-1].status == "pending" else None

    @property
    def has_work(self) -> bool:
        return self.failure is None and bool(self.queue or self.running is not None or self.pending_update)

    def copy(self) -> Status:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(self), type=Status)

    def is_reverted(self, index: int) -> bool:
        return any(first <= index <= last for first, last in self.reverted)

    def is_rewound(self, index: int, entry: e.Entry) -> bool:
        return any(rewind.drops_entry(index, entry) for rewind in self.rewinds)

    def start_points(self) -> list[int]:
        """Returns the start points of recovery in order of preference: snapshots, then the baseline or 0 for the
        beginning.
        """
        origin = [self.origin] if self.origin and self.origin not in (*self.snapshots, self.baseline) else []
        return [*reversed(self.snapshots), *origin, self.baseline]

    def get_retained_snapshots(self) -> set[int]:
        """Returns the indexes of the snapshots whose data must stay stored."""
        return {*self.snapshots, self.origin, *self.baselines, *self.pinned_snapshots} - {0}

    def apply_entry(self, index: int, entry: e.Entry) -> None:
        """Applies one entry. A Reverted entry must be applied to the status as of its target; see `fold_status`."""
        if type(entry) in _ENTRIES_WITHOUT_STATUS:
            return
        if type(entry) in _ACTIVITY_ENTRIES:
            self.active_time = entry.time
        if self.cron_calls:
            self._close_cron_calls(entry)
        match entry:
            case e.Queued() if entry.due:
                bisect.insort(self.timers, (entry.due, index))
                if entry.schedule is not None:
                    self.cron_calls[entry.method] = CronCall(index, entry.due, entry.schedule)
            case e.Queued():
                self.queue.append(index)
            case e.Invoked():
                self.running, self.last_invocation_index = entry.call, index
                self.is_cancel_requested = False
                if entry.call == e.CONSTRUCTOR:
                    self.constructor_index, self.constructor_revision = index, self.revision
            case e.Finished():
                self.running = None
                if entry.failure is None:
                    self.consecutive_failure_count = 0
                elif entry.failure.code in AGENT_FAILURE_CODES:
                    self.last_failure_index = index
                    self.consecutive_failure_count += 1
                if entry.call == e.CONSTRUCTOR:
                    self.constructed = entry.failure is None
                else:
                    self.queue.remove(entry.call)
                    self.invocations += 1
                    self.invocations_since_snapshot += entry.failure is None
            case e.Due():
                self.queue.append(self.timers.pop(0)[1])
            case e.Dropped() if entry.call not in self.queue:
                with contextlib.suppress(ValueError):
                    del self.timers[operator.indexOf(map(_get_call_index, self.timers), entry.call)]
            case e.Dropped():
                self.queue.remove(entry.call)
                if entry.failure.code in AGENT_FAILURE_CODES:
                    self.last_failure_index = index
                if self.running == entry.call:
                    self.running = None
            case e.Created():
                self.agent_type, self.identity, self.principal = (
                    entry.agent_type,
                    entry.identity,
                    entry.principal,
                )
                self.created = self.saved_time = entry.time
                self.revision = entry.revision
                self.salt = self.incarnation = entry.incarnation
            case e.Snapshot():
                self.snapshots = [*self.snapshots, index][-KEPT_SNAPSHOTS:]
                self.origin = entry.origin if entry.origin >= self.compacted_index else 0
                if entry.is_pinned:
                    self.pinned_snapshots, self.pinned_time = [*self.pinned_snapshots, index], entry.time
                self.invocations_since_snapshot, self.saved_time, self.skip_reason = 0, entry.time, None
            case e.SnapshotSkipped():
                self.invocations_since_snapshot, self.saved_time, self.skip_reason = 0, entry.time, entry.reason
            case e.SnapshotRejected():
                self.snapshots = [kept for kept in self.snapshots if kept != entry.snapshot]
                self.pinned_snapshots = [kept for kept in self.pinned_snapshots if kept != entry.snapshot]
                if self.origin == entry.snapshot:
                    self.origin = 0
            case e.Failed():
                self.failure, self.running = entry.cause, None
            case e.UpdateRequested():
                self.updates.append(Update(entry.to, entry.mode, entry.time))
            case e.Updated():
                self.updates[-1].status = "succeeded"
                self.revision, self.snapshots, self.origin = entry.to, [], 0
                self.consecutive_failure_count = 0
                if entry.baseline:
                    self.baseline = entry.baseline
                    self.baselines = sorted({*self.baselines, entry.baseline})
            case e.UpdateFailed():
                update = self.updates[-1]
                update.status, update.code, update.details = "failed", entry.code, entry.details
            case e.Reverted():
                if entry.to + 1 < index:
                    self.reverted.append((entry.to + 1, index - 1))
                self._clear_pending_work()
                self.queue = list(entry.queue)
                if entry.timers is not None:
                    self.timers = list(entry.timers)
            case e.Rewound():
                self.rewinds.append(Rewind(entry.to, index, entry.calls))
            case e.Interrupted():
                self.interrupted, self.interrupted_computing = True, entry.computing
            case e.CancelRequested():
                self.is_cancel_requested = True
            case e.Resumed():
                self.interrupted = False
            case e.Forked():
                self.incarnation, self.timers = entry.incarnation, []
                self._clear_pending_work()

    def apply_compaction(self, index: int, *, has_snapshot: bool) -> None:
        """Makes `index` the earliest point of the history and, if it is a snapshot, of recovery."""
        self.compacted_index = index
        self.snapshots, self.pinned_snapshots, self.baselines = (
            [later for later in indexes if later > index]
            for indexes in (self.snapshots, self.pinned_snapshots, self.baselines)
        )
        self.origin = self.origin if self.origin > index else 0
        if has_snapshot:
            self.baseline, self.baselines = max(self.baseline, index), [index, *self.baselines]

    def _close_cron_calls(self, entry: e.Entry) -> None:
        """A closed occurrence is remembered, so that the next one is later even if it was cancelled before its time."""
        for method, call in list(self.cron_calls.items()):
            match entry:
                case e.Dropped(failure=e.Failure(code=e.UNSCHEDULED)) if entry.call == call.index:
                    call.index = call.due = 0
                case e.Finished() | e.Dropped() if entry.call == call.index:
                    call.index = 0
                case e.Reverted() if call.index not in entry.queue:
                    if (call.due, call.index) not in (self.timers if entry.timers is None else entry.timers):
                        call.index, call.due = 0, min(call.due, entry.time)
                case e.Forked():
                    del self.cron_calls[method]

    def _clear_pending_work(self) -> None:
        self.queue, self.interrupted = [], False
        if self.pending_update:
            self.updates.pop()


def fold_status(read: Callable[[], Indexed], upto: int, base: Status | None = None) -> Generator[None, None, Status]:
    """Returns the status after the entry at `upto`. `read` yields the oplog after `base`, and is called twice.

    It pauses at intervals, so run it with `time_slices`.
    """
    cuts: list[tuple[int, int]] = []
    baselines: set[int] = set()
    incarnation = b""
    for index, entry in read():
        if not index % _ENTRIES_PER_STEP:
            yield
        if isinstance(entry, e.Updated) and entry.baseline:
            baselines.add(entry.baseline)
        elif isinstance(entry, e.Forked):
            incarnation = entry.incarnation
        elif isinstance(entry, e.Reverted) and index <= upto:
            cuts.append((entry.to, index))
    # A revert inside the range that a later revert dropped has no effect.
    effective: list[tuple[int, int]] = []
    for to, index in reversed(cuts):
        if not effective or index <= effective[-1][0]:
            effective.append((to, index))
    status = base or Status()
    if effective and effective[-1][0] < status.compacted_index:
        raise LookupError("a revert leads to before the compaction")
    status.baselines = sorted({*baselines, *status.baselines})
    for index, entry in read():
        if not index % _ENTRIES_PER_STEP:
            yield
        if index > upto:
            break
        if effective and index == effective[-1][1]:
            effective.pop()
        elif effective and index > effective[-1][0]:
            continue
        status.apply_entry(index, entry)
    # A fork that is reverted to before its Forked entry must not reuse its source's keys.
    status.incarnation = incarnation or status.incarnation
    return status
