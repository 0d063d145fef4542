"""A real `perdure serve` process, and plain HTTP requests to it."""

import http.client
import json
import signal
import socket
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from .command import Command
from .waiting import TIMEOUT_SECONDS
from .world import GUESTS

SERVED = GUESTS / "served" / "app.py"


class HttpResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body, parse_constant=_reject_constant)

    @property
    def error(self) -> tuple[int, str]:
        return self.status, self.json["error"]["code"]


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


class ServerProcess:
    """Starts a server, on a free port unless the arguments name one, and waits until it takes calls."""

    def __init__(self, perdure: Command, *arguments: object, **env: str) -> None:
        self.process = process = perdure.start("serve", "--port", 0, *arguments, piped=False, **env)
        assert process.stdout and process.stderr
        #: The lines of its log so far.
        self.log: list[str] = []
        stderr, process.stderr = process.stderr, None

        def read_log() -> None:
            with stderr:
                self.log.extend(stderr)

        self._reader = threading.Thread(target=read_log, daemon=True)
        self._reader.start()
        serving, inspector = process.stdout.readline(), process.stdout.readline()
        if not inspector:
            self._reader.join(TIMEOUT_SECONDS)
        assert inspector, "".join(self.log)
        self.url, self.link = serving.split()[-1], inspector.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        settings = perdure.env | env
        data = arguments[arguments.index("--data") + 1] if "--data" in arguments else settings["PERDURE_DATA"]
        self.token = settings.get("PERDURE_TOKEN") or (perdure.directory / str(data) / "token").read_text().strip()

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        self.process.send_signal(how)
        status = self.process.wait(TIMEOUT_SECONDS)
        self._reader.join(TIMEOUT_SECONDS)
        return status

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)

    def request(self, method: str, path: str, body: Any = b"", headers: Mapping[str, str] = {}) -> HttpResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path: str, token: str | None = None, **headers: str) -> HttpResponse:
        return self.request("GET", path, None, _build_auth_headers(token) | headers)

    def post(
        self, path: str, body: Any = b"", *, key: str | None = None, token: str | None = None, **headers: str
    ) -> HttpResponse:
        """A dict is sent as JSON."""
        return self.request(
            "POST", path, body, _build_auth_headers(token) | headers | ({} if key is None else {_KEY: key})
        )

    def admin(self, operation: str, **arguments: Any) -> Any:
        answer = self.post(f"/admin/{operation}", arguments, token=self.token)
        assert answer.status == 200, answer.body
        return answer.json


_KEY = "Idempotency-Key"


def _build_auth_headers(token: str | None) -> dict[str, str]:
    return {} if token is None else {"Authorization": f"Bearer {token}"}
