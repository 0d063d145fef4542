"""Replaces the functions of `os`, `time` and `subprocess` that WASI lacks or implements differently."""

import errno
import functools
import io
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from perdure._runtime import bindings, current


def _read_process_time_ns() -> int:
    # No host is available while the app's module-level code runs.
    return int(bindings.context.process_time()) if current.is_sealed else 0


def _read_process_time() -> float:
    return _read_process_time_ns() / 1e9


def _read_times() -> os.times_result:
    return os.times_result((_read_process_time(), 0.0, 0.0, 0.0, time.monotonic()))


def _reject_process(*_: object, **__: object) -> NoReturn:
    raise OSError(errno.ENOTSUP, "an agent cannot start a process; start it in an @activity")


def _bypass_sqlite_locks(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap `mkdir` or `rmdir`. The host treats `NAME.lock` as a SQLite lock, unless a slash follows it."""

    @functools.wraps(function)
    def call_with_path(path: Any, *args: Any, **kwargs: Any) -> None:
        if not (text := os.fsdecode(path)).endswith(".lock"):
            return function(path, *args, **kwargs)
        try:
            return function(f"{text}/", *args, **kwargs)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    return call_with_path


def _replace_function(module: object, name: str, function: Callable[..., object]) -> None:
    if original := getattr(module, name, None):
        # Like the built-in function, it must not bind as a method when it is a class attribute.
        setattr(module, name, replacement := staticmethod(functools.wraps(original)(function)))
        if original in os.supports_dir_fd:
            os.supports_dir_fd.add(replacement)


_CHUNK_BYTES = 64 << 10


def _write_all(write: Callable[[memoryview, int], int], data: Any) -> int:
    view = memoryview(data).cast("B")
    byte_count = write(view[:_CHUNK_BYTES], 0)
    while byte_count < len(view):
        byte_count += write(view[byte_count : byte_count + _CHUNK_BYTES], byte_count)
    return byte_count


def _read_all(read: Callable[[int, int], bytes], length: int) -> bytes:
    chunks = [read(min(length, _CHUNK_BYTES), 0)]
    byte_count = len(chunks[0])
    while byte_count < length and len(chunks[-1]) == _CHUNK_BYTES:
        chunks.append(read(min(length - byte_count, _CHUNK_BYTES), byte_count))
        byte_count += len(chunks[-1])
    return b"".join(chunks)


def _patch_partial_io() -> None:
    """Make raw reads and writes transfer all of their data, as they do on a disk.

    WASI transfers a limited amount in one call. Code that is correct on Linux does not check the result of `os.write`,
    `print` does not check the unbuffered stream beneath it, and one `os.pwrite` of a few megabytes would trap.
    """
    read, write, pread, pwrite = os.read, os.write, os.pread, os.pwrite
    replacements: dict[str, Callable[..., object]] = {
        "read": lambda fd, length, /: _read_all(lambda size, _: read(fd, size), length),
        "write": lambda fd, data, /: _write_all(lambda chunk, _: write(fd, chunk), data),
        "pread": lambda fd, length, offset, /: _read_all(
            lambda size, position: pread(fd, size, offset + position), length
        ),
        "pwrite": lambda fd, data, offset, /: _write_all(
            lambda chunk, position: pwrite(fd, chunk, offset + position), data
        ),
    }
    for name, function in replacements.items():
        # Like the built-in function, it must not bind as a method when it is a class attribute.
        setattr(os, name, staticmethod(functools.wraps(getattr(os, name))(function)))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and isinstance(stream.buffer, io.FileIO):
            # In place, since other modules already reference the stream. A buffered writer retries partial writes.
            io.TextIOWrapper.__init__(stream, io.BufferedWriter(stream.buffer))


def install_patches() -> None:
    _patch_partial_io()
    for clock in ("process_time", "thread_time"):
        _replace_function(time, clock, lambda: _read_process_time())
        _replace_function(time, f"{clock}_ns", lambda: _read_process_time_ns())
    _replace_function(os, "times", _read_times)
    subprocess.Popen.__init__ = functools.wraps(subprocess.Popen.__init__)(_reject_process)  # type: ignore[method-assign]
    for name in ("mkdir", "rmdir"):
        _replace_function(os, name, _bypass_sqlite_locks(getattr(os, name)))
