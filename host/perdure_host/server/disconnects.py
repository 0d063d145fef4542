"""Cancels the task of a waiting request after its client disconnects.

An invocation can wait for days. It continues, but its request must stop counting towards `max_requests`.
"""

import asyncio

from .asgi import Receive

# Most requests finish within one period, and so need neither a timer nor a task that waits for a disconnect.
_PERIOD_SECONDS = 0.1


class DisconnectWatcher:
    """Identifies a request by its ASGI `receive`."""

    def __init__(self) -> None:
        # The requests of the present period and of the previous one, each with its task and its grace period.
        self._new_requests: dict[Receive, tuple[asyncio.Task[object], float]] = {}
        self._old_requests: dict[Receive, tuple[asyncio.Task[object], float]] = {}
        self._watch_tasks: dict[Receive, asyncio.Task[None]] = {}
        self._is_scheduled = False

    def add_request(self, receive: Receive, grace_seconds: float) -> None:
        """Cancels the current task `grace_seconds` after the client disconnects. The body must have been read."""
        task = asyncio.current_task()
        assert task
        if not grace_seconds:
            self._start_watch(receive, task, grace_seconds)
            return
        self._new_requests[receive] = task, grace_seconds
        if not self._is_scheduled:
            self._is_scheduled = True
            task.get_loop().call_later(_PERIOD_SECONDS, self._end_period)

    def remove_request(self, receive: Receive) -> None:
        if self._new_requests.pop(receive, None) or self._old_requests.pop(receive, None):
            return
        if watch_task := self._watch_tasks.pop(receive, None):
            watch_task.cancel()

    def _end_period(self) -> None:
        for receive, (task, grace_seconds) in self._old_requests.items():
            self._start_watch(receive, task, grace_seconds)
        self._old_requests, self._new_requests = self._new_requests, {}
        self._is_scheduled = bool(self._old_requests)
        if self._is_scheduled:
            asyncio.get_running_loop().call_later(_PERIOD_SECONDS, self._end_period)

    def _start_watch(self, receive: Receive, task: asyncio.Task[object], grace_seconds: float) -> None:
        async def cancel_after_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            await asyncio.sleep(grace_seconds)
            task.cancel()

        self._watch_tasks[receive] = asyncio.create_task(cancel_after_disconnect())
