"""`perdure:agent/http`. The oplog keeps a request's method, origin and endpoint, and only a hash of the rest."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from ...errors import Divergence
from ...hostcalls.in_flight import InFlightCall, Job
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...net import redaction
from ...net.endpoints import describe_endpoint
from ...net.messages import FRAMING_HEADERS, BodyMode, HttpError, Request, Response
from ...net.secrets import rewrite_header, strip_tags
from ...oplog.entries import Effect
from ...replay.differences import RequestParts
from ...replay.retries import LONGEST_SECONDS
from ...settings import format_limit_error
from .retries import Delivery, run_with_retries
from .secrets import StoredSecrets
from .sending import BeforeWrite, send_attempt

http = Interface("perdure:agent/http@1")
DEFAULT_TIMEOUT_SECONDS = 600.0
#: Besides `ok` and `err`, the case of an outcome that has only the response's head. See `http_streams`.
OPEN_STREAM = "open"
#: The WIT's `request`. A guest that was built against an earlier WIT has only the fields up to `silence`.
Fields = Sequence[Any]


def format_origin(url: str) -> str:
    try:
        parts = urlsplit(url)
        # An unescaped password with a slash in it is parsed as the port.
        _ = parts.port
    except ValueError:
        return "(a malformed URL)"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def build_request(fields: Fields, body: bytes) -> Request:
    method, url, headers, total_timeout, rules, idle_timeout, *options = fields
    idle_timeout = _clamp_seconds(idle_timeout)
    total_timeout = _clamp_seconds(total_timeout) or max(DEFAULT_TIMEOUT_SECONDS, idle_timeout or 0)
    if not options:
        return Request(method.upper(), url, headers, body, total_timeout, idle_timeout, rules, idle_timeout)
    connect_timeout, authorities, tags, mode = options
    return Request(
        method.upper(),
        url,
        headers,
        body,
        total_timeout,
        idle_timeout,
        rules,
        _clamp_seconds(connect_timeout),
        authorities,
        tags,
        mode,
    )


def _clamp_seconds(given: float | None) -> float | None:
    return min(given, LONGEST_SECONDS) if given is not None and given > 0 else None


def normalize_request(request: Request) -> Request:
    """Returns `request` as replay matches it, without what differs between builds and between SDK versions.

    That is the tags of placeholders, the framing headers, and a Host header that repeats the URL.
    """
    if (tags := request.secret_tags) is None:
        return request

    def remove_tags(data: bytes) -> bytes:
        return strip_tags(data, tags)

    default_host = "host", format_origin(request.url).partition("://")[2]
    headers = [
        (name, rewrite_header(value.encode("latin-1", "replace"), remove_tags).decode("latin-1"))
        for name, value in request.headers
        if name.lower() not in FRAMING_HEADERS and (name.lower(), value) != default_host
    ]
    return request._replace(url=remove_tags(request.url.encode()).decode(), headers=headers)


def list_digest_parts(request: Request) -> list[bytes]:
    return [text.encode() for text in (request.method, request.url, *(t for pair in request.headers for t in pair))]


class OutgoingRequest:
    """A guest's request, with the body from the transfer buffer. It holds no instance, which a job may outlive."""

    def __init__(self, session: Session, fields: Fields) -> None:
        chunks, self._body_size, self._body_digest = session.transfer.take_payload()
        self.services, self._secrets = session.services, StoredSecrets(session)
        self._agent_id = session.journal.agent_id
        self.request = build_request(fields, b"".join(chunks))
        self.normalized = normalize_request(self.request)
        self.is_write = self.request.method not in ("GET", "HEAD")
        self.label = f"{self.request.method} {format_origin(self.normalized.url)}"

    def create_job(self, run: Callable[[InFlightCall], Awaitable[Any]], decode_outcome: Callable[[Any], Any]) -> Job:
        digest_parts = [*list_digest_parts(self.normalized), self._body_digest]
        effect = Effect.WRITE_REMOTE if self.is_write else Effect.READ_REMOTE
        description = self.label + describe_endpoint(self.normalized.url)
        return Job(description, digest_parts, run, effect, decode_outcome, parts=self._list_parts())

    def _list_parts(self) -> RequestParts:
        request = self.normalized
        address, _, query = request.url.partition("?")
        scheme, _, authority_and_path = address.partition("://")
        authority, _, path = authority_and_path.partition("/")
        texts = [
            ("the method", request.method),
            ("the origin", f"{scheme}://{authority}"),
            ("the path", path),
            ("the query", query),
            *((f"the header {name}", value) for name, value in request.headers),
        ]
        return [*((name, text.encode()) for name, text in texts), ("the body", self._body_digest)]

    async def prepare_attempt(
        self, in_flight_call: InFlightCall, key: str, delivery: Delivery | None, mode: BodyMode
    ) -> Callable[[Mapping[str, str]], Awaitable[Any]]:
        """Returns a function that makes one attempt, like `Pool.send`. Raises HttpError for an invalid request."""
        pool = await self.services.http.open_pool()
        from ...net.target import parse_target

        target, limit = parse_target(self.request.url, "http"), self.services.settings.max_payload_bytes
        if self._body_size > limit:
            message = format_limit_error("the request's body", self._body_size, "max_payload_bytes", limit)
            raise HttpError("too-large", message)
        request = _with_key(self.request, key) if self.is_write else self.request
        before_write = delivery.mark_sent if delivery else None

        def send(request: Request, before_write: BeforeWrite) -> Awaitable[Any]:
            return pool.send(request, target, self._secrets, before_write, mode, self._agent_id)

        return lambda policies: send_attempt(
            self.services, in_flight_call, policies, request, target, send, before_write
        )

    def encode_response(self, response: Response) -> tuple[str, Any]:
        return "ok", redaction.mask_credentials(self.normalized, response)

    def encode_failure(self, error: HttpError, delivery: Delivery | None) -> tuple[str, Any]:
        failure = _encode_error(error, self.label, delivery is not None and delivery.may_be_sent)
        if error.partial_response is None:
            return "err", failure
        return self.encode_response(error.partial_response._replace(failure=failure))

    def decode_outcome(self, outcome: Any) -> Any:
        if outcome and outcome[0] == "ok":
            return "ok", redaction.unmask_credentials(self.normalized, outcome[1])
        return outcome


