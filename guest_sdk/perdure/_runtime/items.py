"""Runs a generator method, and passes each item to the host.

An error at a `yield`, such as a cancellation or an item of the wrong type, is thrown into the generator there.
"""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from perdure._runtime import bindings, event_loop, host_calls
from perdure.codec import Codec, CodecError, dumps

#: The result that stands for the array of the invocation's items.
STREAMED_RESULT = ""
_ERRORS_AT_YIELD = (Exception, asyncio.CancelledError)


def emit_items(items: Any, item_codec: Codec, method_name: str) -> str:
    """Emit each item of the sync or async iterable `items`, and return `STREAMED_RESULT`."""
    emit = functools.partial(_emit_item, item_codec, method_name)
    if hasattr(items, "__aiter__"):
        event_loop.run_invocation(_drain_async_iterator(aiter(items), emit))
    else:
        _drain_iterator(iter(items), emit)
    return STREAMED_RESULT


def _emit_item(item_codec: Codec, method_name: str, item: object) -> None:
    try:
        text = dumps(item_codec.encode(item))
    except CodecError as error:
        reason = f"{method_name} yielded a value that does not fit its annotation"
        raise TypeError(f"{reason}: {error.prepend_name('item')}") from None
    try:
        is_emitted = bindings.items.emit(bindings.prepare_payload(text, "the item"))
    except bindings.Err as host_error:
        raise ValueError(host_error.value) from None
    if not is_emitted:
        host_calls.deliver_cancellation()
        raise asyncio.CancelledError


def _drain_iterator(iterator: Iterator[object], emit: Callable[[object], None]) -> None:
    advance: Callable[[], object] = iterator.__next__
    while True:
        try:
            item = advance()
        except StopIteration:
            return
        try:
            emit(item)
            advance = iterator.__next__
        except _ERRORS_AT_YIELD as error:
            if not hasattr(iterator, "throw"):
                raise
            advance = functools.partial(iterator.throw, error)


async def _drain_async_iterator(iterator: AsyncIterator[object], emit: Callable[[object], None]) -> None:
    advance = iterator.__anext__
    while True:
        try:
            item = await advance()
        except StopAsyncIteration:
            return
        try:
            emit(item)
            advance = iterator.__anext__
        except _ERRORS_AT_YIELD as error:
            if not hasattr(iterator, "athrow"):
                raise
            advance = functools.partial(iterator.athrow, error)
