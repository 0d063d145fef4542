"""The iterator over the items of a generator method, which `Host`, `Client`, the plugin and commands return."""

import contextlib
import inspect
import uuid
from collections.abc import Callable
from typing import Any, Self

from perdure._messaging.item_buffer import ItemBuffer

from ..agents.references import Arguments, Target
from .operations import Operations, Runner


class ItemStream[T]:
    """The items of one invocation, for `async for`, or for `for` if it came from a blocking client.

    The first iteration starts the invocation, which continues if the iteration stops. The result of a method that is
    not a generator is the only item. Iteration raises `perdure.StreamReset` if a crash has withdrawn items that it has
    returned, and can then go on.
    """

    def __init__(
        self,
        operations: Operations,
        run: Runner | None,
        call: tuple[Target, str, Arguments],
        key: str | None,
        decode_item: Callable[[str], T],
    ) -> None:
        #: The invocation's idempotency key. Another stream with this key returns the same items.
        self.key = str(uuid.uuid4()) if key is None else key
        #: Whether the method is a generator, which is known after the first iteration.
        self.is_generator = True
        self._operations = operations
        self._run: Runner = run or (lambda coroutine: coroutine)
        self._call = call
        self._decode_item = decode_item
        self._agent_id = ""
        self._buffer = ItemBuffer()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._buffer.needs_page and inspect.iscoroutine(result := self._run(reading := self._read_pages())):
            result.close()
            reading.close()
            raise TypeError("this stream is async; iterate over it with `async for`")
        return self._decode_item(self._buffer.take_item(StopIteration))

    async def __anext__(self) -> T:
        if self._buffer.needs_page and inspect.iscoroutine(result := self._run(self._read_pages())):
            await result
        return self._decode_item(self._buffer.take_item(StopAsyncIteration))

    def take_buffered_items(self) -> list[T]:
        """Returns the items that have been received and that iteration has not returned yet. It does not wait."""
        items = []
        with contextlib.suppress(IndexError):
            while True:
                items.append(self._buffer.take_item(IndexError))
        return [self._decode_item(item) for item in items]

    def cancel(self) -> Any:
        """Cancels the invocation, even if it is running. Await this unless the client is blocking."""
        return self._run(cancel_call(self._operations, self._call[0], self.key))

    async def _read_pages(self) -> None:
        buffer = self._buffer
        if not self._agent_id:
            start = await self._operations.open_stream(*self._call, self.key)
            self._agent_id = start["agent"]
            if start["result"] is not None:
                self.is_generator = False
                buffer.add_page([(0, start["result"])], 0, True, None)
        while buffer.needs_page:
            page = await self._operations.read_items(self._agent_id, self.key, buffer.position)
            buffer.add_page(page.items, page.next, page.done, page.reset.kept_count if page.reset else None)


async def cancel_call(operations: Operations, target: Target, key: str) -> None:
    await operations.cancel(await operations.identify(target), key, running=True)
