"""`wasi:io/streams`. Every stream reports that it is ready, and implements its own reads and writes."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...oplog.entries import Effect
from ..waiting import Pollable
from .cli import CommandSession

streams = Interface("wasi:io/streams@0.2")
error = Interface("wasi:io/error@0.2")

#: The maximum size of one read or write. A `list<u8>` needs 32 times its length in memory while it is passed.
CHUNK_BYTES = 64 << 10
# Wasmtime's own limit. It is slower, but a command that was tested there may not check for a short write.
_COMMAND_WRITE_BYTES = 1 << 20
Result = tuple[str, object]


class StreamError(Exception):
    """A read or write failed in a way that the guest should see. It becomes a `wasi:io/error`."""


class InputStream(Protocol):
    def read(self, size: int) -> bytes | Coroutine[Any, Any, bytes]:
        """Returns up to `size` bytes, and none only at end of input. An external stream records them, and may block."""


class OutputStream(Protocol):
    def write(self, data: bytes) -> None: ...


@error.declare_deterministic("[method]error.to-debug-string")
def debug_string(session: Session, failure: StreamError) -> str:
    return str(failure)


def _read(stream: InputStream, size: int, then: Callable[[bytes], Result]) -> object:
    def convert_data(data: bytes) -> Result:
        return then(data) if data else ("err", ("closed", None))

    async def await_result(reading: Coroutine[Any, Any, bytes]) -> Result:
        return convert_data(await reading)

    if not size:
        return then(b"")
    try:
        data = stream.read(min(size, CHUNK_BYTES))
    except StreamError as failure:
        return "err", ("last-operation-failed", failure)
    return convert_data(data) if isinstance(data, bytes) else await_result(data)


def _declare_read(method: str) -> Callable[[Callable[..., object]], Callable[..., object]]:
    kind, name = method.split(".")
    names = f"[method]{kind}.{name}", f"[method]{kind}.blocking-{name}"
    return streams.declare_recorder(*names, effect=Effect.READ_LOCAL, waits=True)


@_declare_read("input-stream.read")
def read(session: Session, stream: InputStream, size: int) -> object:
    return _read(stream, size, lambda data: ("ok", data))


@_declare_read("input-stream.skip")
def skip(session: Session, stream: InputStream, size: int) -> object:
    return _read(stream, size, lambda data: ("ok", len(data)))


@streams.declare_deterministic("[method]input-stream.subscribe", "[method]output-stream.subscribe")
def subscribe(session: Session, stream: object) -> Pollable:
    return Pollable()


def _get_write_capacity(session: Session) -> int:
    return _COMMAND_WRITE_BYTES if isinstance(session, CommandSession) else CHUNK_BYTES


@streams.declare_deterministic("[method]output-stream.check-write")
def check_write(session: Session, stream: OutputStream) -> Result:
    return "ok", _get_write_capacity(session)


@streams.declare_deterministic("[method]output-stream.write", "[method]output-stream.blocking-write-and-flush")
def write(session: Session, stream: OutputStream, data: bytes) -> Result:
    try:
        stream.write(data)
    except StreamError as failure:
        return "err", ("last-operation-failed", failure)
    return "ok", None


@streams.declare_deterministic("[method]output-stream.flush", "[method]output-stream.blocking-flush")
def flush(session: Session, stream: OutputStream) -> Result:
    return "ok", None


@streams.declare_deterministic(
    "[method]output-stream.write-zeroes", "[method]output-stream.blocking-write-zeroes-and-flush"
)
def write_zeroes(session: Session, stream: OutputStream, size: int) -> Result:
    if size > _get_write_capacity(session):
        return "err", ("last-operation-failed", StreamError("more than check-write permits"))
    return write(session, stream, bytes(size))


@_declare_read("output-stream.splice")
def splice(session: Session, stream: OutputStream, source: InputStream, size: int) -> object:
    def write_spliced(data: bytes) -> Result:
        case, failure = write(session, stream, data)
        return case, failure or len(data)

    return _read(source, size, write_spliced)
