"""HTTP responses, and the status code of each error."""

from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from ..api import wire
from ..errors import InvalidRequest, InvocationError, Overloaded, PerdureError

Headers = Sequence[tuple[bytes, bytes]]
NOSNIFF_HEADER = (b"x-content-type-options", b"nosniff")
JSON_HEADERS: Headers = ((b"content-type", b"application/json"), NOSNIFF_HEADER)

# An agent's exception is the recorded outcome of the request, not a server error, so a retry returns it again.
_STATUS_BY_CODE = {
    "invalid-request": 400,
    "invalid-component": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not-found": 404,
    "wrong-method": 405,
    "conflict": 409,
    "too-large": 413,
    "overloaded": 429,
    "busy": 503,
    "stopped": 503,
    "storage": 503,
    "unavailable": 503,
    "unreachable": 503,
}
_STATUS_BY_OUTCOME = {"exception": 422, "too-large": 422, "cancelled": 410, "reverted": 410, "interrupted": 410}


class Response(NamedTuple):
    status: int
    body: bytes
    headers: Headers = JSON_HEADERS
    #: If given, the body, which is sent as it is generated.
    chunks: AsyncGenerator[bytes] | None = None


class Forbidden(PerdureError):
    """A request is cross-origin, or has a Host header that is not allowed."""

    code = "forbidden"


class WrongMethod(InvalidRequest):
    """The route does not accept the HTTP method."""

    code = "wrong-method"

    def __init__(self, allowed: str) -> None:
        super().__init__(f"this path allows only {allowed}")
        self.allowed = allowed


class Busy(Overloaded):
    """The server is over `max_requests` or `max_buffered_bytes`."""

    code = "busy"


def build_error_response(error: PerdureError) -> Response:
    if isinstance(error, InvocationError):
        status = _STATUS_BY_OUTCOME.get(error.code, 500)
    else:
        codes = (getattr(cls, "code", "") for cls in type(error).__mro__)
        status = (
            500
            if error.code == "damaged"
            else next((_STATUS_BY_CODE[code] for code in codes if code in _STATUS_BY_CODE), 500)
        )
    body, classes = wire.encode_error(error)
    headers = [*JSON_HEADERS, (wire.ERROR_HEADER.encode(), classes.encode())]
    if status in (429, 503):
        headers.append((b"retry-after", b"1"))
    elif status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    elif isinstance(error, WrongMethod):
        headers.append((b"allow", error.allowed.encode()))
    return Response(status, body, headers)
