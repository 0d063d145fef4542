"""The standard streams of a command, continuous across the processes that resume it."""

import asyncio
import itertools
import os
import select
import signal
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..agents.commands import RecordedIo
from ..errors import Conflict

_STDIN = 0
_OFFSET_BYTES = 8


class Console:
    """Writes output once it is committed to the oplog, and stores the number of written bytes in `offset_path`.

    A kill often occurs between the two, while the commit is syncing. The next process then writes the remainder.
    """

    def __init__(self, offset_path: Path) -> None:
        self._offset_descriptor = os.open(offset_path, os.O_RDWR | os.O_CREAT, 0o600)
        self._written_bytes = int.from_bytes(os.pread(self._offset_descriptor, _OFFSET_BYTES, 0))
        self._recorded_bytes = 0
        self._has_write_failed = False
        self._previous_run: RecordedIo | None = None
        # Input that matched a prefix of the recorded input and then diverged, so it must still be delivered.
        self._pushed_back_input: Iterator[bytes] = iter(())
        self._unread_input = b""

    def close(self) -> None:
        os.close(self._offset_descriptor)

    def attach_recording(self, recorded: RecordedIo) -> None:
        for output in recorded.iterate_output():
            self.show_output("", output.stream, output.data)
        # The stored offset can outlive its oplog.
        self._set_written_bytes(self._recorded_bytes)
        self._previous_run = recorded

    # Output

    def show_output(self, _agent_id: str, stream: str, data: bytes) -> None:
        start, self._recorded_bytes = self._recorded_bytes, self._recorded_bytes + len(data)
        target = sys.__stdout__ if stream == "stdout" else sys.__stderr__
        if target is None:
            self._set_written_bytes(max(self._written_bytes, self._recorded_bytes))
            return
        while self._written_bytes < self._recorded_bytes and not self._has_write_failed:
            offset = self._written_bytes - start
            self._write_chunk(target.fileno(), data[offset : offset + select.PIPE_BUF])

    def _write_chunk(self, descriptor: int, chunk: bytes) -> None:
        """Writes `chunk`, storing the offset first so that nothing is written twice.

        It waits for `descriptor` to be writable beforehand, so that a kill is unlikely between those two steps.
        """
        previous_offset = self._written_bytes
        select.select([], [descriptor], [])
        self._set_written_bytes(previous_offset + len(chunk))
        try:
            size = os.write(descriptor, chunk)
        except OSError as error:
            self._set_written_bytes(previous_offset)
            self._has_write_failed = True
            # This runs in an event loop callback, from which only SystemExit and KeyboardInterrupt propagate.
            if isinstance(error, BrokenPipeError):
                raise SystemExit(128 + signal.SIGPIPE) from None
            raise SystemExit(f"error: cannot write the output ({error}); run the same command to resume") from None
        if size < len(chunk):
            self._set_written_bytes(previous_offset + size)

    def _set_written_bytes(self, size: int) -> None:
        self._written_bytes = size
        os.pwrite(self._offset_descriptor, size.to_bytes(_OFFSET_BYTES), 0)

    # Input

    async def receive(self, size: int) -> bytes:
        previous_run, self._previous_run = self._previous_run, None
        if previous_run and not os.isatty(_STDIN):
            await self._skip_recorded_input(previous_run)
        buffered = self._unread_input or next(filter(None, self._pushed_back_input), b"") or await _read_stdin(size)
        self._unread_input = buffered[size:]
        return buffered[:size]

    async def _skip_recorded_input(self, previous_run: RecordedIo) -> None:
        """Skips the recorded input if stdin repeats it, as a rerun file or pipeline does. Any other input is new."""
        matched_bytes = 0
        for part in previous_run.iterate_input():
            while part:
                data = await _read_stdin(len(part))
                if not (data and part.startswith(data)):
                    if sys.__stdin__ and stat.S_ISREG(os.fstat(_STDIN).st_mode):
                        raise Conflict(
                            "the input does not begin with what the unfinished run of this command has read; "
                            "give it the same file, or start again with --fresh"
                        )
                    self._pushed_back_input = itertools.chain(
                        _take_prefix(matched_bytes, previous_run.iterate_input()), [data]
                    )
                    return
                matched_bytes, part = matched_bytes + len(data), part[len(data) :]


def _take_prefix(size: int, parts: Iterable[bytes]) -> Iterator[bytes]:
    for part in parts:
        if size <= 0:
            return
        yield part[:size]
        size -= len(part)


async def _read_stdin(size: int) -> bytes:
    if sys.__stdin__ is None:
        return b""
    # The event loop refuses to watch a regular file, which `select` always finds ready.
    if not select.select([_STDIN], [], [], 0)[0]:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(_STDIN, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(_STDIN)
    return os.read(_STDIN, size)
