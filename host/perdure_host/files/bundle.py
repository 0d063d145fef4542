"""The standard library and the app's own files, served read-only from a revision's zip.

All agents of a revision share one bundle, from any thread. What they see depends on the zip alone.
"""

import functools
import threading
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from .descriptor import Descriptor
from .nodes import Directory, Node
from .volume import MOUNTS_INO, derive_ino

CACHED_MEMBERS = 64


class _Member(Node):
    __slots__ = ("_content",)
    kind = "regular-file"

    def __init__(self, size: int, content: Callable[[], bytes]) -> None:
        super().__init__(size)
        self._content = content

    def read(self, offset: int, length: int) -> bytes:
        return self._content()[offset : offset + length]


class Bundle:
    def __init__(self, path_of_zip: Callable[[], Path | BinaryIO], mounts: Sequence[str]) -> None:
        self._path_of_zip = path_of_zip
        self._lock = threading.Lock()
        self._archive: zipfile.ZipFile | None = None
        self._roots = {mount: Directory() for mount in mounts}
        for mount, root in self._roots.items():
            root.ino, root.links = derive_ino(MOUNTS_INO, mount), 1

    def open_mounts(self) -> list[tuple[Descriptor, str]]:
        """Returns each mount with its path. The zip is not read until the guest accesses a mount."""
        return [(Descriptor(None, root, prepare=self._load), mount) for mount, root in self._roots.items()]

    def read_member(self, name: str, max_bytes: int) -> bytes | None:
        """Returns the zip's member `name`, or None if it is missing or is larger than `max_bytes`."""
        if self._roots:
            self._load()
        if self._archive is None or name not in self._archive.namelist():
            return None
        return self._archive.read(name) if self._archive.getinfo(name).file_size <= max_bytes else None

    def close(self) -> None:
        if self._archive is not None:
            self._archive.close()

    def _load(self) -> None:
        with self._lock:
            if self._archive is not None:
                return
            archive = zipfile.ZipFile(self._path_of_zip())
            read = functools.lru_cache(CACHED_MEMBERS)(archive.read)
            for mount, root in self._roots.items():
                prefix = mount.strip("/") + "/"
                for member in archive.infolist():
                    if member.filename.startswith(prefix):
                        *directories, name = member.filename.removeprefix(prefix).split("/")
                        parent = functools.reduce(_ensure_subdirectory, directories, root)
                        if name:
                            _attach_node(parent, name, _Member(member.file_size, functools.partial(read, member)))
            self._archive = archive


def _ensure_subdirectory(parent: Directory, name: str) -> Directory:
    child = parent.entries.get(name)
    if not isinstance(child, Directory):
        child = Directory()
        _attach_node(parent, name, child)
    return child


def _attach_node(parent: Directory, name: str, node: Node) -> None:
    node.ino, node.links = derive_ino(parent.ino, name), 1
    parent.entries[name] = node
