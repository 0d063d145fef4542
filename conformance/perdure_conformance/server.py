"""A loopback HTTP server that records every request, and responds as a test configures it."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from .waiting import TIMEOUT_SECONDS


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes
    #: False while the request is held, and permanently if it was dropped.
    answered: bool = False
    #: Its position among the server's requests, from 1.
    number: int = 0

    @property
    def key(self) -> str | None:
        return self.headers["Idempotency-Key"]


@dataclass
class Reply:
    body: bytes = b""
    status: int = 200
    headers: dict[str, object] = field(default_factory=dict)


class Server:
    """By default it answers with JSON that has the request's `number`, `method`, `path` and `body`.

    `routes[path]`, with no query, takes the Request and returns a Reply, or None to close the connection.
    """

    def __init__(self, port: int = 0) -> None:
        self.requests: list[Request] = []
        self.routes: dict[str, Callable[[Request], Reply | None]] = {}
        self._lock = threading.Lock()
        self._gates: list[threading.Event] = []
        self._http = _Http(("127.0.0.1", port), _Handler)
        self._http.owner = self
        self.port = self._http.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for gate in self._gates:
            gate.set()
        self._http.shutdown()
        self._http.server_close()

    def record_request(self, request: Request) -> None:
        with self._lock:
            request.number = len(self.requests) + 1
            self.requests.append(request)

    def seen(self, path: str) -> list[Request]:
        return [request for request in self.requests if request.path == path]

    def hold(self, path: str, *, answer: bool = True) -> threading.Event:
        """Keeps the next request to `path` waiting until the returned event is set; then answers or drops it."""
        gate = threading.Event()
        self._gates.append(gate)

        def route(request: Request) -> Reply | None:
            del self.routes[path]
            gate.wait(TIMEOUT_SECONDS)
            return self.echo(request) if answer else None

        self.routes[path] = route
        return gate

    def echo(self, request: Request) -> Reply:
        facts = {"number": request.number, "method": request.method, "path": request.path}
        return Reply(json.dumps(facts | {"body": request.body.decode("latin-1")}).encode())


class _Http(ThreadingHTTPServer):
    request_queue_size = 512
    owner: Server

    def handle_error(self, request: object, client_address: object) -> None:
        """A killed host breaks its connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Http

    def _handle_request(self) -> None:
        server = self.server.owner
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(body) < size:
            # The host died while it was sending.
            self.close_connection = True
            return
        request = Request(self.command, self.path, self.headers, body)
        route = server.routes.get(self.path.partition("?")[0], server.echo)
        server.record_request(request)
        reply = route(request)
        if reply is None:
            self.close_connection = True
            return
        request.answered = True
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _handle_request

    def log_message(self, format: str, *_: object) -> None:
        pass
