"""The nodes of one tree, and the primitive changes from which all file operations are composed.

Each change keeps `used_bytes` exact and notifies the open marks. None of them checks permissions or the quota.

An inode number derives from the parent and name at which its node was created, not from a counter. So a file that only
one run creates and deletes (`tempfile` probes its directory once in each instance) shifts no other file's number.
"""

import weakref
from collections.abc import Callable, Iterable

import xxhash

from ..oplog.entries import SEMANTICS_VERSION
from .chunks import ChunkStore
from .errors import QuotaExceeded
from .journal import Mark
from .nodes import Directory, File, Node

ROOT_INO = 1
# No node of a tree has this number, so the numbers in mounts are independent of a tree's.
MOUNTS_INO = 0
# The quota cost of a directory entry: approximately its size in the host's memory.
ENTRY_BYTES = 512
# The minimum difference between two changes' timestamps. A guest's float `st_mtime` resolves a quarter of it.
_TIME_STEP_NS = 1000


def derive_ino(parent_ino: int, name: str) -> int:
    """Returns a number above ROOT_INO that leaves enough of a signed 64-bit integer for collision probing."""
    return (xxhash.xxh3_64_intdigest(name.encode(), seed=parent_ino) >> 2) + 2


class Volume:
    def __init__(self, store: ChunkStore, quota_bytes: int, now_ns: Callable[[], int]) -> None:
        self.store = store
        self.quota_bytes = quota_bytes
        self.now_ns = now_ns
        # The time of the latest change to a linked node. None until it is computed from the nodes.
        self._last_change_ns: int | None = None
        self.semantics_version = SEMANTICS_VERSION
        self.read_only = False
        self.used_bytes = 0
        # Whether the quota has refused a change since it was last set.
        self.refused = False
        # Incremented by every change.
        self.version = 0
        self.nodes: dict[int, Node] = {}
        # The ancestors of read-only initial files, which cannot be moved.
        self.pinned: set[Directory] = set()
        self._marks: list[weakref.ref[Mark]] = []
        self.root = Directory()
        self.root.links = 1
        self.add(self.root, ROOT_INO)

    def create_mark(self) -> Mark:
        mark = Mark()
        self._marks = [weakref.ref(held) for held in (*self._list_marks(), mark)]
        return mark

    def reserve_bytes(self, extra_bytes: int) -> None:
        if extra_bytes > 0 and self.used_bytes + extra_bytes > self.quota_bytes:
            first, self.refused = not self.refused, True
            raise QuotaExceeded(self.used_bytes + extra_bytes, first)

    def add(self, node: Node, ino: int) -> None:
        """Adds an unlinked node, under `ino` or the next free inode number."""
        node.ino = self._free_ino(ino)
        self.nodes[node.ino] = node
        self.used_bytes += node.size
        for mark in self._begin_change():
            mark.touch_node(node, created=True)

    def create(self, parent: Directory, name: str, node: Node) -> None:
        self.add(node, derive_ino(parent.ino, name))
        self.set_entry(parent, name, node)

    def set_entry(self, directory: Directory, name: str, node: Node | None) -> None:
        """Links `name` to `node`, or removes the entry. The caller then collects the node that was unlinked."""
        for mark in self._begin_change():
            mark.set_entry(directory, name, node)
        previous = directory.entries.pop(name, None)
        if previous is not None:
            previous.links -= 1
            self.used_bytes -= ENTRY_BYTES
        if node is not None:
            directory.entries[name] = node
            node.links += 1
            self.used_bytes += ENTRY_BYTES
            if isinstance(node, Directory):
                node.parent = directory

    def collect(self, node: Node) -> None:
        """Free the node if nothing refers to it."""
        if node.links or node.opens:
            return
        del self.nodes[node.ino]
        self.used_bytes -= node.size
        for mark in self._list_marks():
            mark.remove_node(node)
        if isinstance(node, File):
            node.resize(0)

    def write(self, file: File, offset: int, data: bytes | memoryview) -> None:
        for mark in self._begin_change():
            mark.write(file, offset, len(data))
        self.used_bytes += max(0, offset + len(data) - file.size)
        file.write(offset, data)

    def resize(self, file: File, size: int) -> None:
        for mark in self._begin_change():
            mark.resize(file, size)
        self.used_bytes += size - file.size
        file.resize(size)

    def set_times(self, node: Node, times: tuple[int, int, int]) -> None:
        for mark in self._begin_change():
            mark.touch_node(node)
        node.times = times
        if node.links and self._last_change_ns is not None:
            self._last_change_ns = max(self._last_change_ns, times[2])

    def compute_change_time(self, node: Node) -> int:
        """Returns the time for a change to `node`: `now_ns`, or more so that it follows every earlier change.

        It depends only on times that linked nodes hold, so it is the same after a restore or an applied change set.
        """
        if self.semantics_version == 1:
            self._last_change_ns = None
            return self.now_ns()
        if self._last_change_ns is None:
            self._last_change_ns = max(other.times[2] for other in self.nodes.values() if other.links)
        return max(self.now_ns(), max(self._last_change_ns, node.times[2]) + _TIME_STEP_NS)

    def update_modification_time(self, node: Node) -> None:
        now = self.compute_change_time(node)
        self.set_times(node, (node.times[0], now, now))

    def update_change_time(self, node: Node) -> None:
        self.set_times(node, (node.times[0], node.times[1], self.compute_change_time(node)))

    def _begin_change(self) -> Iterable[Mark]:
        self.version += 1
        return self._list_marks() if self._marks else ()

    def _list_marks(self) -> Iterable[Mark]:
        return [mark for held in self._marks if (mark := held()) is not None]

    def _free_ino(self, ino: int) -> int:
        # Repeatedly creating and renaming one name occupies a run of inode numbers. An exponential search finds the end
        # of the run in logarithmic time.
        taken, free = ino - 1, ino
        while free in self.nodes:
            taken, free = free, 2 * free - ino + 1
        while free - taken > 1:
            middle = (taken + free) // 2
            taken, free = (middle, free) if middle in self.nodes else (taken, middle)
        return free
