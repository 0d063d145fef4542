"""A data directory's record of how far its database has been committed, kept outside the database.

SQLite takes a corrupt WAL frame for the end of the log, and silently discards every commit from there on. Comparing
the database with this file detects that. The file is written after each commit and is never synced, so it is a lower
bound: it survives a killed process, and after a power failure it may be behind the database, but never ahead.

The file is an array of 64-bit little-endian integers: the header's two fields, and then the index of each agent's
last committed entry, by agent number.
"""

import contextlib
import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple

FILE_NAME = "watermarks"
_HEADER = struct.Struct("<qq")
_INDEX = struct.Struct("<q")
_GROWTH_BYTES = 4096


class Header(NamedTuple):
    #: The database's count of the transactions that did something other than append to oplogs.
    change_count: int = 0
    #: The `position` of the last oplog row committed since that count changed, or 0.
    position: int = 0


class Watermarks:
    def __init__(self, directory: Path, *, writable: bool) -> None:
        path = directory / FILE_NAME
        flags = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY
        self._descriptor = os.open(path, flags, 0o600) if writable or path.exists() else None
        #: Writes go through a shared mapping, since two system calls would add 5% to each commit.
        self._mapping: mmap.mmap | None = None

    def close(self) -> None:
        if self._mapping is not None:
            self._mapping.close()
            self._mapping = None
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _read(self, size: int, offset: int) -> bytes:
        data = b"" if self._descriptor is None else os.pread(self._descriptor, size, offset)
        return data.ljust(size, b"\0")

    def _write(self, data: bytes, offset: int) -> None:
        end = offset + len(data)
        if self._mapping is None or end > len(self._mapping):
            # The commit has succeeded, and a watermark that stays behind on a full disk is still a lower bound.
            with contextlib.suppress(OSError):
                self._extend_mapping(end)
        if self._mapping is not None and end <= len(self._mapping):
            self._mapping[offset:end] = data

    def _extend_mapping(self, min_size: int) -> None:
        """Maps at least `min_size` bytes. They are written first: a store to a hole raises SIGBUS on a full disk."""
        if self._descriptor is not None:
            size = os.fstat(self._descriptor).st_size
            if size < min_size:
                size += os.pwrite(self._descriptor, bytes(min_size + -min_size % _GROWTH_BYTES - size), size)
            self._mapping = mmap.mmap(self._descriptor, size)

    def read_header(self) -> Header:
        return Header(*_HEADER.unpack(self._read(_HEADER.size, 0)))

    def write_header(self, change_count: int, position: int = 0) -> None:
        self._write(_HEADER.pack(change_count, position), 0)

    def read_index(self, agent_number: int) -> int:
        index: int = _INDEX.unpack(self._read(_INDEX.size, _HEADER.size + _INDEX.size * agent_number))[0]
        return index

    def write_index(self, agent_number: int, index: int) -> None:
        self._write(_INDEX.pack(index), _HEADER.size + _INDEX.size * agent_number)

    def read_indexes(self) -> dict[int, int]:
        """Returns each nonzero index by agent number."""
        size = 0 if self._descriptor is None else os.fstat(self._descriptor).st_size
        data = self._read(max(size - _HEADER.size, 0) // _INDEX.size * _INDEX.size, _HEADER.size)
        return {number: index for number, (index,) in enumerate(_INDEX.iter_unpack(data)) if index}
