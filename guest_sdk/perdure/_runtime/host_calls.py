"""Starts host calls and waits for their outcomes. This is the only module in which the guest blocks on the host.

Blocking calls and `event_loop`, which has the awaitable forms, both use `wait_for_event`, whose results are recorded.
Deadlines are nanoseconds on the monotonic clock.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from perdure._activities.attempt import get_attempt
from perdure._runtime import bindings
from perdure._runtime.durations import MAX_DURATION_SECONDS
from perdure.errors import ReadOnlyError, RemoteError

# Incremented whenever much time may have passed, so that the event loop can detect that without reading the clock.
blocking_call_count = 0
_run_query: Callable[[str, str], None]
#: Cancels the tasks of the running invocation, except the current one.
deliver_cancellation: Callable[[], None]


def install_patches(run_query: Callable[[str, str], None], cancel_tasks: Callable[[], None]) -> None:
    """Make `time.sleep` wait on the host. `run_query(method, arguments)` handles a query that arrives during a wait."""
    global _run_query, deliver_cancellation
    _run_query, deliver_cancellation = run_query, cancel_tasks
    vars(time)["sleep"] = sleep


def wait_for_event(calls: list[int], deadline_ns: int | None = None, *, owns_calls: bool = True) -> int | None:
    """Block until one of `calls` has finished, and return it; or until the deadline, and return None.

    Raise CancelledError if the invocation is cancelled, after closing `calls` if `owns_calls` is true.
    """
    wake = bindings.calls.wait(calls, deadline_ns)
    return handle_wake(wake, lambda: bindings.calls.wait(calls, deadline_ns), calls if owns_calls else ())


def handle_wake(wake: object, wait_again: Callable[[], object], owned_calls: Sequence[int]) -> int | None:
    """Answer queries until a wait has another result, and return the finished call or None for the deadline."""
    global blocking_call_count
    blocking_call_count += 1
    while isinstance(wake, bindings.calls.Wake_Query):
        previous_count = blocking_call_count
        _run_query(*wake.value)
        blocking_call_count, wake = previous_count, wait_again()
    if isinstance(wake, bindings.calls.Wake_Finished):
        return wake.value
    if isinstance(wake, bindings.calls.Wake_Cancelled):
        for call in owned_calls:
            bindings.calls.cancel(call)
        deliver_cancellation()
        raise asyncio.CancelledError
    return None


def compute_deadline(seconds: float) -> int:
    """Return the deadline that is `seconds` from now."""
    if not 0 <= seconds <= MAX_DURATION_SECONDS:
        raise ValueError(f"cannot wait for {seconds} seconds: give a number from 0 to 100 years")
    return time.monotonic_ns() + round(seconds * 1e9)


def sleep(seconds: float, /) -> None:
    """Wait for `seconds`, across restarts. This replaces `time.sleep`."""
    if seconds != 0:
        wait_for_event([], compute_deadline(seconds))


def require_host(feature: str) -> None:
    if not bindings.IS_WASM_GUEST:
        if get_attempt():
            raise RuntimeError(f"{feature} works only in agent code, not in an activity; return the value to the agent")
        raise RuntimeError(f"{feature} needs a host; in tests, use the `perdure_host` fixture of perdure_host.testing")


def start_call[T](function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except bindings.Err as host_error:
        raise ReadOnlyError(host_error.value) from None


def take_outcome(call: int) -> str:
    try:
        return bindings.calls.outcome(call)
    except bindings.Err as failure:
        error = failure.value
        raise RemoteError(error.code, error.kind, error.message, error.traceback) from None


def wait_for_first(calls: Sequence[int], timeout: float | None, shared_calls: Sequence[int] = ()) -> int:
    """Return the call that finishes first, and cancel the rest of `calls`. After `timeout`, raise TimeoutError.

    `shared_calls` take part too, but are never cancelled.
    """
    finished = None
    try:
        deadline_ns = None if timeout is None else compute_deadline(timeout)
        finished = wait_for_event([*calls, *shared_calls], deadline_ns, owns_calls=False)
    finally:
        for call in calls:
            if call != finished:
                bindings.calls.cancel(call)
    if finished is None:
        raise TimeoutError(f"no result came within {timeout:g} s")
    return finished


def perform_call(function: Callable[..., int], *arguments: Any) -> str:
    call = start_call(function, *arguments)
    wait_for_event([call])
    return take_outcome(call)
