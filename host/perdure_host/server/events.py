"""The items of an invocation as server-sent events."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable

from ..agents.references import Call
from ..api import wire
from ..api.operations import Operations
from ..errors import InvalidRequest, InvocationError, PerdureError, Stopped, StorageError
from ..hostcalls.messaging import ItemPage
from ..oplog.entries import ANONYMOUS
from .responses import NOSNIFF_HEADER, Response

EVENT_STREAM = b"text/event-stream"
# Shorter than the idle timeouts of proxies.
_KEEP_ALIVE_SECONDS = 15
#: How long the head of a resumed response waits, so that a refusal gets an HTTP status.
_RESUME_CHECK_SECONDS = 0.2
_END_EVENT = b"event: end\ndata: {}\n\n"
# JSON has the first two only as whitespace, and the others only in strings. Some clients split lines at all of them.
_LINE_BREAKS = {"\n": " ", "\r": " ", "\x85": "\\u0085", "\u2028": "\\u2028", "\u2029": "\\u2029"}
_HEADERS = (
    (b"content-type", EVENT_STREAM),
    (b"cache-control", b"no-store"),
    # nginx would otherwise buffer the response.
    (b"x-accel-buffering", b"no"),
    NOSNIFF_HEADER,
)


async def open_event_stream(
    operations: Operations, call: Call, last_event_id: bytes | None, on_outcome: Callable[[str], None]
) -> Response:
    """Starts or resumes `call`. `on_outcome` gets "ok" or the code of its failure."""
    key, after = str(uuid.uuid4()) if call.key is None else call.key, _parse_event_id(last_event_id, call.key)
    headers = (*_HEADERS, (b"idempotency-key", key.encode()))
    try:
        if after:
            agent_id = await operations.identify(call.target)
            with contextlib.suppress(TimeoutError, InvocationError):
                async with asyncio.timeout(_RESUME_CHECK_SECONDS):
                    await operations.read_items(agent_id, key, after, call.principal or ANONYMOUS)
        else:
            start = await operations.open_stream(call.target, call.method, call.arguments, key, call.principal)
            agent_id = start["agent"]
            if start["result"] is not None:
                on_outcome("ok")
                return Response(200, f"data: {_format_data(start['result'])}\n\n".encode() + _END_EVENT, headers)
    except InvocationError as error:
        on_outcome(error.code)
        return Response(200, _format_error(error), headers)
    # Starting the call has checked the principal. The check above may have timed out first.
    principal = (call.principal or ANONYMOUS) if after else None
    read_page = functools.partial(operations.read_items, agent_id, key, principal=principal)
    return Response(200, b"", headers, _generate_events(read_page, after, on_outcome))


def _parse_event_id(last_event_id: bytes | None, key: str | None) -> int:
    if not last_event_id:
        return 0
    if not last_event_id.isdigit() or len(last_event_id) > 18:
        raise InvalidRequest("Last-Event-ID must be the id of an event of this call")
    if key is None:
        raise InvalidRequest("Last-Event-ID needs the Idempotency-Key of the call that it resumes")
    return int(last_event_id)


async def _generate_events(
    read_page: Callable[[int], Awaitable[ItemPage]], after: int, on_outcome: Callable[[str], None]
) -> AsyncGenerator[bytes]:
    yield b""
    last_id = after
    while True:
        try:
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                page = await read_page(after)
        except TimeoutError:
            yield b":\n\n"
            continue
        except PerdureError as error:
            if isinstance(error, InvocationError):
                on_outcome(error.code)
            # If the host has failed and the invocation has not, the subscriber reconnects, as after a crash.
            if error.code == "damaged" or not isinstance(error, Stopped | StorageError):
                yield _format_error(error)
            return
        events = [f"id: {item_id}\ndata: {_format_data(item)}\n\n" for item_id, item in page.items]
        if page.reset and page.reset.kept_id < last_id:
            events.insert(0, f"event: reset\nid: {page.reset.id}\ndata: {page.reset.kept_id}\n\n")
            last_id = page.reset.kept_id
        after, last_id = page.next, page.items[-1][0] if page.items else last_id
        if page.done:
            on_outcome("ok")
        yield "".join(events).encode() + (_END_EVENT if page.done else b"")
        if page.done:
            return


def _format_data(text: str) -> str:
    for line_break, replacement in _LINE_BREAKS.items():
        text = text.replace(line_break, replacement)
    return text


def _format_error(error: PerdureError) -> bytes:
    return f"event: error\ndata: {_format_data(wire.encode_error(error)[0].decode())}\n\n".encode()
