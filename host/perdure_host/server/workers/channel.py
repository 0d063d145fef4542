"""The messages between the supervisor of `serve --workers` and a worker process, over a socket pair."""

import asyncio
import socket

import msgspec

from ...settings import Settings
from ..metrics import Family

_LENGTH_BYTES = 4


class Start(msgspec.Struct, tag=True):
    """The first message to a worker."""

    settings: Settings
    listener_descriptor: int
    #: Only the first worker deploys it. A later one would replace any revision that has been deployed since.
    app: str | None
    #: The activity archives that the first worker made from `app`.
    trusted_digests: frozenset[str]


class Ready(msgspec.Struct, tag=True):
    """A worker accepts calls."""

    trusted_digests: frozenset[str]


class MetricsRequest(msgspec.Struct, tag=True):
    """Asks a worker for its own metrics, or the supervisor for the combined ones."""


class MetricsResponse(msgspec.Struct, tag=True):
    families: list[Family]


type Message = Start | Ready | MetricsRequest | MetricsResponse
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, connection: socket.socket) -> Channel:
        return cls(*await asyncio.open_connection(sock=connection))

    def send_message(self, message: Message) -> None:
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def receive_message(self) -> Message | None:
        """Returns None once the other process has exited."""
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            return _DECODER.decode(await self._reader.readexactly(length))
        except OSError, EOFError:
            return None

    def close(self) -> None:
        self._writer.close()
