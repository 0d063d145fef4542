"""A response whose body is read as it arrives: decoded if it must be, and without the values of secrets.

Memory is bounded: the socket is not read while the buffer is full, and decoding stops at the end of each chunk. Only an
unread stream that delays other requests has a larger buffer.
"""

import asyncio
import contextlib
from collections.abc import Buffer, Callable

import xxhash

from . import codings, redaction
from .connection import BodyReader
from .messages import HttpError, Request, Response
from .secrets import Secrets

_MAX_BUFFER_BYTES = 256 << 10
_MAX_CHUNK_BYTES = 1 << 20
# How long a full buffer stays unread before the stream checks whether another request waits for its end.
_UNREAD_SECONDS = 0.5
# In the adaptive mode: the largest body that is read whole, and how long to wait for one of stated or unstated length.
_MAX_WHOLE_BYTES = 1 << 20
_SIZED_BODY_SECONDS, _UNSIZED_BODY_SECONDS = 1.0, 0.05
# After this many consecutive reads that found data waiting, the peer is faster than the reader. A read of a small
# chunk is then delayed, so that it takes more at once.
_BACKLOG_READ_COUNT = 3
_COALESCING_SECONDS = 0.002
_SMALL_CHUNK_BYTES = 64 << 10


def _list_required_codings(head: Response, request: Request, secrets: Secrets) -> list[str]:
    """Returns the codings to decode, because the guest asked for that or the body may echo a credential."""
    # A range of compressed bytes is not a compressed stream.
    if head.status == 206 or not (names := codings.list_codings(head)):
        return []
    return names if request.content_mode == "decoded" or secrets.values or redaction.list_credentials(request) else []


async def should_stream(reader: BodyReader, request: Request, secrets: Secrets, max_body_bytes: int) -> bool:
    """Decides the adaptive mode. Returns False if the body ends or fails soon, so that it can be read whole."""
    max_whole_bytes = min(_MAX_WHOLE_BYTES, max_body_bytes)
    if any(value.startswith("text/event-stream") for value in reader.head.get_tokens("content-type")):
        return not reader.is_complete
    if _list_required_codings(reader.head, request, secrets):
        # Only the whole body shows whether it can stay compressed, which the library's caller may rely on.
        return False
    if (reader.declared_size or 0) > max_whole_bytes:
        return True
    if not reader.is_complete:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SIZED_BODY_SECONDS if reader.declared_size else _UNSIZED_BODY_SECONDS):
                try:
                    while not reader.is_complete and reader.size <= max_whole_bytes:
                        await reader.wait_for_data(request.read_timeout_seconds)
                except HttpError:
                    return False
    return not reader.is_complete or reader.size > max_whole_bytes


