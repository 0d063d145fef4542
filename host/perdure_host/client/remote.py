"""`Operations` implemented by HTTP requests to a server."""

import asyncio
import contextlib
import functools
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from ..api import wire
from ..api.operations import AnyOperation, AsyncFunction, Operations
from ..errors import InvalidRequest, Stopped, Unreachable
from ..net.connection import Connection
from ..net.guard import normalize_host
from ..net.messages import Response
from ..settings import Settings
from .connections import ConnectionPool, create_unreachable_error
from .server_info import PROOF_HEADER, ServerInfo, read_server_info

_PROOF_TIMEOUT_SECONDS = 30
_RECONNECT_ATTEMPTS, _RECONNECT_DELAY_SECONDS = 120, 0.25


class Remote:
    """A connection pool for one server. Requests have no timeout, and only a client's `read_items` is retried.

    With `server_info`, the server must prove on each connection that it wrote that file. After a restart of the
    server, the file is read again from `directory`.
    """

    def __init__(
        self, url: str, token: str = "", server_info: ServerInfo | None = None, directory: Path | None = None
    ) -> None:
        self.url = _validate_url(url)
        self._token = token
        self._server_info = server_info
        self._directory = directory
        self._pool = ConnectionPool(self.url)
        #: Every operation, through /admin.
        self.admin = Operations(functools.partial(self._bind_operation, "/admin/"))
        #: Only the operations on calls. They need no admin token, and run as the token's principal.
        self.public = Operations(self._bind_public_operation)

    def _bind_public_operation(self, operation: AnyOperation) -> AsyncFunction:
        request_operation = self._bind_operation("/" if operation.name in ("call", "send") else "/client/", operation)

        async def request_until_reconnected(*args: Any, **kwargs: Any) -> Any:
            for _ in range(_RECONNECT_ATTEMPTS):
                with contextlib.suppress(Unreachable, Stopped):
                    return await request_operation(*args, **kwargs)
                await asyncio.sleep(_RECONNECT_DELAY_SECONDS)
            return await request_operation(*args, **kwargs)

        return request_until_reconnected if operation is Operations.read_items else request_operation

    def _bind_operation(self, prefix: str, operation: AnyOperation) -> AsyncFunction:
        async def request_operation(*args: Any, **kwargs: Any) -> Any:
            body = operation.signature.encode_arguments(args, kwargs)
            response_body = await self._post(prefix + operation.name, body)
            try:
                return operation.signature.decode_result(response_body)
            except msgspec.ValidationError as error:
                raise create_unreachable_error(
                    f"{self.url} ran `{operation.name}`, but its result is not one of this version ({error}); "
                    "restart the server with the same version of Perdure as this client"
                ) from None

        return request_operation

    async def close(self) -> None:
        await self._pool.close()

    async def connect(self) -> None:
        """Opens a connection for the next request, or raises Unreachable."""
        self._pool.release_connection(await self._open_connection())

    async def _post(self, path: str, body: bytes) -> bytes:
        connection = self._pool.take_idle_connection() or await self._open_connection()
        headers = {"Content-Type": "application/json"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        try:
            response = await self._pool.send_request(connection, "POST", path, headers, body)
        finally:
            self._pool.release_connection(connection)
        if error_classes := _get_header(response, wire.ERROR_HEADER):
            raise wire.decode_error(response.body, error_classes)
        if response.status != 200 or _get_header(response, "content-type") != "application/json":
            raise create_unreachable_error(
                f"{self.url} returned status {response.status}, which is not a Perdure response; check the URL"
            )
        return response.body

    async def _open_connection(self) -> Connection:
        connection = await self._pool.open_connection()
        try:
            if self._server_info:
                await self._verify_identity(connection, self._server_info)
        except BaseException:
            connection.abort()
            self._pool.release_connection(connection)
            raise
        return connection

    async def _verify_identity(self, connection: Connection, server_info: ServerInfo) -> None:
        challenge, proof = secrets.token_hex(16), None
        with contextlib.suppress(Unreachable, TimeoutError):
            async with asyncio.timeout(_PROOF_TIMEOUT_SECONDS):
                response = await self._pool.send_request(connection, "HEAD", f"/healthz?{challenge}", {})
            proof = _get_header(response, PROOF_HEADER) if connection.is_idle else None
        if proof == server_info.compute_proof(challenge.encode()):
            return
        latest_info = self._directory and read_server_info(self._directory)
        if not latest_info or latest_info.url != self.url or proof != latest_info.compute_proof(challenge.encode()):
            raise Unreachable(f"the server at {self.url} has stopped")
        self._server_info, self._token = latest_info, latest_info.token


def _get_header(response: Response, name: str) -> str | None:
    return next((value for key, value in response.headers if key.lower() == name), None)


def _validate_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and normalize_host(parts.hostname or "") and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isprintable()) or parts.query or parts.fragment or parts.username is not None:
        raise InvalidRequest("a server's URL is like http://127.0.0.1:9881, with no query or password")
    return url.rstrip("/")


def create_remote(url: str, settings: Settings) -> Remote:
    """Returns a client for `url`. Without `settings.token`, uses the local token if `url` serves `settings.data`."""
    server_info = None if settings.token else read_server_info(Path(settings.data))
    if server_info and server_info.url == url.rstrip("/").replace("//localhost:", "//127.0.0.1:"):
        return Remote(server_info.url, server_info.token, server_info, Path(settings.data))
    return Remote(url, settings.token)
