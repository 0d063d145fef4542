"""The host's side of one worker process."""

import asyncio
import codecs
import contextlib
import json
import logging
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Protocol

from . import frames
from .attempts import AttemptFailure, AttemptOutcome, AttemptRequest
from .source import ActivitySource

# The search path is set first, since the host's may differ from the interpreter's default.
_BOOTSTRAP = f"""
import json, sys
sys.path[:], *arguments = json.loads(sys.argv[1])
from {__package__}.worker import run_worker
run_worker(*arguments)
"""
# The largest pipe buffer that an unprivileged process can set on Linux.
_MAX_PIPE_BYTES = 1 << 20
_READ_BYTES = 64 << 10
# The kinds of the messages that the host resolves a wait with when no message arrives.
_EXITED, _TIMED_OUT = "exited", "timed-out"
_log = logging.getLogger("perdure")


class AttemptListener(Protocol):
    def write_output(self, stream: str, text: str) -> None: ...

    def get_config(self, name: str) -> str | None: ...


def create_timeout_failure(description: str, seconds: float, *, is_retryable: bool) -> AttemptFailure:
    return AttemptFailure("timeout", "", f"{description} did not finish within {seconds:g} s", "", None, is_retryable)


class WorkerProcess(asyncio.Protocol):
    """Leads its own process group, which is killed as a whole. `on_exit` is called once no process is left to reap."""

    def __init__(self, source: ActivitySource, on_exit: Callable[[WorkerProcess], None]) -> None:
        self.source = source
        self.is_killed = False
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._reply: asyncio.Future[frames.Message] | None = None
        self._listener: AttemptListener | None = None
        self._names_retrying_timeout: set[str] = set()
        self._cleanup = contextlib.ExitStack()
        self._decoders: dict[str, tuple[int, codecs.IncrementalDecoder]] = {}
        with contextlib.ExitStack() as child_ends, contextlib.ExitStack() as host_ends:
            self._connection, child_connection = socket.socketpair()
            host_ends.callback(self._close_connection)
            child_ends.enter_context(child_connection)
            liveness_reader, liveness_writer = os.pipe()
            host_ends.callback(os.close, liveness_writer)
            child_ends.callback(os.close, liveness_reader)
            descriptors = child_connection.fileno(), liveness_reader
            arguments = [source.search_path, *descriptors, source.extract_files(), source.metadata.modules]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-X", "faulthandler", "-c", _BOOTSTRAP, json.dumps(arguments)],
                env={name: value for name, value in os.environ.items() if name != "PERDURE_SECRET_KEY"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=descriptors,
                start_new_session=True,
            )
            self._cleanup = host_ends.pop_all()
        self._watch_output("stdout", self._process.stdout)
        self._watch_output("stderr", self._process.stderr)
        # A forked child can hold the connection open, so only the process's own exit shows that it has died.
        threading.Thread(target=self._wait_for_exit, name="perdure-activity-reaper", daemon=True).start()

    def _close_connection(self) -> None:
        if self._transport:
            self._transport.abort()
        else:
            self._connection.close()

    # Output

    def _watch_output(self, stream: str, pipe: IO[bytes] | None) -> None:
        assert pipe is not None
        descriptor = self._cleanup.enter_context(pipe).fileno()
        os.set_blocking(descriptor, False)
        self._decoders[stream] = descriptor, codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._loop.add_reader(descriptor, self._read_output, stream)
        self._cleanup.callback(self._loop.remove_reader, descriptor)

    def _read_output(self, stream: str) -> bool:
        """Forwards one chunk of `stream`. Returns whether more may be waiting."""
        descriptor, decoder = self._decoders[stream]
        try:
            data = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._loop.remove_reader(descriptor)
        elif self._listener:
            self._listener.write_output(stream, decoder.decode(data))
        else:
            _log.info("an idle activity worker wrote to %s: %r", stream, decoder.decode(data))
        return len(data) == _READ_BYTES

    def _drain_output(self) -> None:
        for stream in self._decoders:
            for _ in range(_MAX_PIPE_BYTES // _READ_BYTES):
                if not self._read_output(stream):
                    break

    # Messages

    def data_received(self, data: bytes) -> None:
        buffer, header_size = self._buffer, frames.HEADER.size
        buffer += data
        while len(buffer) >= header_size and len(buffer) >= (end := header_size + frames.HEADER.unpack_from(buffer)[0]):
            message = marshal.loads(memoryview(buffer)[header_size:end])
            del buffer[:end]
            self._resolve_reply(message)

    def _resolve_reply(self, message: frames.Message) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_result(message)

    async def _exchange_messages(self, frame: bytes, listener: AttemptListener, timeout: float) -> frames.Message:
        """Sends `frame`, and returns the worker's final reply. Kills the worker if there is none, or if cancelled."""
        self._listener = listener
        timer = self._loop.call_later(timeout, self._expire_timeout)
        try:
            while True:
                self._reply = self._loop.create_future()
                if self._transport is None:
                    await self._connect()
                elif self.is_killed:
                    return (_TIMED_OUT,) if self._process.returncode is None else (_EXITED,)
                elif not self._transport.is_closing():
                    self._transport.write(frame)
                message = await self._reply
                if message[0] != frames.GET_CONFIG:
                    self._drain_output()
                    return message
                frame = frames.encode_frame(frames.CONFIG_VALUE, listener.get_config(message[1]))
        except BaseException:
            self.kill()
            raise
        finally:
            timer.cancel()
            self._reply = self._listener = None

    async def _connect(self) -> None:
        self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=self._connection)
        if self._process.returncode is not None:
            self._transport.abort()

    def _expire_timeout(self) -> None:
        self.kill()
        self._resolve_reply((_TIMED_OUT,))

    async def wait_until_ready(self, listener: AttemptListener, timeout: float) -> AttemptFailure | None:
        """Waits while the worker imports the activities' modules. After a failure it is killed."""
        kind, *fields = await self._exchange_messages(b"", listener, timeout)
        if kind == frames.READY:
            self._names_retrying_timeout = fields[0]
            return None
        self.kill()
        if kind == _TIMED_OUT:
            return create_timeout_failure("importing the activity's module", timeout, is_retryable=True)
        return self._describe_exit() if kind == _EXITED else AttemptFailure(*fields)

    async def run_attempt(self, request: AttemptRequest, listener: AttemptListener, timeout: float) -> AttemptOutcome:
        kind, *fields = await self._exchange_messages(frames.encode_frame(frames.RUN, *request), listener, timeout)
        if kind == frames.RESULT:
            result: str | int = fields[0]
            return result
        if kind == _TIMED_OUT:
            is_retryable = request.name in self._names_retrying_timeout
            return create_timeout_failure(f"the activity {request.name}", timeout, is_retryable=is_retryable)
        return self._describe_exit() if kind == _EXITED else AttemptFailure(*fields)

    # Exit

    def _describe_exit(self) -> AttemptFailure:
        status = self._process.returncode
        cause = f"exited with status {status}"
        if status < 0:
            names = {number.value: number.name for number in signal.Signals}
            cause = f"was killed by {names.get(-status, f'signal {-status}')}"
        return AttemptFailure("worker-died", "", f"the activity's worker process {cause}", "", None, True)

    def kill(self) -> None:
        if not self.is_killed:
            self.is_killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _wait_for_exit(self) -> None:
        self._process.wait()
        # The loop is closed if the host has stopped without waiting.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._handle_exit)

    def _handle_exit(self) -> None:
        self.kill()
        self._drain_output()
        self._decoders.clear()
        self._cleanup.close()
        self._resolve_reply((_EXITED,))
        self._on_exit(self)
