"""Sends one HTTP request and reads its response, without following redirects. `perdure.http` and all adapters use it.

In a component the host sends the request, and handles framing and retries. Outside a component urllib sends it.
"""

import asyncio
import contextlib
import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, cast
from urllib.parse import urlsplit

from perdure import retry
from perdure._runtime import bindings, event_loop, host_calls, secret_tags
from perdure._runtime.durations import MAX_DURATION_SECONDS

if TYPE_CHECKING:
    from http.client import HTTPResponse

ErrorKind = Literal["invalid", "denied", "connect", "tls", "timeout", "lost", "too-large", "redirects", "status"]

_HOST_MANAGED_HEADERS = frozenset({"accept-encoding", "connection", "content-length", "transfer-encoding"})


class Error(Exception):
    """A request failed. `kind` is the category of the failure."""

    __module__ = "perdure.http"
    #: A case of the WIT's `error-cause`, from which the adapters choose their library's exception.
    _cause: str | None = None
    #: The headers of a failed response that say when `@durable` may retry.
    _retry_headers: tuple[tuple[str, str], ...] = ()

    def __init__(self, kind: ErrorKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message


class OutcomeUnknown(Error):
    """A write may have been sent and has no final response, so the peer may or may not have applied it."""

    __module__ = "perdure.http"


@dataclass(frozen=True)
class LibraryOptions:
    """The options that an adapter adds to a request. Its library chooses the headers and decodes the body."""

    connect_timeout: float | None
    #: The PEM of the only certificate authorities to trust.
    authorities: str | None
    will_decompress: bool


@dataclass(frozen=True)
class Request:
    """An HTTP request. Header values are Latin-1 strings, with one character for each byte."""

    method: str
    url: str
    headers: list[tuple[str, str]]
    body: bytes
    #: With `library` this is the read timeout, and otherwise the timeout of the whole attempt.
    timeout: float | None
    library: LibraryOptions | None = None


@dataclass(frozen=True)
class RawResponse:
    """A response whose headers describe `body` as it is. Chunked framing is removed, even if a header names it."""

    status: int
    headers: list[tuple[str, str]]
    body: bytes
    #: None if the host has decompressed the body.
    reason: str | None = None
    minor_version: int = 1
    #: For a library: the error that truncated the body, which is raised when the library reads to the end.
    failure: Error | None = None


def send_request(request: Request) -> RawResponse:
    """Send `request` and block until its response arrives."""
    if not bindings.IS_WASM_GUEST:
        return _send_with_urllib(request)
    call = _start_request(request)
    host_calls.wait_for_event([call])
    return _finish_request(request, call)


async def send_request_async(request: Request) -> RawResponse:
    """Send `request`, and let other tasks run until its response arrives."""
    if not bindings.IS_WASM_GUEST:
        return await asyncio.to_thread(_send_with_urllib, request)
    call = _start_request(request)
    try:
        await event_loop.wait_for_call(call)
    except asyncio.CancelledError:
        bindings.calls.cancel(call)
        raise
    return _finish_request(request, call)


def _validate_request(request: Request, scheme: str = "http") -> None:
    """Raise `Error` if `request` is malformed. Passing invalid Unicode to the host would trap."""
    try:
        (request.method + request.url).encode()
        address = urlsplit(request.url)
        for name, value in request.headers:
            (name + value).encode("latin-1")
    except ValueError as error:
        raise Error("invalid", f"the request's method, URL or headers are malformed: {error}") from None
    if address.scheme not in (scheme, f"{scheme}s") or not address.hostname:
        raise Error("invalid", f"the URL must begin with {scheme}:// or {scheme}s:// and name a host")


def _convert_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not timeout > 0:
        raise Error("invalid", f"the timeout is {timeout}: give a positive number of seconds")
    return None if timeout is None else float(min(timeout, MAX_DURATION_SECONDS))


def build_host_request(request: Request, scheme: str) -> bindings.http.Request:
    """Convert `request`, without its body, to the WIT record, and add the active retry rules."""
    _validate_request(request, scheme)
    timeout, library, modes = _convert_timeout(request.timeout), request.library, bindings.http.ContentMode
    return bindings.http.Request(
        request.method,
        request.url,
        request.headers,
        timeout=None if library else timeout,
        retry=list(retry.active_rules.get()),
        silence=timeout if library else None,
        connect_timeout=_convert_timeout(library.connect_timeout) if library else None,
        authorities=library.authorities if library else None,
        secret_tags=secret_tags.tags,
        content_mode=(modes.RAW_FOR_DECODING if library.will_decompress else modes.RAW) if library else modes.DECODED,
    )


def _get_case_name(case: enum.Enum) -> str:
    return case.name.lower().replace("_", "-")


def get_error_kind(error: bindings.http.Error) -> ErrorKind:
    return cast(ErrorKind, _get_case_name(error.kind))


def get_error_cause(error: bindings.http.Error) -> str | None:
    return None if error.cause is None else _get_case_name(error.cause)


def transfer_request(request: Request) -> bindings.http.Request:
    """Send the body of `request` through the transfer buffer, and return the rest as the WIT record."""
    head = build_host_request(request, "http")
    bindings.send_data(secret_tags.strip_build_tags(request.body))
    return head


def _start_request(request: Request) -> int:
    return host_calls.start_call(bindings.http.start, transfer_request(request))


def _finish_request(request: Request, call: int) -> RawResponse:
    try:
        response = bindings.http.finish(call)
    except bindings.Err as failure:
        raise convert_error(request, failure.value) from None
    return receive_response(request, response)


def receive_response(request: Request, response: bindings.http.Response) -> RawResponse:
    """Convert the WIT record `response`, with its body from the transfer buffer."""
    body = bindings.receive_data()
    if response.reason is None:
        return _create_response(request, response.status, response.headers, body)
    truncation_error = convert_error(request, response.failure) if response.failure else None
    return RawResponse(
        response.status, response.headers, body, response.reason, response.minor_version, truncation_error
    )


def convert_error(request: Request, reported: bindings.http.Error) -> Error:
    kind, message = get_error_kind(reported), reported.message
    error = OutcomeUnknown(kind, message) if reported.outcome_unknown else _create_error(request, kind, message)
    error._cause = get_error_cause(reported)
    return error


def _create_error(request: Request, kind: ErrorKind, message: str) -> Error:
    is_outcome_unknown = kind in ("timeout", "lost") and request.method not in ("GET", "HEAD")
    return (OutcomeUnknown if is_outcome_unknown else Error)(kind, message)


def _create_response(request: Request, status: int, headers: list[tuple[str, str]], body: bytes) -> RawResponse:
    headers = [header for header in headers if header[0].lower() != "transfer-encoding"]
    if request.method != "HEAD" and status not in (204, 304):
        headers = [header for header in headers if header[0].lower() != "content-length"]
        headers.append(("Content-Length", str(len(body))))
    return RawResponse(status, headers, body)


def _send_with_urllib(request: Request) -> RawResponse:
    with open_with_urllib(request) as response, _convert_urllib_errors(request):
        return _create_response(request, response.status, response.getheaders(), response.read())


def open_with_urllib(request: Request) -> HTTPResponse:
    """Send `request` outside a component, and return the response with its body unread."""
    # In a component this is patched before its first import.
    import urllib.request

    _validate_request(request)
    timeout = _convert_timeout(request.timeout)
    headers = [header for header in request.headers if header[0].lower() not in _HOST_MANAGED_HEADERS]
    # With only these handlers, urllib follows no redirect and raises for no status.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    with _convert_urllib_errors(request):
        sent = urllib.request.Request(request.url, request.body or None, dict(headers), method=request.method)
        response: HTTPResponse = opener.open(sent, timeout=timeout or 600)
    return response


@contextlib.contextmanager
def _convert_urllib_errors(request: Request) -> Iterator[None]:
    import http.client
    import ssl
    import urllib.error

    try:
        yield
    except (ValueError, http.client.InvalidURL) as error:
        raise Error("invalid", str(error)) from error
    except urllib.error.URLError as error:
        kind: ErrorKind = "tls" if isinstance(error.reason, ssl.SSLError) else "connect"
        raise Error(kind, str(error.reason)) from error
    except (OSError, http.client.HTTPException) as error:
        raise _create_error(request, "timeout" if isinstance(error, TimeoutError) else "lost", str(error)) from error
