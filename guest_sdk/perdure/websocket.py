"""WebSockets. Messages are recorded like any other call, but a connection does not survive a restart of the host.

with websocket.connect("wss://example.com/feed") as socket:
    socket.send("subscribe")
    for message in socket:
        ...
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from perdure import codec
from perdure._runtime import bindings, event_loop, host_calls, http_exchange, secret_tags
from perdure._runtime.context import idempotency_key
from perdure._runtime.http_exchange import Error, Request

__all__ = ["Closed", "Error", "SessionLost", "WebSocket", "connect"]

OnLoss = Literal["report", "reconnect"]
#: Yields each call that it must wait for, so that one implementation serves blocking and async code.
type _Steps[T] = Generator[int, None, T]
_MAX_REASON_BYTES = 123


class SessionLost(ConnectionError):
    """The connection was lost without a close frame. The last message may or may not have been delivered."""


class Closed(ConnectionError):
    """The socket was closed by the peer or by the agent, with `code` and `reason`."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(f"the WebSocket is closed (code {code}{': ' if reason else ''}{reason})")
        self.code = code
        self.reason = reason


@dataclass
class _Target:
    url: str
    headers: list[tuple[str, str]]
    protocols: list[str]
    timeout: float | None


@dataclass
class _State:
    name: str
    #: Kept only for a socket that reconnects, since it may hold credentials and goes into snapshots.
    target: _Target | None = field(default=None, repr=False)
    protocol: str | None = None
    lost: bool = False
    closed: tuple[int, str] | None = None
    connections: int = 0


class WebSocket:
    """An open socket. It may be stored in a field of the agent and used in later invocations."""

    def __init__(self, state: _State) -> None:
        self._state = state
        self._receiving = False

    @property
    def protocol(self) -> str | None:
        """Return the subprotocol that the server selected."""
        return self._state.protocol

    @property
    def connections(self) -> int:
        """Return the number of connections opened so far. An increase means that the peer has lost the session."""
        return self._state.connections

    def send(self, message: str | bytes | bytearray | memoryview) -> None:
        """Send text or bytes as one message. It is never sent twice."""
        data = secret_tags.strip_build_tags(
            message.encode() if isinstance(message, str) else bytes(memoryview(message))
        )

        def start() -> int:
            bindings.send_data(data)
            return bindings.websocket.send(self._state.name, isinstance(message, str))

        event = _run_blocking(self._call_with_reconnect(start))
        if isinstance(event, bindings.websocket.Event_Closed):
            # Messages from before the close may still be received, but no new connection may be opened.
            self._state.target = None
            raise Closed(*event.value)

    def receive(self, timeout: float | None = None) -> str | bytes:
        """Return the next message. Raise TimeoutError after `timeout` seconds, without losing a message."""
        return _run_blocking(self._receive_message(), None if timeout is None else host_calls.compute_deadline(timeout))

    async def receive_async(self) -> str | bytes:
        """Return the next message like `receive`, but let other tasks run meanwhile. Cancellation loses no message."""
        with contextlib.closing(self._receive_message()) as steps:
            while True:
                try:
                    call = next(steps)
                except StopIteration as stop:
                    message: str | bytes = stop.value
                    return message
                try:
                    await event_loop.wait_for_call(call)
                except asyncio.CancelledError:
                    bindings.calls.cancel(call)
                    raise

    def close(self, code: int = 1000, reason: str = "") -> None:
        """Close the socket permanently. Closing a closed or lost socket is not an error."""
        if code not in (*range(1000, 1004), *range(1007, 1015)) and not 3000 <= code <= 4999:
            raise ValueError(f"{code} is not a close code that may be sent: use 1000, or one from 3000 to 4999")
        if len(reason.encode()) > _MAX_REASON_BYTES:
            raise ValueError(f"the reason for a close is at most {_MAX_REASON_BYTES} bytes")
        if self._state.closed is None:
            _run_blocking(self._close_connection(code, reason))

    def __iter__(self) -> Iterator[str | bytes]:
        """Yield each message until the socket is closed."""
        with contextlib.suppress(Closed):
            while True:
                yield self.receive()

    async def __aiter__(self) -> AsyncIterator[str | bytes]:
        with contextlib.suppress(Closed):
            while True:
                yield await self.receive_async()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_connection(self, target: _Target) -> _Steps[None]:
        request = http_exchange.build_host_request(
            Request("GET", target.url, target.headers, b"", target.timeout), "ws"
        )
        event = yield from _perform_call(
            lambda: bindings.websocket.connect(self._state.name, request, target.protocols)
        )
        self._state.protocol, self._state.lost = event.value, False
        self._state.connections += 1

    def _close_connection(self, code: int, reason: str) -> _Steps[None]:
        yield from _perform_call(lambda: bindings.websocket.close(self._state.name, code, reason))
        self._state.closed, self._state.target = (code, reason), None

    def _receive_message(self) -> _Steps[str | bytes]:
        if self._receiving:
            raise RuntimeError("another task is already waiting for this WebSocket's next message")
        self._receiving = True
        try:
            event = yield from self._call_with_reconnect(lambda: bindings.websocket.receive(self._state.name))
        finally:
            self._receiving = False
        data = bindings.receive_data()
        if isinstance(event, bindings.websocket.Event_Closed):
            self._state.closed = event.value
            # This only releases the connection in the host.
            yield from self._close_connection(*event.value)
            raise Closed(*event.value)
        return data.decode() if isinstance(event, bindings.websocket.Event_Text) else data

    def _call_with_reconnect(self, start: Callable[[], int]) -> _Steps[Any]:
        """Make a host call, reconnecting first if the connection is lost and the socket has `on_loss="reconnect"`."""
        state, events = self._state, bindings.websocket
        for is_last_attempt in (False, True):
            if state.closed:
                raise Closed(*state.closed)
            if state.lost:
                if state.target is None:
                    break
                yield from self._open_connection(state.target)
            connection = state.connections
            event = yield from _perform_call(start)
            if not isinstance(event, events.Event_Lost | events.Event_CutOff):
                return event
            # Another task may have reconnected meanwhile.
            state.lost = state.lost or connection == state.connections
            if is_last_attempt or isinstance(event, events.Event_CutOff):
                break
        if state.closed:
            raise Closed(*state.closed)
        raise SessionLost("the WebSocket's connection is gone, and what was sent last may or may not have arrived")


