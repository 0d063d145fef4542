"""The route table and its handlers."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import quote

from perdure import codec

from ..agents.references import Arguments, Call, Target
from ..api import wire
from ..api.host import Host
from ..api.operations import AnyOperation, Operations, get_operation
from ..api.tokens import ADMIN_PRINCIPAL
from ..client.server_info import PROOF_HEADER, ServerInfo
from ..errors import Conflict, InvalidRequest, InvocationError, NotFound
from ..oplog.entries import ANONYMOUS
from ..time_slices import run_conversion
from .access import AccessControl
from .admission import AdmissionController
from .events import EVENT_STREAM, open_event_stream
from .metrics import Metrics
from .paths import decode_segment, parse_agent_path, parse_path
from .request import Request
from .responses import JSON_HEADERS, Response
from .static import serve_inspector_file
from .webhooks import handle_webhook

_POST, _GET = ("POST",), ("GET", "HEAD")
#: After a client disconnects, its call has this long to be validated and queued.
_DISCONNECT_GRACE_SECONDS = 2
_NO_STORE_HEADERS = (*JSON_HEADERS, (b"cache-control", b"no-store"))
_CLIENT_OPERATIONS = Operations.identify, Operations.open_stream, Operations.read_items, Operations.cancel


class Route(NamedTuple):
    methods: tuple[str, ...]
    handler: Callable[[Request], Awaitable[Response]]
    has_subpath: bool = False
    #: Whether it takes requests for any Host and from any Origin.
    is_open_to_anyone: bool = False


class Routes:
    def __init__(
        self, host: Host, access: AccessControl, admission: AdmissionController, server_info: ServerInfo
    ) -> None:
        self._host = host
        self._access = access
        self._admission = admission
        self._server_info = server_info
        self._max_payload_bytes = host.settings.max_payload_bytes
        self.metrics = Metrics(host.runtime, admission)
        #: Set once the app is deployed. Calls wait for it, so that none runs on the previous revision.
        self.ready = asyncio.Event()
        #: By the first segment of the path.
        self.table = {
            b"call": Route(_POST, self._handle_call, has_subpath=True),
            b"send": Route(_POST, self._handle_send, has_subpath=True),
            b"cancel": Route(_POST, self._handle_cancel, has_subpath=True),
            b"client": Route(_POST, self._handle_client_operation, has_subpath=True),
            b"webhook": Route(_POST, self._handle_webhook, has_subpath=True, is_open_to_anyone=True),
            b"promise": Route(_POST, self._handle_promise, has_subpath=True),
            b"admin": Route(_POST, self._handle_admin, has_subpath=True),
            b"healthz": Route(_GET, self._handle_health),
            b"metrics": Route(_GET, self._handle_metrics),
            b"openapi.json": Route(_GET, self._handle_openapi),
            b"ui": Route(_GET, self._handle_inspector, has_subpath=True),
            b"": Route(_GET, self._handle_root),
        }

    async def _read_call(
        self, request: Request, operation: AnyOperation
    ) -> tuple[Target, str, Arguments, str | None, str | None]:
        """Authenticates, admits and parses a call.

        Without a subpath, the body has the whole call, as `Client` sends it.
        """
        principal = await self._access.authenticate_request(request.headers)
        self._admission.admit_request()
        body = await request.read_body(self._max_payload_bytes, "max_payload_bytes")
        if not self.ready.is_set():
            await self.ready.wait()
        if request.subpath:
            target, method = parse_path(self._host.runtime.catalog, request.subpath, request.query)
            named = await run_conversion(len(body), lambda: wire.decode_object(body))
            return target, method, Arguments((), named), request.get_idempotency_key(), principal
        fields = await run_conversion(len(body), lambda: operation.signature.decode_arguments(body))
        if fields["principal"] is not None:
            raise InvalidRequest("a call's principal comes from its token")
        key = request.get_idempotency_key() if fields["key"] is None else fields["key"]
        return fields["target"], fields["method"], fields["arguments"], key, principal

    async def _handle_call(self, request: Request) -> Response:
        target, method, arguments, key, principal = await self._read_call(request, Operations.call)
        request.cancel_on_disconnect(_DISCONNECT_GRACE_SECONDS)
        start_time = time.perf_counter()
        if EVENT_STREAM in request.headers.get(b"accept", b""):

            def record_outcome(code: str) -> None:
                self.metrics.record_call(target.agent_type, method, code, time.perf_counter() - start_time)

            call, last_event_id = Call(target, method, arguments, key, principal), request.headers.get(b"last-event-id")
            return await open_event_stream(self._host.admin, call, last_event_id, record_outcome)
        try:
            result = await self._host.admin.call(target, method, arguments, key, principal)
        except InvocationError as error:
            self.metrics.record_call(target.agent_type, method, error.code, time.perf_counter() - start_time)
            raise
        self.metrics.record_call(target.agent_type, method, "ok", time.perf_counter() - start_time)
        if request.subpath:
            return Response(200, result.encode())
        return Response(200, await run_conversion(len(result), lambda: wire.encode_json(result)))

    async def _handle_send(self, request: Request) -> Response:
        key = await self._host.admin.send(*await self._read_call(request, Operations.send))
        return (
            Response(202, wire.encode_json({"key": key})) if request.subpath else Response(200, wire.encode_json(key))
        )

    async def _authenticate_owner(self, request: Request) -> str | None:
        """Returns the principal whose calls the request may read or cancel, or None for the admin, who may any."""
        principal = await self._access.authenticate_request(request.headers)
        return None if principal == ADMIN_PRINCIPAL else principal or ANONYMOUS

    async def _handle_cancel(self, request: Request) -> Response:
        """Cancels a call, under any load, since that reduces it."""
        owner, admin = await self._authenticate_owner(request), self._host.admin
        if (key := request.get_idempotency_key()) is None:
            raise InvalidRequest("this needs the header Idempotency-Key, with the key of the call to cancel")
        await self.ready.wait()
        target = parse_agent_path(self._host.runtime.catalog, request.subpath, request.query)
        await admin.cancel(await admin.identify(target), key, True, owner)
        return Response(200, b'{"cancelled":true}')

    async def _handle_client_operation(self, request: Request) -> Response:
        """Runs an operation that `Client` needs for its own calls, as the token's principal."""
        operation = get_operation(decode_segment(request.subpath))
        if operation not in _CLIENT_OPERATIONS:
            raise NotFound(f"the operation {operation.name!r} is under /admin")
        starts_work = operation.starts_work
        principal = (
            await self._access.authenticate_request(request.headers)
            if starts_work
            else await self._authenticate_owner(request)
        )
        if operation is not Operations.cancel:
            self._admission.admit_request()
        body = await request.read_body(self._max_payload_bytes, "max_payload_bytes")
        arguments = operation.signature.decode_arguments(body)
        if "principal" in arguments:
            arguments["principal"] = principal
        await self.ready.wait()
        if operation.waits:
            request.cancel_on_disconnect(_DISCONNECT_GRACE_SECONDS)
        return await self._run_operation(operation, arguments)

    async def _handle_webhook(self, request: Request) -> Response:
        self._admission.admit_request()
        body = await request.read_body(self._host.settings.max_webhook_bytes, "max_webhook_bytes")
        await self.ready.wait()
        return await handle_webhook(self._host, request, body)

    async def _handle_promise(self, request: Request) -> Response:
        """Completes a promise. Needs no token: its id is unguessable, and is often given to another service."""
        self._admission.admit_request()
        value = wire.decode_json(await request.read_body(self._max_payload_bytes, "max_payload_bytes") or b"null")
        if not await self._host.admin.complete_promise(decode_segment(request.subpath), codec.dumps(value)):
            raise Conflict("the promise has a value already, and keeps it")
        return Response(200, b'{"completed":true}')

    async def _handle_admin(self, request: Request) -> Response:
        self._access.require_admin(request.headers.get(b"authorization"))
        operation = get_operation(decode_segment(request.subpath))
        if operation.starts_work:
            # Other operations are admitted under any load, because operators need them to diagnose and reduce it.
            self._admission.admit_request()
        # Large enough for a deployment's initial files in base64.
        body = await request.read_body(
            self._host.settings.max_files_bytes * 3 // 2 + 2 * self._max_payload_bytes, "max_files_bytes"
        )
        arguments = operation.signature.decode_arguments(body)
        if operation.starts_work:
            await self.ready.wait()
        if operation.waits:
            # No grace period: a rerun of an interrupted command joins only an invocation that nobody awaits.
            request.cancel_on_disconnect(0)
        return await self._run_operation(operation, arguments)

    async def _run_operation(self, operation: AnyOperation, arguments: dict[str, Any]) -> Response:
        result = await getattr(self._host.admin, operation.name)(**arguments)
        return Response(200, wire.encode_json(result), _NO_STORE_HEADERS)

    async def _handle_health(self, request: Request) -> Response:
        headers = (*_NO_STORE_HEADERS, (PROOF_HEADER.encode(), self._server_info.compute_proof(request.query).encode()))
        if not self._host.available:
            return Response(503, b'{"error":{"code":"unavailable","message":"the database is unreachable"}}', headers)
        if self._host.runtime.get_commit_error():
            error = {"code": "storage", "message": "the latest commit failed, as on a full disk; the log has the cause"}
            return Response(503, wire.encode_json({"error": error}), headers)
        scheduler = self._host.runtime.get_scheduler_health()
        if scheduler.is_failing:
            error = {"code": "timers-failing", "message": "the timer loop is failing; the log has the cause"}
            return Response(503, wire.encode_json({"error": error}), headers)
        if self.ready.is_set():
            errors = {"timer_errors": scheduler.error_count} if scheduler.error_count else {}
            return Response(200, wire.encode_json({"status": "ok", **errors}), headers)
        return Response(503, b'{"error":{"code":"starting","message":"the app is being deployed"}}', headers)

    async def _handle_metrics(self, request: Request) -> Response:
        await self._access.authenticate_request(request.headers)
        return await self.metrics.build_response()

    async def _handle_openapi(self, request: Request) -> Response:
        from .openapi import build_document

        await self._access.authenticate_request(request.headers)
        self._admission.admit_request()
        await self.ready.wait()
        require_token = await self._access.requires_token(request.headers)
        document = build_document(self._host.runtime.catalog, require_token=require_token)
        if root_path := request.scope.get("root_path"):
            document["servers"] = [{"url": root_path}]
        return Response(200, wire.encode_json(document))

    async def _handle_inspector(self, request: Request) -> Response:
        # The page's links are relative to /ui, so that it works below any prefix.
        if request.scope["path"].endswith(("/ui/", "/ui/index.html")):
            return await self._handle_root(request)
        return serve_inspector_file(decode_segment(request.subpath))

    async def _handle_root(self, request: Request) -> Response:
        return Response(302, b"", ((b"location", quote(request.scope.get("root_path", "") + "/ui").encode()),))
