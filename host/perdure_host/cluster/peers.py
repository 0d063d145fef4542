"""RPC between hosts. One TLS connection multiplexes all requests from one host to another.

The client first sends the listener's token. After that, each message is a length and a MessagePack array.
"""

import asyncio
import contextlib
import hmac
import itertools
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from ..errors import InvalidRequest, Unavailable
from ..net.loopback import is_loopback
from ..storage.postgres.lease import Address
from ..time_slices import resolve_future
from .identity import create_pinned_context, generate_identity

_TOKEN_BYTES = 32
_CONNECT_TIMEOUT_SECONDS = 5
_KEEP_ALIVE_OPTIONS = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}


class RpcRequest(msgspec.Struct, array_like=True):
    #: The id of the target agent, or "" for a request to the host itself.
    agent_id: str
    operation: str
    arguments: bytes
    trace_context: str | None = None


class RpcResponse(msgspec.Struct, array_like=True):
    #: "refused": the request did not run, because this host does not own the agent. "cut off": the agent moved while
    #: the request was running.
    status: Literal["done", "failed", "refused", "cut off"]
    #: For "failed", the error's class names. For "cut off", the agent's id.
    detail: str = ""
    body: bytes = b""


class NotReached(Unavailable):
    """The request was not sent."""


#: Each message starts with the request id. A request of None cancels the request with that id.
_REQUEST_DECODER = msgspec.msgpack.Decoder(tuple[int, RpcRequest | None])
_RESPONSE_DECODER = msgspec.msgpack.Decoder(tuple[int, RpcResponse])


def _write_message(writer: asyncio.StreamWriter, request_id: int, message: RpcRequest | RpcResponse | None) -> None:
    if not writer.is_closing():
        data = msgspec.msgpack.encode((request_id, message))
        writer.write(len(data).to_bytes(8) + data)


async def _read_message[T](reader: asyncio.StreamReader, decoder: msgspec.msgpack.Decoder[T]) -> T:
    return decoder.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(8))))


def _enable_keep_alive(writer: asyncio.StreamWriter) -> None:
    """Enables TCP keep-alive, since a request can be pending for days and a dead connection must be detected."""
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Listener:
    def __init__(self, handle_request: Callable[[RpcRequest], Awaitable[RpcResponse]]) -> None:
        self._handle_request = handle_request
        self._token = os.urandom(_TOKEN_BYTES)
        self._writers: set[asyncio.StreamWriter] = set()
        self._server: asyncio.Server | None = None

    async def open(self, advertise: str, default_host: str) -> Address:
        host, port = _parse_advertise(advertise) if advertise else (default_host, 0)
        context, certificate = generate_identity()
        # An advertised address may belong to a NAT router or a container host, and then cannot be bound.
        bind = host if not advertise or is_loopback(host) else "::" if ":" in host else "0.0.0.0"
        try:
            listener = socket.create_server((bind, port), family=socket.AF_INET6 if ":" in bind else socket.AF_INET)
        except OSError as error:
            raise InvalidRequest(f"cannot listen for other hosts: {error.strerror}; choose with --advertise") from None
        port = listener.getsockname()[1]
        self._server = await asyncio.start_server(
            self._serve_connection, sock=listener, ssl=context, ssl_handshake_timeout=_CONNECT_TIMEOUT_SECONDS
        )
        return Address(host, port, certificate, self._token)

    def close(self) -> None:
        if self._server:
            self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks: dict[int, asyncio.Task[None]] = {}

        async def send_response(request_id: int, request: RpcRequest) -> None:
            try:
                _write_message(writer, request_id, await self._handle_request(request))
            finally:
                del tasks[request_id]

        self._writers.add(writer)
        try:
            _enable_keep_alive(writer)
            token = await asyncio.wait_for(reader.readexactly(_TOKEN_BYTES), _CONNECT_TIMEOUT_SECONDS)
            while hmac.compare_digest(token, self._token):
                request_id, request = await _read_message(reader, _REQUEST_DECODER)
                if request:
                    tasks[request_id] = asyncio.create_task(send_response(request_id, request))
                elif request_id in tasks:
                    tasks[request_id].cancel()
        except OSError, EOFError, asyncio.CancelledError:
            pass
        finally:
            self._writers.remove(writer)
            writer.transport.abort()
            for task in tasks.values():
                task.cancel()


def _parse_advertise(advertise: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{advertise}")
        if parts.hostname and parts.netloc == advertise and "@" not in advertise:
            return parts.hostname, parts.port or 0
    raise InvalidRequest(f"--advertise takes HOST or HOST:PORT, not {advertise!r}")


class Peer:
    """The RPC client for another host, valid for the duration of one of that host's leases."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._display_name = f"the host at {address.host}:{address.port}"
        self.closed = False
        self._request_ids = itertools.count()
        self._pending_responses: dict[int, asyncio.Future[RpcResponse]] = {}
        #: Requests that are queued, in order, until the connection is established.
        self._unsent: dict[int, RpcRequest] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._task: asyncio.Task[None] | None = None

    async def send_request(self, request: RpcRequest) -> RpcResponse:
        """Returns the response. Raises Unavailable if there is none, or NotReached if `request` was not sent."""
        if self.closed:
            raise NotReached(f"{self._display_name} has left the cluster")
        request_id = next(self._request_ids)
        future: asyncio.Future[RpcResponse] = asyncio.get_running_loop().create_future()
        self._pending_responses[request_id] = future
        if self._writer:
            _write_message(self._writer, request_id, request)
        else:
            self._unsent[request_id] = request
            self._task = self._task or asyncio.create_task(self._run_connection())
        try:
            return await future
        finally:
            self._unsent.pop(request_id, None)
            if self._pending_responses.pop(request_id, None) and self._writer:
                _write_message(self._writer, request_id, None)

    async def _run_connection(self) -> None:
        host, port, certificate, token = self._address
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                reader, self._writer = await asyncio.open_connection(host, port, ssl=create_pinned_context(certificate))
            _enable_keep_alive(self._writer)
            self._writer.write(token)
            for request_id, request in self._unsent.items():
                _write_message(self._writer, request_id, request)
            self._unsent.clear()
            while True:
                request_id, response = await _read_message(reader, _RESPONSE_DECODER)
                if future := self._pending_responses.pop(request_id, None):
                    resolve_future(future, response, None)
        except (OSError, EOFError, UnicodeError) as error:
            self._close_connection(str(error) or type(error).__name__)

    def _close_connection(self, reason: str) -> None:
        writer, self._writer, self._task = self._writer, None, None
        if writer:
            writer.transport.abort()
        for future in self._pending_responses.values():
            if not future.done():
                future.set_exception(
                    (Unavailable if writer else NotReached)(f"{self._display_name} did not respond ({reason})")
                )
        self._pending_responses.clear()
        self._unsent.clear()

    def close(self) -> None:
        self.closed = True
        if self._task:
            self._task.cancel()
        self._close_connection("it left the cluster")
