"""A log handler that writes on a thread, so that a stream which nobody reads cannot block the server."""

import contextlib
import logging
import os
import threading
from collections import Counter, deque
from typing import TextIO

_MAX_QUEUED_CHARACTERS = 8 << 20
#: The limits for the output of all agents and of one, which leave room for the server's own records.
_MAX_OUTPUT_CHARACTERS, _MAX_AGENT_CHARACTERS = 6 << 20, 2 << 20
_RECORD_OVERHEAD_CHARACTERS = 100
_FLUSH_SECONDS = 1


class BackgroundHandler(logging.Handler):
    """Drops records while its queue is full, and reports their number once the stream takes data again."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        # Writing through `stream` would hold its lock, which the interpreter needs at exit.
        self._descriptor = stream.fileno()
        self._changed = threading.Condition()
        self._queue: deque[tuple[logging.LogRecord, str, int]] = deque()
        self._queued_size = 0
        self._queued_sizes_by_agent: Counter[str] = Counter()
        self.dropped_count = self._reported_count = 0
        threading.Thread(target=self._write_records, name="perdure-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        fields = getattr(record, "fields", {})
        agent_id = fields["agent"] if "stream" in fields else ""
        size = len(fields["text"] if agent_id else record.getMessage()) + _RECORD_OVERHEAD_CHARACTERS
        with self._changed:
            if self._queued_size > (_MAX_OUTPUT_CHARACTERS if agent_id else _MAX_QUEUED_CHARACTERS) or (
                agent_id and self._queued_sizes_by_agent[agent_id] > _MAX_AGENT_CHARACTERS
            ):
                self.dropped_count += 1
                return
            self._queue.append((record, agent_id, size))
            self._queued_size += size
            self._queued_sizes_by_agent[agent_id] += size
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queued_size, _FLUSH_SECONDS)

    def _write_records(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                record, agent_id, size = self._queue.popleft()
            self._write_record(record)
            if not self._queue and (count := self.dropped_count - self._reported_count):
                self._reported_count += count
                message = f"{count:,} log records were dropped, because stderr was not read fast enough"
                self._write_record(logging.LogRecord("perdure", logging.WARNING, "", 0, message, None, None))
            with self._changed:
                self._queued_size -= size
                self._queued_sizes_by_agent[agent_id] -= size
                if not self._queued_sizes_by_agent[agent_id]:
                    del self._queued_sizes_by_agent[agent_id]
                self._changed.notify_all()

    def _write_record(self, record: logging.LogRecord) -> None:
        # There is nowhere to report a record that cannot be formatted or written.
        with contextlib.suppress(Exception):
            data = memoryview(f"{self.format(record)}\n".encode(errors="backslashreplace"))
            while data:
                data = data[os.write(self._descriptor, data) :]
