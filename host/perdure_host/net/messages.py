"""Outgoing requests, their responses and their errors, as values."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

#: These headers describe the connection and the encoding, so they are not part of a request's digest.
FRAMING_HEADERS = frozenset({"accept-encoding", "connection", "content-length", "transfer-encoding"})
#: How a response's body is read. `adaptive` streams only a body that is large or slow, for a library that does not
#: say how it will read.
type BodyMode = Literal["whole", "streamed", "adaptive"]


class Request(NamedTuple):
    method: str
    url: str
    #: Values hold one code point for each byte.
    headers: Sequence[tuple[str, str]]
    body: bytes
    timeout_seconds: float
    #: The maximum time without data from the peer, once connected.
    read_timeout_seconds: float | None = None
    #: The JSON of the retry rules that the guest's code has in force.
    rules: Sequence[str] = ()
    connect_timeout_seconds: float | None = None
    #: The PEM of the only authorities to trust. None for the host's trust store.
    authorities: str | None = None
    #: What follows each placeholder that the host may expand. None for a guest whose placeholders have no tag.
    secret_tags: Sequence[str] | None = None
    #: A case of the WIT's `content-mode`.
    content_mode: str = "decoded"


class Response(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes
    #: None if the host has decoded the body.
    reason: str | None = None
    minor_version: int = 1
    #: The fields of the WIT's `error` that cut the body short.
    failure: Sequence[object] | None = None

    def get_tokens(self, header_name: str) -> list[str]:
        """The comma-separated values of a header, in lower case. `header_name` is in lower case."""
        values = ",".join(value for name, value in self.headers if name.lower() == header_name)
        return [token for part in values.lower().split(",") if (token := part.strip())]

    def omit_headers(self, *header_names: str) -> Response:
        """Returns a copy without these headers, whose names are in lower case."""
        return self._replace(headers=[header for header in self.headers if header[0].lower() not in header_names])


class HttpError(Exception):
    """`kind` and `cause` are cases of the WIT's enums. The message holds nothing of the URL but its origin."""

    def __init__(self, kind: str, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.cause = cause
        #: What had arrived, if the failure was within the response's body.
        self.partial_response: Response | None = None
