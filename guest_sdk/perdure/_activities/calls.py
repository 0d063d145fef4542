"""The guest's side of an activity's host call."""

import asyncio
import contextlib
from typing import Any

from perdure._operations import declared_errors
from perdure._runtime import bindings, event_loop, host_calls
from perdure.codec import Codec, CodecError, loads
from perdure.errors import ActivityError

#: The result's JSON, or the fields of the WIT's `failure`.
type Outcome = str | list[Any]


def start_activity(name: str, effect_name: str, arguments: str, private: str) -> int:
    return host_calls.start_call(
        bindings.activities.start,
        name,
        bindings.operations.Effect[effect_name],
        bindings.prepare_payload(arguments, "the input of an activity"),
        private and bindings.prepare_payload(private, "the input of an activity"),
    )


def take_outcome(call: int) -> Outcome:
    try:
        return bindings.activities.finish(call)
    except bindings.Err as host_error:
        failure = host_error.value
        return [failure.code, failure.kind, failure.message, failure.traceback, failure.declared]


def wait_for_outcome(call: int) -> Outcome:
    """Block until `call` has finished. A cancellation of the invocation cancels it."""
    host_calls.wait_for_event([call])
    return take_outcome(call)


async def await_outcome(call: int) -> Outcome:
    """Wait on the event loop until `call` has finished. A cancellation of the task cancels it."""
    try:
        await event_loop.wait_for_call(call)
    except asyncio.CancelledError:
        bindings.calls.cancel(call)
        raise
    return take_outcome(call)


def decode_outcome(outcome: Outcome, result_codec: Codec) -> Any:
    """Return the result in `outcome`, or raise its declared error or ActivityError."""
    if isinstance(outcome, str):
        try:
            return result_codec.decode_state(loads(outcome))
        except CodecError as error:
            raise TypeError(f"an activity's recorded result does not fit its annotation: {error}") from None
    *fields, declared = outcome
    exception: BaseException = ActivityError(*fields)
    if declared is not None:
        recorded = loads(declared)
        # Its class may exist only in activities, unlike the declared base class. So may the class of a value in it.
        for class_path in (recorded["type"], recorded.get("base")):
            with contextlib.suppress(Exception):
                exception = declared_errors.deserialize_error(recorded | {"type": class_path})
                break
    raise exception
