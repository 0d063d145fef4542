"""Runs a host for a test: restarts it, and advances its clock whenever all agents wait only for timers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import TYPE_CHECKING, Any

from ..agents.busy_counter import ChangeEvent
from ..api.host import Host
from ..api.operations import AnyOperation, AsyncFunction, Operations
from .clock import ControllableClock

if TYPE_CHECKING:
    from ..activities.replacement import Replacement

# A guest's deadline may be a float, and so slightly later than intended.
_ROUNDING_MICROSECONDS = 1
_MAX_LISTED_AGENTS = 5


class Driver:
    """Forwards operations to the current host, so that agent handles stay valid after a crash."""

    def __init__(self, clock: ControllableClock, timeout: float) -> None:
        self.clock = clock
        self._timeout = timeout
        self._host_options: dict[str, Any] = {}
        self._host: Host | None = None
        self._clock_resumed = ChangeEvent()
        #: By activity name. Each host that is started shares this dict.
        self.replacements: dict[str, Replacement] = {}
        self.operations = Operations(self._bind_operation)

    @property
    def host(self) -> Host:
        if self._host is None:
            raise RuntimeError("the temporary host is not running")
        return self._host

    async def start(self, **host_options: Any) -> None:
        """Starts a host. The keyword arguments for `Host` are kept for later starts."""
        self._host_options |= host_options
        self._host = await Host(clock=self.clock, **self._host_options).__aenter__()
        self._host.runtime.activities.replacements = self.replacements

    async def kill(self) -> None:
        host, self._host = self._host, None
        if host:
            await host.close(commit=False)

    async def crash(self, until: int) -> None:
        await self.kill()
        self.clock.jump_to(until)
        await self.start()

    def _bind_operation(self, operation: AnyOperation) -> AsyncFunction:
        async def forward_operation(*positional: Any, **named: Any) -> Any:
            pending = getattr(self.host.admin, operation.name)(*positional, **named)
            return await (self._wait_skipping_time(pending) if operation.waits else pending)

        return forward_operation

    async def _wait_skipping_time(self, pending: Coroutine[Any, Any, Any]) -> Any:
        call_task = asyncio.create_task(pending)
        skip_task = asyncio.create_task(self._skip_idle_time(self.host, call_task))
        try:
            async with self._enforce_timeout("the call did not return"):
                await asyncio.wait([call_task, skip_task], return_when=asyncio.FIRST_COMPLETED)
                if skip_task.done():
                    skip_task.result()
                return await call_task
        finally:
            call_task.cancel()
            skip_task.cancel()

    async def _skip_idle_time(self, host: Host, call_task: asyncio.Task[Any]) -> None:
        while True:
            await self._wait_until_idle(host)
            if call_task.done() or self._host is not host:
                return
            due = self._get_next_due_time()
            if self.clock.is_frozen or due is None or self._is_receiving_websocket():
                await self._wait_for_change(host, None if self.clock.is_frozen else due)
            else:
                self.clock.jump_to(due)

    async def _wait_for_change(self, host: Host, due: int | None) -> None:
        """Returns when the host becomes busy, the clock is resumed, or the running clock reaches `due`."""
        changes = host.runtime.wait_for_busy_change(), self._clock_resumed.wait()
        timeout = None if due is None else (due - self.clock.now()) / 1e6
        await asyncio.wait(changes, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    async def freeze_time(self) -> None:
        self.clock.freeze_time()

    async def resume_time(self) -> None:
        self.clock.resume_time()
        self._clock_resumed.notify_waiters()

    async def wait_until_idle(self) -> None:
        async with self._enforce_timeout("the agents did not become idle"):
            await self._wait_until_idle(self.host)

    async def advance(self, until: int) -> None:
        async with self._enforce_timeout("the clock did not reach the target time"):
            await self._wait_until_idle(self.host)
            while (due := self._get_next_due_time()) is not None and due <= until + _ROUNDING_MICROSECONDS:
                self.clock.jump_to(due)
                await self._wait_until_idle(self.host)
            self.clock.jump_to(until)

    def _is_receiving_websocket(self) -> bool:
        """Returns whether an agent waits for a WebSocket message. It is not busy, but one may be in transit."""
        return self.host.runtime.has_waiting_host_call("websocket.receive")

    def _has_due_work(self) -> bool:
        return (due := self._get_next_due_time()) is not None and due <= self.clock.now()

    def _get_next_due_time(self) -> int | None:
        times = self.clock.get_next_timer_deadline(), self.host.runtime.get_next_due_time()
        return min((time for time in times if time is not None), default=None)

    async def _wait_until_idle(self, host: Host) -> None:
        """Returns when no agent can progress without a later timer or an external event."""
        runtime = host.runtime
        while self._host is host:
            await runtime.wake_due_agents()
            # A task that a timer has just woken is not busy until it runs.
            fired_count = self.clock.fired_count
            await runtime.wait_until_idle()
            if self._host is host and fired_count == self.clock.fired_count and not self._has_due_work():
                return

    @contextlib.asynccontextmanager
    async def _enforce_timeout(self, description: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except TimeoutError:
            raise TimeoutError(
                f"{description} within {self._timeout:g} s of real time: {self._describe_blocker()}"
            ) from None

    def _describe_blocker(self) -> str:
        runtime = self.host.runtime
        if self._is_receiving_websocket():
            reason = "an agent waits for a WebSocket message, and meanwhile only `advance` skips time"
        elif self._get_next_due_time() is None and not runtime.is_busy:
            reason = "nothing is due, so perhaps a promise is never completed"
        elif self.clock.is_frozen and not runtime.is_busy:
            reason = "the clock is frozen, so use `send` and `advance`, or `release_time`"
        else:
            reason = "work is still in progress; if that is expected, use `send` or raise `timeout`"
        return f"{reason} (unfinished: {', '.join(runtime.list_unfinished_agents()[:_MAX_LISTED_AGENTS]) or 'none'})"
