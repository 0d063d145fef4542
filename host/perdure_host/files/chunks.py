"""The storage of one tree's file contents: a cache of chunks in memory, backed by blobs and a spill file.

A chunk always has at least one current copy: `data`, `slot` or `key`.
"""

import os
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import IO

from ..errors import Damaged, StorageError

CHUNK_BYTES = 64 * 1024
RESIDENT_CHUNKS = 32

ReadBlob = Callable[[bytes], bytes]
PutBlob = Callable[[bytes], bytes]


class Chunk:
    """Up to CHUNK_BYTES of a file. Bytes past its end read as zeros."""

    __slots__ = ("data", "key", "offered", "slot", "slot_bytes")

    def __init__(self, key: bytes | None = None) -> None:
        self.data: bytearray | None = None
        self.key = key
        # The chunk's key in a capture that is not committed yet.
        self.offered: bytes | None = None
        self.slot: int | None = None
        self.slot_bytes = 0


class _InitialContent:
    """The content of an initial file. The store returns whole files, so all trees share one copy of each."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: bytes) -> None:
        self.data = data


#: By digest, for as long as a tree uses it.
_initial_contents: weakref.WeakValueDictionary[bytes, _InitialContent] = weakref.WeakValueDictionary()


class ChunkStore:
    """A cache of at most RESIDENT_CHUNKS chunks. The spill file is open only while it holds a chunk."""

    def __init__(self, read_blob: ReadBlob) -> None:
        self.read_blob = read_blob
        self.read_initial = read_blob
        self._resident: OrderedDict[Chunk, None] = OrderedDict()
        self._initial: dict[bytes, _InitialContent] = {}
        self._spill: IO[bytes] | None = None
        self._slots = 0
        self._free_slots: list[int] = []

    def create_chunk(self, data: bytes | bytearray | memoryview) -> Chunk:
        chunk = Chunk()
        self._cache_chunk(chunk, bytearray(data))
        return chunk

    def view_chunk(self, chunk: Chunk) -> bytearray:
        """Returns the chunk's bytes, which are valid until the next call."""
        if chunk.data is not None:
            self._resident.move_to_end(chunk)
            return chunk.data
        if chunk.slot is not None:
            assert self._spill is not None
            data = bytearray(os.pread(self._spill.fileno(), chunk.slot_bytes, chunk.slot * CHUNK_BYTES))
        else:
            assert chunk.key is not None
            data = bytearray(self.read_blob(chunk.key))
        self._cache_chunk(chunk, data)
        return data

    def edit_chunk(self, chunk: Chunk) -> bytearray:
        """Returns the chunk's bytes for modification until the next call, and invalidates its other copies."""
        data = self.view_chunk(chunk)
        chunk.key = chunk.offered = None
        self._free_slot(chunk)
        return data

    def read_range(self, chunk: Chunk, start: int, buffer: memoryview) -> None:
        """Fills `buffer` with the chunk's bytes from `start`. A spilled chunk is read in place."""
        if chunk.data is None and chunk.slot is not None:
            assert self._spill is not None
            size = max(0, min(len(buffer), chunk.slot_bytes - start))
            os.preadv(self._spill.fileno(), [buffer[:size]], chunk.slot * CHUNK_BYTES + start)
            if size < len(buffer):
                buffer[size:] = bytes(len(buffer) - size)
        else:
            copy_range(self.view_chunk(chunk), start, buffer)

    def write_range(self, chunk: Chunk, start: int, part: memoryview) -> None:
        """Writes `part` at `start`. A spilled chunk that need not grow is changed in place."""
        stop = start + len(part)
        if chunk.data is None and chunk.slot is not None and stop <= chunk.slot_bytes:
            chunk.key = chunk.offered = None
            self._write_spill(chunk.slot * CHUNK_BYTES + start, part)
            return
        data = self.edit_chunk(chunk)
        if start < len(data):
            data[start:stop] = part
        else:
            data += bytes(start - len(data))
            data += part

    def mark_stored(self, chunk: Chunk) -> None:
        """Makes the captured blob a current copy of `chunk`, unless the chunk has changed since the capture."""
        if chunk.offered is not None:
            chunk.key, chunk.offered = chunk.offered, None
            self._free_slot(chunk)

    def release(self, chunk: Chunk) -> None:
        chunk.data = chunk.key = chunk.offered = None
        self._resident.pop(chunk, None)
        self._free_slot(chunk)

    def copy_initial_chunk(self, digest: bytes, index: int) -> bytearray:
        """Returns a copy of one chunk of an initial file."""
        shipped = _initial_contents.get(digest) or _initial_contents.setdefault(
            digest, _InitialContent(self.read_initial(digest))
        )
        self._initial[digest] = shipped
        start = index * CHUNK_BYTES
        if start >= len(shipped.data):
            raise Damaged(f"The initial file {digest.hex()} is shorter than its revision says.")
        return bytearray(memoryview(shipped.data)[start : start + CHUNK_BYTES])

    def close(self) -> None:
        self._initial.clear()
        while self._resident:
            self._resident.popitem()[0].data = None
        self._close_spill()

    def _cache_chunk(self, chunk: Chunk, data: bytearray) -> None:
        if len(self._resident) >= RESIDENT_CHUNKS:
            self._evict_chunk(next(iter(self._resident)))
        chunk.data = data
        self._resident[chunk] = None

    def _evict_chunk(self, chunk: Chunk) -> None:
        assert chunk.data is not None
        if chunk.key is None and chunk.slot is None:
            if not self._free_slots:
                self._free_slots.append(self._slots)
                self._slots += 1
            self._write_spill(self._free_slots[-1] * CHUNK_BYTES, chunk.data)
            chunk.slot, chunk.slot_bytes = self._free_slots.pop(), len(chunk.data)
        chunk.data = None
        del self._resident[chunk]

    def _write_spill(self, offset: int, data: bytearray | memoryview) -> None:
        try:
            if self._spill is None:
                self._spill = tempfile.TemporaryFile(buffering=0, prefix="perdure-")  # noqa: SIM115
            while data:
                written_bytes = os.pwrite(self._spill.fileno(), data, offset)
                data, offset = data[written_bytes:], offset + written_bytes
        except OSError as error:
            raise StorageError(
                f"an agent's files do not fit in the temporary directory ({error}); free space there, or set TMPDIR"
            ) from error

    def _free_slot(self, chunk: Chunk) -> None:
        if chunk.slot is not None:
            self._free_slots.append(chunk.slot)
            chunk.slot = None
            if len(self._free_slots) == self._slots:
                self._close_spill()

    def _close_spill(self) -> None:
        spill, self._spill = self._spill, None
        self._slots = 0
        self._free_slots.clear()
        if spill is not None:
            spill.close()


def copy_range(data: bytearray, start: int, buffer: memoryview) -> None:
    """Fills `buffer` with `data` from `start`, and with zeros past its end."""
    # A memoryview would keep `data` from being resized: on a guest's stack, CPython defers freeing such objects.
    part = data[start : start + len(buffer)]
    buffer[: len(part)] = part
    if len(part) < len(buffer):
        buffer[len(part) :] = bytes(len(buffer) - len(part))
