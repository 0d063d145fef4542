"""A loopback HTTP server whose responses a case writes piece by piece."""

import asyncio
import contextlib
import http.client
import io
from typing import Self

from .waiting import wait_until_async


class Exchange:
    """One request, and the means to answer it. The body is chunked unless `send_head` is given a Content-Length."""

    def __init__(self, head: bytes, writer: asyncio.StreamWriter) -> None:
        request_line, _, fields = head.partition(b"\r\n")
        self.method, self.path, _ = request_line.decode().split()
        self.headers = http.client.parse_headers(io.BytesIO(fields))
        self.key = self.headers["Idempotency-Key"]
        self.body = b""
        self.is_closed = False
        self.sent_size = 0
        self._writer = writer
        self._is_chunked = self._has_head = False

    def send_head(self, status: int = 200, headers: dict[str, object] | None = None) -> None:
        self._has_head, self._is_chunked = True, "Content-Length" not in (headers or {})
        fields = (headers or {}) | ({"Transfer-Encoding": "chunked"} if self._is_chunked else {})
        lines = [f"HTTP/1.1 {status} Status", *(f"{name}: {value}" for name, value in fields.items())]
        self._writer.write("\r\n".join([*lines, "Connection: close", "", ""]).encode())

    async def send(self, data: bytes, *, is_last: bool = False) -> None:
        """Returns once the client's buffers have room again, or it has closed the connection."""
        if not self._has_head:
            self.send_head()
        framed = b"%x\r\n%s\r\n" % (len(data), data) if self._is_chunked and data else data
        self._writer.write(framed + b"0\r\n\r\n" if is_last and self._is_chunked else framed)
        self.sent_size += len(data)
        with contextlib.suppress(ConnectionError):
            await self._writer.drain()

    def close(self) -> None:
        self._writer.close()


class StreamServer:
    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self._accepted_count = 0
        self.url = ""

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._serve_connection, "127.0.0.1", 0, backlog=512)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self._server.abort_clients()
        await self._server.wait_closed()

    async def accept_request(self) -> Exchange:
        """Waits for the oldest request that has not been returned yet."""
        await wait_until_async(lambda: len(self.exchanges) > self._accepted_count)
        self._accepted_count += 1
        return self.exchanges[self._accepted_count - 1]

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            exchange = Exchange(await reader.readuntil(b"\r\n\r\n"), writer)
            exchange.body = await reader.readexactly(int(exchange.headers.get("Content-Length", 0)))
            self.exchanges.append(exchange)
            try:
                await reader.read()
            finally:
                exchange.is_closed = True
