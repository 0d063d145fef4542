"""Runs a test's function in place of an activity, on a thread of the test's own process."""

import asyncio
import contextlib
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any

from perdure._activities.attempt import AttemptContext, thread_attempt
from perdure._activities.declaration import Activity, find_activity
from perdure._operations.durable import Effect

from .attempts import AttemptOutcome, AttemptRequest, run_attempt
from .process import AttemptListener, create_timeout_failure


def resolve_activity(activity: Callable[..., Any] | str, replacement: Callable[..., Any]) -> Activity:
    """Returns the declaration of `activity`. For a name, that has the signature of `replacement`."""
    if not isinstance(activity, str):
        if (declared := find_activity(activity)) is None:
            raise TypeError(f"{activity!r} is not an @activity function")
        return declared
    if not inspect.isfunction(replacement):
        raise TypeError(f"to replace an activity by name, give an annotated function, not {replacement!r}")
    # The host takes the retry policy, the timeout and the effect from the revision.
    declared = Activity(replacement, activity, None, (Exception,), 0, (), Effect.WRITE_REMOTE)
    _ = declared.signature
    return declared


class Replacement:
    def __init__(self, activity: Activity, function: Callable[..., Any]) -> None:
        self._activity = activity
        self._function = function
        self._source_directory = os.path.dirname(inspect.getfile(inspect.unwrap(activity.function)))

    async def run_attempt(self, request: AttemptRequest, listener: AttemptListener, timeout: float) -> AttemptOutcome:
        """A thread cannot be killed, so after a timeout or a cancellation the function's outcome is only discarded."""
        loop = asyncio.get_running_loop()
        outcomes: asyncio.Queue[AttemptOutcome] = asyncio.Queue()

        async def read_config(name: str) -> str | None:
            return listener.get_config(name)

        def get_config(name: str) -> str | None:
            return asyncio.run_coroutine_threadsafe(read_config(name), loop).result()

        def run_function() -> None:
            thread_attempt.set(AttemptContext(request.agent_id, request.principal, request.idempotency_key, get_config))
            outcome = run_attempt(self._activity, self._function, request, self._source_directory, asyncio.run)
            # The loop is closed if the test has ended.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(outcomes.put_nowait, outcome)

        threading.Thread(target=run_function, name="perdure-activity-replacement", daemon=True).start()
        try:
            return await asyncio.wait_for(outcomes.get(), timeout)
        except TimeoutError:
            is_retryable = issubclass(TimeoutError, self._activity.retry_on)
            return create_timeout_failure(f"the activity {request.name}", timeout, is_retryable=is_retryable)
