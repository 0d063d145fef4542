"""`perdure:agent/http-streams`. One call's outcome is the response's head, and each read is another call."""

from typing import Any

from ...errors import Trap
from ...hostcalls.in_flight import InFlightCall, Job
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...oplog.encoding import BLOB_THRESHOLD_BYTES
from ...oplog.entries import Effect
from .http import OPEN_STREAM, Fields, http, pad_error, transfer_response
from .rewinding import rewind_cut_off_streams
from .stream_state import CLOSED_OUTCOME, StreamState

http_streams = Interface("perdure:agent/http-streams@1")
# The name of a plain request, so that code which streams can replay the history of code that did not.
_OPEN = http.format_label("start")
_READ = http_streams.format_label("read")
_MAX_INLINE_CHUNK_BYTES = 16 << 10
# Replay loads hundreds of rows at once, but their blobs one by one. So bytes within a row count more towards a commit.
_ROW_BYTES_WEIGHT = 32


def _get_state(session: Session, call: int) -> StreamState | None:
    state = session.calls.resources.get(call)
    return state if isinstance(state, StreamState) else None


@http_streams.declare_recorder("open", effect=Effect.WRITE_REMOTE)
def open_stream(session: Session, fields: Fields, is_adaptive: bool) -> tuple[str, object]:
    if refusal := session.get_read_only_error(_OPEN):
        return "err", refusal
    session.step_count += 1
    state = StreamState(session, fields, "adaptive" if is_adaptive else "streamed")
    job = state.create_open_job()
    state.start = state.last_call = session.calls.start(_OPEN, job.effect or Effect.WRITE_REMOTE, job)
    session.calls.resources[state.start] = state
    return "ok", state.start


@http_streams.declare_deterministic("finish-open")
def finish_open(session: Session, call: int) -> tuple[str, object]:
    case, value = session.calls.take_outcome(call)
    if not (state := _get_state(session, call)):
        raise Trap(f"the guest called `http-streams.finish-open` with call {call}, which opened no stream")
    if case == OPEN_STREAM:
        state.head_position = session.cursor.position if session.cursor else None
        return "ok", (transfer_response(session, state.accept_head(value)), True, state.max_payload_bytes)
    session.calls.cancel(call)
    return case, (transfer_response(session, value), False, 0) if case == "ok" else pad_error(value)


async def _read_closed_stream(in_flight_call: InFlightCall) -> Any:
    return CLOSED_OUTCOME


@http_streams.declare_recorder("read", effect=Effect.READ_REMOTE)
def read_stream(session: Session, opened: int) -> tuple[str, object]:
    if refusal := session.get_read_only_error(_READ):
        return "err", refusal
    session.step_count += 1
    state = _get_state(session, opened)
    if state and not state.is_closed and (state.is_reading or state.head is None):
        raise Trap(f"the guest read the stream of call {opened} before it had finished its previous call on it")
    if state and not state.is_closed:
        state.is_reading = True
        if not (session.cursor or state.is_connected()):
            rewind_cut_off_streams(session)
    run = state.read_chunk if state else _read_closed_stream
    job = Job(f"the body of request {opened}", [opened.to_bytes(8)], run, is_stream_read=True)
    call = session.calls.start(_READ, Effect.READ_REMOTE, job)
    if state:
        state.last_call, session.calls.resources[call] = call, state
    return "ok", call


@http_streams.declare_deterministic("finish-read")
def finish_read(session: Session, call: int) -> tuple[str, object]:
    case, value = session.calls.take_outcome(call)
    if not (state := _get_state(session, call)):
        return CLOSED_OUTCOME
    del session.calls.resources[call]
    state.is_reading = False
    if case != "ok" or value[1] or state.is_closed:
        session.calls.resources.pop(state.start, None)
        state.close()
    if case != "ok":
        return case, value
    data = state.accept_chunk(value[0], *value[2:])
    if not session.cursor:
        session.add_unflushed_bytes(len(data) * (1 if len(data) > BLOB_THRESHOLD_BYTES else _ROW_BYTES_WEIGHT))
    if len(data) <= _MAX_INLINE_CHUNK_BYTES:
        return case, (data.decode("latin-1"), value[1])
    session.transfer.set_outgoing_data([data])
    return case, (None, value[1])
