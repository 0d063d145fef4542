"""Converts exceptions to text for the host. The text is always valid UTF-8, and of bounded size."""

import os
import traceback
from typing import NamedTuple

import perdure
from perdure._runtime.secret_tags import strip_tags
from perdure.definitions.source import strip_mount_prefix

_SDK_PREFIX = os.path.dirname(perdure.__file__) + os.sep
_ASYNCIO_PREFIX = os.path.join(os.path.dirname(traceback.__file__), "asyncio", "")
_MAX_CHARACTERS = 1 << 20


class Failure(NamedTuple):
    kind: str
    message: str
    traceback: str


def sanitize_text(text: str) -> str:
    text = strip_tags(text)
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[:_MAX_CHARACTERS]}... ({len(text) - _MAX_CHARACTERS} more characters)"
    return text.encode("utf-8", "backslashreplace").decode()


def create_failure(error: BaseException) -> Failure:
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        chained = pending.pop()
        chained.stack[:] = [
            frame for frame in chained.stack if not frame.filename.startswith((_SDK_PREFIX, _ASYNCIO_PREFIX))
        ]
        for frame in chained.stack:
            frame.filename = strip_mount_prefix(frame.filename)
        pending += filter(None, [chained.__cause__, chained.__context__, *(chained.exceptions or ())])
    return Failure(type(error).__name__, sanitize_text(str(report)), sanitize_text("".join(report.format())))


def summarize_error(error: BaseException) -> str:
    """Return one line for an exception in a snapshot hook, with the location in the app's code that raised it."""
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if not f.filename.startswith((_SDK_PREFIX, _ASYNCIO_PREFIX))
    ]
    location = f" (at {strip_mount_prefix(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    kind, message, _ = create_failure(error)
    return sanitize_text(f"{kind}: {message}{location}")
