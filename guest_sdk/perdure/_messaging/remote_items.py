"""Iterators over the items of another agent's generator method. Each page of items is one recorded host call."""

from collections.abc import Callable
from typing import Any, Self

from perdure import codec
from perdure._messaging.item_buffer import ItemBuffer
from perdure._runtime import bindings, event_loop, host_calls
from perdure.errors import StreamReset


class _RemoteItems:
    """Like a generator, it queues the invocation when its first item is requested."""

    def __init__(self, message: bindings.agents.Message, decode_item: Callable[[str], Any]) -> None:
        self._message = message
        self._decode_item = decode_item
        self._receipt = ""
        self._buffer = ItemBuffer()

    def _add_page(self, text: str) -> None:
        page = codec.loads(text)
        reset = page["reset"]
        try:
            self._buffer.add_page(page["items"], page["next"], page["done"], reset and reset["kept_count"])
        except StreamReset:
            bindings.agents.rewind_items(self._receipt, reset["kept_id"])
            raise


class RemoteIterator(_RemoteItems):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._receipt = self._receipt or host_calls.perform_call(bindings.agents.send, self._message)
        while self._buffer.needs_page:
            self._add_page(host_calls.perform_call(bindings.agents.read_items, self._receipt, self._buffer.position))
        return self._decode_item(self._buffer.take_item(StopIteration))


class AsyncRemoteIterator(_RemoteItems):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        perform_call = event_loop.perform_call_async
        self._receipt = self._receipt or await perform_call(bindings.agents.send, self._message)
        while self._buffer.needs_page:
            self._add_page(await perform_call(bindings.agents.read_items, self._receipt, self._buffer.position))
        return self._decode_item(self._buffer.take_item(StopAsyncIteration))
