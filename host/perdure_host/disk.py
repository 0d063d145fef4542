"""Atomic file writes, and cache files with a checksum."""

import contextlib
import mmap
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

CHECKSUM_SUFFIX = ".sum"
_CHECKSUM_BYTES = 8
# Linux caches a file in folios as large as its writes, and maps a whole folio when one of its pages is read.
_WRITE_BYTES = 64 << 10


def write_atomically(path: Path, data: bytes | bytearray | memoryview, *, sync: bool, mode: int = 0o666) -> None:
    """Writes `data` to `path` atomically. With `sync`, the file also survives a power failure once this returns."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            view = memoryview(data)
            file.writelines(view[start : start + _WRITE_BYTES] for start in range(0, len(view), _WRITE_BYTES))
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if sync:
        sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class ChecksummedFile(NamedTuple):
    """An open, verified file. `file` and the memory map `data` stay readable if it is deleted."""

    file: BinaryIO
    data: memoryview
    metadata: bytes


def _build_checksum_record(data: bytes | bytearray | memoryview, metadata: bytes) -> bytes:
    seed = xxhash.xxh3_64_intdigest(metadata) if metadata else 0
    return xxhash.xxh3_64_digest(data, seed=seed) + metadata


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(path.name + CHECKSUM_SUFFIX)


def write_checksummed(path: Path, data: bytes | bytearray, metadata: bytes = b"") -> None:
    """Writes `data` to `path` without syncing, and `metadata` and a checksum of both to a file beside it."""
    write_atomically(path, data, sync=False)
    write_atomically(_get_checksum_path(path), _build_checksum_record(data, metadata), sync=False)


def open_checksummed(path: Path) -> ChecksummedFile | None:
    """Opens a file from `write_checksummed`. Returns None if it is missing or corrupt. The caller closes `file`."""
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as on_failure:
        record = _get_checksum_path(path).read_bytes()
        file = on_failure.enter_context(path.open("rb"))
        data, metadata = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), record[_CHECKSUM_BYTES:]
        if _build_checksum_record(data, metadata) == record:
            on_failure.pop_all()
            return ChecksummedFile(file, data, metadata)
    return None