class ResponseStream:
    """`head` is the response as the guest gets it. `release_connection` is called once, when the stream is closed."""

    def __init__(
        self, reader: BodyReader, request: Request, secrets: Secrets, release_connection: Callable[[BodyReader], None]
    ) -> None:
        self._reader, self._secrets = reader, secrets
        self._release_connection: Callable[[BodyReader], None] | None = release_connection
        self._on_ended: Callable[[], None] | None = None
        self._get_read_ahead_bytes: Callable[[], int] = lambda: 0
        self._read_ahead_bytes = 0
        self._unread_timer: asyncio.TimerHandle | None = None
        self._timeout_seconds = request.read_timeout_seconds or request.timeout_seconds
        reader.connection.max_buffer_bytes = _MAX_BUFFER_BYTES
        #: Whether the last chunk has been returned.
        self.is_complete = reader.is_complete and not reader.size
        self._codings = [] if self.is_complete else _list_required_codings(reader.head, request, secrets)
        self._decoders = [codings.IncrementalDecoder(name, _MAX_CHUNK_BYTES) for name in reversed(self._codings)]
        self._secret_aligner = redaction.ChunkAligner(secrets.list_encoded_values())
        self._credential_aligner = redaction.ChunkAligner(())
        self._unread_data = b""
        self._backlog_read_count = 0
        self.head = self._prepare_head(reader.head, request)
        #: Set by the owner: which response this is, and the size and hash of the chunks that it has recorded.
        self.response_id = ""
        self.position: tuple[int, bytes] | None = None

    def _prepare_head(self, head: Response, request: Request) -> Response:
        if self._codings:
            head = head.omit_headers("content-encoding")
        if (self._codings or self._secrets.values) and self._reader.declared_size:
            # The length is no longer known. With chunked framing a library still detects a truncated body.
            head = head.omit_headers("content-length")
            head.headers.append(("Transfer-Encoding", "chunked"))
        if self._secrets.values:
            head = redaction.rewrite_response(head, self._secrets.redact_secrets)
        return Response(*head.omit_headers("transfer-encoding")[:3]) if request.content_mode == "decoded" else head

    def keep_credentials_whole(self, credentials: list[bytes]) -> None:
        """Keeps each of `credentials` within one chunk, so that the caller can mask it."""
        self._credential_aligner = redaction.ChunkAligner(credentials)

    @property
    def has_whole_body(self) -> bool:
        """Whether the next chunk is the last, and has arrived."""
        return self._reader.is_complete and self._reader.size <= _MAX_CHUNK_BYTES and not self._decoders

    @property
    def has_ended(self) -> bool:
        return self.is_complete and not self._unread_data

    async def skip_prefix(self, size: int, digest: bytes, first_bytes: Buffer) -> bool:
        """Discards `size` bytes. Returns whether there are that many, with the hash `digest` and these first bytes."""
        hasher, expected = xxhash.xxh3_128(), bytes(first_bytes)
        while size and not self.has_ended:
            data = await self.read_chunk()
            if data[: len(expected)] != expected[: len(data)]:
                return False
            hasher.update(data[:size])
            self._unread_data, size, expected = data[size:], max(0, size - len(data)), expected[len(data) :]
        return not size and hasher.digest() == digest

    async def read_chunk(self) -> bytes:
        """Returns all that has arrived, after waiting for at least one byte or the end. Raises HttpError."""
        if self._unread_data or self.is_complete:
            data, self._unread_data = self._unread_data, b""
            return data
        reader, self._read_ahead_bytes = self._reader, 0
        if self._unread_timer:
            self._restart_unread_timer()
        if self._backlog_read_count >= _BACKLOG_READ_COUNT and 0 < reader.connection.buffered_size < _SMALL_CHUNK_BYTES:
            await asyncio.sleep(_COALESCING_SECONDS)
        self._backlog_read_count += 1
        while not (data := self._take_available()) and not self.is_complete:
            if reader.size or any(decoder.has_pending_output for decoder in self._decoders):
                await asyncio.sleep(0)
            else:
                self._backlog_read_count = 0
                await reader.wait_for_data(self._timeout_seconds)
        return data

    def _take_available(self) -> bytes:
        data, self.is_complete = self._decode_available()
        if self._secrets.values:
            data = self._secrets.redact_secrets(self._secret_aligner.align_chunk(data, is_last=self.is_complete))
        if self.is_complete:
            self.close()
        return self._credential_aligner.align_chunk(data, is_last=self.is_complete)

    def _decode_available(self) -> tuple[bytes, bool]:
        """Returns the next decoded bytes, and whether they are the last."""
        reader, decoders = self._reader, self._decoders
        # The innermost decoder with pending output is drained first, so that no decoder's input accumulates.
        pending_indexes = [index for index, decoder in enumerate(decoders) if decoder.has_pending_output]
        data = b"" if pending_indexes else reader.take_available(_MAX_CHUNK_BYTES)
        try:
            for decoder in decoders[max(pending_indexes, default=0) :]:
                data = decoder.decode(data)
        except ValueError:
            raise self._create_decoding_error() from None
        if not reader.is_complete or reader.size or any(decoder.has_pending_output for decoder in decoders):
            return data, False
        is_valid = all(decoder.is_complete for decoder in decoders)
        if not (is_valid or data):
            raise self._create_decoding_error()
        return data, is_valid

    def _create_decoding_error(self) -> HttpError:
        return HttpError("lost", f"the response's body is not valid {', '.join(self._codings)}", "malformed")

    def close(self) -> None:
        """Closes the connection, or returns it to the pool if the whole body has arrived."""
        release_connection, self._release_connection = self._release_connection, None
        if release_connection:
            self._notify_ended()
            release_connection(self._reader)

    def call_when_ended(self, callback: Callable[[], None], get_read_ahead_bytes: Callable[[], int]) -> None:
        """Calls `callback` once, when the stream is closed or the peer has finished it, even if it is not read.

        While the stream is not read, it buffers as many bytes as `get_read_ahead_bytes` returns, so that it can end.
        """
        self._on_ended, self._reader.connection.on_input = callback, self._check_ended
        self._get_read_ahead_bytes = get_read_ahead_bytes
        self._check_ended()

    def _check_ended(self) -> None:
        reader = self._reader
        if reader.size < max(_MAX_BUFFER_BYTES, self._read_ahead_bytes):
            reader.parse_available()
        if reader.is_complete or reader.connection.is_closed:
            self._notify_ended()
        elif reader.size >= _MAX_BUFFER_BYTES and not self._unread_timer:
            self._restart_unread_timer()

    def _restart_unread_timer(self) -> None:
        self._cancel_unread_timer()
        self._unread_timer = asyncio.get_running_loop().call_later(_UNREAD_SECONDS, self._read_ahead)

    def _cancel_unread_timer(self) -> None:
        if self._unread_timer:
            self._unread_timer.cancel()
            self._unread_timer = None

    def _read_ahead(self) -> None:
        self._unread_timer, self._read_ahead_bytes = None, self._get_read_ahead_bytes()
        self._check_ended()

    def _notify_ended(self) -> None:
        if on_ended := self._on_ended:
            self._on_ended = self._reader.connection.on_input = None
            self._cancel_unread_timer()
            on_ended()
