"""`/dev`, which has only `null`: programs open `os.devnull` to silence a library."""

from collections.abc import Collection

from .descriptor import Descriptor
from .errors import FsError
from .nodes import Directory, Node
from .volume import MOUNTS_INO, derive_ino

DEVICES = "/dev"


class _Null(Node):
    kind = "character-device"

    def read(self, offset: int, length: int) -> bytes:
        return b""


class _Device(Descriptor):
    """The `/dev` directory, or a device opened from it."""

    def duplicate_descriptor(self) -> Descriptor:
        return _Device(None, self.node, self.can_read, self.can_write)

    def open(self, path: str, follow: bool, how: Collection[str], read: bool, write: bool) -> Descriptor:
        if self.locate_entry(path).node is not _NULL or "directory" in how:
            return _Device(None, super().open(path, follow, how, read, write).node)
        if "exclusive" in how:
            raise FsError("exist")
        return _Device(None, _NULL, read, write)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if not self.can_write:
            raise FsError("bad-descriptor")


_NULL, _DIRECTORY = _Null(), Directory()
_DIRECTORY.entries["null"] = _NULL
_DIRECTORY.ino, _DIRECTORY.links = derive_ino(MOUNTS_INO, DEVICES), 1
_NULL.ino, _NULL.links = derive_ino(_DIRECTORY.ino, "null"), 1


def open_devices() -> Descriptor:
    return _Device(None, _DIRECTORY)
