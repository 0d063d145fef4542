"""The interface for messages between agents.

Each method except `resolve_agent_id` concerns the one agent that its first argument names, takes and returns JSON
values, and is idempotent. In a cluster it therefore runs on the host that owns that agent.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import msgspec

from ..clock import Clock
from ..errors import Conflict, InvalidRequest, InvocationError, Overloaded, PerdureError
from .in_flight import InFlightCall

_INITIAL_DELAY_SECONDS = 0.05
_MAX_DELAY_SECONDS = 30


class AgentMessage(msgspec.Struct, frozen=True):
    #: The callee's type, identity and phantom id, from which it is created if it does not exist.
    to: tuple[str, str, str | None]
    sender: str
    key: str
    method: str
    #: A JSON object of the arguments, by name.
    arguments: str


class Reset(msgspec.Struct, frozen=True):
    """Withdraws all but the first `kept_count` items of a stream, the last of which has the id `kept_id`, or 0."""

    #: The position from which a subscriber that has applied this reset continues.
    id: int
    kept_id: int
    kept_count: int


class ItemPage(msgspec.Struct, frozen=True):
    """Consecutive items of a generator's invocation."""

    #: The id and the JSON of each item. An id is the index of the item's entry, so it is never reused.
    items: list[tuple[int, str]]
    #: The position after which the next page starts.
    next: int
    #: Whether the invocation has succeeded, and has no more items.
    done: bool
    reset: Reset | None = None


class MessageRouter(Protocol):
    async def resolve_agent_id(self, agent_type: str, identity: str, phantom: str | None) -> str:
        """Returns the id of the agent with these constructor arguments, which need not exist."""

    async def create_agent(self, agent: str, agent_type: str) -> None:
        """Creates the agent of a type whose constructor has no parameters, unless it exists."""

    async def deliver_message(self, agent: str, agent_message: AgentMessage, due: int) -> None:
        """Returns once the invocation is committed. It is queued at `due`, or now if that is 0."""

    async def invoke(self, agent: str, agent_message: AgentMessage) -> str:
        """Delivers the invocation and returns its result."""

    async def result(self, agent: str, key: str, waiter: str | None) -> str | None:
        """Returns the result of a delivered invocation. If `waiter` is None, returns None instead of waiting."""

    async def cancel_invocation(self, agent: str, key: str, code: str, message: str) -> bool:
        """Drops the invocation unless it has started. Returns whether it is dropped with `code`, now or earlier."""

    async def cancel_running_invocation(self, agent: str, key: str) -> bool:
        """Cancels the invocation, even if it has started. Returns whether it is cancelled, now or earlier."""

    async def read_items(self, agent: str, key: str, after: int, waiter: str) -> ItemPage:
        """Waits for the items of a delivered invocation that follow the position `after`."""

    async def get_wait_edges(self, agent: str, key: str) -> list[tuple[str, str]] | None:
        """Returns the agent and key of each invocation that `agent` awaits, or None if its own `key` is not open."""

    async def complete_promise(self, agent: str, token: str, value: str, by: str) -> bool:
        """Sets the promise's value unless it has one. Returns whether the value is that of the attempt `by`."""

    async def get_promise_value(self, agent: str, token: str, wait: bool) -> str | None:
        """Returns the promise's value. If `wait` is false, returns None instead of waiting."""


class _RetryServices(Protocol):
    """The part of `Services` that a retry uses."""

    @property
    def clock(self) -> Clock: ...

    @property
    def on_progress(self) -> Callable[[str], None]: ...


async def retry_until_outcome(
    services: _RetryServices, in_flight_call: InFlightCall, attempt: Callable[[], Awaitable[str]]
) -> tuple[str, Any]:
    """Returns the outcome to record. Retries after any error that leaves unknown whether the recipient acted."""
    delay = _INITIAL_DELAY_SECONDS
    while True:
        try:
            return "ok", await attempt()
        except InvocationError as error:
            return "err", (error.code, error.type, error.message, error.traceback)
        except (InvalidRequest, Conflict, Overloaded) as error:
            return "err", (error.code, "", str(error), "")
        except PerdureError as error:
            if not in_flight_call.attempts or in_flight_call.attempts[-1].reason != str(error):
                await in_flight_call.record_retry(str(error))
                services.on_progress(f"Waiting for another agent: {error}")
        with in_flight_call.enter_wait():
            await services.clock.sleep(delay)
        delay = min(2 * delay, _MAX_DELAY_SECONDS)
