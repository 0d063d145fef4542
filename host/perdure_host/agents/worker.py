"""Runs an agent's next task: an update, a recovery or an invocation, and then a snapshot if one is due."""

import asyncio
import contextlib
from typing import Protocol

import msgspec

from ..capabilities.perdure.rewinding import rewind_cut_off_streams
from ..errors import AgentFailed, Divergence, InvocationRewound, Trap
from ..hostcalls.in_flight import InFlightCalls
from ..hostcalls.services import Services
from ..oplog import entries as e
from ..replay.status import Update
from ..revisions.catalog import Catalog, Revision
from ..revisions.manifest import Policy
from ..storage.journal import Journal
from . import snapshots, updates
from .execution import Execution, LiveContext
from .mailbox import CONSTRUCT, CONSTRUCTED, Mailbox
from .recovery import DryRunReplayer, list_usable_points, recover_instance

_INTERRUPTED = e.Failure(
    "interrupted", "", "the host stopped during the call, and an ephemeral agent does not resume one"
)


class InstanceLimiter(Protocol):
    """Limits the number of instances on a host."""

    async def acquire_instance_slot(self) -> None: ...

    def release_instance_slot(self) -> None: ...


class WorkerListener(Protocol):
    def on_guest_parked(self) -> None: ...

    def on_guest_woken(self) -> None: ...

    def notify_changed(self) -> None: ...


