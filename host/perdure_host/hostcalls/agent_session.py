"""The session of an agent's instance, with the state that commands and argument checks do not need."""

import codecs
from collections.abc import Callable, Mapping

from ..files import Bundle
from ..settings import format_setting_name
from ..storage.journal import Journal
from .in_flight import InFlightCalls
from .services import Services
from .session import Session

# Invalid bytes survive a round trip through text.
_ERRORS = "surrogateescape"


class AgentSession(Session):
    def __init__(
        self,
        services: Services,
        journal: Journal,
        pending: InFlightCalls | None,
        env: Mapping[str, str],
        bundle: Bundle,
        get_busy_seconds: Callable[[], float],
        *,
        on_live: Callable[[], None] = lambda: None,
        on_parked: Callable[[], None] = lambda: None,
        on_woken: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(
            services, journal, pending, env, bundle, on_live=on_live, on_parked=on_parked, on_woken=on_woken
        )
        #: Returns for how many seconds the instance has run.
        self._get_busy_seconds = get_busy_seconds
        #: The latest recorded reading of the process time.
        self.process_time_ns = 0
        self._process_time_offset_ns = self._output_size = 0
        #: For each stream, the first bytes of a UTF-8 sequence that its last write cut short.
        self._incomplete_output: dict[str, bytes] = {}

    def close(self) -> None:
        super().close()
        self._get_busy_seconds = float

    def read_process_time(self) -> int:
        """Returns the instance's busy time in nanoseconds, offset so that it continues from `process_time_ns`."""
        busy_ns = int(self._get_busy_seconds() * 1e9)
        self._process_time_offset_ns = max(self._process_time_offset_ns, self.process_time_ns - busy_ns)
        return busy_ns + self._process_time_offset_ns

    def write_output(self, stream: str, data: bytes) -> None:
        """Records up to `max_output_bytes` for each invocation."""
        if (remaining_size := self.settings.max_output_bytes - self._output_size) < 0:
            return
        self._output_size += len(data)
        self._write_whole_characters(stream, data[:remaining_size])
        if len(data) > remaining_size:
            limit = f"{self.settings.max_output_bytes:,} bytes ({format_setting_name('max_output_bytes')})"
            super().write_output("host", f"\nthe invocation's output after its first {limit} is dropped\n".encode())

    def _write_whole_characters(self, stream: str, data: bytes) -> None:
        """Holds back an incomplete character, since each Output entry is decoded separately."""
        data = self._incomplete_output.pop(stream, b"") + data
        _, complete_size = codecs.utf_8_decode(data, _ERRORS, False)
        if complete_size < len(data):
            self._incomplete_output[stream] = data[complete_size:]
        if complete_size:
            super().write_output(stream, data[:complete_size])

    def end_invocation(self) -> None:
        while self._incomplete_output:
            super().write_output(*self._incomplete_output.popitem())
        self._output_size = 0
        super().end_invocation()
