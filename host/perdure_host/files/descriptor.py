"""An open file or directory, with the operations of `wasi:filesystem` and Linux's error codes.

An operation validates everything before it changes anything, so an error leaves the tree unchanged.
"""

from collections.abc import Callable, Collection

from .errors import FsError
from .nodes import Directory, File, Node, Symlink
from .paths import DOTS, PathLocation, find_node, locate_entry, locate_leaf, require_creatable, require_node, split_path
from .volume import ENTRY_BYTES, Volume

MAX_FILE_BYTES = 2**63 - 1
MAX_TIME_NS = 2**63 - 1

# Computes a node's new timestamp from the current time and its old timestamp.
NewTime = Callable[[int, int], int]


class Descriptor:
    """An open node. `volume` is None in a bundle, which is read-only and whose directories `prepare` loads lazily."""

    __slots__ = ("_prepare", "_volume", "can_read", "can_write", "node")

    def __init__(
        self,
        volume: Volume | None,
        node: Node,
        can_read: bool = True,
        can_write: bool = False,
        prepare: Callable[[], None] | None = None,
    ) -> None:
        self._volume = volume
        self._prepare = prepare
        self.node = node
        self.can_read = can_read
        self.can_write = can_write
        if volume is not None:
            node.opens += 1

    @property
    def bundled(self) -> bool:
        return self._volume is None

    def duplicate_descriptor(self) -> Descriptor:
        return Descriptor(self._volume, self.node, self.can_read, self.can_write, self._prepare)

    def drop(self) -> None:
        if self._volume is not None:
            self.can_read = self.can_write = False
            self.node.opens -= 1
            self._volume.collect(self.node)

    def read(self, offset: int, length: int) -> bytes:
        return self._begin_read().read(offset, length)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._begin_read().read_into(offset, buffer)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        volume, file = self._begin_write("bad-descriptor")
        if data:
            self._reserve_growth(volume, offset + len(data))
            volume.write(file, offset, data)
            volume.update_modification_time(file)

    def resize(self, size: int) -> None:
        volume, file = self._begin_write("invalid")
        self._reserve_growth(volume, size)
        volume.resize(file, size)
        volume.update_modification_time(file)

    def set_times(self, node: Node, accessed: NewTime, modified: NewTime) -> None:
        """Sets the timestamps of `node`, which is this descriptor's node or one below it."""
        volume = self._begin_change(node)
        now = volume.compute_change_time(node)
        atime, mtime = accessed(now, node.times[0]), modified(now, node.times[1])
        volume.set_times(node, (min(atime, MAX_TIME_NS), min(mtime, MAX_TIME_NS), now))

    def find_node(self, path: str, follow: bool) -> Node:
        return find_node(self._require_directory(), path, follow)

    def locate_entry(self, path: str) -> PathLocation:
        return locate_entry(self._require_directory(), path)

    def list_entries(self) -> list[tuple[str, str]]:
        """Returns each name with its kind, sorted so that the order does not depend on history."""
        return sorted((name, node.kind) for name, node in self._require_directory().entries.items())

    def open(self, path: str, follow: bool, how: Collection[str], read: bool, write: bool) -> Descriptor:
        """Opens a path relative to this directory. `how` holds WASI's `open-flags`."""
        start = self._require_directory()
        create, truncate = "create" in how, "truncate" in how
        if "directory" in how and (create or truncate or "exclusive" in how):
            raise FsError("invalid")
        read, write = read or not write, write or create or truncate
        if create:
            exclusive = "exclusive" in how
            location = locate_entry(start, path, follow and not exclusive and not path.endswith("/"))
            if location.trailing_slash and location.name not in DOTS:
                raise FsError("is-directory")
            if location.node is None:
                volume = self._begin_change()
                return Descriptor(volume, self._create_node(location, File(volume.store)), read, write)
            if exclusive:
                raise FsError("exist")
            node = location.node
        else:
            node = find_node(start, path, follow)
        if isinstance(node, Symlink):
            raise FsError("loop")
        if isinstance(node, Directory):
            if write:
                raise FsError("is-directory")
        elif "directory" in how:
            raise FsError("not-directory")
        elif write:
            # Opening for writing changes nothing yet, so a snapshot hook may still read a database.
            self._check_permission(node)
        if truncate:
            volume = self._begin_change(node)
            assert isinstance(node, File)
            volume.resize(node, 0)
            volume.update_modification_time(node)
        return Descriptor(self._volume, node, read, write)

    def make_directory(self, path: str) -> None:
        self._create_node(self.locate_entry(path), Directory())

    def make_symlink(self, target: str, path: str) -> None:
        start = self._require_directory()
        split_path(target)
        self._create_node(locate_leaf(start, path), Symlink(target))

    def read_symlink(self, path: str) -> str:
        node = self.find_node(path, follow=False)
        if not isinstance(node, Symlink):
            raise FsError("invalid")
        return node.target

    def link(self, path: str, other: Descriptor, new_path: str) -> None:
        start, other_start = self._require_directory(), other._require_directory()
        source, location = locate_leaf(start, path), locate_leaf(other_start, new_path)
        node = require_node(source)
        _require_vacant(location)
        other._begin_change()
        volume = self._begin_change(node)
        if isinstance(node, Directory):
            raise FsError("not-permitted")
        volume.reserve_bytes(ENTRY_BYTES)
        _set_entry(volume, location, node)

    def unlink(self, path: str) -> None:
        location = locate_leaf(self._require_directory(), path)
        node = require_node(location)
        if isinstance(node, Directory):
            raise FsError("is-directory")
        _set_entry(self._begin_change(node), location, None)

    def remove_directory(self, path: str) -> None:
        location = self.locate_entry(path)
        node = require_node(location)
        if not isinstance(node, Directory):
            raise FsError("not-directory")
        if location.name in DOTS:
            raise FsError("invalid")
        volume = self._begin_change()
        if node.entries:
            raise FsError("not-empty")
        _set_entry(volume, location, None)

    def rename(self, path: str, other: Descriptor, new_path: str) -> None:
        source, target = self.locate_entry(path), other.locate_entry(new_path)
        if source.name in DOTS or target.name in DOTS:
            raise FsError("busy")
        node, replaced = require_node(source._replace(trailing_slash=False)), target.node
        require_creatable(target)
        if (source.trailing_slash or target.trailing_slash) and not isinstance(node, Directory):
            raise FsError("not-directory")
        if target.parent.is_within(node):
            raise FsError("invalid")
        if source.parent.is_within(replaced):
            raise FsError("not-empty")
        if replaced is node:
            return
        if replaced is not None:
            if isinstance(node, Directory) != isinstance(replaced, Directory):
                raise FsError("not-directory" if isinstance(node, Directory) else "is-directory")
            if isinstance(replaced, Directory) and replaced.entries:
                raise FsError("not-empty")
        other._begin_change(replaced)
        volume = self._begin_change(node)
        if node in volume.pinned:
            raise FsError("not-permitted")
        _set_entry(volume, target, node)
        _set_entry(volume, source, None)

    def _require_directory(self) -> Directory:
        if not isinstance(self.node, Directory):
            raise FsError("not-directory")
        if self._prepare is not None:
            self._prepare()
        return self.node

    def _check_permission(self, node: Node | None) -> Volume:
        if self._volume is None or (node is not None and not node.writable):
            raise FsError("not-permitted")
        return self._volume

    def _begin_change(self, node: Node | None = None) -> Volume:
        volume = self._check_permission(node)
        if volume.read_only:
            raise FsError("read-only")
        return volume

    def _begin_read(self) -> Node:
        if not self.can_read or isinstance(self.node, Directory):
            raise FsError("bad-descriptor")
        return self.node

    def _begin_write(self, error_code: str) -> tuple[Volume, File]:
        if type(self.node) is File and self.can_write:
            return self._begin_change(), self.node
        raise FsError("bad-descriptor" if isinstance(self.node, Directory) else error_code)

    def _reserve_growth(self, volume: Volume, size: int) -> None:
        if size > MAX_FILE_BYTES:
            raise FsError("invalid")
        volume.reserve_bytes(size - self.node.size)

    def _create_node(self, location: PathLocation, node: Node) -> Node:
        _require_vacant(location)
        volume = self._begin_change()
        volume.reserve_bytes(ENTRY_BYTES + node.size)
        now = volume.compute_change_time(node)
        node.times = (now, now, now)
        volume.create(location.parent, location.name, node)
        volume.update_modification_time(location.parent)
        return node


def _require_vacant(location: PathLocation) -> None:
    if location.node is not None:
        raise FsError("exist")
    require_creatable(location)


def _set_entry(volume: Volume, location: PathLocation, node: Node | None) -> None:
    volume.set_entry(location.parent, location.name, node)
    volume.update_modification_time(location.parent)
    if node is not None:
        volume.update_change_time(node)
    if location.node is not None:
        volume.update_change_time(location.node)
        volume.collect(location.node)
