"""One instance of an agent: restoring a snapshot, replaying the oplog, and running invocations.

After any exception, only `close` may be called.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import msgspec

from perdure._runtime.redaction import redact_credentials

from .. import wasm
from ..errors import AgentFailed
from ..hostcalls.agent_session import AgentSession
from ..hostcalls.in_flight import InFlightCalls
from ..hostcalls.services import Services
from ..oplog import entries as e
from ..replay.cursor import Cursor
from ..replay.status import Status
from ..revisions.catalog import Catalog, Revision
from ..revisions.component import GUEST, CompiledComponent
from ..settings import format_limit_error
from ..storage.journal import Journal
from ..time_slices import SLICE_SECONDS, end_slice
from .mailbox import CANCELLATION

_INVOCATION_SEED = "perdure:agent/context@1#invocation-seed"
_REPORT_LOCATION = "perdure:agent/updates@1#report-location"
_CREATE, _INVOKE = GUEST + "create", GUEST + "invoke"


class SnapshotLoadError(AgentFailed):
    """The guest rejected a snapshot."""


class DroppedFieldError(SnapshotLoadError):
    """The guest rejected a snapshot because loading it would lose a saved field."""


class LiveContext(NamedTuple):
    """The collaborators of an execution that can go live."""

    in_flight: InFlightCalls
    on_live: Callable[[Execution], None]
    #: Called with the index of each new Finished entry, that entry, and its Queued entry (None for the constructor).
    on_finished: Callable[[int, e.Finished, e.Queued | None], None]
    on_parked: Callable[[], None]
    on_woken: Callable[[], None]


class Execution:
    """If `live_context` is None, it is a dry run, which has no effect and appends no entry."""

    def __init__(
        self,
        services: Services,
        catalog: Catalog,
        journal: Journal,
        revision: Revision,
        component: CompiledComponent,
        live_context: LiveContext | None,
    ) -> None:
        self._catalog = catalog
        self.journal = journal
        self.revision = revision
        self._live_context = live_context
        self._component = component
        self.can_trace_locations = _REPORT_LOCATION in component.program.imports
        self._has_seed = _INVOCATION_SEED in component.program.imports
        if live_context is None:
            self.session = AgentSession(
                services, journal, None, revision.record.env, component.bundle, self._get_busy_seconds
            )
        else:
            self.session = AgentSession(
                services,
                journal,
                live_context.in_flight,
                revision.record.env,
                component.bundle,
                self._get_busy_seconds,
                on_live=lambda: live_context.on_live(self),
                on_parked=live_context.on_parked,
                on_woken=live_context.on_woken,
            )
        self.session.is_cancellable = revision.record.manifest.cancellable
        self.memory = wasm.MemoryAccount(services.memory_budget)
        self.instance = wasm.Instance(component.program, self.session, services.settings.max_memory_bytes, self.memory)
        #: The index of the snapshot that the instance was recovered from, or 0.
        self.origin = 0
        #: The index and the error of each snapshot that recovery tried before `origin`.
        self.rejected_snapshots: Sequence[tuple[int, str]] = ()
        #: Whether replay applies a recorded memory limit that is below the present setting, and whether it has.
        self.applies_lower_memory_limits = True
        self.has_applied_lower_memory_limit = False
        #: The number of invocations that the instance has replayed.
        self.replayed_count = 0
        #: Whether loading read a clock or randomness, so that another load might give another state.
        self.is_load_nondeterministic = False
        #: The last entry that replay may read, and whether the guest is inside an invocation.
        self.end = 0
        self.is_invoking = False
        #: Whether the latest invocation began in replay.
        self.is_invocation_resumed = False
        #: `instance.busy_seconds` at the last snapshot, and the duration of that snapshot.
        self.busy_at_snapshot = self.snapshot_seconds = 0.0

    def _get_busy_seconds(self) -> float:
        return self.instance.get_busy_seconds()

    def estimate_replay_seconds(self) -> float:
        """Returns about how long a recovery would take to reach this instance's state."""
        return self.snapshot_seconds + self.instance.busy_seconds - self.busy_at_snapshot

    def create_dry_run(self) -> Execution:
        """Returns a new dry run of the same agent and revision, with the same choice of memory limits."""
        dry_run = Execution(self.session.services, self._catalog, self.journal, self.revision, self._component, None)
        dry_run.applies_lower_memory_limits = self.applies_lower_memory_limits
        return dry_run

    def close(self) -> None:
        if not self.instance.is_closed:
            self.instance.close()
            self.session.close()

    @property
    def wake_at_us(self) -> int | None:
        """The deadline of a parked guest, if it has one."""
        return self.session.calls.wake_at

    def wake_guest(self, error: Exception | None = None) -> None:
        """Makes a parked guest check its wait again or, with `error`, unwinds it."""
        self.session.calls.wake_guest(error)

    def has_steps_to_replay(self) -> bool:
        # A guest that computes after its last step keeps its cursor until its next host call.
        return self.session.cursor is not None and self.session.cursor.has_steps()

    def is_resumable(self) -> bool:
        """Returns whether the instance of a running invocation may be freed: it is durable, and in no operation's body.

        Replay would run such a body again, which is accepted only for a wait that the host imposes.
        """
        operations, context = self.session.operations, self._live_context
        is_throttled = context is not None and context.in_flight.throttled_count > 0
        is_in_body = bool(operations) and not (operations[-1].is_between_attempts or is_throttled)
        return not (is_in_body or self.revision.types[self.journal.status.agent_type].ephemeral)

    def install_files(self, revision: int) -> None:
        self._catalog.install_files(self.session.tree, self._catalog.get(revision).record.files)

    async def start_fresh(self, revision: int) -> None:
        """Starts an instance for the constructor, with the initial files of `revision`."""
        self.install_files(revision)
        await self.instance.start()

    async def restore_snapshot(
        self, snapshot: e.Snapshot, uncommitted_blobs: Mapping[bytes, bytes] | None = None
    ) -> None:
        session, status = self.session, self.journal.status
        session.uncommitted_blobs = uncommitted_blobs or {}
        keys = snapshot.files, snapshot.runtime, *(() if isinstance(snapshot.payload, bytes) else snapshot.payload)
        fetched_blobs = await self.journal.fetch_blobs(key for key in keys if key not in session.uncommitted_blobs)

        def take_blob(key: bytes) -> bytes:
            return fetched_blobs.pop(key, None) or session.read_blob(key)

        session.time, session.clock_ns = snapshot.time, snapshot.clock
        session.process_time_ns, session.tree.semantics_version = snapshot.process_time, snapshot.semantics_version
        session.tree.restore(take_blob(snapshot.files), self._catalog.read_file)
        if snapshot.target:
            self.install_files(snapshot.target)
        await self.instance.start()
        metadata = snapshot.mime_type, take_blob(snapshot.runtime).decode()
        with session.enter_read_only_mode("a snapshot is loaded"):
            await self._load_guest_code()
            session.transfer.set_outgoing_data(self._iterate_chunks(snapshot.payload, take_blob))
            case, reason = await self.instance.call(GUEST + "load", status.agent_type, status.identity, metadata)
        if case == "err":
            raise (DroppedFieldError if session.has_dropped_field else SnapshotLoadError)(reason)
        self.busy_at_snapshot = self.instance.busy_seconds
        self.is_load_nondeterministic = any(not read.startswith("context.") for read in session.unrecorded_reads)

    async def _load_guest_code(self) -> None:
        """Makes a guest that loads lazily do so before it receives any argument.

        The arguments of `create` and `load` differ in size. They would shift the addresses of the app's classes, and so
        the order of a set of classes.
        """
        if self.revision.record.manifest.loads_lazily:
            await self.instance.call(GUEST + "inspect")
            # As in a full build, loading counts towards no CPU limit, snapshot policy or choice of what to suspend.
            self.session.reset_cpu_timer()
            self.busy_at_snapshot = self.instance.busy_seconds

    def _iterate_chunks(self, payload: bytes | list[bytes], read_blob: Callable[[bytes], bytes]) -> Iterator[bytes]:
        # Reads before the first chunk belong to the start-up of the guest's runtime, not to loading.
        self.session.unrecorded_reads.clear()
        yield from [payload] if isinstance(payload, bytes) else map(read_blob, payload)

    async def replay_oplog(self, after: int, end: int, status: Status) -> None:
        """Replays the entries after `after` up to `end`. An invocation that they leave unfinished continues live."""
        session, journal, self.end = self.session, self.journal, end
        history = journal.create_read_ahead(after + 1, lambda: self.end, semaphore=session.services.replay_semaphore)
        cursor = Cursor(
            journal.agent_id,
            lambda first: journal.read(first, self.end, status, history=history),
            lambda first: journal.scan_entries(first, self.end, status),
            after,
            lambda updated: self.install_files(updated.to),
        )
        session.replay_from(cursor, history)
        try:
            await self._replay_invocations(cursor, status)
        finally:
            session.stop_reading_ahead()

    async def _replay_invocations(self, cursor: Cursor, status: Status) -> None:
        session, journal = self.session, self.journal
        await session.read_ahead()
        deadline = perf_counter() + SLICE_SECONDS
        while session.cursor and (step := cursor.next_step()):
            if not isinstance(step, e.Invoked):
                raise cursor.create_divergence(step, "nothing: it is between invocations")
            session.time = step.time
            self._apply_settings(step)
            queued = None
            if step.call != e.CONSTRUCTOR:
                entry = cursor.queued.pop(step.call, None) or await journal.fetch_entry(step.call)
                assert isinstance(entry, e.Queued)
                queued = entry
                self.replayed_count += 1
            if self._live_context and cursor.position == status.last_invocation_index and status.running is not None:
                journal.running_entry = (step.call, queued) if queued else None
                await session.keys.count_recorded_requests()
            await self._run_invocation(step.call, queued)
            cursor.outcomes.clear()
            cursor.retries.clear()
            if perf_counter() > deadline and session.cursor:
                await end_slice()
                await session.read_ahead()
                deadline = perf_counter() + SLICE_SECONDS
        if session.cursor and not session.is_dry_run:
            session.go_live()

    def extend_replay(self, end: int) -> None:
        """Lets a replay that has stopped inside a wait continue up to `end`."""
        assert self.session.cursor is not None
        first, self.end = self.end + 1, end
        self.session.cursor.extend(first)

    async def invoke(self, call: int, queued: e.Queued | None) -> e.Finished:
        """Runs the invocation queued at index `call`, or the constructor if `queued` is None."""
        session, settings = self.session, self.session.settings
        now = session.services.clock.now()
        invoked = e.Invoked(
            now, call, settings.max_files_bytes, settings.max_memory_bytes, e.SEMANTICS_VERSION, self._has_seed
        )
        self._apply_settings(invoked)
        session.record_step(invoked)
        self.journal.running_entry = (call, queued) if queued else None
        return await self._run_invocation(call, queued)

    def _apply_settings(self, invoked: e.Invoked) -> None:
        """Applies the limits and the semantics that `invoked` records, which a guest can observe."""
        tree, configured_limit = self.session.tree, self.session.settings.max_memory_bytes
        self.session.invoked = invoked
        tree.set_quota(invoked.max_files_bytes)
        tree.semantics_version = invoked.semantics_version
        limit = invoked.max_memory_bytes or configured_limit
        if limit < configured_limit:
            if not self.applies_lower_memory_limits:
                return
            self.has_applied_lower_memory_limit = True
        self.instance.set_memory_limit(limit)

    async def _run_invocation(self, call: int, queued: e.Queued | None) -> e.Finished:
        session, status = self.session, self.journal.status
        session.reset_cpu_timer()
        self.is_invoking, session.is_cancelled = True, False
        self.is_invocation_resumed = session.cursor is not None
        if queued is None:
            session.principal = status.principal
            await self._load_guest_code()
            result = await self.instance.call(_CREATE, status.agent_type, status.identity)
        else:
            session.principal = queued.principal or e.ANONYMOUS
            result = await self.instance.call(_INVOKE, queued.method, queued.arguments, label=queued.method)
        self.is_invoking = False
        self.instance.set_memory_limit(session.settings.max_memory_bytes)
        session.end_invocation()
        finished = self._create_outcome(call, *result)
        if cursor := session.cursor:
            if recorded := cursor.match_step(finished):
                session.time = recorded.time
                session.calls.clear_replayed_cancellations()
                return finished
            session.go_live()
        finished = self._enforce_result_limit(finished)
        assert self._live_context is not None
        self.journal.running_entry = None
        self._live_context.on_finished(session.record_step(finished), finished, queued)
        return finished

    def _create_outcome(self, call: int, case: str, value: Any) -> e.Finished:
        now = self.session.services.clock.now()
        if case == "ok":
            return e.Finished(now, call, value)
        failure = e.Failure("exception", *map(redact_credentials, value))
        if self.session.is_cancelled and failure.type == "CancelledError":
            failure = msgspec.structs.replace(CANCELLATION, traceback=failure.traceback)
        return e.Finished(now, call, None, failure)

    def _enforce_result_limit(self, finished: e.Finished) -> e.Finished:
        result, limit = finished.result or "", self.session.settings.max_payload_bytes
        size = len(result) if result.isascii() else len(result.encode())
        if size <= limit:
            return finished
        message = format_limit_error("the method ran, but its result", size, "max_payload_bytes", limit)
        return e.Finished(finished.time, finished.call, None, e.Failure("too-large", "", message))

    async def inspect_state(self) -> str:
        with self.session.enter_read_only_mode("its state is shown"):
            state: str = await self.instance.call(GUEST + "inspect")
        return state
