"""The activities that `start` has started. Each ends within the invocation or operation that started it.

The host cancels any call that is still open when its invocation or operation ends, so the guest first waits for these.
A future then holds its activity's outcome, and a snapshot saves that.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Self

from perdure._activities import calls
from perdure._patches import process_state
from perdure._runtime import bindings, event_loop, host_calls
from perdure.codec import dumps, loads

ID_PREFIX = "activity:"
_CANCELLED = ["cancelled", "", "the activity was cancelled", "", None]

#: The activities with no outcome yet, by call, oldest first.
running: dict[int, StartedActivity] = {}


class StartedActivity:
    def __init__(self, call: int, outcome: calls.Outcome | None = None) -> None:
        self.call = call
        self.outcome = outcome
        self._operation_depth = process_state.running_body_count
        self._waiters: list[tuple[event_loop.EventLoop, asyncio.Future[None]]] = []
        if outcome is None:
            running[call] = self

    @property
    def id(self) -> str:
        return f"{ID_PREFIX}{self.call}"

    def serialize(self) -> str:
        """Return the id and the outcome, which is null if the activity is running."""
        return f"{self.id}:{dumps(self.outcome)}"

    @classmethod
    def deserialize(cls, text: str) -> Self:
        call, _, outcome = text.removeprefix(ID_PREFIX).partition(":")
        return cls(int(call), loads(outcome) or _CANCELLED)

    def _set_outcome(self, outcome: calls.Outcome) -> None:
        self.outcome = outcome
        del running[self.call]
        if process_state.running_body_count > self._operation_depth:
            # Replay must run the body of the enclosing operation, to close the call at the same point.
            process_state.change_count += 1
        for loop, waiter in self._waiters:
            loop.unwatch_call(self.call, waiter)
            if not waiter.done():
                waiter.set_result(None)

    def take_outcome(self) -> None:
        """Store the outcome of the call, which the host has reported as finished."""
        if self.outcome is None:
            self._set_outcome(calls.take_outcome(self.call))

    async def await_outcome(self) -> calls.Outcome:
        """Wait on the event loop for the outcome. If the wait is cancelled, the activity keeps running."""
        if self.outcome is None:
            _check_writable()
            if (loop := event_loop.get_running_loop()) is None:
                raise RuntimeError("a future can only be awaited on the SDK's event loop: use asyncio.run")
            waiter = loop.watch_call(self.call)
            self._waiters.append((loop, waiter))
            try:
                await waiter
            finally:
                self._waiters.remove((loop, waiter))
                loop.unwatch_call(self.call, waiter)
            self.take_outcome()
        assert self.outcome is not None
        return self.outcome

    def cancel(self) -> bool:
        """Stop the activity. Return False if it has finished."""
        if self.outcome is None:
            _check_writable()
            if host_calls.wait_for_event([self.call], 0, owns_calls=False) is None:
                self.abort()
            self.take_outcome()
        return self.outcome == _CANCELLED

    def abort(self) -> None:
        bindings.calls.cancel(self.call)
        self._set_outcome(_CANCELLED)


def _check_writable() -> None:
    host_calls.start_call(bindings.activities.check_writable)


def wait_for_first(activities: Sequence[StartedActivity], other_calls: Sequence[int], timeout: float | None) -> int:
    """Like `host_calls.wait_for_first` for `activities` and `other_calls`, except that no activity is cancelled."""
    finished = next((activity.call for activity in activities if activity.outcome is not None), None)
    if finished is not None:
        for call in other_calls:
            bindings.calls.cancel(call)
        return finished
    _check_writable()
    finished = host_calls.wait_for_first(other_calls, timeout, [activity.call for activity in activities])
    if finished in running:
        running[finished].take_outcome()
    return finished


def run_and_join[T](function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function`, and then wait for the activities that it has left running. A cancellation stops them instead."""
    last_earlier_call = next(reversed(running)) if running else 0
    try:
        try:
            result = function(*args, **kwargs)
        except Exception:
            _join_after(last_earlier_call)
            raise
        if running:
            _join_after(last_earlier_call)
        return result
    except BaseException:
        for activity in _list_after(last_earlier_call):
            activity.abort()
        raise


def _list_after(call: int) -> list[StartedActivity]:
    return [activity for activity in running.values() if activity.call > call]


def _join_after(call: int) -> None:
    for activity in _list_after(call):
        host_calls.wait_for_event([activity.call], owns_calls=False)
        activity.take_outcome()