@http.declare_effect("start", Effect.WRITE_REMOTE)
def start(session: Session, fields: Fields) -> Job:
    outgoing = OutgoingRequest(session, fields)

    async def run(in_flight_call: InFlightCall) -> Any:
        delivery = Delivery(in_flight_call) if outgoing.is_write else None
        try:
            send = await outgoing.prepare_attempt(in_flight_call, in_flight_call.key, delivery, "whole")
            response = await run_with_retries(
                outgoing.services, in_flight_call, outgoing.request, send, lambda answer: answer, delivery
            )
        except HttpError as error:
            return outgoing.encode_failure(error, delivery)
        return outgoing.encode_response(response)

    return outgoing.create_job(run, outgoing.decode_outcome)


def _encode_error(error: HttpError, label: str, is_unknown: bool) -> tuple[str, str, str | None, bool]:
    """Returns the WIT's `error`. `is_unknown` marks a write that may have reached the peer."""
    if not is_unknown:
        return error.kind, f"{label}: {error}", error.cause, False
    if error.kind in ("timeout", "lost", "too-large"):
        return error.kind, f"{label}: {error}; its outcome is unknown", error.cause, True
    # The other kinds tell the guest that nothing was sent.
    return "lost", f"{label}: {error}; an earlier attempt may have arrived, so its outcome is unknown", None, True


def pad_error(stored: Sequence[Any]) -> Sequence[Any]:
    """Returns the WIT's `error` for a stored error, which may have only a kind and a message."""
    return (*stored, None, False) if len(stored) == 2 else stored


def _with_key(request: Request, key: str) -> Request:
    if any(name.lower() == "idempotency-key" for name, _ in request.headers):
        return request
    return request._replace(headers=[*request.headers, ("Idempotency-Key", key)])


def transfer_response(session: Session, response: Response) -> tuple[object, ...]:
    """Returns the WIT's `response`, and puts its body in the transfer buffer."""
    session.transfer.set_outgoing_data([response.body])
    return response.status, response.headers, response.reason, response.minor_version, response.failure


@http.declare_deterministic("finish")
def finish(session: Session, call: int) -> tuple[str, object]:
    case, value = session.calls.take_outcome(call)
    if case == OPEN_STREAM:
        raise Divergence(
            f"{session.journal.agent_id} diverged at index {call}: the oplog has a request whose response was "
            "streamed, but the guest tried to read the response whole",
            call,
        )
    return case, transfer_response(session, value) if case == "ok" else pad_error(value)
