"""Makes one attempt of a request, on a pooled connection. All agents share the pool, so it keeps no cookies."""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from ..settings import format_setting_name
from ..time_slices import import_on_thread
from . import codings, redaction, vault
from .connection import BodyReader, Connection, Exchange, check_body_size
from .dialer import Dialer
from .guard import Guard
from .messages import FRAMING_HEADERS, BodyMode, HttpError, Request, Response
from .response_stream import ResponseStream, should_stream
from .secrets import Secrets, SecretSource
from .slots import Slots
from .target import Target

if TYPE_CHECKING:
    from .handshake import WebSocketClient
    from .sockets import Socket

# Common servers close an idle connection after 5 s, and a write that meets the close has an unknown outcome.
_IDLE_SECONDS = 4
# A larger body is decompressed on a thread, since it may expand a thousandfold.
_MAX_INLINE_DECODE_BYTES = 16 << 10
_METHODS_WITHOUT_BODY = ("GET", "HEAD", "OPTIONS", "TRACE")
#: Whether it is encrypted, the host, the port, and the authorities that it was verified against.
type _PoolKey = tuple[bool, str, int, str | None]
type _Headers = list[tuple[str, bytes]]


class Pool:
    def __init__(self, guard: Guard, max_body_bytes: int, max_connections: int) -> None:
        self._guard = guard
        self._max_body_bytes = max_body_bytes
        self._dialer = Dialer(guard)
        self._max_connections = max_connections
        self._slots = Slots(max_connections)
        self._peer_slots = weakref.WeakValueDictionary[tuple[str, int], Slots]()
        #: Each with the timer that closes it, the most recently used last.
        self._idle: dict[_PoolKey, dict[Connection, asyncio.TimerHandle]] = {}
        self._websockets: WebSocketClient | None = None

    async def close(self) -> None:
        for key, connections in list(self._idle.items()):
            for connection in list(connections):
                self._close_idle(key, connection)
        if self._websockets:
            await self._websockets.close()

    async def _fill_secrets(
        self, request: Request, target: Target, source: SecretSource
    ) -> tuple[Target, _Headers, bytes, Secrets]:
        """Returns the target, headers and body to send, and the secrets of the request's destination host."""
        private = target.is_secure or self._guard.allowed.has(target.host, target.port)
        sealed = await source.fetch_sealed()
        await vault.derive_keys(sealed, target.host, target.port)
        secrets = Secrets(source, sealed, request.secret_tags, target.host, target.port, private=private)
        target = target._replace(path=secrets.fill_path(request.url, target.path))
        body = secrets.restore_redacted_values(request.body)
        headers = secrets.fill_headers(request)
        if target.authorization and not any(name.lower() == "authorization" for name, _ in headers):
            headers.append(("Authorization", target.authorization.encode()))
        return target, headers, body, secrets

    async def connect(
        self, request: Request, target: Target, protocols: Sequence[str], source: SecretSource
    ) -> Socket | Response:
        """An open WebSocket, or the response with which the server declined. It does not count against the pool."""
        await import_on_thread(f"{__package__}.handshake")
        if self._websockets is None:
            from .handshake import WebSocketClient

            self._websockets = WebSocketClient(self._dialer, self._max_body_bytes)
        target, headers, _, secrets = await self._fill_secrets(request, target, source)
        headers = [header for header in headers if header[0].lower() not in FRAMING_HEADERS]
        return await self._websockets.open_socket(request, target, headers, protocols, secrets)

    async def send(
        self,
        request: Request,
        target: Target,
        source: SecretSource,
        before_write: Callable[[], Awaitable[None]] | None,
        mode: BodyMode = "whole",
        agent_id: str = "",
    ) -> Response | ResponseStream:
        """`before_write` is awaited once there is a connection, before any byte of the request leaves.

        The caller must close a ResponseStream. It does not count against the pool, since it may stay open for hours.
        """
        target, headers, body, secrets = await self._fill_secrets(request, target, source)
        exchange = Exchange(request.method, target.path, _complete_headers(request, target, headers, len(body)), body)
        key = target.is_secure, target.host, target.port, request.authorities
        # Half of the pool, so that one slow peer cannot block requests to others.
        peer_slots = self._peer_slots.setdefault(key[1:3], Slots((self._max_connections + 1) // 2))
        has_slot = False
        connection, read_timeout, max_body_bytes = None, request.read_timeout_seconds, self._max_body_bytes
        try:
            async with (
                asyncio.timeout(request.timeout_seconds),
                peer_slots.hold_slot(agent_id),
                self._slots.hold_slot(agent_id),
            ):
                has_slot = True
                connection = self._take_idle(key) or await self._dialer.open_connection(
                    target, request.authorities, request.connect_timeout_seconds, can_forward=True
                )
                try:
                    if before_write:
                        await before_write()
                    reader = await connection.start_exchange(exchange, read_timeout, max_body_bytes)
                    if mode == "streamed" or (
                        mode == "adaptive" and await should_stream(reader, request, secrets, max_body_bytes)
                    ):
                        return ResponseStream(reader, request, secrets, functools.partial(self._release, key))
                    response = await reader.read_whole(read_timeout, max_body_bytes)
                except BaseException:
                    connection.abort()
                    raise
                self._release(key, reader)
        except TimeoutError:
            if not has_slot:
                setting = format_setting_name("max_connections")
                message = (
                    f"the connection pool, or this agent's share of it, was full for {request.timeout_seconds:g} s"
                )
                raise HttpError("connect", f"{message} ({setting})", "timeout") from None
            kind, missing = ("timeout", "answer") if connection else ("connect", "connection")
            raise HttpError(kind, f"no {missing} within {request.timeout_seconds:g} s", "timeout") from None
        except HttpError as error:
            partial, error.partial_response = error.partial_response, None
            if partial and request.content_mode != "decoded":
                error.partial_response = await self._prepare_response(request, partial, secrets)
            raise
        return await self._prepare_response(request, response, secrets)

    def _take_idle(self, key: _PoolKey) -> Connection | None:
        while connections := self._idle.get(key):
            connection = next(reversed(connections))
            self._remove_idle(key, connection)
            if connection.is_idle:
                connection.is_idle = False
                return connection
        return None

    def _release(self, key: _PoolKey, reader: BodyReader) -> None:
        connection = reader.connection
        if reader.is_connection_reusable:
            connection.is_idle, connection.max_buffer_bytes = True, None
            timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close_idle, key, connection)
            self._idle.setdefault(key, {})[connection] = timer
        else:
            connection.abort()

    def _remove_idle(self, key: _PoolKey, connection: Connection) -> None:
        self._idle[key].pop(connection).cancel()
        if not self._idle[key]:
            del self._idle[key]

    def _close_idle(self, key: _PoolKey, connection: Connection) -> None:
        self._remove_idle(key, connection)
        connection.abort()

    async def _prepare_response(self, request: Request, response: Response, secrets: Secrets) -> Response:
        """Returns `response` as the guest gets it: without the values of secrets, and decoded if it must be."""
        if (decoded_body := await self._decode_body(request, response, secrets)) is not None:
            response = _update_length(response.omit_headers("content-encoding")._replace(body=decoded_body))
        if secrets.values:
            size, response = len(response.body), redaction.rewrite_response(response, secrets.redact_secrets)
            if len(response.body) != size:
                response = _update_length(response)
        if request.content_mode == "decoded":
            return Response(*response.omit_headers("transfer-encoding")[:3])
        return response

    async def _decode_body(self, request: Request, response: Response, secrets: Secrets) -> bytes | None:
        """The decompressed body, if the guest asked for that or a credential must be removed from it."""
        if not (response.body and (names := codings.list_codings(response))):
            return None
        # A range of compressed bytes is not a compressed stream.
        must_decode = request.content_mode == "decoded" and response.status != 206
        credentials = [*secrets.list_encoded_values(), *redaction.list_credentials(request)]
        if not (must_decode or credentials or request.content_mode == "raw-for-decoding"):
            return None
        arguments = names, response.body, self._max_body_bytes
        if len(response.body) > _MAX_INLINE_DECODE_BYTES:
            data, is_complete = await asyncio.to_thread(codings.decode_content, *arguments)
        else:
            data, is_complete = codings.decode_content(*arguments)
        if must_decode or any(credential in data for credential in credentials):
            check_body_size(len(data), self._max_body_bytes)
            if must_decode and not is_complete:
                raise HttpError("lost", f"the response's body is not valid {', '.join(names)}", "malformed")
            return data
        if request.content_mode == "raw-for-decoding":
            check_body_size(len(data), self._max_body_bytes)
        return None


def _update_length(response: Response) -> Response:
    length = str(len(response.body))
    headers = [(name, length if name.lower() == "content-length" else value) for name, value in response.headers]
    return response._replace(headers=headers)


def _complete_headers(request: Request, target: Target, headers: _Headers, body_size: int) -> _Headers:
    """Frames the body with Content-Length. A guest that leaves decoding to the host also gets default headers."""
    names = {name.lower() for name, _ in headers}
    defaults = {"Host": target.authority}
    has_length = bool(body_size) or not names.isdisjoint(("content-length", "transfer-encoding"))
    if request.content_mode == "decoded":
        # Lengths and ranges refer to the encoded bytes.
        needs_identity = request.method == "HEAD" or "range" in names
        encodings = "identity" if needs_identity else "gzip, deflate"
        defaults |= {"User-Agent": "perdure", "Accept": "*/*", "Accept-Encoding": encodings}
        has_length = has_length or request.method not in _METHODS_WITHOUT_BODY
    completed = [(name, value.encode()) for name, value in defaults.items() if name.lower() not in names]
    for name, value in headers:
        if name.lower() not in ("content-length", "transfer-encoding"):
            completed.append((name, value.strip(b" \t")))
        elif has_length:
            completed.append((name if name.lower() == "content-length" else "Content-Length", b"%d" % body_size))
            has_length = False
    return [*completed, ("Content-Length", b"%d" % body_size)] if has_length else completed