def connect(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    protocols: Sequence[str] = (),
    timeout: float | None = 30,
    on_loss: OnLoss = "report",
) -> WebSocket:
    """Open a `ws://` or `wss://` URL. Raise `Error` if that fails.

    After the connection is lost, using the socket raises `SessionLost`, or reconnects if `on_loss` is "reconnect".
    """
    if on_loss not in ("report", "reconnect"):
        raise ValueError(f'on_loss is "report" or "reconnect", not {on_loss!r}')
    if isinstance(protocols, str) or not all(name.isascii() for name in protocols):
        raise TypeError('protocols is a list of ASCII names, as in protocols=["chat"]')
    host_calls.require_host("a WebSocket")
    target = _Target(url, list((headers or {}).items()), list(protocols), timeout)
    socket = WebSocket(_State(idempotency_key(), target if on_loss == "reconnect" else None))
    _run_blocking(socket._open_connection(target))
    return socket


def _perform_call(start: Callable[[], int]) -> _Steps[Any]:
    call = host_calls.start_call(start)
    yield call
    event = bindings.websocket.finish(call)
    if isinstance(event, bindings.websocket.Event_Failed):
        raise Error(http_exchange.get_error_kind(event.value), event.value.message)
    return event


def _run_blocking[T](steps: _Steps[T], deadline_ns: int | None = None) -> T:
    with contextlib.closing(steps):
        while True:
            try:
                call = next(steps)
            except StopIteration as stop:
                result: T = stop.value
                return result
            if host_calls.wait_for_event([call], deadline_ns) is None:
                bindings.calls.cancel(call)
                raise TimeoutError("no message arrived in time")


codec.register_handle(
    WebSocket, save=lambda socket: replace(socket._state), load=lambda s, *_: WebSocket(s), saved_as=_State
)
