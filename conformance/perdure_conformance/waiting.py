"""Waits for a condition. The timeout is long because it only ends cases that have already failed."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

TIMEOUT_SECONDS = 120


def poll_condition[T](seconds: float, condition: Callable[[], T]) -> T:
    """The condition's first true value, or its last one when the time is up."""
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return result


def wait_until[T](condition: Callable[[], T]) -> T:
    result = poll_condition(TIMEOUT_SECONDS, condition)
    assert result, "the condition never came true"
    return result


async def wait_until_async(condition: Callable[[], Any]) -> Any:
    """Like `wait_until`, in an async case. The condition may be async."""
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while True:
            result = condition()
            if result := (await result if inspect.isawaitable(result) else result):
                return result
            await asyncio.sleep(0.005)
