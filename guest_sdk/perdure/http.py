"""Outgoing HTTP. In a component each exchange is recorded, and replay does not send it again.

    response = http.post("https://api.example.com/orders", json={"sku": "a"})
    order = response.raise_for_status().json()

Redirects are followed here, one recorded exchange each, so the host's network guard checks every address.
"""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from email.message import Message
from typing import Any, Self, TypedDict, Unpack
from urllib.parse import quote, unquote_to_bytes, urlencode, urljoin, urlsplit

from perdure._runtime.body_iterators import BodyIterator, ChunkIterator, LineIterator
from perdure._runtime.durations import Duration, parse_duration
from perdure._runtime.http_exchange import Error, OutcomeUnknown, RawResponse, Request, send_request, send_request_async
from perdure._runtime.http_stream import Body, StreamLost, open_response, open_response_async

__all__ = [
    "Error",
    "Headers",
    "OutcomeUnknown",
    "Response",
    "StreamLost",
    "StreamedResponse",
    "delete",
    "fetch",
    "get",
    "head",
    "patch",
    "post",
    "put",
    "request",
    "stream",
]

_MAX_REDIRECTS = 20
_URL_PUNCTUATION = "%/:?@!$&'()*+,;=[]"
# The prefixes of the headers that follow a cross-origin redirect. Any other may hold a credential, as X-Api-Key does.
_CROSS_ORIGIN_HEADERS = ("accept", "content-", "idempotency-key", "if-", "range", "user-agent")


class Options(TypedDict, total=False):
    """The keyword arguments of every request function."""

    params: Mapping[str, Any] | Iterable[tuple[str, Any]] | None
    headers: Mapping[str, str] | None
    body: bytes | bytearray | memoryview | str | None
    json: Any
    timeout: Duration | None
    follow_redirects: bool


class Headers(Mapping[str, str]):
    """Response headers, with case-insensitive lookup. A repeated header's values are joined with commas."""

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._values: dict[str, list[str]] = {}
        for name, value in pairs:
            self._values.setdefault(name.lower(), []).append(value)

    def __getitem__(self, name: str) -> str:
        return ", ".join(self._values[name.lower()])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Headers({dict(self)!r})"

    def get_all(self, name: str) -> list[str]:
        """Return each value of a repeated header, such as Set-Cookie."""
        return list(self._values.get(name.lower(), ()))


@dataclass(frozen=True)
class Response:
    """A response with any status. `url` is the final URL, after redirects."""

    status: int
    headers: Headers = field(repr=False)
    body: bytes = field(repr=False)
    url: str = field(repr=False)

    @property
    def text(self) -> str:
        """Return the body decoded with the charset in Content-Type if that is known, or else as UTF-8."""
        return self.body.decode(_get_charset(self.headers), "replace")

    def json(self) -> Any:
        """Return the body parsed as JSON."""
        return json.loads(self.body)

    def raise_for_status(self) -> Self:
        """Raise `Error` if the status is 400 or above, and otherwise return the response."""
        _check_status(self.status, self.url, self.headers)
        return self


class StreamedResponse:
    """A response whose body is read as it arrives. `url` is the final URL, after redirects."""

    def __init__(self, status: int, headers: Headers, url: str, body: Body) -> None:
        self.status, self.headers, self.url = status, headers, url
        self._body = body
        self._lines = LineIterator(body, _get_charset(headers))

    def iter_bytes(self) -> BodyIterator[bytes]:
        """Return an iterator over the chunks of the body, for `for` or `async for`. It may raise `StreamLost`."""
        return ChunkIterator(self._body)

    def iter_lines(self) -> BodyIterator[str]:
        """Return such an iterator over the lines, decoded like `Response.text` and without their line endings."""
        return self._lines

    def raise_for_status(self) -> Self:
        """Raise `Error` if the status is 400 or above, and otherwise return the response."""
        _check_status(self.status, self.url, self.headers)
        return self

    def close(self) -> None:
        """Close the connection. Leaving the `with` block does this."""
        self._body.close()


