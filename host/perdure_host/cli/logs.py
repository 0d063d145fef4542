"""A server's log on stderr: JSON Lines, or text for a terminal."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

from ..server.log_handler import BackgroundHandler
from .terminal import escape_control_characters

_log = logging.getLogger("perdure")


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = getattr(record, "fields", {})
        time, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        message, traceback = record.getMessage(), self.formatException(record.exc_info) if record.exc_info else ""
        if "method" in fields and record.levelno == logging.ERROR and not traceback:
            # A guest's traceback follows the first line, where any other log handler shows it too.
            message, _, traceback = message.partition("\n")
        if self._as_json:
            line = {"time": time.isoformat(timespec="milliseconds"), "level": level, "message": message}
            return escape_control_characters(
                json.dumps(line | fields | ({"traceback": traceback} if traceback else {}))
            )
        if "stream" in fields:
            text = f"{fields['agent']} | {fields['text']}"
        else:
            words = [message, *(f"{name}={value}" for name, value in fields.items())]
            text = ("" if record.levelno < logging.WARNING else f"{level}: ") + " ".join(words)
        # Continuation lines are indented, so that an agent's output cannot forge a record.
        text = f"{text}\n{traceback}".rstrip("\n").replace("\n", "\n" + " " * 9)
        return escape_control_characters(f"{time.astimezone():%H:%M:%S} {text}")


def start_logging(log_format: str) -> None:
    handler = BackgroundHandler(sys.stderr)
    handler.setFormatter(_Formatter(log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())))
    logging.basicConfig(handlers=[handler])
    _log.setLevel(logging.INFO)


def flush_log() -> None:
    """Waits briefly for the queued records, so that they precede what is printed next."""
    for handler in logging.getLogger().handlers:
        handler.flush()


def report_progress(text: str) -> None:
    _log.info("%s", text)


def log_output(agent_id: str, stream: str, data: bytes) -> None:
    fields = {"agent": agent_id, "stream": stream, "text": data.decode(errors="replace").removesuffix("\n")}
    _log.info("output", extra={"fields": fields})
