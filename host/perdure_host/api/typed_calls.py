"""Calls through the methods of `perdure.remote`, whose annotations check the arguments and decode the result."""

import abc
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, overload

from ..agents.references import Arguments, Target
from .item_stream import ItemStream, cancel_call
from .operations import Operations, Runner, SyncOperations

if TYPE_CHECKING:
    from perdure._messaging.remote import RemoteMethod

type Pending[T] = Coroutine[Any, Any, T]
type Items[T] = Iterator[T] | AsyncIterator[T]
type Blocking = TypedCalls[SyncOperations]
type Async = TypedCalls[Operations]


class TypedCalls[Mode](abc.ABC):
    """`Mode` is `SyncOperations` if the methods block, and `Operations` if they are awaited."""

    _key: str | None = None

    if TYPE_CHECKING:
        # Makes the class invariant in `Mode`.
        _mode: list[Mode]

    @abc.abstractmethod
    def _get_transport(self) -> tuple[Operations, Runner | None]:
        """Returns the operations, and the function that runs their coroutines unless the caller awaits them."""

    def with_key(self, key: str) -> TypedCalls[Mode]:
        """Returns an object whose `call`, `send` and `stream` use the idempotency key `key`."""
        return _KeyedCalls(self, key)

    @overload
    def call[**P, T](self: Blocking, method: Callable[P, Pending[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def call[**P, T](
        self: Blocking, method: Callable[P, Items[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]: ...
    @overload
    def call[**P, T](self: Blocking, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def call[**P, T](
        self: Async, method: Callable[P, Pending[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Pending[T]: ...
    @overload
    def call[**P, T](
        self: Async, method: Callable[P, Items[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Pending[list[T]]: ...
    @overload
    def call[**P, T](self: Async, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Pending[T]: ...
    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Invokes a method such as `remote(Counter)("a").increment`, and returns its result as the annotated type.

        The result of a generator is the list of its items.
        """
        remote_method, call = _bind_call(method, args, kwargs)

        async def call_and_decode(operations: Operations) -> Any:
            return remote_method.decode_result(await operations.call(*call, self._key))

        return self._run_operation(call_and_decode)

    @overload
    def send[**P](self: Blocking, method: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> str: ...
    @overload
    def send[**P](self: Async, method: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Pending[str]: ...
    def send(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Queues an invocation, and returns its idempotency key once it is committed."""
        call = _bind_call(method, args, kwargs)[1]
        return self._run_operation(lambda operations: operations.send(*call, self._key))

    def stream[**P, T](self, method: Callable[P, Items[T]], /, *args: P.args, **kwargs: P.kwargs) -> ItemStream[T]:
        """Returns an iterator over the items of a generator method, each as soon as it is on disk."""
        remote_method, call = _bind_call(method, args, kwargs)
        return ItemStream(*self._get_transport(), call, self._key, remote_method.decode_item)

    @overload
    def cancel(self: Blocking, method: Callable[..., object], /, key: str) -> None: ...
    @overload
    def cancel(self: Async, method: Callable[..., object], /, key: str) -> Pending[None]: ...
    def cancel(self, method: Callable[..., object], /, key: str) -> Any:
        """Cancels the invocation of `method` that has the idempotency key `key`, even if it is running."""
        target = _get_target(_require_remote_method(method))
        return self._run_operation(lambda operations: cancel_call(operations, target, key))

    def _run_operation(self, start: Callable[[Operations], Pending[Any]]) -> Any:
        operations, run = self._get_transport()
        return run(start(operations)) if run else start(operations)


class _KeyedCalls[Mode](TypedCalls[Mode]):
    def __init__(self, owner: TypedCalls[Mode], key: str) -> None:
        self._owner = owner
        self._key = key

    def _get_transport(self) -> tuple[Operations, Runner | None]:
        return self._owner._get_transport()


def _require_remote_method(method: object) -> RemoteMethod:
    from perdure._messaging.remote import RemoteMethod

    if not isinstance(method, RemoteMethod):
        raise TypeError(f'{method!r} is not a method such as remote(Counter)("a").increment; do not call it')
    return method


def _get_target(method: RemoteMethod) -> Target:
    assert method.address
    return Target(method.agent_type, Arguments(method.address.identity), method.address.phantom)


def _bind_call(
    method: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[RemoteMethod, tuple[Target, str, Arguments]]:
    remote_method = _require_remote_method(method)
    arguments = Arguments((), remote_method.encode_arguments(args, kwargs))
    return remote_method, (_get_target(remote_method), remote_method.name, arguments)
