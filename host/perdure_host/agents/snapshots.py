"""Decides when a snapshot is due, takes it, and deletes the blobs of snapshots that are no longer retained."""

import contextlib
import functools
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from ..errors import Damaged, HistoryDropped, PerdureError
from ..files import Capture, list_blob_keys
from ..hostcalls.transfer_buffer import TransferBuffer
from ..oplog import encoding
from ..oplog import entries as e
from ..replay.status import Status
from ..revisions.component import GUEST
from ..revisions.manifest import Policy
from ..settings import Settings, format_limit_error
from ..storage.history import History
from ..storage.journal import Journal
from .execution import Execution
from .expiry import CHECKS_PER_PERIOD

# A payload up to this size is stored in its entry, which costs less than a blob that must be deleted later.
_INLINE_BYTES = 1024
# The default schedule saves once replaying would take this long, and this many times as long as saving.
_MIN_TAIL_SECONDS = 0.05
_TAIL_FACTOR = 10
# The largest wake time that a store holds.
_MAX_WAKE_TIME_US = 2**63 - 2


class SnapshotSaveError(PerdureError):
    """No snapshot can be taken now. The instance is still usable."""


class FileSnapshotsDisabledError(SnapshotSaveError):
    """The agent has files of its own, and file snapshots are disabled."""


class PendingSnapshot(NamedTuple):
    """A snapshot that is not stored yet."""

    entry: e.Snapshot
    blobs: dict[bytes, bytes]
    capture: Capture


def resolve_policy(policy: Policy, settings: Settings) -> Policy:
    """Returns `policy`, or for `default` the policy that the setting `default_snapshot_policy` names."""
    if policy.kind != "default" or settings.default_snapshot_policy == "default":
        return policy
    return _parse_policy(settings.default_snapshot_policy)


@functools.cache
def _parse_policy(text: str) -> Policy:
    from perdure.definitions.policy import parse_policy

    parsed = parse_policy(text)
    return Policy(parsed.kind, parsed.every or 0, parsed.seconds or 0)


def compute_due_time(policy: Policy, status: Status) -> int | None:
    """Returns when a periodic `policy` next saves the agent. None for other policies, or if nothing is unsaved."""
    if policy.kind != "periodic" or not status.constructed or status.last_invocation_index < status.start_points()[0]:
        return None
    return min(status.saved_time + round(policy.seconds * 1e6), _MAX_WAKE_TIME_US)


def is_due(policy: Policy, execution: Execution) -> bool:
    status = execution.journal.status
    if policy.kind == "every":
        return status.invocations_since_snapshot >= policy.every
    if policy.kind == "periodic":
        return execution.session.time - status.saved_time >= policy.seconds * 1e6
    if policy.kind == "default":
        tail_seconds = execution.instance.busy_seconds - execution.busy_at_snapshot
        return tail_seconds > max(_MIN_TAIL_SECONDS, _TAIL_FACTOR * execution.snapshot_seconds)
    return False


async def take_snapshot(execution: Execution, target: int = 0) -> PendingSnapshot:
    session, start_time = execution.session, perf_counter()
    try:
        return await _save_instance(execution, target)
    finally:
        session.tree.read_only = False
        execution.busy_at_snapshot = execution.instance.busy_seconds
        execution.snapshot_seconds = perf_counter() - start_time


