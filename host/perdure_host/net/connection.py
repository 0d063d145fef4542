"""One connection, and an HTTP/1.1 exchange on it. Header bytes pass unchanged in both directions.

h11 validates the request and frames the response's body. It gets only the framing headers of a response, since it
rejects or merges others that `http.client` accepts.
"""

import asyncio
import itertools
import re
import ssl
from collections.abc import Callable, Sequence
from typing import Any, cast

import aiohappyeyeballs
import h11

from ..settings import format_limit_error
from .messages import HttpError, Response

_MAX_HEAD_BYTES = 1 << 20
_WRITE_CHUNK_BYTES = 256 << 10
# The event loop would otherwise read up to 8 MiB from one socket in an iteration.
_MAX_UNPARSED_BYTES = 512 << 10
# A larger body is joined on a thread, where `bytes.join` releases the GIL.
_MAX_INLINE_JOIN_BYTES = 1 << 20
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_STATUS_LINE = re.compile(r"HTTP/1\.(\d) +([1-9]\d\d)(?:[ \t]+(.*))?", re.ASCII)
_LINE_FOLD = re.compile(r"\r?\n[ \t]+")
_REJECTION = re.compile(rb"(?:HTTP/1\.\d 1.{0,256}?\n\r?\n)?HTTP/1\.\d [3-5]", re.DOTALL)
_MALFORMED = "the response is malformed"
_HAPPY_EYEBALLS_SECONDS = 0.25
#: As `getaddrinfo` returns it.
type AddressInfo = tuple[Any, Any, int, str, Any]