class StreamContext:
    """The result of `stream`: a context manager, for `with` or `async with`, that sends the request on entry."""

    _response: StreamedResponse

    def __init__(self, follower: _RedirectFollower) -> None:
        self._follower = follower

    def __enter__(self) -> StreamedResponse:
        with self._follower as follower:
            while not self._accept_response(*open_response(follower.request, "streamed")):
                pass
        return self._response

    async def __aenter__(self) -> StreamedResponse:
        with self._follower as follower:
            while not self._accept_response(*await open_response_async(follower.request, "streamed")):
                pass
        return self._response

    def _accept_response(self, head: RawResponse, body: Body) -> bool:
        """Return whether `head` is the final response. If it is not, close `body`."""
        response = None
        try:
            response = self._follower.process_response(head)
        finally:
            if response is None:
                body.close()
        if response:
            self._response = StreamedResponse(response.status, response.headers, response.url, body)
        return response is not None

    def __exit__(self, *_: object) -> None:
        self._response.close()

    async def __aexit__(self, *_: object) -> None:
        self._response.close()


def _get_charset(headers: Headers) -> str:
    header = Message()
    header["content-type"] = headers.get("content-type", "")
    charset = header.get_content_charset("utf-8")
    try:
        b"a".decode(charset, "replace")
    except LookupError:
        return "utf-8"
    return charset


def _check_status(status: int, url: str, headers: Headers) -> None:
    if status >= 400:
        error = Error("status", f"{urlsplit(url).hostname} answered with status {status}")
        if "retry-after" in headers:
            error._retry_headers = tuple((name, headers[name]) for name in ("retry-after", "date") if name in headers)
        raise error


def request(method: str, url: str, **options: Unpack[Options]) -> Response:
    """Send a request and wait for its response. Raise `Error` if no response arrives."""
    with _RedirectFollower(method, url, options) as follower:
        while (response := follower.process_response(send_request(follower.request))) is None:
            pass
    return response


async def fetch(url: str, *, method: str = "GET", **options: Unpack[Options]) -> Response:
    """Send a request like `request`, but let other tasks run meanwhile, so that many requests can be in flight."""
    with _RedirectFollower(method, url, options) as follower:
        while (response := follower.process_response(await send_request_async(follower.request))) is None:
            pass
    return response


def stream(method: str, url: str, **options: Unpack[Options]) -> StreamContext:
    """Return a context manager that sends a request and gives its response as soon as the headers have arrived.

    `timeout` bounds the wait for the headers, and then each wait for more of the body.
    """
    return StreamContext(_RedirectFollower(method, url, options))


def get(url: str, **options: Unpack[Options]) -> Response:
    """Send a GET request."""
    return request("GET", url, **options)


def head(url: str, **options: Unpack[Options]) -> Response:
    """Send a HEAD request."""
    return request("HEAD", url, **options)


def post(url: str, **options: Unpack[Options]) -> Response:
    """Send a POST request."""
    return request("POST", url, **options)


def put(url: str, **options: Unpack[Options]) -> Response:
    """Send a PUT request."""
    return request("PUT", url, **options)


def patch(url: str, **options: Unpack[Options]) -> Response:
    """Send a PATCH request."""
    return request("PATCH", url, **options)


def delete(url: str, **options: Unpack[Options]) -> Response:
    """Send a DELETE request."""
    return request("DELETE", url, **options)


