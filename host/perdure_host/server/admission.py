"""Admission control: limits on concurrent requests and on the bytes buffered for clients."""

from ..settings import Settings, format_setting_name
from .responses import Busy

# Bodies up to this size are exempt from the buffer limit, so that one large transfer does not block ordinary calls.
_SMALL_BODY_BYTES = 16 << 10


class AdmissionController:
    def __init__(self, settings: Settings) -> None:
        self._max_requests = settings.max_requests
        self._max_bytes = settings.max_buffered_bytes
        self.request_count = 0
        #: The size of the bodies of requests in progress, and of the responses that clients have not read.
        self.received_bytes = self.unsent_bytes = 0

    def set_unsent_bytes(self, byte_count: int) -> None:
        self.unsent_bytes = byte_count

    def admit_request(self) -> None:
        """Raises Busy if the server is over `max_requests` or `max_buffered_bytes`."""
        if self.request_count > self._max_requests:
            raise Busy(
                f"the server has {self._max_requests:,} requests in progress ({format_setting_name('max_requests')})"
            )
        if self.unsent_bytes > self._max_bytes:
            raise self._create_buffer_error()

    def check_buffer_limit(self, request_bytes: int) -> None:
        """Raises Busy if the buffers are full, unless they hold only the `request_bytes` of this request."""
        buffered_bytes = self.received_bytes + self.unsent_bytes
        if buffered_bytes > self._max_bytes and buffered_bytes > request_bytes > _SMALL_BODY_BYTES:
            raise self._create_buffer_error()

    def _create_buffer_error(self) -> Busy:
        return Busy(
            f"the server buffers {self._max_bytes:,} bytes for clients ({format_setting_name('max_buffered_bytes')})"
        )
