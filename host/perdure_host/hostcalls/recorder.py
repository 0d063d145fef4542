"""Records one instance's host calls or replays them, and enforces its CPU limit. It depends on no capability.

A recorder has one `Mode`, which only `_update_mode` writes. It replays while it has a cursor, and goes live permanently
at the first step that the oplog has no entry for. A read-only hook or a late import suspends either mode.
"""

import abc
import contextlib
import hashlib
from collections.abc import Iterator, Sequence

import msgspec

from ..errors import LimitExceeded, Trap
from ..files import Mark
from ..oplog import entries as e
from ..replay.cursor import Cursor
from ..replay.differences import RequestParts
from ..replay.retries import Failure
from ..replay.schedules import Schedule
from ..settings import format_setting_name
from ..storage.journal import Journal
from ..storage.read_ahead import ReadAheadHistory
from .keys import KEY_VERSION, InvocationKeys
from .mode import Mode
from .services import Services

# Bound once: an enum member is slower to look up than a global.
_REPLAY = Mode.REPLAY
_FLUSH_SECONDS = 0.05
_FLUSH_BYTES = 4 << 20
# All the output of one commit is displayed in one iteration of the event loop.
_MAX_UNFLUSHED_OUTPUTS = 200
# Replay is not subject to `max_cpu_seconds`, but an infinite loop in new code must still end.
_MIN_REPLAY_GAP_SECONDS = 600


class OpenOperation(msgspec.Struct):
    start: int
    effect: e.Effect
    key_version: int
    #: The tree's mark at the start. None if the oplog has the operation's end.
    mark: Mark | None
    #: The remaining fields are for a body that may be retried. All of its attempts derive their keys from this one.
    attempt_key: str = ""
    #: Whether it waits for its next attempt.
    is_between_attempts: bool = False
    #: The retry schedule, which the first live failure builds from the replayed failures and their times.
    schedule: Schedule | None = None
    replayed_failures: tuple[tuple[Failure, int], ...] = ()


class EndOfOplog(Exception):
    """A dry run reached the end of the oplog inside an invocation."""


class EffectAttempted(Exception):
    """A read-only guest tried to cause an effect or to wait, while `Recorder.stops_at_effect` was set."""