class Exchange:
    """A request that is valid and serialised. `headers` must have the Host and the Content-Length of `body`."""

    def __init__(self, method: str, path: str, headers: Sequence[tuple[str, bytes]], body: bytes) -> None:
        self.method, self.body = method, body
        self.parser = h11.Connection(h11.CLIENT)
        try:
            fields = [(name.encode("ascii"), value) for name, value in headers]
            self.head = self.parser.send(h11.Request(method=method, target=path, headers=fields))
            if body:
                self.parser.send_with_data_passthrough(h11.Data(body))
            self.parser.send(h11.EndOfMessage())
        except h11.LocalProtocolError, ValueError:
            # The library's own message quotes the header.
            raise HttpError("invalid", "the method, the URL or a header is malformed") from None


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.is_closed = False
        #: True between exchanges, while the connection can take another.
        self.is_idle = False
        #: For a connection to a forwarding proxy: what goes before the path, and the header line that it requires.
        self.proxy_prefix = self.proxy_header = b""
        #: While a body is read: the size of the buffer at which the socket is no longer read.
        self.max_buffer_bytes: int | None = None
        #: Called after data has arrived or the connection is lost.
        self.on_input: Callable[[], None] | None = None
        self._was_reset = self._is_write_paused = self._is_read_paused = False
        self._buffer = bytearray()
        self._changed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.is_idle:
            # Unsolicited bytes must not become the response to the next request.
            self.abort()
        self._buffer += data
        if self.max_buffer_bytes and len(self._buffer) >= self.max_buffer_bytes and not self._is_read_paused:
            self._is_read_paused = True
            self.transport.pause_reading()
        self._report_input()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._was_reset = self._was_reset or (error is not None and not self.is_closed)
        self.is_closed, self.is_idle = True, False
        self._report_input()

    def _report_input(self) -> None:
        self._changed.set()
        if self.on_input:
            self.on_input()

    def pause_writing(self) -> None:
        self._is_write_paused = True

    def resume_writing(self) -> None:
        self._is_write_paused = False
        self._changed.set()

    def abort(self) -> None:
        self.is_closed, self.is_idle = True, False
        self.transport.abort()

    async def start_exchange(self, exchange: Exchange, timeout: float | None, max_body_bytes: int) -> BodyReader:
        """Sends the request and reads the response's head. `timeout` bounds each wait for the peer."""
        self.is_idle = False
        is_uploaded = await self._write_request(exchange, timeout, max_body_bytes)
        return BodyReader(self, exchange, await self.read_head(timeout), is_uploaded)

    async def _write_request(self, exchange: Exchange, timeout: float | None, max_body_bytes: int) -> bool:
        """Returns False if the peer rejected the request or closed the connection before all of it was written."""
        head, body = exchange.head, memoryview(exchange.body)
        if self.proxy_prefix:
            head = head.replace(b" ", b" " + self.proxy_prefix, 1)[:-2] + self.proxy_header + b"\r\n"
        for offset in range(0, len(body) or 1, _WRITE_CHUNK_BYTES):
            if self.is_closed or self.transport.is_closing():
                return False
            chunk = body[offset : offset + _WRITE_CHUNK_BYTES]
            self.transport.write(chunk if offset else head + chunk)
            while self._is_write_paused and not self.is_closed:
                if _REJECTION.match(self._buffer) or len(self._buffer) > max_body_bytes + _MAX_HEAD_BYTES:
                    return False
                if not await self._wait_for_change(timeout):
                    raise HttpError("timeout", f"the peer read nothing for {timeout:g} s", "write-timeout")
        return True

    async def read_head(self, timeout: float | None) -> Response:
        """Reads the status line and headers of the final response, skipping informational ones."""
        while True:
            while not (end := _END_OF_HEAD.search(self._buffer)):
                if len(self._buffer) > _MAX_HEAD_BYTES or not b"HTTP/".startswith(self._buffer.lstrip()[:5]):
                    raise HttpError("lost", _MALFORMED, "malformed")
                await self.wait_for_data(timeout)
            head = self._buffer[: end.start()].decode("latin-1")
            del self._buffer[: end.end()]
            response = _parse_head(head)
            if response.status >= 200 or response.status == 101:
                return response

    def take_data(self) -> bytes | None:
        """Returns the buffered bytes, b"" after the peer's orderly close, or None if neither has arrived."""
        if not self._buffer and (self._was_reset or not self.is_closed):
            return None
        data = bytes(self._buffer)
        self._buffer.clear()
        if self._is_read_paused and not self.is_closed:
            self._is_read_paused = False
            self.transport.resume_reading()
        return data

    @property
    def buffered_size(self) -> int:
        return len(self._buffer)

    async def wait_for_data(self, timeout: float | None) -> None:
        if self._was_reset:
            raise HttpError("lost", "the connection was reset", "reset")
        if self.is_closed:
            raise HttpError("lost", "the peer closed the connection without a response", "closed")
        if not await self._wait_for_change(timeout):
            raise HttpError("timeout", f"no answer within {timeout:g} s", "timeout")

    async def _wait_for_change(self, timeout: float | None) -> bool:
        self._changed.clear()
        try:
            async with asyncio.timeout(timeout):
                return await self._changed.wait()
        except TimeoutError:
            return self._changed.is_set()


async def connect_addresses(addresses: Sequence[AddressInfo], context: ssl.SSLContext | None, host: str) -> Connection:
    connected = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_HAPPY_EYEBALLS_SECONDS)
    _, connection = await asyncio.get_running_loop().create_connection(
        Connection, sock=connected, ssl=context, server_hostname=host.rstrip(".") if context else None
    )
    return connection


