"""`perdure:agent/sqlite-files`: what SQLite checks when it begins a transaction, in one call."""

import functools
from struct import Struct

from ...errors import Trap
from ...files import Tree
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session

sqlite_files = Interface("perdure:agent/sqlite-files@1")

# The range of a database's header that begins with its change counter.
_VERSION_OFFSET, _VERSION_BYTES = 24, 16
_DESCRIPTION = Struct(f"<QQ{_VERSION_BYTES}s")
_NO_FILE = bytes(_DESCRIPTION.size), False


@sqlite_files.declare_deterministic("describe-database", takes_buffer=True)
def describe_database(session: Session, path: str, buffer: memoryview) -> bool:
    if len(buffer) != _DESCRIPTION.size:
        raise Trap(f"the guest passed a length of {len(buffer)} to describe-database, not {_DESCRIPTION.size}")
    # Setup cannot see the agent's own files.
    tree = session.tree
    buffer[:], is_usable = _NO_FILE if session.setup_time else _read_description(tree, tree.version, path)
    return is_usable


@functools.lru_cache(1)
def _read_description(tree: Tree, _version: int, path: str) -> tuple[bytes, bool]:
    """Consecutive transactions that only read get the cached result, since each change increments the version."""
    if (location := tree.locate_file(path)) is None or (file := location.node) is None:
        return _NO_FILE
    version = file.read(_VERSION_OFFSET, _VERSION_BYTES)
    has_journal = f"{location.name}-journal" in location.parent.entries
    return _DESCRIPTION.pack(file.ino, file.size, version), len(version) == _VERSION_BYTES and not has_journal