class Worker:
    def __init__(
        self,
        services: Services,
        catalog: Catalog,
        journal: Journal,
        mailbox: Mailbox,
        in_flight: InFlightCalls,
        limiter: InstanceLimiter,
        listener: WorkerListener,
    ) -> None:
        self._services = services
        self._catalog = catalog
        self._journal = journal
        self._mailbox = mailbox
        self._in_flight = in_flight
        self._limiter = limiter
        self._listener = listener
        self._has_instance_slot = False
        self.retention = snapshots.Retention(journal)
        self.execution: Execution | None = None

    def remove_listener(self) -> None:
        """The worker must run no further task."""
        del self._listener

    def unload_instance(self) -> None:
        if self.execution:
            self.execution.close()
            self.execution = None
        if self._has_instance_slot:
            self._has_instance_slot = False
            self._limiter.release_instance_slot()

    def has_work(self) -> bool:
        """Returns whether the agent has an invocation, an update or a due periodic snapshot."""
        status, notes = self._journal.status, self._journal.notes
        if status.has_work:
            return True
        if notes.snapshot_due_at is None or notes.problem is not None or status.failure is not None:
            return False
        return notes.snapshot_due_at <= self._services.clock.now()

    async def run_next_task(self) -> None:
        status = self._journal.status
        if not self._has_instance_slot:
            await self._limiter.acquire_instance_slot()
            self._has_instance_slot = True
            if not self.has_work():
                return
        revision = self._catalog.get(status.revision)
        agent_type = revision.types[status.agent_type]
        policy = snapshots.resolve_policy(agent_type.snapshot, self._services.settings)
        if not status.has_work:
            await self._snapshot_idle_agent(revision, policy)
            return
        update = status.pending_update
        if update and (status.running is None or (update.mode == "auto" and not agent_type.ephemeral)):
            await self._apply_update(update)
            return
        if agent_type.ephemeral:
            await self._run_ephemeral_invocation(revision)
            return
        invocation_count = status.invocations
        if status.running is None and not status.constructed:
            await self._run_constructor(revision)
        elif self.execution is None:
            await self._recover_instance(revision)
        else:
            await self._invoke_next(self.execution)
        if not status.constructed:
            self.unload_instance()
        elif self.execution and status.invocations > invocation_count:
            if policy.kind == "periodic":
                self._journal.notes.snapshot_due_at = snapshots.compute_due_time(policy, status)
            if snapshots.is_due(policy, self.execution):
                await self._take_snapshot(self.execution)

    async def _snapshot_idle_agent(self, revision: Revision, policy: Policy) -> None:
        """Takes the periodic snapshot that became due after the agent's last invocation."""
        journal, was_loaded = self._journal, self.execution is not None
        # An update, a revert or another setting may have made it unnecessary.
        if snapshots.compute_due_time(policy, journal.status) is not None:
            await self._take_snapshot(self.execution or await self._recover_instance(revision))
        journal.notes.snapshot_due_at = None
        journal.flush()
        if not (was_loaded or journal.status.queue):
            self.unload_instance()

    async def _run_ephemeral_invocation(self, revision: Revision) -> None:
        status = self._journal.status
        if status.running:
            self._mailbox.drop_invocation(status.running, _INTERRUPTED)
            return
        await (self._run_constructor(revision) if status.running is None else self._recover_instance(revision))
        if self.execution and status.constructed and status.queue:
            await self._invoke_next(self.execution)
        self.unload_instance()

    async def _invoke_next(self, execution: Execution) -> None:
        index = self._journal.status.queue[0]
        queued = await self._mailbox.fetch_queued_entry(index)
        if self._journal.status.queue[:1] != [index]:
            # It was cancelled during the read.
            return
        if queued.method == CONSTRUCT:
            self._mailbox.drop_invocation(index, CONSTRUCTED)
        else:
            await self._run_invocation(execution, index, queued)

    async def _run_invocation(self, execution: Execution, index: int, queued: e.Queued | None) -> None:
        try:
            await execution.invoke(index, queued)
        except InvocationRewound:
            execution.close()
        else:
            return
        await self._recover_instance(execution.revision)

    async def _create_execution(self, revision: Revision) -> Execution:
        component = await self._catalog.load_component(revision)
        context = LiveContext(
            self._in_flight,
            self._on_execution_live,
            self._on_invocation_finished,
            self._listener.on_guest_parked,
            self._listener.on_guest_woken,
        )
        return Execution(self._services, self._catalog, self._journal, revision, component, context)

    async def _replace_execution(self, revision: Revision) -> Execution:
        execution = self.execution = await self._create_execution(revision)
        execution.memory.can_restart = lambda: execution.is_invoking and execution.is_resumable()
        return execution

    def _on_invocation_finished(self, index: int, finished: e.Finished, queued: e.Queued | None) -> None:
        if queued:
            self._mailbox.complete_invocation(index, finished, queued)
        elif finished.failure is None:
            self._mailbox.release_construction_waiters()
        elif self._journal.status.queue:
            self._mailbox.drop_invocation(self._journal.status.queue[0], finished.failure)
        self._listener.notify_changed()

    async def _run_constructor(self, revision: Revision) -> None:
        execution = await self._replace_execution(revision)
        try:
            await execution.start_fresh(revision.number)
        except Trap as trap:
            raise AgentFailed(f"{self._journal.agent_id} cannot be started: {trap}") from None
        self._record_recovery(execution)
        await self._run_invocation(execution, e.CONSTRUCTOR, None)

    async def _recover_instance(self, revision: Revision) -> Execution:
        journal = self._journal
        while True:
            points = list_usable_points(journal, journal.status, self._services.settings.file_snapshots)
            with contextlib.suppress(InvocationRewound):
                return await recover_instance(
                    lambda: self._replace_execution(revision), journal.status, points, journal.last
                )

    def _on_execution_live(self, execution: Execution) -> None:
        rewind_cut_off_streams(execution.session)
        self._record_recovery(execution)

    def _record_recovery(self, execution: Execution) -> None:
        """Stores which snapshot `execution` started from and which ones failed, as it goes live."""
        journal = self._journal
        for snapshot_index, reason in execution.rejected_snapshots:
            self.retention.append(e.SnapshotRejected(self._services.clock.now(), snapshot_index, reason))
        notes = msgspec.structs.replace(
            journal.notes, snapshot=execution.origin or None, replayed=execution.replayed_count, problem=None
        )
        if notes != journal.notes:
            journal.notes = notes
            journal.request_checkpoint()
        self._listener.notify_changed()

    async def _take_snapshot(self, execution: Execution) -> None:
        journal = self._journal
        # Lets the invocation's response be sent first.
        await journal.sync()
        await asyncio.sleep(0)
        await self.retention.prefetch_blob_keys()
        try:
            snapshot = await snapshots.take_snapshot(execution)
        except (snapshots.SnapshotSaveError, Trap) as error:
            if isinstance(error, Trap):
                self.unload_instance()
            journal.append(e.SnapshotSkipped(self._services.clock.now(), str(error)))
        else:
            self.retention.store_snapshot(snapshot)
            # File timestamps come from `session.time`, and a restored instance starts from the snapshot's time.
            execution.session.time = snapshot.entry.time
            journal.after_commit(
                lambda error: None if error else execution.session.tree.mark_capture_stored(snapshot.capture)
            )
        journal.notes.snapshot_due_at = None
        journal.flush()

    async def _apply_update(self, update: Update) -> None:
        """Validates `update` and records its outcome, unless another update has superseded it in the meantime."""
        journal, now = self._journal, self._services.clock.now
        try:
            target = updates.find_target(self._catalog, journal.status, update.to)
            if update.mode == "manual" and updates.has_state(self._catalog, journal.status):
                await self._apply_manual_update(update, target)
            else:
                baseline = await updates.validate_replay_update(
                    DryRunReplayer(self._services, self._catalog, journal), target
                )
                if update.status == "pending":
                    self.unload_instance()
                    if isinstance(baseline, snapshots.PendingSnapshot):
                        baseline = self.retention.store_snapshot(baseline)
                    self.retention.append(e.Updated(now(), update.to, baseline))
                    journal.notes.problem = None
        except updates.UpdateRefused as error:
            if isinstance(error.__cause__, Trap):
                self.unload_instance()
            if update.status == "pending":
                journal.append(e.UpdateFailed(now(), error.code, str(error)))
        await journal.sync()

    async def _apply_manual_update(self, update: Update, target: Revision) -> None:
        journal, was_loaded = self._journal, self.execution is not None
        try:
            source = self.execution or await self._recover_instance(self._catalog.get(journal.status.revision))
        except (AgentFailed, Divergence) as error:
            self.unload_instance()
            raise updates.create_save_error(error) from None
        snapshot, restored = await updates.validate_snapshot_update(source, target, self._create_execution)
        if update.status != "pending":
            restored.close()
            return
        source.close()
        self.execution = restored
        baseline = self.retention.store_snapshot(snapshot)
        self.retention.append(e.Updated(self._services.clock.now(), target.number, baseline))
        restored.session.uncommitted_blobs = {}
        if not (was_loaded or journal.status.queue):
            # Otherwise an update of all agents would fill the cache with idle instances.
            self.unload_instance()
