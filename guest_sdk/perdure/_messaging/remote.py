"""References to agents, and calls through them. Each call takes effect exactly once, whichever side crashes."""

import datetime
import functools
import inspect
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, overload

from perdure import codec
from perdure._activities.declaration import find_activity
from perdure._activities.started import StartedActivity
from perdure._messaging.futures import Future, Scheduled, serialize_value
from perdure._messaging.remote_items import AsyncRemoteIterator, RemoteIterator
from perdure._runtime import bindings, current, event_loop, host_calls
from perdure._runtime.durations import Duration, parse_duration
from perdure.definitions.declaration import Declaration, Mode
from perdure.definitions.definition import Definition
from perdure.definitions.policy import parse_policy
from perdure.definitions.signature import BadArguments

#: The app's own agent types, and then other apps' as they are used.
definitions: dict[type, Definition] = {}


@dataclass(frozen=True)
class Address:
    identity: list[Any]
    phantom: str | None = None


class Reference:
    """A proxy for an instance of an agent's class, which is saved as the agent's id.

    Its own attributes begin with an underscore, which an agent's methods cannot.
    """

    _cls: type

    def __init__(self, address: Address) -> None:
        self._address = address

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return RemoteMethod(_get_definition(self._cls), self._address, name)

    # Without this, `__getitem__` would make a reference an endless sequence of phantoms.
    __iter__ = None

    def __getitem__(self, phantom: object) -> Reference:
        return type(self)(Address(self._address.identity, str(phantom)))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        identity, phantom = codec.dumps(self._address.identity)[1:-1], self._address.phantom
        return f"{self._cls.__name__}({identity}){f'[{phantom}]' if phantom else ''}"


@functools.cache
def get_reference_class(cls: type) -> type[Reference]:
    """Return the reference class for `cls`, and register it as the meaning of an annotation that names `cls`."""
    proxy_class: type[Reference] = type(f"{cls.__name__}Reference", (Reference,), {"_cls": cls, "__module__": __name__})
    codec.register_handle(
        cls,
        save=lambda reference: reference._address,
        load=lambda address, *_: proxy_class(address),
        saved_as=Address,
        proxy_class=proxy_class,
    )
    return proxy_class


def _get_definition(cls: type) -> Definition:
    if cls not in definitions:
        declaration = Declaration(cls, parse_policy("disabled"), 1, False, Mode.TYPED, "", 0)
        definitions[cls] = Definition(declaration, is_remote=True)
    return definitions[cls]


