"""Opens WebSockets with aiohttp, on connections from the dialer."""

import asyncio
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from .dialer import Dialer
from .messages import HttpError, Request, Response
from .secrets import Secrets
from .sockets import Socket
from .target import Target

_HEARTBEAT_SECONDS = 30


@dataclass
class _Handshake:
    request: Request
    target: Target
    is_connected: bool = False


_handshake: ContextVar[_Handshake] = ContextVar("handshake")


class _Connector(aiohttp.BaseConnector):
    """The base class cannot connect by itself, so no connection can bypass the dialer's guard."""

    def __init__(self, dialer: Dialer) -> None:
        super().__init__(limit=0, force_close=True)
        self._dialer = dialer

    async def _create_connection(self, *_: Any, **__: Any) -> ResponseHandler:
        handshake = _handshake.get()
        request = handshake.request
        connection = await self._dialer.open_connection(
            handshake.target, request.authorities, request.connect_timeout_seconds, can_forward=False
        )
        if connection.is_closed:
            raise HttpError("connect", "the peer closed the connection")
        protocol = self._factory()
        connection.transport.set_protocol(protocol)
        protocol.connection_made(connection.transport)
        handshake.is_connected = True
        return protocol


async def _refuse_redirect(_session: object, _context: object, details: aiohttp.TraceRequestRedirectParams) -> None:
    """Rejects a redirect in a WebSocket handshake, which aiohttp would follow with the secrets attached."""
    details.response.close()
    raise HttpError(
        "invalid", f"the server answered with the redirect {details.response.status}; connect to its target"
    )


class WebSocketClient:
    def __init__(self, dialer: Dialer, max_message_bytes: int) -> None:
        self._max_message_bytes = max_message_bytes
        tracing = aiohttp.TraceConfig()
        tracing.on_request_redirect.append(_refuse_redirect)
        self._session = aiohttp.ClientSession(
            connector=_Connector(dialer),
            # All agents share this session, so it must keep no cookies.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "perdure"},
            timeout=aiohttp.ClientTimeout(),
            trace_configs=[tracing],
            max_line_size=64 << 10,
            max_field_size=64 << 10,
        )
        # Otherwise aiohttp repeats the handshake when the connection breaks, which only the retry policy may decide.
        # The attribute is private. The assertion fails, in every WebSocket test, if aiohttp removes it.
        assert self._session._retry_connection
        self._session._retry_connection = False

    async def close(self) -> None:
        await self._session.close()

    async def open_socket(
        self,
        request: Request,
        target: Target,
        headers: Sequence[tuple[str, bytes]],
        protocols: Sequence[str],
        secrets: Secrets,
    ) -> Socket | Response:
        """An open WebSocket, or the response with which the server declined.

        Each failure becomes an HttpError, since the library's own text may quote the URL or a header.
        """
        _handshake.set(handshake := _Handshake(request, target))
        texts = [(name, _decode_header(value)) for name, value in headers]
        if any(not (name + value).replace("\t", "").isprintable() or ":" in name for name, value in texts):
            raise HttpError("invalid", "a header is malformed")
        try:
            async with asyncio.timeout(request.timeout_seconds):
                connection = await self._session.ws_connect(
                    URL(f"{'wss' if target.is_secure else 'ws'}://{target.authority}{target.path}", encoded=True),
                    headers=texts,
                    protocols=protocols,
                    autoping=False,
                    heartbeat=_HEARTBEAT_SECONDS,
                    max_msg_size=self._max_message_bytes + 1,
                )
        except aiohttp.WSServerHandshakeError as declined:
            return Response(declined.status, list(declined.headers.items()) if declined.headers else [], b"")
        except TimeoutError:
            kind, missing = ("timeout", "answer") if handshake.is_connected else ("connect", "connection")
            raise HttpError(kind, f"no {missing} within {request.timeout_seconds:g} s") from None
        except ValueError:
            raise HttpError("invalid", "the URL, a header or a subprotocol is malformed") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise HttpError("lost", f"the connection failed ({type(error).__name__})") from None
        return Socket(connection, secrets, self._max_message_bytes)


def _decode_header(value: bytes) -> str:
    """aiohttp writes headers as UTF-8."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")
