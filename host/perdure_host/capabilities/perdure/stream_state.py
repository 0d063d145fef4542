"""One streamed response: the jobs that open and read it, and what an instance has read of it.

The connection belongs to the host, so it outlives a suspended or updated instance. If a read finds that it is gone, or
it fails and the retry rules allow a retry, the request is sent again. The stream then continues only if the new body
begins with the bytes already read.
"""

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import xxhash

from ...hostcalls.in_flight import InFlightCall, Job
from ...hostcalls.session import Session
from ...net import redaction
from ...net.messages import BodyMode, HttpError, Response
from .http import OPEN_STREAM, Fields, OutgoingRequest
from .retries import Delivery, run_with_retries

if TYPE_CHECKING:
    from ...net.response_stream import ResponseStream

MAX_OPEN_STREAMS = 256
# A hash shows a difference only at the end of the prefix, which a slow feed may take hours to reach.
_FIRST_BYTES_KEPT = 64 << 10
CLOSED_OUTCOME = "err", ("lost", "the response is closed", None, False)


def _get_other_head(result: object) -> Response | None:
    return result if isinstance(result, Response) else None


class StreamState:
    """Replay rebuilds this state. It holds no instance, which a job may outlive."""

    def __init__(self, session: Session, fields: Fields, mode: BodyMode) -> None:
        self._outgoing, self._mode = OutgoingRequest(session, fields), mode
        self._client, self._agent_id = session.services.http, session.journal.agent_id
        self._is_dry_run = session.is_dry_run
        #: The index of the request's Start, and of the Start of the latest call on the stream.
        self.start = self.last_call = 0
        #: The index of the last step that replay had matched when the guest got the head.
        self.head_position: int | None = None
        self.head: Response | None = None
        self._response_id = self._key = ""
        self.max_payload_bytes = 0
        self.is_reading = self.is_closed = False
        # Of the bytes that the guest has read: their number, their hash, and the first of them.
        self._size, self._hasher, self._first_bytes = 0, xxhash.xxh3_128(), bytearray()

    @functools.cached_property
    def _credentials(self) -> list[bytes]:
        return redaction.list_credentials(self._outgoing.normalized)

    # The connection

    def _get_connection(self) -> ResponseStream | None:
        return self._client.streams.get(self._agent_id, {}).get(self.start)

    def _set_connection(self, stream: ResponseStream) -> None:
        self.close_connection()
        self._client.streams.setdefault(self._agent_id, {})[self.start] = stream

    def close_connection(self) -> None:
        streams = self._client.streams.get(self._agent_id, {})
        if stream := streams.pop(self.start, None):
            stream.close()
            if not streams:
                del self._client.streams[self._agent_id]

    def close(self) -> None:
        self.is_closed = True
        if not self._is_dry_run:
            self.close_connection()

    async def _send_request(
        self,
        in_flight_call: InFlightCall,
        policies: Mapping[str, str],
        key: str,
        delivery: Delivery | None,
        mode: BodyMode,
    ) -> Response | ResponseStream:
        """Makes one attempt, whose stream replaces that of the previous attempt."""
        # An open stream holds a permit of its host's limit, which this attempt may need.
        self.close_connection()
        send = await self._outgoing.prepare_attempt(in_flight_call, key, delivery, mode)
        answer: Response | ResponseStream = await send(policies)
        if not isinstance(answer, Response):
            answer.keep_credentials_whole(self._credentials)
            self._set_connection(answer)
        return answer

    # The request

    def create_open_job(self) -> Job:
        return self._outgoing.create_job(self._open, self._outgoing.decode_outcome)

    async def _open(self, in_flight_call: InFlightCall) -> Any:
        outgoing, key = self._outgoing, in_flight_call.key
        delivery = Delivery(in_flight_call) if outgoing.is_write else None
        self.close_connection()
        try:
            if len(self._client.streams.get(self._agent_id, ())) >= MAX_OPEN_STREAMS:
                raise HttpError("denied", f"the agent has {MAX_OPEN_STREAMS} streamed responses open; close one first")
            answer: Response | ResponseStream = await run_with_retries(
                outgoing.services,
                in_flight_call,
                outgoing.request,
                lambda policies: self._send_request(in_flight_call, policies, key, delivery, self._mode),
                lambda answer: answer if isinstance(answer, Response) else answer.head,
                delivery,
                self.close_connection,
            )
        except HttpError as error:
            return outgoing.encode_failure(error, delivery)
        if isinstance(answer, Response):
            return outgoing.encode_response(answer)
        if answer.has_whole_body:
            return outgoing.encode_response(answer.head._replace(body=await answer.read_chunk()))
        answer.response_id, answer.position = os.urandom(8).hex(), (0, xxhash.xxh3_128_digest(b""))
        details = answer.response_id, key, outgoing.services.settings.max_payload_bytes
        return OPEN_STREAM, (outgoing.encode_response(answer.head)[1], details)

    def accept_head(self, stored: Any) -> Response:
        """Takes the value of an `OPEN_STREAM` outcome."""
        response, (self._response_id, self._key, self.max_payload_bytes) = stored
        self.head = redaction.unmask_credentials(self._outgoing.normalized, response)
        return self.head

    def is_connected(self, stored_head: Any = None) -> bool:
        """Whether the host has the connection of this response. It may have an older one, if the agent has moved.

        `stored_head` is required until `accept_head` has been called.
        """
        stream = self._get_connection()
        return stream is not None and stream.response_id == (stored_head[1][0] if stored_head else self._response_id)

    @property
    def is_in_use(self) -> bool:
        """Whether the guest is expected to read more.

        Code often keeps a response whose body it ignores. Rewinding for that one would restart the waits since then.
        """
        return self.head is None or self.is_reading or (self._mode == "streamed" and self.last_call != self.start)

    # Reads

    async def read_chunk(self, in_flight_call: InFlightCall) -> Any:
        if self.is_closed:
            return CLOSED_OUTCOME
        stream, position = self._get_connection(), (self._size, self._hasher.digest())
        try:
            if stream is None or (stream.response_id, stream.position) != (self._response_id, position):
                stream, data = await self._resume_body(in_flight_call, None)
            else:
                try:
                    data = await stream.read_chunk()
                except HttpError as error:
                    stream.close()
                    if self._get_connection() is not stream:
                        # The guest has closed the response.
                        raise
                    stream, data = await self._resume_body(in_flight_call, error)
        except HttpError as error:
            kind = "timeout" if error.kind == "timeout" else "lost"
            return "err", (kind, f"{self._outgoing.label}: {error}", error.cause, False)
        hasher = self._hasher.copy()
        hasher.update(data)
        stream.response_id, stream.position = self._response_id, (self._size + len(data), hasher.digest())
        mark = None
        if any(credential in data for credential in self._credentials):
            data, mark = redaction.mask_chunk(self._outgoing.normalized, data)
        return "ok", (data, stream.has_ended, *([mark] if mark else []))

    def accept_chunk(self, stored_data: bytes, mark: str | None = None) -> bytes:
        data = redaction.unmask_chunk(self._outgoing.normalized, stored_data, mark)
        self._size += len(data)
        self._first_bytes += data[: _FIRST_BYTES_KEPT - len(self._first_bytes)]
        self._hasher.update(data)
        return data

    async def _resume_body(
        self, in_flight_call: InFlightCall, failure: HttpError | None
    ) -> tuple[ResponseStream, bytes]:
        """Sends the request again, and returns its stream and the chunk that follows the bytes already read.

        If `failure` ended the body, it counts as the first attempt, so the retry rules decide whether another is made.
        """
        outgoing, failures = self._outgoing, [failure] if failure else []
        if delivery := Delivery(in_flight_call) if outgoing.is_write else None:
            delivery.may_be_sent = True

        async def run_attempt(policies: Mapping[str, str]) -> tuple[ResponseStream, bytes] | Response | None:
            """Returns a head whose status differs from the first response's, or None if only the body differs."""
            if failures:
                raise failures.pop()
            stream = await self._send_request(in_flight_call, policies, self._key, delivery, "streamed")
            assert self.head is not None and not isinstance(stream, Response)
            if stream.head.status != self.head.status:
                return stream.head
            if not (
                self._has_same_encoding(stream.head)
                and await stream.skip_prefix(self._size, self._hasher.digest(), self._first_bytes)
            ):
                return None
            return stream, await stream.read_chunk()

        try:
            result = await run_with_retries(
                outgoing.services,
                in_flight_call,
                outgoing.request,
                run_attempt,
                _get_other_head,
                delivery,
                self.close_connection,
            )
        except HttpError as error:
            reason = f"failed: {error}"
        else:
            if isinstance(result, Response):
                reason = f"gave status {result.status}"
            elif result:
                return result
            else:
                reason = f"did not continue the {self._size:,} bytes already read"
        raise failure or HttpError("lost", f"the response was cut off, and sending the request again {reason}")

    def _has_same_encoding(self, head: Response) -> bool:
        """A library decodes and frames the rest of the body by the headers of the first response."""
        assert self.head is not None
        is_raw = self._outgoing.request.content_mode != "decoded"
        if (
            is_raw
            and (length := self.head.get_tokens("content-length"))
            and length != head.get_tokens("content-length")
        ):
            return False
        return head.get_tokens("content-encoding") == self.head.get_tokens("content-encoding")
