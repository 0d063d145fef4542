"""An HTTP request, as the route handlers see it."""

from urllib.parse import quote

from ..errors import InvalidRequest, TooLarge
from ..settings import format_limit_error
from .admission import AdmissionController
from .asgi import Receive, Scope
from .disconnects import DisconnectWatcher


class Request:
    __slots__ = ("_admission", "_receive", "_watcher", "body_bytes", "headers", "query", "route", "scope", "subpath")

    def __init__(
        self, scope: Scope, receive: Receive, admission: AdmissionController, watcher: DisconnectWatcher
    ) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        path: bytes = scope.get("raw_path") or quote(scope["path"]).encode()
        if (root_path := scope.get("root_path")) and f"{scope['path']}/".startswith(f"{root_path}/"):
            path = b"/".join([b"", *path.split(b"/")[root_path.count("/") + 1 :]])
        #: The first segment of the path below the mount point, and the remainder. Both are percent-encoded.
        self.route, _, self.subpath = path[1:].partition(b"/")
        self.query: bytes = scope["query_string"]
        self.body_bytes = 0
        self._receive = receive
        self._admission = admission
        self._watcher = watcher

    def close(self) -> None:
        """Releases the body's share of the buffer limit, and stops waiting for a disconnect."""
        self._admission.received_bytes -= self.body_bytes
        self._watcher.remove_request(self._receive)

    def get_idempotency_key(self) -> str | None:
        key = self.headers.get(b"idempotency-key")
        if key is None:
            return None
        if sum(name == b"idempotency-key" for name, _ in self.scope["headers"]) > 1:
            raise InvalidRequest("the request has more than one Idempotency-Key")
        try:
            return key.decode()
        except UnicodeDecodeError:
            raise InvalidRequest("the Idempotency-Key is not UTF-8") from None

    async def read_body(self, max_bytes: int, setting_name: str) -> bytes:
        """Reads the whole body. Raises TooLarge, naming the setting, if it has more than `max_bytes`."""
        content_length = int(self.headers.get(b"content-length", 0))
        # HTTP/2 needs neither header to frame a body.
        if not content_length and b"transfer-encoding" not in self.headers and self.scope["http_version"] < "2":
            return b""
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise InvalidRequest("the body must not be compressed")
        chunks: list[bytes] = []
        while max(content_length, self.body_bytes) <= max_bytes:
            message = await self._receive()
            if message["type"] != "http.request":
                raise InvalidRequest("the connection closed before the body was complete")
            chunks.append(chunk := message.get("body", b""))
            self.body_bytes += len(chunk)
            self._admission.received_bytes += len(chunk)
            self._admission.check_buffer_limit(self.body_bytes)
            if not message.get("more_body") and self.body_bytes <= max_bytes:
                if self.body_bytes < content_length:
                    raise InvalidRequest(
                        f"the body has {self.body_bytes} bytes, but Content-Length is {content_length}"
                    )
                return b"".join(chunks)
        size = max(content_length, self.body_bytes)
        raise TooLarge(format_limit_error("the request's body", size, setting_name, max_bytes))

    def cancel_on_disconnect(self, grace_seconds: float) -> None:
        """Cancels the current task `grace_seconds` after the client disconnects. The body must have been read."""
        self._watcher.add_request(self._receive, grace_seconds)
