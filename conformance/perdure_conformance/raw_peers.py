"""Loopback peers that work on bytes: a server whose responses may be malformed, and an HTTP proxy."""

import contextlib
import http.client
import io
import socket
import socketserver
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple, Self
from urllib.parse import urlsplit


class RawRequest(NamedTuple):
    line: str
    headers: list[tuple[str, str]]
    body: bytes


def _read_head(stream: io.BufferedIOBase) -> RawRequest | None:
    line = stream.readline().decode("latin-1").rstrip("\r\n")
    return RawRequest(line, http.client.parse_headers(stream).items(), b"") if line else None


def _read_body(stream: io.BufferedIOBase, request: RawRequest) -> bytes:
    headers = {name.lower(): value for name, value in request.headers}
    if headers.get("transfer-encoding") != "chunked":
        return stream.read(int(headers.get("content-length", 0)))
    body = b""
    while size := int(stream.readline(), 16):
        body += stream.read(size + 2)[:-2]
    stream.readline()
    return body


class _LoopbackServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.requests: list[RawRequest] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        with contextlib.suppress(OSError), request.makefile("rb") as stream:
            self.serve_connection(request, stream)

    def serve_connection(self, connection: socket.socket, stream: io.BufferedIOBase) -> None:
        raise NotImplementedError


class RawServer(_LoopbackServer):
    """`respond` gives the response's bytes, and then `keep`, `close`, `reset` or `stall` for the connection."""

    def __init__(self, respond: Callable[[RawRequest], tuple[bytes, str]]) -> None:
        super().__init__()
        self._respond = respond

    def serve_connection(self, connection: socket.socket, stream: io.BufferedIOBase) -> None:
        ending = "keep"
        while ending == "keep" and (request := _read_head(stream)):
            self.requests.append(request := request._replace(body=_read_body(stream, request)))
            response, ending = self._respond(request)
            connection.sendall(response)
        if ending == "stall":
            stream.read()
        elif ending == "reset":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.close()


class Proxy(_LoopbackServer):
    """Records the first request of each connection. It connects to 127.0.0.1, whichever host that request names."""

    def serve_connection(self, connection: socket.socket, stream: io.BufferedIOBase) -> None:
        if not (request := _read_head(stream)):
            return
        self.requests.append(request)
        method, target, _ = request.line.split()
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        with socket.create_connection(("127.0.0.1", url.port or 0)) as upstream:
            if method == "CONNECT":
                connection.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                headers = [f"{name}: {value}" for name, value in request.headers if name != "Proxy-Authorization"]
                upstream.sendall("\r\n".join([f"{method} {url.path} HTTP/1.1", *headers, "", ""]).encode("latin-1"))
            threading.Thread(target=_copy_bytes, args=(upstream.recv, connection), daemon=True).start()
            _copy_bytes(stream.read1, upstream)


def _copy_bytes(read: Callable[[int], bytes], destination: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := read(1 << 16):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)
