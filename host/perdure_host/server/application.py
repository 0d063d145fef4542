"""The ASGI application: access checks, routing, error responses, metrics and the access log."""

import asyncio
import contextlib
import logging
import time

from perdure import codec

from ..api.host import Host
from ..client.server_info import ServerInfo
from ..errors import InvalidRequest, NotFound, PerdureError, Stopped
from .access import AccessControl
from .admission import AdmissionController
from .asgi import Receive, Scope, Send
from .cors import build_cors_headers, build_preflight_response, parse_origins
from .disconnects import DisconnectWatcher
from .request import Request
from .responses import Response, WrongMethod, build_error_response
from .routes import Routes

_log = logging.getLogger("perdure")


class Application:
    """Serves `host` over HTTP, on any ASGI server and below any `root_path`. The caller opens and closes `host`."""

    def __init__(
        self, host: Host, server_info: ServerInfo, *, require_token: bool, mounted_admin_token: str = ""
    ) -> None:
        self.admission = AdmissionController(host.settings)
        self._access = AccessControl(
            host.settings,
            host.runtime,
            server_info.token,
            require_token=require_token,
            mounted_admin_token=mounted_admin_token,
        )
        self.routes = Routes(host, self._access, self.admission, server_info)
        self._disconnect_watcher = DisconnectWatcher()
        self._allowed_origins = parse_origins(host.settings.allow_origin)
        self._runtime = host.runtime
        self._access_log = host.settings.access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            raise ValueError(f"unsupported ASGI scope type {scope['type']!r}")
        start_time, request = time.perf_counter(), Request(scope, receive, self.admission, self._disconnect_watcher)
        self.admission.request_count += 1
        origin = request.headers.get(b"origin")
        is_shared = origin in self._allowed_origins and request.route != b"admin"
        try:
            response = await self._handle_request(request, None if is_shared else origin, is_shared)
            route = request.route.decode() if request.route in self.routes.table else "unknown"
            self.routes.metrics.request_counts[route, response.status] += 1
            if self._access_log or response.status == 500:
                _log_request(route, scope, response, time.perf_counter() - start_time)
            if self._allowed_origins:
                cors_headers = build_cors_headers(origin) if origin and is_shared else ()
                response = response._replace(headers=(*response.headers, *cors_headers, (b"vary", b"origin")))
            if response.chunks:
                await _send_chunks(send, response)
                return
        finally:
            self.admission.request_count -= 1
            request.close()
        await send_response(send, response)

    async def _handle_request(self, request: Request, origin: bytes | None, is_shared: bool) -> Response:
        """`origin` is checked against the Host header. With `is_shared`, the request has an allowed origin instead."""
        try:
            route = self.routes.table.get(request.route)
            if not (route and route.is_open_to_anyone):
                self._access.check_origin(request.headers.get(b"host", b""), origin)
            if route is None or (request.subpath and not route.has_subpath):
                raise NotFound("there is no such path; /openapi.json lists them")
            if request.scope["method"] not in route.methods:
                if is_shared and request.scope["method"] == "OPTIONS":
                    return build_preflight_response(request.headers, route.methods)
                raise WrongMethod(", ".join(route.methods))
            if not self._runtime.is_store_responsive and request.route != b"healthz":
                # Authentication reads the store.
                await self._runtime.wait_for_store()
            if tracer := self._runtime.tracer:
                with tracer.use_request_context(request.headers):
                    return await route.handler(request)
            return await route.handler(request)
        except PerdureError as error:
            return build_error_response(error)
        except codec.CodecError as error:
            return build_error_response(InvalidRequest(str(error)))
        except asyncio.CancelledError:
            # The server is stopping, or the client has disconnected. An accepted invocation continues in both cases.
            return build_error_response(
                Stopped("the server stopped first; repeat the call with the same Idempotency-Key")
            )
        except Exception:
            _log.exception("the server failed on a request to /%s", request.route.decode())
            return build_error_response(PerdureError("the server failed; its log has the cause"))


async def send_response(send: Send, response: Response) -> None:
    headers = (*response.headers, (b"content-length", b"%d" % len(response.body)))
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body})


async def _send_chunks(send: Send, response: Response) -> None:
    assert response.chunks
    await send({"type": "http.response.start", "status": response.status, "headers": response.headers})
    # A cancellation means that the server is stopping or the client has disconnected.
    with contextlib.suppress(asyncio.CancelledError):
        async with contextlib.aclosing(response.chunks) as chunks:
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": b""})


def _log_request(route: str, scope: Scope, response: Response, seconds: float) -> None:
    # A promise's id is a credential: it is enough to complete the promise.
    path = "/promise/..." if route == "promise" else (scope.get("raw_path") or scope["path"].encode()).decode()
    fields = {"method": scope["method"], "path": path, "status": response.status, "ms": round(seconds * 1000, 2)}
    if response.status == 500:
        message = codec.loads(response.body)["error"]["message"]
        _log.error("request failed", extra={"fields": fields | {"error": message}})
    else:
        _log.info("request", extra={"fields": fields})
