"""What a handler receives: the recorder, and the instance's files, environment, open calls and transfer buffer."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from ..errors import Trap
from ..files import Bundle, Descriptor, Tree
from ..replay.cursor import Cursor
from ..storage.journal import Journal
from .in_flight import InFlightCalls
from .open_calls import OpenCalls
from .recorder import EffectAttempted, Recorder
from .services import Services
from .transfer_buffer import TransferBuffer


def _do_nothing() -> None:
    pass


class Session(Recorder):
    """The host's side of one instance. Without `pending`, the session is a dry run."""

    def __init__(
        self,
        services: Services,
        journal: Journal,
        pending: InFlightCalls | None,
        env: Mapping[str, str],
        bundle: Bundle,
        *,
        on_live: Callable[[], None] = _do_nothing,
        on_parked: Callable[[], None] = _do_nothing,
        on_woken: Callable[[], None] = _do_nothing,
        read_only: str | None = None,
    ) -> None:
        super().__init__(services, journal, is_dry_run=pending is None, read_only=read_only)
        self.env = env
        self.bundle = bundle
        self.transfer = TransferBuffer(self.settings.max_payload_bytes)
        self.calls = OpenCalls(self, pending, on_parked, on_woken)
        self._notify_live = on_live
        #: Whether the guest has reported that loading its snapshot would lose a field.
        self.has_dropped_field = False
        #: The latest invocation for which this instance has recorded an item.
        self.streaming_call = 0
        #: What the guest last passed to `updates.report-location`.
        self.source_location = ""
        #: The blobs of a snapshot that is validated before it is committed.
        self.uncommitted_blobs: Mapping[bytes, bytes] = {}
        #: By the ids of `direct-io.attach-file`. A file of the tree that has been dropped allows no access.
        self.attached_files: dict[int, Descriptor] = {}
        self.tree = Tree(self.settings.max_files_bytes, lambda: self.time * 1000, self.read_blob)

    def close(self) -> None:
        """Frees the files, and breaks the session's reference cycles, so that it needs no garbage collection."""
        self.tree.close()
        self.calls.close()
        self._notify_live = _do_nothing
        self.stop_reading_ahead()
        self.cursor = None

    def read_blob(self, key: bytes) -> bytes:
        return self.uncommitted_blobs[key] if key in self.uncommitted_blobs else self.journal.read_blob(key)

    def _on_live(self, cursor: Cursor) -> None:
        self._notify_live()
        self.calls.resume_open_calls(cursor)

    @contextlib.contextmanager
    def enter_read_only_mode(self, where: str) -> Iterator[None]:
        """Also discards any data that the guest has left in the transfer buffer."""
        try:
            with super().enter_read_only_mode(where):
                yield
        finally:
            self.transfer = TransferBuffer(self.settings.max_payload_bytes)

    def get_read_only_error(self, function: str) -> str | None:
        """Returns the error for a write or outgoing call of `function`, or None if the mode allows it."""
        if not self.mode.is_unrecorded:
            return None
        if self.stops_at_effect:
            raise EffectAttempted
        self.transfer.take_payload()
        return f"{function} is refused: the agent is read-only while {self.read_only or 'a module is imported'}"

    def end_invocation(self) -> None:
        if self.operations or self.import_seeds:
            raise Trap("the guest returned in the middle of an operation or an import")
        self.calls.cancel_after(0)
