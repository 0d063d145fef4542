"""Tracks the changes since a mark. Its size is proportional to the net change, not to the number of calls."""

import msgspec

from .chunks import CHUNK_BYTES
from .nodes import Directory, Node, split_range


class Touch(msgspec.Struct):
    """The changes to one node."""

    created: bool
    size_before: int
    # The smallest size that the file has had: bytes past it are not what they were.
    kept_bytes: int
    # For each chunk, a range within it that covers every write.
    written: dict[int, tuple[int, int]] = msgspec.field(default_factory=dict)
    # For each name of a directory that has changed, what it referred to at the mark.
    entries_before: dict[str, Node | None] = msgspec.field(default_factory=dict)


class Mark:
    """A point in a tree's history. The tree reports changes to the mark for as long as it is referenced."""

    def __init__(self) -> None:
        self.touched: dict[Node, Touch] = {}

    @property
    def written_bytes(self) -> int:
        """The approximate size of the content in a change set."""
        return sum(
            stop - start
            for node, touch in self.touched.items()
            if node.links or not touch.created
            for index, (start, stop) in touch.written.items()
            if index * CHUNK_BYTES < node.size
        )

    def touch_node(self, node: Node, created: bool = False) -> Touch:
        """Records the state of `node`. Must be called before the node changes."""
        touch = self.touched.get(node)
        if touch is None:
            touch = self.touched[node] = Touch(created, node.size, node.size)
        return touch

    def write(self, node: Node, offset: int, length: int) -> None:
        written = self.touch_node(node).written
        for index, start, stop in split_range(offset, length):
            low, high = written.get(index, (start, stop))
            written[index] = min(low, start), max(high, stop)

    def resize(self, node: Node, size: int) -> None:
        touch = self.touch_node(node)
        touch.kept_bytes = min(touch.kept_bytes, size)

    def set_entry(self, directory: Directory, name: str, node: Node | None) -> None:
        before = self.touch_node(directory).entries_before
        if before.setdefault(name, directory.entries.get(name)) is node:
            del before[name]

    def remove_node(self, node: Node) -> None:
        # A directory from before the mark stays recorded, because replay must remove its deleted entries too.
        touch = self.touched.get(node)
        if touch is not None and (touch.created or not isinstance(node, Directory)):
            del self.touched[node]