async def _save_instance(execution: Execution, target: int) -> PendingSnapshot:
    session, tree = execution.session, execution.session.tree
    needs_files, limit = not tree.pristine, session.settings.max_snapshot_bytes
    if needs_files and not session.settings.file_snapshots:
        raise FileSnapshotsDisabledError("the agent has files of its own, and the host runs with --no-file-snapshots")
    tree.read_only = True
    with session.enter_read_only_mode("a snapshot is saved"):
        session.transfer = TransferBuffer(limit, hashed=False)
        case, value = await execution.instance.call(GUEST + "save")
        chunks, size, _ = session.transfer.take_payload()
    if case == "err":
        raise SnapshotSaveError(value)
    if size > limit:
        raise SnapshotSaveError(format_limit_error("the snapshot", size, "max_snapshot_bytes", limit))
    blobs: dict[bytes, bytes] = {}

    def add_blob(data: bytes) -> bytes:
        key = encoding.blob_key(encoding.SNAPSHOT_BLOB, data)
        blobs[key] = data
        return key

    capture = tree.capture_manifest(add_blob)
    entry = e.Snapshot(
        time=session.services.clock.now(),
        revision=execution.revision.number,
        mime_type=value[0],
        size=size,
        payload=b"".join(chunks) if size <= _INLINE_BYTES else [add_blob(chunk) for chunk in chunks],
        runtime=add_blob(value[1].encode()),
        files=add_blob(capture.manifest),
        clock=session.clock_ns,
        needs_files=needs_files,
        target=target,
        origin=execution.origin,
        process_time=session.process_time_ns,
        semantics_version=e.SEMANTICS_VERSION,
        is_pinned=_is_pin_due(execution),
    )
    return PendingSnapshot(entry, blobs, capture)


def _is_pin_due(execution: Execution) -> bool:
    """With `history_retention`, some snapshots are kept, so that one of the right age is there to compact to."""
    status, now = execution.journal.status, execution.session.services.clock.now()
    period = execution.revision.types[status.agent_type].history_retention
    return period is not None and now - status.pinned_time >= period * 1e6 / CHECKS_PER_PERIOD


class Retention:
    """Appends the entries that change which snapshots an agent needs, and adds and deletes their blobs."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._blob_keys: dict[int, frozenset[bytes]] = {}

    def get_retained_indexes(self) -> set[int]:
        return self._journal.status.get_retained_snapshots()

    def store_snapshot(self, snapshot: PendingSnapshot) -> int:
        retained = self.get_retained_indexes()
        stored = [self._blob_keys[index] for index in retained if index in self._blob_keys]
        self._journal.put_blobs(
            {key: data for key, data in snapshot.blobs.items() if not any(key in keys for keys in stored)}
        )
        index = self._journal.append(snapshot.entry)
        self._blob_keys[index] = frozenset([*snapshot.blobs, *snapshot.capture.blobs])
        self.collect_garbage(retained)
        return index

    def append(self, entry: e.Entry) -> None:
        retained = self.get_retained_indexes()
        self._journal.append(entry)
        self.collect_garbage(retained)

    def collect_garbage(self, previously_retained: set[int]) -> None:
        """Deletes the blobs of the snapshots in `previously_retained` that no retained snapshot refers to."""
        retained = self.get_retained_indexes()
        garbage = {key for index in previously_retained - retained for key in self._get_blob_keys(index)}
        for index in sorted(retained, reverse=True):
            if garbage:
                garbage -= self._get_blob_keys(index)
        self._journal.collect(garbage)
        self._blob_keys = {index: keys for index, keys in self._blob_keys.items() if index in retained}

    async def prefetch_blob_keys(self) -> None:
        """Makes the round trips of the next `store_snapshot` off the event loop. The journal must be committed."""
        journal = self._journal
        for index in self.get_retained_indexes() - self._blob_keys.keys() if journal.history.store.is_remote else ():
            with contextlib.suppress(Damaged, HistoryDropped):
                self._blob_keys[index] = await journal.run_read(functools.partial(_read_stored_blob_keys, index))

    def _get_blob_keys(self, index: int) -> frozenset[bytes]:
        if index not in self._blob_keys:
            self._blob_keys[index] = _list_snapshot_keys(self._journal.read_entry(index), self._journal.read_blob)
        return self._blob_keys[index]


def _read_stored_blob_keys(index: int, history: History) -> frozenset[bytes]:
    return _list_snapshot_keys(history.read_entry(index), history.read_blob)


def _list_snapshot_keys(snapshot: e.Entry, read_blob: Callable[[bytes], bytes]) -> frozenset[bytes]:
    assert isinstance(snapshot, e.Snapshot)
    payload = snapshot.payload if isinstance(snapshot.payload, list) else []
    return frozenset(
        [*payload, *list_blob_keys(read_blob(snapshot.files), read_blob), snapshot.runtime, snapshot.files]
    )
