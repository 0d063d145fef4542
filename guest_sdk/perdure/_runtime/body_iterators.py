"""Iterators over a streamed body. Each works with both `for` and `async for`."""

import abc
import codecs
import re
from collections import deque
from typing import Self

from perdure._runtime.http_stream import Body

# Unlike `str.splitlines`, this leaves U+2028 alone, which a line of JSON may contain.
_LINE_ENDING = re.compile(r"\r\n|\r|\n")


class BodyIterator[T](abc.ABC):
    def __init__(self, body: Body) -> None:
        self._body = body
        self._items: deque[T] = deque()
        self._has_ended = False

    @abc.abstractmethod
    def _split_chunk(self, chunk: bytes) -> list[T]:
        """Return the items that `chunk` completes. An empty chunk is the end of the body."""

    def _add_chunk(self, chunk: bytes) -> None:
        self._has_ended = not chunk
        self._items.extend(self._split_chunk(chunk))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not self._items:
            if self._has_ended:
                raise StopIteration
            self._add_chunk(self._body.read_chunk())
        return self._items.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self._has_ended:
                raise StopAsyncIteration
            self._add_chunk(await self._body.read_chunk_async())
        return self._items.popleft()


class ChunkIterator(BodyIterator[bytes]):
    def _split_chunk(self, chunk: bytes) -> list[bytes]:
        return [chunk] if chunk else []


class LineIterator(BodyIterator[str]):
    def __init__(self, body: Body, charset: str) -> None:
        super().__init__(body)
        self._decoder = codecs.getincrementaldecoder(charset)("replace")
        self._line_parts: list[str] = []
        self._follows_carriage_return = False

    def _split_chunk(self, chunk: bytes) -> list[str]:
        text = self._decoder.decode(chunk, final=not chunk)
        *lines, rest = _LINE_ENDING.split(text.removeprefix("\n") if self._follows_carriage_return else text)
        if text:
            self._follows_carriage_return = text.endswith("\r")
        if lines:
            lines[0], self._line_parts = "".join([*self._line_parts, lines[0]]), []
        self._line_parts.append(rest)
        if not chunk and (last_line := "".join(self._line_parts)):
            lines.append(last_line)
        return lines
