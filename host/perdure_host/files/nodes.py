"""The nodes of a tree: directories, symbolic links and files."""

from collections.abc import Iterable
from typing import ClassVar

from .chunks import CHUNK_BYTES, Chunk, ChunkStore, copy_range
from .errors import FsError

# The timestamp of nodes that no guest created: 2000-01-01, since `zipfile` rejects dates before 1980.
SHIPPED_NS = 946_684_800 * 10**9
SHIPPED_TIMES = (SHIPPED_NS, SHIPPED_NS, SHIPPED_NS)


class Node:
    """An inode. It lives while a name (`links`) or a descriptor (`opens`) refers to it."""

    __slots__ = ("ino", "links", "opens", "size", "times", "writable")
    kind: ClassVar[str]

    def __init__(self, size: int = 0) -> None:
        self.ino = 0
        self.links = 0
        self.opens = 0
        self.size = size
        # Access, modification and status change. Reading changes none of them.
        self.times = SHIPPED_TIMES
        self.writable = True

    def read(self, offset: int, length: int) -> bytes:
        raise FsError("is-directory")

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Returns the number of bytes read."""
        data = self.read(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Directory(Node):
    __slots__ = ("entries", "parent")
    kind = "directory"

    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[str, Node] = {}
        self.parent: Directory | None = None

    def is_within(self, node: Node | None) -> bool:
        """Whether `node` is this directory or one of its ancestors."""
        directory: Directory | None = self
        while directory is not None and directory is not node:
            directory = directory.parent
        return directory is not None


class Symlink(Node):
    __slots__ = ("target",)
    kind = "symbolic-link"

    def __init__(self, target: str) -> None:
        super().__init__(len(target.encode()))
        self.target = target


class File(Node):
    """A regular file: chunks that overlay the first `base_bytes` of the initial file `base`, or zeros.

    No chunk holds a byte past `size`, so an extended file reads as zeros.
    """

    __slots__ = ("_store", "base", "base_bytes", "chunks")
    kind = "regular-file"

    def __init__(self, store: ChunkStore, base: bytes = b"", base_bytes: int = 0) -> None:
        super().__init__(base_bytes)
        self._store = store
        self.base = base
        self.base_bytes = base_bytes
        self.chunks: dict[int, Chunk] = {}

    def read(self, offset: int, length: int) -> bytes:
        data = bytearray(max(0, min(length, self.size - offset)))
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        position = 0
        for index, start, stop in split_range(offset, min(len(buffer), self.size - offset)):
            part = buffer[position : (position := position + stop - start)]
            if chunk := self.chunks.get(index):
                self._store.read_range(chunk, start, part)
            else:
                copy_range(self._read_base_chunk(index), start, part)
        return position

    def write(self, offset: int, data: bytes | memoryview) -> None:
        view, position = memoryview(data), 0
        for index, start, stop in split_range(offset, len(data)):
            part = view[position : (position := position + stop - start)]
            chunk = self.chunks.get(index)
            if stop - start == CHUNK_BYTES:
                # Overwriting a whole chunk must not fetch it first.
                if chunk is not None:
                    self._store.release(chunk)
                self.chunks[index] = self._store.create_chunk(part)
                continue
            if chunk is None:
                chunk = self.chunks[index] = self._store.create_chunk(self._read_base_chunk(index))
            self._store.write_range(chunk, start, part)
        self.size = max(self.size, offset + position)

    def resize(self, size: int) -> None:
        if size < self.size:
            last, kept = divmod(size, CHUNK_BYTES)
            cut = range(last + bool(kept), self.size // CHUNK_BYTES + 1)
            for index in cut if len(cut) < len(self.chunks) else [i for i in self.chunks if i in cut]:
                if index in self.chunks:
                    self._store.release(self.chunks.pop(index))
            if last in self.chunks:
                del self._store.edit_chunk(self.chunks[last])[kept:]
            self.base_bytes = min(self.base_bytes, size)
        self.size = size

    def _read_base_chunk(self, index: int) -> bytearray:
        visible = self.base_bytes - index * CHUNK_BYTES
        return self._store.copy_initial_chunk(self.base, index)[:visible] if visible > 0 else bytearray()


def split_range(offset: int, length: int) -> Iterable[tuple[int, int, int]]:
    """Split a range of a file into (chunk index, start, stop), with positions counted inside the chunk."""
    index, start = divmod(offset, CHUNK_BYTES)
    if start + length <= CHUNK_BYTES:
        return ((index, start, start + length),) if length > 0 else ()
    last, stop = divmod(offset + length - 1, CHUNK_BYTES)
    return ((i, start if i == index else 0, stop + 1 if i == last else CHUNK_BYTES) for i in range(index, last + 1))
