"""Handles to pending results. Each is only an id, so it can be saved, passed on, and awaited repeatedly."""

import contextlib
import sys
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Self, cast

from perdure import codec
from perdure._activities import calls as activity_calls
from perdure._activities import started
from perdure._runtime import bindings, event_loop, host_calls
from perdure._runtime.durations import Duration, parse_duration
from perdure._runtime.stored_names import pin_module_name

Timeout = Duration | None


def serialize_value(encoded: Any) -> str:
    return bindings.prepare_payload(codec.dumps(encoded), "the value")


class DurableHandle[T](ABC):
    """The base class of futures and promises."""

    id: str
    _codec: codec.Codec
    #: Set for the future of an activity, which holds the outcome itself.
    _activity: started.StartedActivity | None = None

    @staticmethod
    @abstractmethod
    def _get_join_function() -> Callable[[str], int]: ...

    @classmethod
    def _from_id(cls, id: str, value_codec: codec.Codec) -> Self:
        handle = object.__new__(cls)
        handle.id, handle._codec = id, value_codec
        return handle

    @classmethod
    def _from_activity(cls, activity: started.StartedActivity, value_codec: codec.Codec) -> Self:
        handle = cls._from_id(activity.id, value_codec)
        handle._activity = activity
        return handle

    def _decode_value(self, text: str) -> T:
        try:
            # A promise's value is unvalidated input, whereas a future's is an agent's result.
            decode = self._codec.decode if isinstance(self, Promise) else self._codec.decode_result
            value: T = decode(codec.loads(text))
        except codec.CodecError as error:
            raise TypeError(f"the value of {self!r} does not fit its type: {error}") from None
        return value

    def result(self, timeout: Timeout = None) -> T:
        """Wait for the value and return it. Raise TimeoutError after `timeout`; the value may still arrive later."""
        call = wait_for_first([self], timeout)[1]
        if self._activity and self._activity.outcome is not None:
            return cast(T, activity_calls.decode_outcome(self._activity.outcome, self._codec))
        return self._decode_value(host_calls.take_outcome(call))

    def __await__(self) -> Generator[Any, None, T]:
        if self._activity:
            outcome = yield from self._activity.await_outcome().__await__()
            return cast(T, activity_calls.decode_outcome(outcome, self._codec))
        return self._decode_value(
            (yield from event_loop.perform_call_async(self._get_join_function(), self.id).__await__())
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DurableHandle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"


def wait_for_first[AnyFuture: DurableHandle[Any]](futures: list[AnyFuture], timeout: Timeout) -> tuple[AnyFuture, int]:
    host_calls.require_host("waiting for a future or a promise")
    seconds = None if timeout is None else parse_duration(timeout)
    activities = [future._activity for future in futures if future._activity]
    joins = {host_calls.start_call(each._get_join_function(), each.id): each for each in futures if not each._activity}
    if activities:
        call = started.wait_for_first(activities, list(joins), seconds)
    else:
        call = host_calls.wait_for_first(list(joins), seconds)
    return joins.get(call) or next(each for each in futures if each._activity and each._activity.call == call), call


def _cancel_invocation(receipt: str, running: bool) -> bool:
    host_calls.require_host("cancel")
    return host_calls.perform_call(bindings.agents.cancel if running else bindings.agents.withdraw, receipt) == "true"


@pin_module_name("perdure._futures")
class Future[T](DurableHandle[T]):
    """The result of an invocation or an activity from `start`. If that failed, `result` raises RemoteError for an
    invocation, and for an activity what calling it would raise.
    """

    @staticmethod
    def _get_join_function() -> Callable[[str], int]:
        return bindings.agents.join

    def cancel(self, *, running: bool = False) -> bool:
        """Cancel the invocation. Return False if it has finished or, unless `running` is true, has started.

        An activity is stopped whether or not `running` is true.
        """
        return self._activity.cancel() if self._activity else _cancel_invocation(self.id, running)


@pin_module_name("perdure._futures")
class Scheduled:
    """An invocation that `schedule` queued."""

    def __init__(self, id: str) -> None:
        self.id = id

    def cancel(self, *, running: bool = False) -> bool:
        """Cancel the invocation. Return False if it has finished or, unless `running` is true, has started."""
        return _cancel_invocation(self.id, running)

    def __repr__(self) -> str:
        return f"Scheduled({self.id!r})"


class _PromiseAlias(types.GenericAlias):
    def __call__(self) -> Promise[Any]:
        return Promise._create_typed(self.__args__[0])


@pin_module_name("perdure._futures")
class Promise[T](DurableHandle[T]):
    """A value that another party supplies later. Create one as in `Promise[bool]()`: values are checked against that
    type.

    Any caller that knows its `id` can complete it.
    """

    def __init__(self) -> None:
        vars(self).update(vars(self._create_typed(Any)))

    if not TYPE_CHECKING:
        # `typing`'s generic alias sets the type argument on an instance only after `__init__`.
        __class_getitem__ = classmethod(_PromiseAlias)

    @classmethod
    def _create_typed(cls, value_type: Any) -> Self:
        host_calls.require_host("Promise")
        value_codec = codec.get_codec(value_type)
        name = repr(types.GenericAlias(list, value_type))[len("list[") : -1]
        return cls._from_id(host_calls.perform_call(bindings.promises.create, name), value_codec)

    @staticmethod
    def _get_join_function() -> Callable[[str], int]:
        return bindings.promises.join

    @staticmethod
    def complete(id: str | Promise[Any], value: object) -> bool:
        """Complete the promise `id` with `value`. Return False if it is already complete."""
        host_calls.require_host("Promise.complete")
        text = serialize_value(codec.to_json(value))
        return host_calls.perform_call(bindings.promises.complete, id if isinstance(id, str) else id.id, text) == "true"


def check_promise(value_type: str, value: str) -> None:
    """Raise CodecError unless `value` matches `value_type`, the text that `Promise` recorded.

    Any value is accepted if `value_type` names a class that no longer exists.
    """
    value_codec = codec.get_codec(Any)
    with contextlib.suppress(NameError, AttributeError, SyntaxError):
        value_codec = codec.get_codec(eval(value_type, {}, dict(sys.modules)))
    value_codec.decode(codec.loads(value))


def _load_handle(id: str, cls: type[DurableHandle[Any]], arguments: tuple[Any, ...]) -> DurableHandle[Any]:
    value_codec = codec.get_codec(arguments[0] if arguments else Any)
    if _is_activity_id(id):
        return cls._from_activity(started.StartedActivity.deserialize(id), value_codec)
    return cls._from_id(id, value_codec)


def _save_handle(handle: DurableHandle[Any]) -> str:
    return handle._activity.serialize() if handle._activity else handle.id


def _is_activity_id(id: str) -> bool:
    return id.startswith(started.ID_PREFIX)


codec.register_handle(DurableHandle, save=_save_handle, load=_load_handle, is_local=_is_activity_id)
codec.register_handle(Scheduled, save=lambda scheduled: scheduled.id, load=lambda id, *_: Scheduled(id))