class BodyReader:
    """Reads the body of the response `head` from its connection, whole or as it arrives."""

    def __init__(self, connection: Connection, exchange: Exchange, head: Response, is_uploaded: bool) -> None:
        self.connection, self.head = connection, head
        self._parser, self._is_uploaded = exchange.parser, is_uploaded
        self._has_body = exchange.method != "HEAD" and head.status not in (204, 304)
        self._chunks: list[bytes] = []
        self._error: HttpError | None = None
        #: The size of the parsed bytes that have not been taken.
        self.size = 0
        #: The value of Content-Length, if that frames the body.
        self.declared_size: int | None = None
        #: Whether the end of the body has been parsed.
        self.is_complete = head.status == 101
        self._parser.receive_data(_build_framing_head(head))
        self.parse_available()

    @property
    def is_connection_reusable(self) -> bool:
        parser, connection = self._parser, self.connection
        is_done = self._is_uploaded and parser.our_state is parser.their_state is h11.DONE
        return is_done and not (connection.is_closed or connection.buffered_size or parser.trailing_data[0])

    def parse_available(self) -> None:
        parser = self._parser
        try:
            while not (self.is_complete or self._error):
                event = parser.next_event()
                if isinstance(event, h11.Data):
                    self._chunks.append(bytes(event.data))
                    self.size += len(event.data)
                elif isinstance(event, h11.EndOfMessage) or event is h11.PAUSED:
                    self.is_complete = True
                elif isinstance(event, h11.Response):
                    if self._has_body and (length := dict(event.headers).get(b"content-length")):
                        self.declared_size = int(length)
                elif (data := self.connection.take_data()) is None:
                    return
                else:
                    # Empty data tells h11 that the connection is closed, which ends a body of unstated length.
                    parser.receive_data(data)
        except h11.RemoteProtocolError:
            if parser.trailing_data[1]:
                self._error = HttpError("lost", "the peer closed the connection within the body", "closed")
            else:
                self._error = HttpError("lost", _MALFORMED, "malformed")

    def take_available(self, max_bytes: int | None = None) -> bytes:
        """Returns the bytes of the body that have arrived since the previous call, up to about `max_bytes`."""
        if max_bytes is None or self.size <= max_bytes:
            self.parse_available()
        if max_bytes is not None and self.size > max_bytes:
            sizes = itertools.accumulate(map(len, self._chunks))
            count = next(count for count, size in enumerate(sizes, 1) if size >= max_bytes)
            data, self._chunks = b"".join(self._chunks[:count]), self._chunks[count:]
            self.size -= len(data)
            return data
        data = b"".join(self._chunks)
        self._chunks, self.size = [], 0
        return data

    async def wait_for_data(self, timeout: float | None) -> None:
        """Waits until the peer sends more, and parses it. Raises HttpError if the body cannot continue."""
        if self._error:
            raise self._error
        if not self.connection.buffered_size:
            try:
                await self.connection.wait_for_data(timeout)
            except HttpError as error:
                self._error = error
                raise
        self.parse_available()

    async def read_whole(self, timeout: float | None, max_body_bytes: int) -> Response:
        """Returns the response with its body. If that fails, the HttpError has what arrived as `partial_response`."""
        self.connection.max_buffer_bytes = _MAX_UNPARSED_BYTES
        try:
            check_body_size(self.declared_size or self.size, max_body_bytes)
            while not self.is_complete:
                await self.wait_for_data(timeout)
                check_body_size(self.size, max_body_bytes)
        except HttpError as error:
            if error.cause in ("timeout", "closed", "reset"):
                error.partial_response = self.head._replace(body=self.take_available())
            raise
        if self.size > _MAX_INLINE_JOIN_BYTES:
            self._chunks = [await asyncio.to_thread(b"".join, self._chunks)]
        return self.head._replace(body=self.take_available())


def check_body_size(size: int, max_body_bytes: int) -> None:
    if size > max_body_bytes:
        raise HttpError(
            "too-large", format_limit_error("the response's body", size, "max_payload_bytes", max_body_bytes)
        )


def _parse_head(head: str) -> Response:
    status_line, *lines = _LINE_FOLD.sub(" ", head.lstrip("\r\n")).split("\n")
    if not (found := _STATUS_LINE.fullmatch(status_line.rstrip(" \t\r"))):
        raise HttpError("lost", _MALFORMED, "malformed")
    fields = (line.partition(":") for line in lines)
    headers = [(name, value.strip(" \t\r")) for name, colon, value in fields if name and colon]
    return Response(int(found[2]), headers, b"", found[3] or "", min(int(found[1]), 1))


def _build_framing_head(response: Response) -> bytes:
    is_chunked = response.get_tokens("transfer-encoding")[-1:] == ["chunked"]
    lines = [f"HTTP/1.{response.minor_version} {response.status} "]
    if is_chunked:
        lines.append("Transfer-Encoding: chunked")
    else:
        lines += [f"Content-Length: {length}" for length in response.get_tokens("content-length")]
    if "close" in response.get_tokens("connection"):
        lines.append("Connection: close")
    return "\r\n".join([*lines, "", ""]).encode("latin-1", "replace")
