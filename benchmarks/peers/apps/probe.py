"""Step bodies and timing marks shared by every worker, so that all do the same work."""

import base64
import functools
import json
import os
import random
import time

_draws = 0


def draw() -> float:
    global _draws
    _draws += 1
    return random.random()


@functools.cache
def _text() -> str:
    return base64.b64encode(random.Random(0).randbytes(768 << 10)).decode()


def blob(index: int) -> str:
    """1 MiB of random text. It differs for each index, so that no store gains by keeping equal values once."""
    return _text()[index:] + _text()[:index]


def mark(name: str, total: float = 0.0) -> None:
    """Reports to the harness that the code reached this point, bypassing the journal."""
    fields = {"at": time.monotonic(), "draws": _draws, "total": total}
    os.write(2, f"MARK {name} {json.dumps(fields)}\n".encode())