class Recorder(abc.ABC):
    """The base class of `Session`. A dry run never goes live and writes nothing."""

    def __init__(
        self,
        services: Services,
        journal: Journal,
        *,
        is_dry_run: bool,
        read_only: str | None,
    ) -> None:
        self.services = services
        self.settings = services.settings
        self.journal = journal
        self.status = journal.status
        self.is_dry_run = is_dry_run
        self.operations: list[OpenOperation] = []
        self.principal = self.status.principal
        self.cursor: Cursor | None = None
        self._read_ahead: ReadAheadHistory | None = None
        #: While the guest is read-only, what it is doing, for error messages.
        self.read_only = read_only
        #: For each late import in progress, a seed for its random bytes.
        self.import_seeds: list[bytes] = []
        #: The frozen wall time while those imports are the app's setup.
        self.setup_time: int | None = None
        #: The time of the guest's last step, which is the same on replay. Files take their times from it.
        self.time = self.status.created
        #: The functions that the guest has read from while it was read-only.
        self.unrecorded_reads: set[str] = set()
        #: The entry that began the latest invocation of this instance.
        self.invoked: e.Invoked | None = None
        #: Whether the guest handles a cancellation, and whether the running invocation has received one.
        self.is_cancellable = self.is_cancelled = False
        #: Whether a read-only guest is unwound with EffectAttempted, instead of being refused an effect or waiting.
        self.stops_at_effect = False
        #: What the guest has written to each stream while `stops_at_effect` was set.
        self.held_output: list[tuple[str, bytes]] = []
        #: How many reads, calls and operations the guest has made, live or on replay.
        self.step_count = 0
        #: The last reading of the monotonic clock.
        self.clock_ns = 0
        self._skew_ns = -self.status.created * 1000
        # Bound once: these are on the path of every recorded read.
        self.wall_ns = services.clock.wall_ns
        self.buffer = journal.buffer
        self._busy_seconds = self._unflushed_seconds = 0.0
        self._unflushed_bytes = self._position = 0
        self._keys: InvocationKeys | None = None
        self._update_mode()

    # Modes

    def replay_from(self, cursor: Cursor, read_ahead: ReadAheadHistory | None = None) -> None:
        self.cursor, self._read_ahead = cursor, read_ahead
        self._update_mode()

    async def read_ahead(self) -> None:
        """Prepares the entries that the replay will reach next."""
        if self._read_ahead:
            await self._read_ahead.read_ahead()

    def stop_reading_ahead(self) -> None:
        if self._read_ahead:
            self._read_ahead.release_values()
            self._read_ahead = None

    def go_live(self) -> None:
        """Leaves replay at the end of the oplog."""
        if self._read_ahead:
            self._read_ahead.release_values()
        if self.is_dry_run:
            raise EndOfOplog
        cursor, self.cursor, self._read_ahead = self.cursor, None, None
        assert cursor is not None
        self._update_mode()
        self.reset_cpu_timer()
        self._on_live(cursor)

    @abc.abstractmethod
    def _on_live(self, cursor: Cursor) -> None:
        """Runs when replay has ended. `cursor` has the outcomes and retries of the calls that are still open."""

    def _update_mode(self) -> None:
        if self.import_seeds:
            self.mode = Mode.IMPORT
        elif self.read_only:
            self.mode = Mode.READ_ONLY
        elif self.cursor:
            self.mode = Mode.REPLAY
        else:
            self.mode = Mode.DETACHED if self.is_dry_run else Mode.LIVE

    def begin_import(self, seed: bytes, setup_time: int | None = None) -> None:
        """Enters `Mode.IMPORT`, in which random bytes derive from `seed`. Imports nest."""
        self.import_seeds.append(seed)
        self.setup_time = self.setup_time if setup_time is None else setup_time
        self._update_mode()

    def end_import(self) -> None:
        if not self.import_seeds:
            raise Trap("the guest called `context.end-import` with no import in progress")
        self.import_seeds.pop()
        if not self.import_seeds:
            self.setup_time = None
        self._update_mode()

    @contextlib.contextmanager
    def enter_read_only_mode(self, where: str) -> Iterator[None]:
        """Enters `Mode.READ_ONLY`. `where` describes the guest's activity for error messages."""
        before = self.read_only, self.principal, self.clock_ns
        self.read_only, self.principal = where, self.status.principal
        self._update_mode()
        self.reset_cpu_timer()
        try:
            yield
        finally:
            self.read_only, self.principal, self.clock_ns = before
            self.import_seeds.clear()
            self._update_mode()

    # Recording and replay

    def replay_read(self, function: str, request: object) -> e.Read | None:
        """Returns the recorded entry of a local read, or None if the read must be performed."""
        cursor = self.cursor
        if cursor is None or self.mode is not _REPLAY:
            if self.mode is Mode.READ_ONLY:
                self.unrecorded_reads.add(function)
            return None
        step = cursor.next_step()
        if type(step) is e.Read and step.function == function and step.request == request:
            self.time = step.time
            return step
        if step is not None:
            raise cursor.create_divergence(step, e.Read(0, function, request, None))
        self.go_live()
        return None

    def record_step(self, step: e.Step) -> int:
        self.time = step.time
        return self.journal.append(step)

    def match_or_record(self, step: e.Start | e.Finished, parts: RequestParts = ()) -> int:
        """Matches `step` on replay or else records it, and returns its index.

        Afterwards `cursor` is None if it was recorded.
        """
        if self.cursor:
            if recorded := self.cursor.match_step(step, parts):
                self.time = recorded.time
                return self.cursor.position
            self.go_live()
        return self.record_step(step)

    @property
    def has_pending_cancellation(self) -> bool:
        is_requested = self.journal.status.is_cancel_requested
        return is_requested and self.is_cancellable and not self.is_cancelled and self.mode is Mode.LIVE

    def record_cancellation(self, function: str, request: object) -> None:
        """Records that the host call `function` delivers the pending cancellation."""
        self.is_cancelled = True
        self.record_step(e.Read(self.services.clock.now(), function, request, e.CANCELLED))

    def compute_digest(self, parts: Sequence[bytes]) -> bytes:
        hasher = hashlib.sha256(self.status.salt)
        for part in parts:
            hasher.update(len(part).to_bytes(8))
            hasher.update(part)
        return hasher.digest()[:16]

    @property
    def keys(self) -> InvocationKeys:
        """The idempotency keys of the running invocation. Only a live session needs them."""
        if self._keys is None or self._keys.invoked_index != self.journal.status.last_invocation_index:
            self._keys = InvocationKeys(self.journal)
        return self._keys

    @property
    def operation_index(self) -> int | None:
        """The index of the outermost open operation's Start."""
        return self.operations[0].start if self.operations else None

    @property
    def key_version(self) -> int:
        """An earlier attempt of an operation that format 1 began may have sent any of its calls."""
        return self.operations[0].key_version if self.operations else KEY_VERSION

    def monotonic_ns(self) -> int:
        """Returns the time since the agent was created, offset if necessary so that it never decreases."""
        now = self.services.clock.steady_ns() + self._skew_ns
        if now < self.clock_ns:
            # A new instance starts with no offset. Adding the time since the last step keeps a sleep from restarting.
            shift = self.clock_ns - now + max(0, self.wall_ns() - self.time * 1000)
            self._skew_ns += shift
            now += shift
        return now

    # Output

    def write_output(self, stream: str, data: bytes) -> None:
        """Records guest output, which replay never matches.

        It is displayed after its commit, so a crash cannot repeat it.
        """
        show = self.services.on_output
        if self.is_dry_run:
            if self.stops_at_effect:
                self.held_output.append((stream, data))
            return
        if self.read_only:
            if show:
                show(self.journal.agent_id, stream, data)
            return
        if self.cursor:
            data = b"" if stream == "host" or self.import_seeds else self.cursor.strip_recorded_output(data)
        if data:
            self.buffer.append(e.Output(self.services.clock.now(), stream, data))
            self.add_unflushed_bytes(max(len(data), _FLUSH_BYTES // _MAX_UNFLUSHED_OUTPUTS))
            if show:
                agent_id = self.journal.agent_id
                self.journal.after_commit(lambda error: None if error else show(agent_id, stream, data))

    def log_limit(self, text: str) -> None:
        self.write_output("host", f"{text}\n".encode())

    # Limits

    def add_unflushed_bytes(self, size: int) -> None:
        """Counts a large entry, and requests a commit when the uncommitted entries exceed `_FLUSH_BYTES`."""
        self._unflushed_bytes += size
        if self._unflushed_bytes > _FLUSH_BYTES:
            self._flush()

    def _flush(self) -> None:
        self._unflushed_bytes, self._unflushed_seconds = 0, 0.0
        self.journal.flush()

    def reset_cpu_timer(self) -> None:
        """Restarts the `max_cpu_seconds` timer, after a wait or at the start of an invocation or hook."""
        self._busy_seconds = 0.0

    async def enforce_cpu_limit(self, busy_seconds: float) -> None:
        limit = self.settings.max_cpu_seconds
        self._busy_seconds += busy_seconds
        if self.cursor:
            if self.cursor.position != self._position:
                self._position, self._busy_seconds = self.cursor.position, 0.0
            if self._busy_seconds > limit and self.cursor.has_steps():
                limit = max(10 * limit, _MIN_REPLAY_GAP_SECONDS)
        if self._busy_seconds > limit:
            raise LimitExceeded(
                f"the guest computed for {limit:g} s without waiting ({format_setting_name('max_cpu_seconds')})"
            )
        await self.read_ahead()
        self._unflushed_seconds += busy_seconds
        if self._unflushed_seconds > _FLUSH_SECONDS and self.buffer and not self.is_dry_run:
            self._flush()