class RemoteMethod:
    """A method of the agent at `address`, or of the running agent."""

    def __init__(self, definition: Definition, address: Address | None, name: str) -> None:
        if name not in definition.methods:
            raise AttributeError(f"{definition.name} has no method {name!r}; it has {', '.join(definition.methods)}")
        self.agent_type, self.address, self.name = definition.name, address, name
        self._method = definition.methods[name]
        self.result, self.item = self._method.result, self._method.item
        self.__qualname__ = f"{definition.name}.{name}"

    def encode_arguments(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._method.signature.encode(positional, named)
        except BadArguments as error:
            raise TypeError(f"{self.__qualname__}: {error}") from None

    def build_message(self, positional: tuple[Any, ...], named: dict[str, Any]) -> bindings.agents.Message:
        host_calls.require_host("a call to another agent")
        arguments, address, to = serialize_value(self.encode_arguments(positional, named)), self.address, None
        if address:
            to = bindings.agents.Address(self.agent_type, serialize_value(address.identity), address.phantom)
        return bindings.agents.Message(to, self.name, arguments)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        message = self.build_message(positional, named)
        if self.item:
            return (AsyncRemoteIterator if self._method.is_async else RemoteIterator)(message, self.decode_item)
        if self._method.is_async:
            return self._call_async(message)
        return self.decode_result(host_calls.perform_call(bindings.agents.invoke, message))

    async def _call_async(self, message: bindings.agents.Message) -> Any:
        return self.decode_result(await event_loop.perform_call_async(bindings.agents.invoke, message))

    def decode_result(self, text: str) -> Any:
        return self._decode_value(self.result, text)

    def decode_item(self, text: str) -> Any:
        """Decode an item of a generator. The result of any other method counts as its only item."""
        return self._decode_value(self.item or self.result, text)

    def _decode_value(self, value_codec: codec.Codec, text: str) -> Any:
        try:
            return value_codec.decode_result(codec.loads(text))
        except codec.CodecError as error:
            description = f"{self.__qualname__} ran, but its result does not fit the annotation here"
            raise TypeError(f"{description}: {error}") from None


def remote[**P, T](cls: Callable[P, T], *, phantom: uuid.UUID | str | None = None) -> Callable[P, T]:
    """Return a factory of references to agents of `cls`, as in `remote(Stock)("sku")`. A method call waits for its
    result.

    `cls` may also be a plain class that only repeats the name and signatures of another app's agent.
    """
    if not isinstance(cls, type):
        raise TypeError(f'remote takes an agent\'s class, as in remote(Stock)("sku"), not {cls!r}')
    return functools.partial(_create_reference, cls, None if phantom is None else str(phantom))


def _create_reference(cls: type, phantom: str | None, /, *positional: Any, **named: Any) -> Any:
    try:
        identity = _get_definition(cls).constructor.encode_identity(positional, named)
    except BadArguments as error:
        raise TypeError(f"{cls.__name__}: {error}") from None
    return get_reference_class(cls)(Address(identity, phantom))


def _queue_invocation(
    method: Callable[..., Any], positional: tuple[Any, ...], named: dict[str, Any], due: int | None
) -> tuple[str, RemoteMethod]:
    host_calls.require_host("a call to another agent")
    if inspect.ismethod(method) and method.__self__ is current.instance and current.definition:
        method = RemoteMethod(current.definition, None, method.__name__)
    if not isinstance(method, RemoteMethod):
        raise TypeError(
            f"{method!r} is not a method of `self` or of an agent from remote(); pass it without calling it"
        )
    message = method.build_message(positional, named)
    if due is None:
        return host_calls.perform_call(bindings.agents.send, message), method
    return host_calls.perform_call(bindings.agents.schedule, message, due), method


@overload
def start[**P, T](method: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
@overload
def start[**P, T](
    method: Callable[P, Iterator[T] | AsyncIterator[T]], /, *args: P.args, **kwargs: P.kwargs
) -> Future[list[T]]: ...
@overload
def start[**P, T](method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
def start(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Queue an invocation of `method` and return its future, which this invocation or a later one can wait for.

    `method` may also be an activity. It starts at once, and this invocation does not end before it has finished.
    """
    if activity := find_activity(method):
        host_calls.require_host("start")
        return Future._from_activity(StartedActivity(activity.start_call(args, kwargs)), activity.signature.result)
    receipt, bound_method = _queue_invocation(method, args, kwargs, None)
    return Future._from_id(receipt, bound_method.result)


def send[**P](method: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Queue an invocation of `method` without waiting for it to run."""
    _queue_invocation(method, args, kwargs, None)


def schedule[**P](
    when: Duration | datetime.datetime,
    method: Callable[P, object],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> Scheduled:
    """Queue an invocation of `method` after a delay, such as 90 or "5m", or at a time. A naive datetime is in UTC."""
    due = when.timestamp() if isinstance(when, datetime.datetime) else time.time() + parse_duration(when)
    return Scheduled(_queue_invocation(method, args, kwargs, max(1, round(due * 1e6)))[0])


def oplog_commit(replicas: int) -> int:
    """Wait until the oplog so far is on `replicas` durable copies, or on all if there are fewer. Return the count."""
    if type(replicas) is not int or not 0 <= replicas < 2**32:
        raise ValueError(f"replicas must be a whole number from 0 up, not {replicas!r}")
    return int(host_calls.perform_call(bindings.oplog.commit, replicas)) if bindings.IS_WASM_GUEST else min(replicas, 1)
