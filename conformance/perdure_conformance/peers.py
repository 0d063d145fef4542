"""Loopback peers beyond plain HTTP: a server with TLS, and one for WebSockets."""

import asyncio
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from aiohttp import WSMsgType, web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from .server import Server

#: The HTTP clients with which the `effects` guest can reach a peer.
LIBRARIES = ["perdure", "perdure-async", "urllib", "requests", "httpx", "httpx-async"]


def create_certificates(directory: Path) -> tuple[Path, ssl.SSLContext]:
    """The file of a new authority's certificate, and a server's context that it has certified for 127.0.0.1."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now = datetime.now(UTC)

    def sign_certificate(name: str, public: ec.EllipticCurvePublicKey, *extensions: x509.ExtensionType) -> bytes:
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (directory.name, name))
        builder = x509.CertificateBuilder(
            issuer, subject, public, x509.random_serial_number(), now - timedelta(days=1), now + timedelta(days=1)
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
        ):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    directory.mkdir()
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    authority, chain = directory / "authority.pem", directory / "server.pem"
    authority.write_bytes(
        sign_certificate(
            directory.name, authority_key.public_key(), x509.BasicConstraints(True, None), signs_certificates
        )
    )
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    chain.write_bytes(sign_certificate("server", key.public_key(), address) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(chain)
    return authority, context


class SecureServer(Server):
    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__()
        self._http.socket = context.wrap_socket(self._http.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"https://127.0.0.1:{self.port}"


@dataclass
class Connection:
    request: web.Request
    socket: web.WebSocketResponse
    messages: list[str | bytes] = field(default_factory=list)
    ended: bool = False

    def abort_connection(self) -> None:
        """Ends it with no close frame, as a network fault does."""
        assert self.request.transport is not None
        self.request.transport.abort()


class SocketServer:
    """Records each connection and its messages. At the path /echo it echoes every message."""

    def __init__(self, context: ssl.SSLContext | None = None) -> None:
        self.connections: list[Connection] = []
        self.url = ""
        self._context = context
        app = web.Application()
        app.router.add_get("/{path:.*}", self._serve_socket)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01)

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._context).start()
        self.url = f"{'wss' if self._context else 'ws'}://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self._runner.cleanup())

    async def _serve_socket(self, request: web.Request) -> web.WebSocketResponse:
        connection = Connection(request, socket := web.WebSocketResponse(protocols=["chat"], max_msg_size=0))
        await socket.prepare(request)
        self.connections.append(connection)
        try:
            async for message in socket:
                if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    connection.messages.append(data := message.data)
                    if request.path == "/echo":
                        await (socket.send_str(data) if isinstance(data, str) else socket.send_bytes(data))
        finally:
            connection.ended = True
        return socket
