"""HTTP/1.1 connections for an ASGI application, parsed by httptools.

uvicorn's httptools protocol has no limit on the size of a request head and no timeout for slow clients, and it drops
the body of a request that offers an upgrade. Those checks need the parser's events, which uvicorn does not expose.
"""

import asyncio
import functools
import logging
import time
from collections import deque
from http import HTTPStatus
from typing import cast
from urllib.parse import unquote
from wsgiref.handlers import format_date_time

import httptools

from .asgi import AsgiApplication, Message, Scope

MAX_HEAD_BYTES = 64 << 10
#: The minimum transfer rate of a request that has already taken `client_seconds`.
MIN_BYTES_PER_SECOND = 8 << 10
#: Timeouts count checks, not elapsed time, so that a stall of the server's own event loop does not time clients out.
CHECKS_PER_TIMEOUT = 10
#: Reading pauses while the application has more than this to receive.
_MAX_UNREAD_BODY_BYTES = 64 << 10
# Longer than the idle timeouts of clients and proxies, so that they close first and lose no request.
_KEEP_ALIVE_SECONDS = 120
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_log = logging.getLogger("perdure")


@functools.lru_cache(1)
def _format_date_header(timestamp: int) -> bytes:
    return f"date: {format_date_time(timestamp)}\r\n".encode()


class ServerState:
    """What the connections of one server share."""

    def __init__(self, application: AsgiApplication) -> None:
        self.application = application
        self.connections: set[HttpProtocol] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        self.is_shutting_down = False
        #: Set once the server is shutting down and has no connection or request left.
        self.drained = asyncio.Event()

    def update_drained(self) -> None:
        if self.is_shutting_down and not (self.connections or self.tasks):
            self.drained.set()


