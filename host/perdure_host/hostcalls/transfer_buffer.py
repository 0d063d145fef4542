"""Buffers bulk data that is passed between the host and a guest."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_OUTGOING_CHUNK_BYTES = 1 << 20
_EMPTY_DIGEST = hashlib.sha256().digest()


class ReceivedPayload(NamedTuple):
    #: Incomplete if `size` is over the limit.
    chunks: list[bytes]
    size: int
    #: The hash of all the data, regardless of its chunking and of the limit.
    digest: bytes


class TransferBuffer:
    def __init__(self, limit_bytes: int, *, hashed: bool = True) -> None:
        self._limit_bytes = limit_bytes
        self._hashed = hashed
        self._chunks: list[bytes] = []
        self._size = 0
        self._hasher: hashlib._Hash | None = None
        self._outgoing_chunks: Iterator[bytes] = iter(())

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._hashed:
            self._hasher = self._hasher or hashlib.sha256()
            self._hasher.update(chunk)
        if self._size <= self._limit_bytes:
            self._chunks.append(chunk)

    def take_payload(self) -> ReceivedPayload:
        """Returns and clears the data that the guest has sent since the previous call."""
        sent = ReceivedPayload(self._chunks, self._size, self._hasher.digest() if self._hasher else _EMPTY_DIGEST)
        self._chunks, self._size, self._hasher = [], 0, None
        return sent

    def set_outgoing_data(self, parts: Iterable[bytes]) -> None:
        """Sets the data that the guest receives next. `parts` is read lazily."""
        self._outgoing_chunks = (
            part[at : at + _OUTGOING_CHUNK_BYTES] for part in parts for at in range(0, len(part), _OUTGOING_CHUNK_BYTES)
        )

    def read_outgoing_chunk(self) -> bytes:
        return next(self._outgoing_chunks, b"")
