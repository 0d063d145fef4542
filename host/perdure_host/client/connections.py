"""A client's connections to one server. They use the host's HTTP/1.1 code, since aiohttp is slow to import."""

import asyncio
import functools
import posixpath
import select
import socket
import ssl
import sys
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from ..errors import InvalidRequest, Unreachable
from ..net.connection import Connection, Exchange, connect_addresses
from ..net.guard import format_host_port
from ..net.messages import HttpError, Response

_CONNECT_TIMEOUT_SECONDS = 10
# Common proxies close an idle connection after 5 s, and a request that meets the close has an unknown outcome.
_MAX_IDLE_SECONDS = 4
_DEFAULT_HEADERS = {"User-Agent": "perdure", "Accept": "application/json", "Accept-Encoding": "identity"}


def create_unreachable_error(message: str) -> Unreachable:
    """Returns the error for a request that the server may have received."""
    error = Unreachable(message)
    error.sent = True
    return error


class ConnectionPool:
    """A connection that is taken or opened must be released."""

    def __init__(self, url: str) -> None:
        self.url = url
        parts = urlsplit(url)
        self._is_secure = parts.scheme == "https"
        self._host = (parts.hostname or "").encode("idna").decode()
        self._port = parts.port or (443 if self._is_secure else 80)
        self._authority = format_host_port(self._host, self._port).removesuffix("" if parts.port else f":{self._port}")
        self._path_prefix = quote(posixpath.normpath(parts.path or "/").rstrip("/"), safe="/%:@!$&'()*+,;=")
        self._used_connections: set[Connection] = set()
        # Each with the timer that closes it, the latest last.
        self._idle_connections: dict[Connection, asyncio.TimerHandle] = {}

    @functools.cached_property
    def _tls_context(self) -> ssl.SSLContext | None:
        return ssl.create_default_context() if self._is_secure else None

    def take_idle_connection(self) -> Connection | None:
        while self._idle_connections:
            connection, timer = self._idle_connections.popitem()
            timer.cancel()
            if connection.is_idle and not _is_readable(connection):
                self._used_connections.add(connection)
                return connection
            connection.abort()
        return None

    async def open_connection(self) -> Connection:
        loop, context = asyncio.get_running_loop(), self._tls_context
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                addresses = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
                connection = await connect_addresses(addresses, context, self._host)
        except OSError as error:
            cause = str(error) or f"no answer within {_CONNECT_TIMEOUT_SECONDS} s"
            raise Unreachable(f"cannot connect to {self.url}; is `perdure serve` running? ({cause})") from None
        self._used_connections.add(connection)
        return connection

    def release_connection(self, connection: Connection) -> None:
        self._used_connections.discard(connection)
        if connection.is_idle:
            loop = asyncio.get_running_loop()
            self._idle_connections[connection] = loop.call_later(_MAX_IDLE_SECONDS, self._close_idle, connection)
        else:
            connection.abort()

    def _close_idle(self, connection: Connection) -> None:
        self._idle_connections.pop(connection).cancel()
        connection.abort()

    async def send_request(
        self, connection: Connection, method: str, path: str, headers: Mapping[str, str], body: bytes = b""
    ) -> Response:
        """Afterwards `connection.is_idle` tells whether it can take another request."""
        fields = {"Host": self._authority, "Content-Length": str(len(body)), **_DEFAULT_HEADERS, **headers}
        try:
            encoded_fields = [(name, value.encode(errors="surrogateescape")) for name, value in fields.items()]
            exchange = Exchange(method, self._path_prefix + path, encoded_fields, body)
        except HttpError:
            raise InvalidRequest("the token or the server's URL has a character that HTTP does not allow") from None
        try:
            reader = await connection.start_exchange(exchange, None, sys.maxsize)
            response = await reader.read_whole(None, sys.maxsize)
        except HttpError as error:
            raise create_unreachable_error(
                f"the connection to {self.url} was lost ({error}); the request may have been carried out"
            ) from None
        connection.is_idle, connection.max_buffer_bytes = reader.is_connection_reusable, None
        return response

    async def close(self) -> None:
        """Closes every connection, which fails the requests in progress."""
        for connection in list(self._idle_connections):
            self._close_idle(connection)
        for connection in self._used_connections:
            connection.abort()
        # A transport closes its socket in the next iteration of the event loop.
        await asyncio.sleep(0)


def _is_readable(connection: Connection) -> bool:
    """Returns whether the server has closed an idle connection while the event loop was blocked."""
    poller = select.poll()
    poller.register(connection.transport.get_extra_info("socket"), select.POLLIN)
    return bool(poller.poll(0))