class _RedirectFollower:
    """The state of a request across its redirects."""

    def __init__(self, method: str, url: str, options: Options) -> None:
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise TypeError(f"unknown option {unknown[0]!r}: use {', '.join(Options.__annotations__)}")
        body, content_type = _encode_body(options)
        headers = {} if content_type is None else {"content-type": ("Content-Type", content_type)}
        for name, value in (options.get("headers") or {}).items():
            if not isinstance(value, str):
                raise TypeError(f"the value of header {name!r} must be a str, not {type(value).__name__}")
            headers[name.lower()] = name, value
        try:
            address = urlsplit(url)
            if address.username is not None:
                userinfo = unquote_to_bytes(f"{address.username}:{address.password or ''}")
                headers.setdefault("authorization", ("Authorization", f"Basic {base64.b64encode(userinfo).decode()}"))
            query = "&".join(filter(None, [address.query, _encode_query(options.get("params") or ())]))
            url = _normalize_url(address._replace(query=query).geturl(), "utf-8")
        except ValueError as error:
            raise Error("invalid", f"the URL is malformed: {error}") from None
        timeout = options.get("timeout")
        timeout = parse_duration(timeout) if isinstance(timeout, str | timedelta) else timeout
        self.request = Request(method.upper(), url, list(headers.values()), body, timeout)
        self._follows_redirects = options.get("follow_redirects", True)
        self._redirect_count = 0
        self._is_write = self.request.method not in ("GET", "HEAD")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        """Convert an error to `OutcomeUnknown` if a write was redirected, since it has already reached the peer."""
        if type(error) is Error and self._is_write and self._redirect_count:
            kind = "lost" if error.kind in ("invalid", "denied", "connect", "tls") else error.kind
            raise OutcomeUnknown(kind, f"{error}; the write was redirected, so its outcome is unknown") from None

    def process_response(self, raw_response: RawResponse) -> Response | None:
        """Return the final response, or set `request` to the redirect's request and return None."""
        headers = Headers(raw_response.headers)
        if not (self._follows_redirects and raw_response.status in (301, 302, 303, 307, 308) and "location" in headers):
            return Response(raw_response.status, headers, raw_response.body, self.request.url)
        self._redirect_count += 1
        if self._redirect_count > _MAX_REDIRECTS:
            raise Error("redirects", f"gave up after {_MAX_REDIRECTS} redirects")
        try:
            self.request = _build_redirect_request(self.request, raw_response.status, headers.get_all("location")[0])
        except ValueError as error:
            raise Error("redirects", f"the server redirected to a malformed URL: {error}") from None
        return None


def _encode_body(options: Options) -> tuple[bytes, str | None]:
    body = options.get("body")
    if options.get("json") is not None:
        if body is not None:
            raise TypeError("give either body or json, not both")
        return json.dumps(options["json"], separators=(",", ":"), allow_nan=False).encode(), "application/json"
    if body is None:
        return b"", None
    if isinstance(body, str):
        return body.encode(), "text/plain; charset=utf-8"
    if not isinstance(body, bytes | bytearray | memoryview):
        raise TypeError(f"body must be bytes or str, not {type(body).__name__}: use json= for a value")
    return bytes(body), "application/octet-stream"


def _encode_query(params: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> str:
    pairs = params.items() if isinstance(params, Mapping) else params
    return urlencode([(name, value) for name, value in pairs if value is not None], doseq=True)


def _normalize_url(url: str, encoding: str) -> str:
    """Return `url` percent-encoded, without its userinfo and fragment."""
    scheme, netloc, path, query, _ = urlsplit(url)
    target = quote(f"{path}?{query}" if query else path, _URL_PUNCTUATION, encoding)
    return f"{scheme}://{netloc.rpartition('@')[2]}{target}"


def _get_origin(url: str) -> tuple[str, str | None, int]:
    address = urlsplit(url)
    return address.scheme, address.hostname, address.port or (443 if address.scheme == "https" else 80)


def _build_redirect_request(sent: Request, status: int, location: str) -> Request:
    redirected = replace(sent, url=_normalize_url(urljoin(sent.url, location), "latin-1"))
    headers = sent.headers
    if (status == 303 and sent.method != "HEAD") or (status in (301, 302) and sent.method == "POST"):
        redirected = replace(redirected, method="GET", body=b"")
        headers = [header for header in headers if not header[0].lower().startswith("content-")]
    if _get_origin(redirected.url) != _get_origin(sent.url):
        headers = [header for header in headers if header[0].lower().startswith(_CROSS_ORIGIN_HEADERS)]
    return replace(redirected, headers=headers)
