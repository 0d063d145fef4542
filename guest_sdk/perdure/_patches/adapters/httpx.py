"""Patches httpx, so that its two default transports send each request through the host. httpcore is never imported."""

import functools
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any

from perdure._patches.adapters.stdlib import NO_CERTIFICATE, NO_PROXY, read_authorities
from perdure._runtime.http_exchange import Error, LibraryOptions, RawResponse, Request
from perdure._runtime.http_stream import Body, WholeBody, open_response, open_response_async, requested_mode

# As in httpcore. httpx decompresses a whole chunk at once.
_MAX_CHUNK_BYTES = 64 << 10
_ERRORS = {
    "invalid": "LocalProtocolError",
    "denied": "ConnectError",
    "connect": "ConnectError",
    "tls": "ConnectError",
    "timeout": "ReadTimeout",
    "lost": "RemoteProtocolError",
    "too-large": "ReadError",
}
#: The name of the httpx exception, by error kind and cause.
_SPECIFIC_ERRORS: dict[tuple[str, str | None], str] = {
    ("connect", "timeout"): "ConnectTimeout",
    ("timeout", "write-timeout"): "WriteTimeout",
    ("lost", "reset"): "ReadError",
}


def _merge_lengths(headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Keep one of several equal Content-Length values, as httpx's parser does."""
    indexes = [index for index, (name, _) in enumerate(headers) if name.lower() == "content-length"]
    return [
        (name, value.partition(",")[0] if index in indexes else value)
        for index, (name, value) in enumerate(headers)
        if index not in indexes[1:]
    ]


def patch_httpx(httpx: Any) -> None:
    """Patch the `httpx` package."""

    def configure_transport(transport: Any, verify: Any = True, cert: object = None, **options: Any) -> None:
        if cert:
            raise ValueError(NO_CERTIFICATE)
        if options.get("proxy") or options.get("uds"):
            raise ValueError(NO_PROXY)
        if verify is True and options.get("trust_env", True):
            verify = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
        if verify is None or isinstance(verify, bool | str | os.PathLike):
            transport._authorities = None if isinstance(verify, bool) else read_authorities(verify)
        else:
            transport._authorities = verify._get_authorities()

    def convert_error(error: Error) -> Any:
        return getattr(httpx, _SPECIFIC_ERRORS.get((error.kind, error._cause)) or _ERRORS[error.kind])(str(error))

    class ResponseStream(httpx.SyncByteStream, httpx.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, body: Body) -> None:
            self._body = body

        def _split_chunk(self, chunk: bytes) -> list[bytes]:
            if isinstance(self._body, WholeBody):
                return [chunk]
            return [chunk[start : start + _MAX_CHUNK_BYTES] for start in range(0, len(chunk), _MAX_CHUNK_BYTES)]

        def __iter__(self) -> Iterator[bytes]:
            try:
                while chunk := self._body.read_chunk():
                    yield from self._split_chunk(chunk)
            except Error as error:
                raise convert_error(error) from error

        async def __aiter__(self) -> AsyncIterator[bytes]:
            try:
                while chunk := await self._body.read_chunk_async():
                    for part in self._split_chunk(chunk):
                        yield part
            except Error as error:
                raise convert_error(error) from error

        def close(self) -> None:
            self._body.close()

        async def aclose(self) -> None:
            self._body.close()

    def convert_request(transport: Any, request: Any, body: bytes) -> Request:
        if request.url.scheme not in ("http", "https"):
            raise httpx.UnsupportedProtocol("the URL must begin with http:// or https://")
        url = f"{request.url.scheme}://{(request.url.netloc + request.url.raw_path).decode('ascii')}"
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in request.headers.raw]
        timeouts = request.extensions.get("timeout", {})
        options = LibraryOptions(timeouts.get("connect"), transport._authorities, will_decompress=True)
        return Request(request.method, url, headers, body, timeouts.get("read"), options)

    def convert_response(response: RawResponse, body: Body) -> Any:
        headers = [
            (name.encode("latin-1"), value.encode("latin-1")) for name, value in _merge_lengths(response.headers)
        ]
        extensions = {"http_version": b"HTTP/1.%d" % response.minor_version}
        if response.reason is not None:
            extensions["reason_phrase"] = response.reason.encode("latin-1")
        return httpx.Response(response.status, headers=headers, stream=ResponseStream(body), extensions=extensions)

    def handle_request(transport: Any, request: Any) -> Any:
        try:
            converted = convert_request(transport, request, b"".join(request.stream))
            return convert_response(*open_response(converted, requested_mode.get() or "adaptive"))
        except Error as error:
            raise convert_error(error) from error

    async def handle_async_request(transport: Any, request: Any) -> Any:
        body = b"".join([chunk async for chunk in request.stream])
        try:
            converted = convert_request(transport, request, body)
            return convert_response(*await open_response_async(converted, requested_mode.get() or "adaptive"))
        except Error as error:
            raise convert_error(error) from error

    send, send_async = httpx.Client.send, httpx.AsyncClient.send

    @functools.wraps(send)
    def send_with_mode(*args: Any, **options: Any) -> Any:
        with requested_mode.set("streamed" if options.get("stream") else "whole"):
            return send(*args, **options)

    @functools.wraps(send_async)
    async def send_async_with_mode(*args: Any, **options: Any) -> Any:
        with requested_mode.set("streamed" if options.get("stream") else "whole"):
            return await send_async(*args, **options)

    httpx.Client.send, httpx.AsyncClient.send = send_with_mode, send_async_with_mode
    httpx.HTTPTransport.__init__ = httpx.AsyncHTTPTransport.__init__ = configure_transport
    httpx.HTTPTransport.handle_request = handle_request
    httpx.AsyncHTTPTransport.handle_async_request = handle_async_request
    # These methods manage the connection pool. The inherited ones are no-ops.
    for name in ("__enter__", "__exit__", "close"):
        delattr(httpx.HTTPTransport, name)
    for name in ("__aenter__", "__aexit__", "aclose"):
        delattr(httpx.AsyncHTTPTransport, name)
