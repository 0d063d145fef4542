"""Sends one HTTP request and reads its response's body as it arrives. `http.stream` and the adapters use it."""

import asyncio
import contextvars
from dataclasses import replace
from typing import Literal, NoReturn, Protocol

from perdure._patches import process_state
from perdure._runtime import bindings, event_loop, host_calls, http_exchange
from perdure._runtime.http_exchange import Error, RawResponse, Request

#: `adaptive` is for a library that does not say how it will read: the host streams only a large or slow body.
BodyMode = Literal["whole", "streamed", "adaptive"]
#: Set by a library's client for its transport, which is called in the same way for plain and streamed requests.
requested_mode: contextvars.ContextVar[BodyMode | None] = contextvars.ContextVar("requested_mode", default=None)

_NATIVE_CHUNK_BYTES = 64 << 10


class StreamLost(Error):
    """A streamed response cannot continue. The chunks that were read are a prefix of one response's body."""

    __module__ = "perdure.http"


class Body(Protocol):
    """The body of a response. A read returns b"" at its end, and raises `Error` if it cannot continue."""

    #: The largest body that may be read whole, if that has a limit.
    max_whole_bytes: int | None

    def read_chunk(self) -> bytes: ...

    async def read_chunk_async(self) -> bytes: ...

    def close(self) -> None: ...


class WholeBody:
    """A body that has arrived in full, or up to the error that truncated it."""

    max_whole_bytes: int | None = None

    def __init__(self, response: RawResponse) -> None:
        self._data, self._failure = response.body, response.failure

    def read_chunk(self) -> bytes:
        data, self._data = self._data, b""
        if self._failure and not data:
            raise self._failure
        return data

    async def read_chunk_async(self) -> bytes:
        return self.read_chunk()

    def close(self) -> None:
        """Do nothing, since there is no connection."""


class _HostBody:
    """A body that the host reads. Closing it is not a recorded step, so a finalizer may do that at any time."""

    def __init__(self, opened_call: int, max_whole_bytes: int) -> None:
        self._opened_call = opened_call
        self.max_whole_bytes: int | None = max_whole_bytes
        self._operation_depth = process_state.running_body_count
        self._is_reading = self._is_complete = False
        self._failure: Error | None = None

    def read_chunk(self) -> bytes:
        if self._is_complete:
            return b""
        call = self._start_read()
        try:
            host_calls.wait_for_event([call])
        except BaseException:
            self._cancel_read(call)
            raise
        return self._finish_read(call)

    async def read_chunk_async(self) -> bytes:
        if self._is_complete:
            return b""
        call = self._start_read()
        try:
            await event_loop.wait_for_call(call)
        except BaseException:
            self._cancel_read(call)
            raise
        return self._finish_read(call)

    def _start_read(self) -> int:
        if self._failure:
            raise self._failure
        if self._is_reading:
            raise RuntimeError("another task is reading this response: read it from one task at a time")
        if process_state.running_body_count > self._operation_depth:
            # The stream outlives the operation's body, so replay must not skip that body.
            process_state.change_count += 1
        call = host_calls.start_call(bindings.http_streams.read, self._opened_call)
        self._is_reading = True
        return call

    def _cancel_read(self, call: int) -> None:
        self._is_reading = False
        bindings.calls.cancel(call)
        self.close()

    def _finish_read(self, call: int) -> bytes:
        self._is_reading = False
        try:
            chunk = bindings.http_streams.finish_read(call)
        except bindings.Err as failure:
            self._raise_failure(failure.value)
        if self._failure:
            # Another task closed the response during the read.
            raise self._failure
        self._is_complete = chunk.is_last
        return bindings.receive_data() if chunk.data is None else chunk.data.encode("latin-1")

    def _raise_failure(self, reported: bindings.http.Error) -> NoReturn:
        if self._failure is None:
            self._failure = StreamLost(http_exchange.get_error_kind(reported), reported.message)
            self._failure._cause = http_exchange.get_error_cause(reported)
        raise self._failure from None

    def close(self) -> None:
        if not (self._is_complete or self._failure):
            self._failure = StreamLost("lost", "the response is closed")
            bindings.calls.cancel(self._opened_call)


class _NativeBody:
    """The body of urllib's response, outside a component."""

    max_whole_bytes: int | None = None

    def __init__(self, request: Request) -> None:
        self._response = http_exchange.open_with_urllib(request)
        self.head = RawResponse(self._response.status, self._response.getheaders(), b"")

    def read_chunk(self) -> bytes:
        import http.client

        if self._response.closed:
            raise StreamLost("lost", "the response is closed")
        try:
            data = self._response.read1(_NATIVE_CHUNK_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise StreamLost("timeout" if isinstance(error, TimeoutError) else "lost", str(error)) from error
        if not data and self._response.length:
            raise StreamLost("lost", "the peer closed the connection within the body")
        return data

    async def read_chunk_async(self) -> bytes:
        return await asyncio.to_thread(self.read_chunk)

    def close(self) -> None:
        self._response.close()


def open_response(request: Request, mode: BodyMode) -> tuple[RawResponse, Body]:
    """Send `request` and block until its response's head arrives. Read the body only through the second value."""
    if mode == "whole":
        return _split_response(http_exchange.send_request(request))
    if not bindings.IS_WASM_GUEST:
        body = _NativeBody(request)
        return body.head, body
    call = _start_request(request, mode)
    try:
        host_calls.wait_for_event([call])
    except BaseException:
        bindings.calls.cancel(call)
        raise
    return _finish_request(request, call)


async def open_response_async(request: Request, mode: BodyMode) -> tuple[RawResponse, Body]:
    """Like `open_response`, but let other tasks run meanwhile."""
    if mode == "whole":
        return _split_response(await http_exchange.send_request_async(request))
    if not bindings.IS_WASM_GUEST:
        return await asyncio.to_thread(open_response, request, mode)
    call = _start_request(request, mode)
    try:
        await event_loop.wait_for_call(call)
    except BaseException:
        bindings.calls.cancel(call)
        raise
    return _finish_request(request, call)


def _split_response(response: RawResponse) -> tuple[RawResponse, Body]:
    return replace(response, body=b""), WholeBody(response)


def _start_request(request: Request, mode: BodyMode) -> int:
    return host_calls.start_call(
        bindings.http_streams.open, http_exchange.transfer_request(request), mode == "adaptive"
    )


def _finish_request(request: Request, call: int) -> tuple[RawResponse, Body]:
    try:
        head = bindings.http_streams.finish_open(call)
    except bindings.Err as failure:
        raise http_exchange.convert_error(request, failure.value) from None
    response = head.response
    if not head.is_open:
        return _split_response(http_exchange.receive_response(request, response))
    raw_response = RawResponse(response.status, response.headers, b"", response.reason, response.minor_version)
    return raw_response, _HostBody(call, head.max_payload_bytes)
