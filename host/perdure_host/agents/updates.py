"""Validates the update of an agent to another revision, on a separate instance, before any entry records it."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ..errors import AgentFailed, Damaged, Divergence, NotFound, PerdureError, Trap
from ..files import FileConflict
from ..replay.status import Status
from ..revisions.catalog import Catalog, Revision
from . import snapshots
from .execution import DroppedFieldError, Execution, SnapshotLoadError
from .recovery import DryRunReplayer, read_snapshot_entry

TARGET_NOT_FOUND = "UPDATE_TARGET_NOT_FOUND"
REPLAY_FAILED = "UPDATE_REPLAY_FAILED"
SNAPSHOT_INCOMPATIBLE = "UPDATE_SNAPSHOT_INCOMPATIBLE"
SAVE_FAILED = "UPDATE_SAVE_FAILED"
NEEDS_FILES = "UPDATE_NEEDS_FILESYSTEM_SNAPSHOTS"
FILE_CONFLICT = "UPDATE_FILE_CONFLICT"
SUPERSEDED = "UPDATE_SUPERSEDED"
AGENT_FAILED = "UPDATE_AGENT_FAILED"
_MANUAL_UPDATE_HINT = "To carry the state over without replay, use a manual update (--mode manual)"
_NONDETERMINISTIC_LOAD = (
    "loading the snapshot gives a different state each time, and none can be saved in the middle of an invocation. "
    "Use a manual update, which waits for the invocation's end"
)
_REPEAT_UPDATE_HINT = "If the new code can replay the whole history, repeat the update: it then skips this snapshot"


class UpdateResult(NamedTuple):
    agent_id: str
    #: The target revision.
    to: int
    mode: str
    #: `succeeded`, `failed`, `pending` or `unchanged`.
    status: str
    code: str | None = None
    details: str | None = None


class UpdateRefused(PerdureError):
    def __init__(self, code: str, details: str) -> None:
        super().__init__(details)
        self.code = code


def find_target(catalog: Catalog, status: Status, number: int) -> Revision:
    try:
        target = catalog.get(number)
    except NotFound as error:
        raise UpdateRefused(TARGET_NOT_FOUND, str(error)) from None
    name = status.agent_type
    if number in catalog.list_removed_numbers():
        raise UpdateRefused(TARGET_NOT_FOUND, f"revision {number} was removed by `perdure gc`; deploy its code again")
    if name not in target.types:
        raise UpdateRefused(TARGET_NOT_FOUND, f"revision {number} does not define {name}")
    if target.types[name].ephemeral != catalog.get(status.revision).types[name].ephemeral:
        raise UpdateRefused(TARGET_NOT_FOUND, f"{name} is ephemeral in only one of the two revisions")
    return target


def has_state(catalog: Catalog, status: Status) -> bool:
    """Returns whether the agent has durable state. If not, it can move to any revision without validation."""
    durable = not catalog.get(status.revision).types[status.agent_type].ephemeral
    return durable and (status.constructed or status.running is not None)


async def validate_replay_update(replayer: DryRunReplayer, target: Revision) -> int | snapshots.PendingSnapshot:
    """Replays the agent on `target`. Returns the stored or new snapshot that becomes its baseline, or 0."""
    journal, status = replayer.journal, replayer.journal.status
    if not has_state(replayer.catalog, status):
        return 0
    last_updates = [update for update in status.updates if update.status != "pending"][-1:]
    is_repeated = [(update.to, update.mode, update.code) for update in last_updates] == [
        (target.number, "auto", SNAPSHOT_INCOMPATIBLE)
    ]
    point = baseline = status.baseline
    migrated_snapshot = None
    try:
        if not is_repeated:
            point = replayer.list_start_points(status)[0]
        await _check_no_field_is_dropped(replayer, target, point)
        async with replayer.open_replayed_instance(status, journal.last, revision=target, points=[point]) as execution:
            execution.install_files(target.number)
            if (
                execution.is_load_nondeterministic
                and status.running is None
                and await _needs_migration(replayer, target, point)
            ):
                migrated_snapshot = await _take_migrated_snapshot(execution)
            elif (
                execution.is_load_nondeterministic
                and status.running is not None
                and await _is_load_nondeterministic(replayer, target, point)
            ):
                raise UpdateRefused(REPLAY_FAILED, _NONDETERMINISTIC_LOAD)
    except FileConflict as error:
        raise UpdateRefused(FILE_CONFLICT, str(error)) from None
    except (AgentFailed, Divergence, Trap) as error:
        details = str(error).rstrip(".\n")
        if point == baseline:
            # A manual update needs a loader that works, too.
            is_load_error = isinstance(error.__cause__, SnapshotLoadError)
            raise UpdateRefused(
                REPLAY_FAILED, details if is_load_error else f"{details}. {_MANUAL_UPDATE_HINT}"
            ) from None
        raise UpdateRefused(SNAPSHOT_INCOMPATIBLE, f"{details}. {_REPEAT_UPDATE_HINT}") from None
    return migrated_snapshot or (0 if point == baseline else point)


async def _check_no_field_is_dropped(replayer: DryRunReplayer, target: Revision, point: int) -> None:
    """Raises UpdateRefused if `target` has the current `version`, and lacks a field that the agent has now.

    The guest checks that only in a snapshot of its own version, which a baseline from an earlier revision may not be.
    """
    status, catalog = replayer.journal.status, replayer.catalog
    if not point or (snapshot := read_snapshot_entry(replayer.journal, point)).revision == status.revision:
        return
    saved_version, current_version, target_version = (
        catalog.get(number).types[status.agent_type].version
        for number in (snapshot.revision, status.revision, target.number)
    )
    if target_version is None or target_version == saved_version or current_version not in (None, target_version):
        return
    try:
        with contextlib.closing(await replayer.create_execution(catalog.get(status.revision))) as source:
            await source.restore_snapshot(snapshot)
            pending_snapshot = await snapshots.take_snapshot(source)
        with contextlib.closing(await replayer.create_execution(target)) as execution:
            await execution.restore_snapshot(pending_snapshot.entry, pending_snapshot.blobs)
    except DroppedFieldError as error:
        raise UpdateRefused(SNAPSHOT_INCOMPATIBLE, str(error)) from None
    except AgentFailed, Damaged, Trap, snapshots.SnapshotSaveError:
        # The update may be the fix for a revision that cannot load or save the agent.
        pass


async def _needs_migration(replayer: DryRunReplayer, target: Revision, point: int) -> bool:
    """Returns whether `target` loads the snapshot at `point` into a state that differs from the saved one."""
    return await _load_and_save(replayer, target, point) not in (
        None,
        read_snapshot_entry(replayer.journal, point).payload,
    )


async def _is_load_nondeterministic(replayer: DryRunReplayer, target: Revision, point: int) -> bool:
    """Returns whether two loads of the snapshot at `point` on `target` give different states."""
    return await _load_and_save(replayer, target, point) != await _load_and_save(replayer, target, point)


async def _load_and_save(replayer: DryRunReplayer, target: Revision, point: int) -> bytes | list[bytes] | None:
    """Returns the payload that `target` saves after loading the snapshot at `point`, or None if saving fails."""
    with contextlib.closing(await replayer.create_execution(target)) as execution:
        await execution.restore_snapshot(read_snapshot_entry(replayer.journal, point))
        migrated = await _take_migrated_snapshot(execution)
    return migrated.entry.payload if migrated else None


async def _take_migrated_snapshot(execution: Execution) -> snapshots.PendingSnapshot | None:
    """Saves the baseline of an agent whose migration generates an id or a time, and so must not run twice."""
    with contextlib.suppress(snapshots.SnapshotSaveError):
        return await snapshots.take_snapshot(execution, execution.revision.number)
    return None


async def validate_snapshot_update(
    source: Execution, target: Revision, create_execution: Callable[[Revision], Awaitable[Execution]]
) -> tuple[snapshots.PendingSnapshot, Execution]:
    """Saves on `source` and loads on `target`. Returns the snapshot, not yet stored, and the new instance.

    If the cause of an UpdateRefused is a Trap, `source` may be unusable.
    """
    try:
        pending_snapshot = await snapshots.take_snapshot(source, target.number)
    except snapshots.FileSnapshotsDisabledError as error:
        raise UpdateRefused(NEEDS_FILES, str(error)) from error
    except (snapshots.SnapshotSaveError, Trap) as error:
        raise create_save_error(error) from error
    execution = await create_execution(target)
    try:
        await execution.restore_snapshot(pending_snapshot.entry, pending_snapshot.blobs)
        if execution.is_load_nondeterministic and (migrated := await _take_migrated_snapshot(execution)):
            files = {
                key: pending_snapshot.blobs[key] for key in migrated.capture.blobs if key in pending_snapshot.blobs
            }
            pending_snapshot = migrated._replace(blobs=files | migrated.blobs)
    except BaseException as error:
        execution.close()
        if isinstance(error, FileConflict):
            raise UpdateRefused(FILE_CONFLICT, str(error)) from None
        if isinstance(error, AgentFailed | Trap):
            raise UpdateRefused(SNAPSHOT_INCOMPATIBLE, f"Manual update failed to load snapshot: {error}") from None
        raise
    return pending_snapshot, execution


def create_save_error(error: Exception) -> UpdateRefused:
    return UpdateRefused(SAVE_FAILED, f"Manual update failed to save snapshot: {error}")


def check_not_failed(status: Status) -> None:
    if status.failure is not None:
        raise UpdateRefused(AGENT_FAILED, f"the agent has failed ({status.failure}); revert it first")
