"""SQLite's locks, which belong to an instance and are not part of its tree.

WASI has no locks. So in a component without `build/sqlite_vfs.wat`, such as an earlier revision's, SQLite creates and
removes the directory `data.db.lock` even to read `data.db`. In the tree that would make each read a write: refused in a
snapshot hook or beside a read-only database, visible in the directory's timestamps, and restored as a stale lock.

A path that ends in a slash is never a lock, which lets an SDK create a real directory with a lock's name.
"""

from .descriptor import Descriptor
from .errors import FsError
from .nodes import Node
from .paths import PathLocation

_SUFFIX = ".lock"
_HEADER = b"SQLite format 3\0"


class Locks:
    def __init__(self) -> None:
        self._held: set[tuple[Node, str]] = set()

    def make_directory(self, start: Descriptor, path: str, semantics_version: int) -> None:
        location = self._locate_lock(start, path, semantics_version)
        if location and (location.parent, location.name) in self._held:
            raise FsError("exist")
        if location and _is_database(location.parent.entries.get(location.name.removesuffix(_SUFFIX))):
            self._held.add((location.parent, location.name))
        else:
            start.make_directory(path)

    def remove_directory(self, start: Descriptor, path: str, semantics_version: int) -> None:
        location = self._locate_lock(start, path, semantics_version)
        if location and (location.parent, location.name) in self._held:
            self._held.remove((location.parent, location.name))
        else:
            start.remove_directory(path)

    def _locate_lock(self, start: Descriptor, path: str, semantics_version: int) -> PathLocation | None:
        if not path.endswith(_SUFFIX):
            return None
        location = start.locate_entry(path)
        return None if location.node and semantics_version == 1 else location


def _is_database(node: Node | None) -> bool:
    """Whether the node is an SQLite database. A new database is an empty, open file."""
    if node is None or node.kind != "regular-file":
        return False
    return node.read(0, len(_HEADER)) == _HEADER if node.size else node.opens > 0
