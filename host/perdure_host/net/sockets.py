"""One live WebSocket. It answers pings and collects messages whether or not its agent is running.

Events are the cases of the WIT's `websocket.event`.
"""

import asyncio
import contextlib
import os
import struct
import tempfile
from collections import deque
from collections.abc import Iterator
from typing import IO, Any

import aiohttp

from ..settings import format_setting_name
from .messages import HttpError
from .secrets import Secrets

Event = tuple[str, Any]
# Unread messages beyond this go to a temporary file. Reading continues, since the peer's pings are behind them.
_MAX_MEMORY_BYTES = 4 << 20
# Beyond this size, reading stops and the peer gets backpressure.
_MAX_FILE_BYTES = 64 << 20
_MESSAGE_OVERHEAD_BYTES = 200
_RECORD_HEADER = struct.Struct("<?Q")


class _OverflowFile:
    """A queue of messages in an unnamed file, which exists only while the queue is not empty."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._read_offset = 0
        #: In bytes, including messages that were already removed.
        self.size = 0

    def append_message(self, kind: str, data: bytes) -> bool:
        """Returns False if the file is full or cannot be written."""
        record = _RECORD_HEADER.pack(kind == "text", len(data)) + data
        if self.size + len(record) > _MAX_FILE_BYTES:
            return False
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if os.pwrite(self._file.fileno(), record, self.size) < len(record):
                return False
        except OSError:
            return False
        self.size += len(record)
        return True

    def pop_message(self) -> tuple[str, bytes]:
        assert self._file is not None
        descriptor = self._file.fileno()
        is_text, length = _RECORD_HEADER.unpack(os.pread(descriptor, _RECORD_HEADER.size, self._read_offset))
        data = os.pread(descriptor, length, self._read_offset + _RECORD_HEADER.size)
        self._read_offset += _RECORD_HEADER.size + length
        if self._read_offset == self.size:
            self.close()
        return "text" if is_text else "binary", data

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._read_offset, self.size = None, 0, 0


class Socket:
    def __init__(self, connection: aiohttp.ClientWebSocketResponse[Any], secrets: Secrets, limit_bytes: int) -> None:
        self.protocol = connection.protocol
        self._connection = connection
        self._secrets = secrets
        self._limit_bytes = limit_bytes
        #: Each with its kind and a random receipt.
        self._messages: deque[tuple[str, bytes, bytes]] = deque()
        self._buffered_bytes = 0
        #: What follows `_messages`. It is empty whenever that is.
        self._overflow = _OverflowFile()
        self._buffer_available, self._event_available = asyncio.Event(), asyncio.Event()
        #: What follows the last message, once the connection has ended.
        self.end: Event | None = None
        self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        end: Event = "lost", None
        try:
            while True:
                message = await self._connection.receive()
                if message.type is aiohttp.WSMsgType.TEXT:
                    await self._store_message("text", message.data.encode())
                elif message.type is aiohttp.WSMsgType.BINARY:
                    await self._store_message("binary", message.data)
                elif message.type is aiohttp.WSMsgType.PING:
                    # If the peer has disconnected, the messages after its ping must still be read.
                    with contextlib.suppress(aiohttp.ClientError, OSError):
                        await self._connection.pong(message.data)
                elif message.type is not aiohttp.WSMsgType.PONG:
                    break
            if message.type is aiohttp.WSMsgType.CLOSE:
                # 1005 is the standard's code for a close that names none.
                end = "closed", (message.data or 1005, self._secrets.hide_text(message.extra or ""))
            elif getattr(message.data, "code", None) == aiohttp.WSCloseCode.MESSAGE_TOO_BIG:
                limit = f"{self._limit_bytes:,} bytes ({format_setting_name('max_payload_bytes')})"
                end = "failed", ("too-large", f"a message is over the limit of {limit}, so the socket was closed")
        except aiohttp.ClientError, OSError:
            pass
        finally:
            self.end = end
            self._event_available.set()

    async def _store_message(self, kind: str, data: bytes) -> None:
        data = self._secrets.redact_secrets(data)
        while self._overflow.size or self._buffered_bytes > _MAX_MEMORY_BYTES:
            if self._overflow.append_message(kind, data):
                return
            self._buffer_available.clear()
            with self._suspend_heartbeat():
                await self._buffer_available.wait()
        self._buffer_message(kind, data)

    def _buffer_message(self, kind: str, data: bytes) -> None:
        self._messages.append((kind, data, os.urandom(8)))
        self._buffered_bytes += len(data) + _MESSAGE_OVERHEAD_BYTES
        self._event_available.set()

    @contextlib.contextmanager
    def _suspend_heartbeat(self) -> Iterator[None]:
        """While reading is stopped no pong can arrive, and aiohttp would close the connection for that."""
        connection = self._connection
        interval, connection._heartbeat = connection._heartbeat, None
        connection._cancel_heartbeat()
        yield
        connection._heartbeat = interval
        connection._reset_heartbeat()

    @property
    def has_pending_event(self) -> bool:
        return bool(self._messages or self.end)

    async def peek_message(self) -> Event:
        """Returns the next message and its receipt without removing it, so that a cancelled read loses nothing."""
        while not self._messages:
            if self.end:
                return self.end
            self._event_available.clear()
            await self._event_available.wait()
        kind, data, receipt = self._messages[0]
        return kind, (data, receipt)

    def acknowledge_message(self, receipt: bytes) -> None:
        """Removes the message with this receipt. Replay also passes stale receipts, which are ignored."""
        if self._messages and self._messages[0][2] == receipt:
            self._buffered_bytes -= len(self._messages.popleft()[1]) + _MESSAGE_OVERHEAD_BYTES
            while self._overflow.size and self._buffered_bytes <= _MAX_MEMORY_BYTES:
                self._buffer_message(*self._overflow.pop_message())
            self._buffer_available.set()

    async def send(self, data: bytes, *, text: bool) -> Event:
        if self.end:
            return self.end
        try:
            data = self._secrets.restore_redacted_values(data)
        except HttpError as error:
            return "failed", (error.kind, str(error))
        try:
            await self._connection.send_frame(data, aiohttp.WSMsgType.TEXT if text else aiohttp.WSMsgType.BINARY)
        except aiohttp.ClientError, OSError:
            return "cut-off", None
        return "done", None

    async def close(self, code: int, reason: str) -> None:
        try:
            await self._connection.close(code=code, message=reason.encode())
        finally:
            self.drop()

    def drop(self) -> None:
        self.end = self.end or ("lost", None)
        self._event_available.set()
        self._reader.cancel()
        self._overflow.close()
        self._connection._response.close()
