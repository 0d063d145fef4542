"""Keep-alive HTTP/1.1 for JSON. A library's client would cost more for each call than the servers that it times."""

import asyncio
import contextlib
import http.client
import json
import re
from typing import Any

from processes import HOST

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


class HttpError(Exception):
    pass


class JsonClient:
    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    def read_events(self, path: str, value: object) -> list[Any]:
        """POSTs `value`, and returns the data of the server-sent events before the first named one. It blocks."""
        with contextlib.closing(http.client.HTTPConnection(HOST, self._port)) as connection:
            connection.request("POST", path, json.dumps(value), {"Accept": "text/event-stream"})
            items = []
            for line in connection.getresponse():
                if line.startswith(b"event:"):
                    break
                if line.startswith(b"data:"):
                    items.append(json.loads(line.removeprefix(b"data:")))
            return items

    async def call(self, path: str, value: object = None, header: str = "") -> Any:
        reply = await self.fetch_body(path, value, header)
        return json.loads(reply) if reply else None

    async def fetch_body(self, path: str, value: object = None, header: str = "") -> bytes:
        """POSTs `value`, or GETs if there is none."""
        streams = self._idle.pop() if self._idle else await asyncio.open_connection(HOST, self._port)
        reader, writer = streams
        method, body = ("GET", "") if value is None else ("POST", json.dumps(value))
        extra = header and f"{header}\r\n"
        writer.write(
            f"{method} {path} HTTP/1.1\r\nhost: {HOST}:{self._port}\r\ncontent-type: application/json\r\n"
            f"{extra}content-length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if length is None and not head.startswith(b"HTTP/1.1 204"):
            raise ValueError(f"the reply has no length: {head!r}")
        reply = await reader.readexactly(int(length[1]) if length else 0)
        self._idle.append(streams)
        if not head.startswith(b"HTTP/1.1 2"):
            raise HttpError(head + reply)
        return reply
