"""Replays an instance to the end of an oplog, from the newest start point that works."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from time import perf_counter

from ..errors import AgentFailed, Conflict, Damaged, Divergence, LimitExceeded, NotFound, Trap
from ..hostcalls.recorder import EndOfOplog
from ..hostcalls.services import Services
from ..oplog import entries as e
from ..replay.status import Status
from ..revisions.catalog import Catalog, Revision
from ..storage.committer import Committer
from ..storage.journal import Journal
from .divergence import locate_divergence
from .execution import Execution, SnapshotLoadError


class SnapshotDeletedError(Conflict):
    """A running agent deleted the snapshot that a dry run was reading."""


def read_snapshot_entry(journal: Journal, index: int) -> e.Snapshot:
    entry = journal.read_entry(index)
    assert isinstance(entry, e.Snapshot)
    return entry


def list_usable_points(journal: Journal, status: Status, file_snapshots: bool) -> list[int]:
    points = status.start_points()
    if file_snapshots:
        return points
    if status.baseline and read_snapshot_entry(journal, status.baseline).needs_files:
        raise AgentFailed(f"the baseline of {journal.agent_id} holds files; start without --no-file-snapshots")
    return [point for point in points if not (point and read_snapshot_entry(journal, point).needs_files)]


def _find_replay_start(status: Status) -> int:
    """Returns the index after which a replay from the constructor reads."""
    # Usually the first call is queued just before the constructor runs. Reading from there saves a query for it.
    is_after_first_call = status.constructor_index == 3 and not status.compacted_index
    return 1 if is_after_first_call else status.constructor_index - 1


async def recover_instance(
    create_execution: Callable[[], Awaitable[Execution]],
    status: Status,
    points: Sequence[int],
    end: int,
) -> Execution:
    """Returns an execution that is between invocations or, for a dry run, at entry `end`.

    A Trap that this raises is the agent's own, and occurred after its last recorded step. A start point is skipped only
    before the execution goes live, and is reported as rejected only if its failure is deterministic.
    """
    rejected_snapshots: list[tuple[int, str]] = []
    # Each attempt is a start point, and whether to apply recorded memory limits that are below the present setting.
    attempts = [(point, True) for point in reversed(points)]
    while attempts:
        point, applies_lower_limits = attempts.pop()
        execution = await create_execution()
        execution.origin, execution.applies_lower_memory_limits = point, applies_lower_limits
        session = execution.session
        execution.rejected_snapshots = rejected_snapshots
        is_loaded = False
        try:
            if point:
                start_time = perf_counter()
                snapshot = await execution.journal.fetch_entry(point)
                assert isinstance(snapshot, e.Snapshot)
                await execution.restore_snapshot(snapshot)
                # Until this instance has saved, the load time is the best estimate of the save time.
                execution.snapshot_seconds = perf_counter() - start_time
            else:
                await execution.start_fresh(status.constructor_revision)
            is_loaded = True
            with contextlib.suppress(EndOfOplog):
                await execution.replay_oplog(point or _find_replay_start(status), end, status)
            return execution
        except (SnapshotLoadError, Divergence, Trap) as error:
            cursor = session.cursor
            execution.close()
            if is_loaded and not cursor:
                raise
            if isinstance(error, LimitExceeded | Divergence) and execution.has_applied_lower_memory_limit:
                # A restored heap or another revision may need more memory than the recorded run was allowed.
                attempts.append((point, False))
                continue
            if point != points[-1] and not isinstance(error, LimitExceeded):
                rejected_snapshots.append((point, str(error)))
                continue
            if point != points[-1] and not is_loaded:
                # Replay may stay within a limit that loading exceeds.
                continue
            is_past_last_step = cursor and not cursor.has_steps() and status.running is not None
            if isinstance(error, Divergence):
                raise await locate_divergence(execution, error, status) from None
            if is_past_last_step and not session.is_dry_run:
                raise
            location = f"replay stopped after index {cursor.position}" if cursor else None
            location = location or (f"the snapshot at index {point} does not load" if point else "it does not start")
            raise AgentFailed(f"{execution.journal.agent_id} cannot be recovered: {location}: {error}") from error
        except BaseException:
            execution.close()
            raise
    raise AssertionError("there is always a last start point")


class DryRunReplayer:
    """Replays one agent on instances that have no effect and are discarded."""

    def __init__(self, services: Services, catalog: Catalog, journal: Journal) -> None:
        self.services = services
        self.catalog = catalog
        self.journal = journal

    def list_start_points(self, status: Status) -> list[int]:
        """Returns the start points of a current or earlier `status` whose data is still stored."""
        stored = _get_stored_points(self.journal.status)
        usable_points = list_usable_points(self.journal, status, self.services.settings.file_snapshots)
        return [point for point in usable_points if point in stored]

    async def create_execution(self, revision: Revision) -> Execution:
        component = await self.catalog.load_component(revision)
        return Execution(self.services, self.catalog, self.journal, revision, component, None)

    @contextlib.asynccontextmanager
    async def open_replayed_instance(
        self,
        status: Status,
        end: int,
        *,
        revision: Revision | None = None,
        points: Sequence[int] | None = None,
    ) -> AsyncIterator[Execution]:
        """Yields the agent as of entry `end`, where it had `status`. `revision` defaults to the one in `status`."""
        replay_revision = revision or self.catalog.get(status.revision)
        points = points or self.list_start_points(status)
        try:
            execution = await recover_instance(lambda: self.create_execution(replay_revision), status, points, end)
            with contextlib.closing(execution):
                yield execution
        except Damaged:
            # The agent may be running in another process, so only the store has its current status.
            agent_id = self.journal.agent_id
            stored = Journal(Committer(self.services.store), agent_id)
            if stored.history.number != self.journal.history.number:
                raise NotFound(f"{agent_id} was deleted") from None
            if _get_stored_points(stored.status).issuperset(points):
                raise
            raise SnapshotDeletedError(
                f"{agent_id} replaced its snapshot while that was being read; try again"
            ) from None


def _get_stored_points(status: Status) -> set[int]:
    return {0, *status.get_retained_snapshots()}
