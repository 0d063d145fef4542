"""Proxies whose attributes are the methods of an agent."""

from typing import Any

from perdure import codec

from ..agents.references import Target
from .item_stream import ItemStream, cancel_call
from .operations import Operations, Runner
from .syntax import encode_arguments


def create_target(agent_type: str | type, positional: tuple[Any, ...], named: dict[str, Any]) -> Target:
    """Returns the target with these constructor arguments. `agent_type` is an agent's class or its name."""
    return Target(
        agent_type if isinstance(agent_type, str) else agent_type.__name__, encode_arguments(positional, named)
    )


class MethodHandle:
    def __init__(self, operations: Operations, target: Target, method: str, key: str | None = None) -> None:
        self._operations = operations
        self._target = target
        self._method = method
        self._key = key

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Invokes the method and returns its result as a JSON value."""
        arguments = encode_arguments(args, kwargs)
        return codec.loads(await self._operations.call(self._target, self._method, arguments, self._key))

    async def send(self, /, *args: Any, **kwargs: Any) -> str:
        """Queues an invocation, and returns its idempotency key once it is committed."""
        return await self._operations.send(self._target, self._method, encode_arguments(args, kwargs), self._key)

    def stream(self, /, *args: Any, **kwargs: Any) -> ItemStream[Any]:
        """Returns an iterator over the items of a generator method, as JSON values."""
        return self._create_stream(None, args, kwargs)

    def _create_stream(self, run: Runner | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ItemStream[Any]:
        call = self._target, self._method, encode_arguments(args, kwargs)
        return ItemStream(self._operations, run, call, self._key, codec.loads)

    async def cancel(self, key: str) -> None:
        """Cancels the invocation with the idempotency key `key`, even if it is running."""
        await cancel_call(self._operations, self._target, key)

    def with_key(self, key: str) -> MethodHandle:
        """Returns a handle of the same method that uses the idempotency key `key`."""
        return MethodHandle(self._operations, self._target, self._method, key)


class AgentHandle:
    # Without this, `__getitem__` would make a handle an infinite sequence of phantoms.
    __iter__ = None

    def __init__(self, operations: Operations, target: Target) -> None:
        self._operations = operations
        self._target = target

    def __getattr__(self, method: str) -> MethodHandle:
        if method.startswith("_"):
            raise AttributeError(method)
        return MethodHandle(self._operations, self._target, method)

    def __getitem__(self, phantom: object) -> AgentHandle:
        """Returns a handle of this agent's phantom with the UUID `phantom`."""
        return AgentHandle(self._operations, Target(self._target.agent_type, self._target.arguments, str(phantom)))


class SyncMethodHandle:
    """A `MethodHandle` whose coroutines are passed to `run`."""

    def __init__(self, handle: MethodHandle, run: Runner) -> None:
        self._handle = handle
        self._run = run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._handle(*args, **kwargs))

    def send(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._handle.send(*args, **kwargs))

    def stream(self, /, *args: Any, **kwargs: Any) -> ItemStream[Any]:
        return self._handle._create_stream(self._run, args, kwargs)

    def cancel(self, key: str) -> Any:
        return self._run(self._handle.cancel(key))

    def with_key(self, key: str) -> SyncMethodHandle:
        return SyncMethodHandle(self._handle.with_key(key), self._run)


class SyncAgentHandle:
    """An `AgentHandle` whose coroutines are passed to `run`."""

    __iter__ = None

    def __init__(self, handle: AgentHandle, run: Runner) -> None:
        self._handle = handle
        self._run = run

    def __getattr__(self, method: str) -> SyncMethodHandle:
        if method.startswith("_"):
            raise AttributeError(method)
        return SyncMethodHandle(getattr(self._handle, method), self._run)

    def __getitem__(self, phantom: object) -> SyncAgentHandle:
        return SyncAgentHandle(self._handle[phantom], self._run)
