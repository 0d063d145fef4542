"""`perdure:agent/websocket`. Each use of a socket is one call, whose outcome is an event.

The oplog keeps what arrives. Of a message that is sent it keeps the size and a hash, as of a request's body.
"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...hostcalls.in_flight import InFlightCall, Job
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...net.client import HttpClient
from ...net.endpoints import describe_endpoint
from ...net.messages import HttpError, Request, Response
from ...oplog.entries import Effect
from ...settings import format_limit_error
from .http import Fields, build_request, format_origin, list_digest_parts, normalize_request, pad_error
from .retries import run_with_retries
from .secrets import StoredSecrets
from .sending import BeforeWrite, send_attempt

if TYPE_CHECKING:
    from ...net.sockets import Event, Socket

websocket = Interface("perdure:agent/websocket@1")
MAX_OPEN_SOCKETS = 256
_LOST, _DONE = ("lost", None), ("done", None)


class _SocketSlot:
    """The registry entry of one socket's connection. It does not refer to the instance, which a job may outlive."""

    def __init__(self, session: Session, name: str) -> None:
        self._client: HttpClient = session.services.http
        self._agent_id, self._name = session.journal.agent_id, name

    @property
    def is_at_socket_limit(self) -> bool:
        sockets = self._client.sockets.get(self._agent_id, {})
        return sum(not socket.end for socket in sockets.values()) >= MAX_OPEN_SOCKETS

    def get(self) -> Socket | None:
        return self._client.sockets.get(self._agent_id, {}).get(self._name)

    def put(self, socket: Socket) -> None:
        self._client.sockets.setdefault(self._agent_id, {})[self._name] = socket

    def take_socket(self) -> Socket | None:
        sockets = self._client.sockets.get(self._agent_id, {})
        socket = sockets.pop(self._name, None)
        if not sockets:
            self._client.sockets.pop(self._agent_id, None)
        return socket


def _get_head(answer: Socket | Response) -> Response | None:
    return answer if isinstance(answer, Response) else None


@websocket.declare_effect("connect", Effect.WRITE_REMOTE)
def connect(session: Session, name: str, fields: Fields, protocols: Sequence[str]) -> Job:
    services, slot = session.services, _SocketSlot(session, name)
    request = build_request(fields, b"")._replace(method="GET")
    recorded_request = normalize_request(request)
    label, secrets = format_origin(recorded_request.url), StoredSecrets(session)

    async def run(in_flight_call: InFlightCall) -> Event:
        pool = await services.http.open_pool()
        from ...net.target import parse_target

        if old := slot.take_socket():
            old.drop()
        try:
            if slot.is_at_socket_limit:
                raise HttpError("denied", f"the agent has {MAX_OPEN_SOCKETS} WebSockets open; close one first")
            target = parse_target(request.url, "ws")

            async def open_socket(request: Request, before_write: BeforeWrite) -> Socket | Response:
                # The library does not report when it writes, so the handshake counts as sent when it ends.
                try:
                    return await pool.connect(request, target, list(protocols), secrets)
                finally:
                    if before_write:
                        await before_write()

            socket = await run_with_retries(
                services,
                in_flight_call,
                request,
                lambda policies: send_attempt(services, in_flight_call, policies, request, target, open_socket),
                _get_head,
            )
            if isinstance(socket, Response):
                raise HttpError("connect", f"the server declined the WebSocket with status {socket.status}")
        except HttpError as error:
            return "failed", (error.kind, f"{label}: {error}")
        slot.put(socket)
        return "opened", socket.protocol

    description = label + describe_endpoint(recorded_request.url)
    return Job(
        description, [*list_digest_parts(recorded_request), *(text.encode() for text in (name, *protocols))], run
    )


@websocket.declare_effect("send", Effect.WRITE_REMOTE)
def send(session: Session, name: str, text: bool) -> Job:
    chunks, size, digest = session.transfer.take_payload()
    slot, limit = _SocketSlot(session, name), session.settings.max_payload_bytes

    async def run(in_flight_call: InFlightCall) -> Event:
        if size > limit:
            return "failed", ("too-large", format_limit_error("the message", size, "max_payload_bytes", limit))
        if in_flight_call.is_resumed:
            return "cut-off", None
        socket = slot.get()
        return await socket.send(b"".join(chunks), text=text) if socket else _LOST

    return Job(f"{size:,} bytes of {'text' if text else 'data'}", [name.encode(), bytes([text]), digest], run)


@websocket.declare_effect("receive", Effect.READ_REMOTE)
def receive(session: Session, name: str) -> Job:
    slot = _SocketSlot(session, name)

    async def run(in_flight_call: InFlightCall) -> Event:
        if not (socket := slot.get()):
            return _LOST
        with contextlib.nullcontext() if socket.has_pending_event else in_flight_call.enter_wait():
            event = await socket.peek_message()
        if event == _LOST and slot.get() is socket:
            slot.take_socket()
        return event

    def decode_outcome(event: Any) -> Any:
        return (event[0], (*event[1], slot)) if event and event[0] in ("text", "binary") else event

    return Job("the next message", [name.encode()], run, decode_outcome=decode_outcome, checks_ready_first=True)


@websocket.declare_effect("close", Effect.WRITE_REMOTE)
def close(session: Session, name: str, code: int, reason: str) -> Job:
    slot = _SocketSlot(session, name)

    async def run(in_flight_call: InFlightCall) -> Event:
        if socket := slot.take_socket():
            await socket.close(code, reason)
        return _DONE

    return Job(f"code {code}", [name.encode(), code.to_bytes(2), reason.encode()], run)


@websocket.declare_deterministic("finish")
def finish(session: Session, call: int) -> tuple[str, object]:
    case, value = session.calls.take_outcome(call)
    if case not in ("text", "binary"):
        return case, pad_error(value) if case == "failed" else value
    data, receipt, slot = value
    session.transfer.set_outgoing_data([data])
    if not session.is_dry_run and (socket := slot.get()):
        socket.acknowledge_message(receipt)
    return case, None