class _Exchange:
    """One request and its response. `receive` and `send` are the ASGI callables."""

    is_request_complete = is_response_started = is_response_complete = False
    unread_bytes = 0
    _is_body_delivered = _is_chunked = False
    _unsent_head = b""
    _changed: asyncio.Event | None = None

    def __init__(self, connection: HttpProtocol, scope: Scope, keep_alive: bool, expects_continue: bool) -> None:
        self.scope = scope
        self.keep_alive = keep_alive
        self.unread_chunks: list[bytes] = []
        self._connection = connection
        self._expects_continue = expects_continue

    def notify_receiver(self) -> None:
        if self._changed:
            self._changed.set()

    async def receive(self) -> Message:
        connection = self._connection
        if self._expects_continue and not self.is_response_started:
            self._expects_continue = False
            connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not (connection.is_lost or self.is_response_complete):
            if self.unread_chunks or (self.is_request_complete and not self._is_body_delivered):
                body, self.unread_chunks, self.unread_bytes = b"".join(self.unread_chunks), [], 0
                self._is_body_delivered = self.is_request_complete
                connection.update_reading()
                return {"type": "http.request", "body": body, "more_body": not self.is_request_complete}
            self._changed = self._changed or asyncio.Event()
            self._changed.clear()
            await self._changed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        connection = self._connection
        expected_type = "http.response.body" if self.is_response_started else "http.response.start"
        if message["type"] != expected_type or self.is_response_complete:
            raise RuntimeError(f"unexpected ASGI message {message['type']!r}")
        if not self.is_response_started:
            # The head is written with the first part of the body, which saves a system call and a packet.
            self._unsent_head = self._encode_head(message)
            self.is_response_started = True
            return
        if connection.writable is not None:
            await connection.writable.wait()
        body, more_body = message.get("body", b""), message.get("more_body", False)
        if self.scope["method"] == "HEAD":
            body = b""
        elif self._is_chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + (b"" if more_body else b"0\r\n\r\n")
        connection.write(self._unsent_head + body)
        self._unsent_head = b""
        if not more_body:
            self.is_response_complete = True
            self.unread_chunks, self.unread_bytes = [], 0
            self.notify_receiver()
            connection.finish_exchange(self)

    def _encode_head(self, message: Message) -> bytes:
        status = message["status"]
        lines = [_STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status, _format_date_header(int(time.time()))]
        has_length = status in (204, 304)
        for name, value in message.get("headers", ()):
            lines.append(b"%b: %b\r\n" % (name, value))
            has_length = has_length or name == b"content-length"
        # An HTTP/1.0 connection is never kept alive, so closing it ends the body.
        if not has_length and self.scope["http_version"] != "1.0":
            self._is_chunked = True
            lines.append(b"transfer-encoding: chunked\r\n")
        lines.append(b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n")
        head = b"".join(lines)
        if not head.count(b"\n") == head.count(b"\r") == len(lines) + (not self.keep_alive):
            raise RuntimeError("a response header contains a line break")
        return head


class HttpProtocol(asyncio.Protocol):
    """One client connection. The `on_*` methods are the callbacks of httptools."""

    _transport: asyncio.Transport
    is_lost = False
    #: None unless the transport's write buffer is full.
    writable: asyncio.Event | None = None
    _is_reading_paused = False
    # True while a request is incomplete, and on a new connection.
    _is_receiving = True
    _request_bytes = _checked_request_bytes = _checked_unsent_bytes = _receiving_checks = _stalled_checks = 0
    # Received since the last body chunk or the end of the last request. The parser buffers all of it.
    _head_bytes = 0
    _idle_since = 0.0

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._loop = asyncio.get_running_loop()
        self._parser = self._create_parser()
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        #: The exchanges without a complete response. The first one is running, and the others are pipelined.
        self._exchanges: deque[_Exchange] = deque()
        #: The exchange whose body the parser is reading.
        self._incoming: _Exchange | None = None

    def _create_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # A request with `Connection: close` gets its response even if more data follows it.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    # Transport events

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._client, self._server = (
            address[:2] if (address := transport.get_extra_info(name)) else None for name in ("peername", "sockname")
        )
        self._state.connections.add(self)
        if self._state.is_shutting_down:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self.resume_writing()
        for exchange in self._exchanges:
            exchange.notify_receiver()
        # Breaks the reference cycles, so that buffers are freed without the garbage collector.
        self._exchanges.clear()
        self._incoming = None
        del self._parser
        self._state.connections.discard(self)
        self._state.update_drained()

    def pause_writing(self) -> None:
        self.writable = self.writable or asyncio.Event()

    def resume_writing(self) -> None:
        if self.writable:
            self.writable.set()
            self.writable = None

    def data_received(self, data: bytes) -> None:
        # Parses in slices, so that the limit on a head does not depend on how it is split into packets.
        for start in range(0, len(data), MAX_HEAD_BYTES):
            chunk = data[start : start + MAX_HEAD_BYTES]
            self._is_receiving = True
            self._request_bytes += len(chunk)
            self._head_bytes += len(chunk)
            self._feed_parser(chunk)
            if self._head_bytes >= MAX_HEAD_BYTES:
                self._reject_request(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "too-large")
            if self._transport.is_closing():
                return
        self.update_reading()

    def _feed_parser(self, data: bytes) -> None:
        """Feeds `data` to the parser, ignoring any offer to upgrade the protocol, as RFC 9110 section 7.8 allows.

        The parser treats everything after the head of such a request as another protocol, the body included.
        So the request is parsed again without its Upgrade header.
        """
        while data and not self._transport.is_closing():
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self._reject_request(HTTPStatus.BAD_REQUEST, "invalid-request")
            except httptools.HttpParserUpgrade as upgrade:
                method, version = self._parser.get_method(), self._parser.get_http_version().encode()
                if method == b"CONNECT":
                    self._reject_request(HTTPStatus.BAD_REQUEST, "invalid-request")
                fields = b"".join(b"%b: %b\r\n" % field for field in self._headers if field[0] != b"upgrade")
                data = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version, fields) + data[upgrade.args[0] :]
                self._parser = self._create_parser()

    # Parser events

    def on_message_begin(self) -> None:
        self._url, self._headers = b"", []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        # The parser keeps trailing whitespace, which is not part of the value (RFC 9110 section 5.5).
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        # Trailers go to the new list, where the application does not see them.
        headers, self._headers = self._headers, []
        version, url = parser.get_http_version(), httptools.parse_url(self._url)
        host_count, expects_continue = 0, False
        for name, value in headers:
            if name == b"host":
                host_count += 1
            elif name == b"expect" and value.lower() == b"100-continue":
                expects_continue = True
        if host_count > 1 or (not host_count and version == "1.1"):
            raise httptools.HttpParserError("a request needs exactly one Host header (RFC 9112 section 3.2)")
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": version,
            "method": parser.get_method().decode("ascii"),
            "scheme": "http",
            "path": unquote(url.path.decode("ascii")),
            "raw_path": url.path,
            "query_string": url.query or b"",
            "root_path": "",
            "headers": headers,
            "client": self._client,
            "server": self._server,
        }
        self._incoming = _Exchange(self, scope, version != "1.0" and parser.should_keep_alive(), expects_continue)
        self._exchanges.append(self._incoming)
        if len(self._exchanges) == 1:
            self._start_exchange(self._incoming)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if (exchange := self._incoming) and not exchange.is_response_complete:
            exchange.unread_chunks.append(body)
            exchange.unread_bytes += len(body)
            exchange.notify_receiver()

    def on_message_complete(self) -> None:
        # There is no exchange for a request that will be parsed again.
        if exchange := self._incoming:
            self._incoming, self._is_receiving = None, False
            self._head_bytes = self._request_bytes = self._checked_request_bytes = 0
            self._receiving_checks = self._stalled_checks = 0
            exchange.is_request_complete = True
            exchange.notify_receiver()

    # Exchanges

    def _start_exchange(self, exchange: _Exchange) -> None:
        task = self._loop.create_task(self._run_application(exchange))
        self._state.tasks.add(task)

    async def _run_application(self, exchange: _Exchange) -> None:
        try:
            await self._state.application(exchange.scope, exchange.receive, exchange.send)
        except Exception:
            _log.exception("unhandled exception in the ASGI application")
        finally:
            if not exchange.is_response_complete:
                self._reject_request(HTTPStatus.INTERNAL_SERVER_ERROR, "error")
            self._state.tasks.discard(asyncio.current_task(self._loop))
            self._state.update_drained()

    def finish_exchange(self, exchange: _Exchange) -> None:
        """Closes the connection or starts the next pipelined request, after the response of `exchange`."""
        if not exchange.keep_alive:
            self._transport.close()
        if self._transport.is_closing():
            return
        self._exchanges.popleft()
        self._idle_since = time.monotonic()
        if self._exchanges:
            self._start_exchange(self._exchanges[0])
        self.update_reading()

    def update_reading(self) -> None:
        """Pauses reading while a request is pipelined or too much of a body is unread, and otherwise resumes it."""
        exchanges = self._exchanges
        should_pause = bool(exchanges) and (len(exchanges) > 1 or exchanges[0].unread_bytes > _MAX_UNREAD_BODY_BYTES)
        if should_pause != self._is_reading_paused and not self._transport.is_closing():
            self._is_reading_paused = should_pause
            (self._transport.pause_reading if should_pause else self._transport.resume_reading)()

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _reject_request(self, status: HTTPStatus, code: str) -> None:
        """Closes the connection, after an error response unless another response has started."""
        if not (self._exchanges and self._exchanges[0].is_response_started):
            body = f'{{"error":{{"code":"{code}","message":"{status.phrase}"}}}}'.encode()
            self.write(
                b"%b%bcontent-type: application/json\r\nx-content-type-options: nosniff\r\n"
                b"content-length: %d\r\nconnection: close\r\n\r\n%b"
                % (_STATUS_LINES[status], _format_date_header(int(time.time())), len(body), body)
            )
        self._transport.close()

    # Timeouts and shutdown

    def enforce_timeouts(self, client_seconds: float) -> int:
        """Closes the connection if its client is too slow or idle. Returns the size of the write buffer.

        Must be called `CHECKS_PER_TIMEOUT` times in every `client_seconds`.
        """
        unsent_bytes = self._transport.get_write_buffer_size()
        is_responding = bool(self._exchanges) and self._exchanges[-1].is_request_complete
        is_receiving = self._is_receiving and not (is_responding or self._is_reading_paused)
        progressed = self._request_bytes != self._checked_request_bytes or unsent_bytes != self._checked_unsent_bytes
        self._checked_request_bytes, self._checked_unsent_bytes = self._request_bytes, unsent_bytes
        self._stalled_checks = self._stalled_checks + 1 if (unsent_bytes or is_receiving) and not progressed else 0
        self._receiving_checks += is_receiving
        overdue_seconds = (self._receiving_checks - CHECKS_PER_TIMEOUT) * client_seconds / CHECKS_PER_TIMEOUT
        if self._stalled_checks > CHECKS_PER_TIMEOUT or overdue_seconds * MIN_BYTES_PER_SECOND > self._request_bytes:
            if self._request_bytes and not unsent_bytes:
                self._reject_request(HTTPStatus.REQUEST_TIMEOUT, "too-slow")
            self.abort()
        elif not (self._is_receiving or self._exchanges) and time.monotonic() > self._idle_since + _KEEP_ALIVE_SECONDS:
            self._transport.close()
        return unsent_bytes

    def begin_shutdown(self) -> None:
        """Closes the connection after the responses to the requests that it has received."""
        if self._exchanges:
            self._exchanges[-1].keep_alive = False
        else:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()
