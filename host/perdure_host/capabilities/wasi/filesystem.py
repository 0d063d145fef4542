"""`wasi:filesystem`, over the agent's tree and its revision's bundle.

Nothing is recorded: every answer follows from the tree, which replay rebuilds. Only an `FsError` becomes an
error code. Any other exception is the host's failure, and a guest that saw it would differ on replay.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from ...files import Descriptor, FsError, QuotaExceeded
from ...files.descriptor import NewTime
from ...files.devices import DEVICES, open_devices
from ...files.nodes import Directory, Node
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...settings import format_limit_error
from .streams import CHUNK_BYTES, Result, StreamError

types = Interface("wasi:filesystem/types@0.2")
preopens = Interface("wasi:filesystem/preopens@0.2")

Flags = Collection[str]
Timestamp = tuple[str, Any]

_FOLLOW = "symlink-follow"
_SYNC_FLAGS = frozenset({"file-integrity-sync", "data-integrity-sync", "requested-write-sync"})
_SECOND_NS = 10**9


def report_refusal(session: Session, refusal: FsError) -> str:
    """Logs an invocation's first exceeded quota, and returns the refusal's error code."""
    if isinstance(refusal, QuotaExceeded) and refusal.first:
        size, limit = refusal.needed_bytes, session.tree.quota_bytes
        session.log_limit(format_limit_error("with a refused write, the file tree", size, "max_files_bytes", limit))
    return refusal.code


def _declare_method[Operation: Callable[..., object]](
    *names: str, with_session: bool = False
) -> Callable[[Operation], Operation]:
    """Declares a method of `descriptor` that returns `result<_, error-code>`."""

    def register_handler(operation: Operation) -> Operation:
        @types.declare_deterministic(*(f"[method]descriptor.{name}" for name in names))
        def handler(session: Session, *arguments: Any) -> Result:
            # Setup must be identical in every instance, so it cannot see the agent's own files.
            if session.setup_time and names[0].endswith("-at") and not arguments[0].bundled:
                return "err", "no-entry"
            try:
                return "ok", operation(session, *arguments) if with_session else operation(*arguments)
            except FsError as refusal:
                return "err", report_refusal(session, refusal)

        return operation

    return register_handler


@preopens.declare_deterministic("get-directories")
def get_directories(session: Session) -> list[tuple[Descriptor, str]]:
    return [(session.tree.open_root(), "/"), (open_devices(), DEVICES), *session.bundle.open_mounts()]


# Contents


class FileStream:
    """A stream over a file.

    It keeps the file open, since a guest may drop the descriptor first. With no offset it appends.
    """

    def __init__(self, session: Session, file: Descriptor, offset: int | None) -> None:
        self._session = session
        self._file = file.duplicate_descriptor()
        self._offset = offset

    def read(self, size: int) -> bytes:
        assert self._offset is not None
        try:
            data = self._file.read(self._offset, size)
        except FsError as refusal:
            raise StreamError(refusal.code) from refusal
        self._offset += len(data)
        return data

    def write(self, data: bytes) -> None:
        try:
            self._file.write(self._file.node.size if self._offset is None else self._offset, data)
        except FsError as refusal:
            raise StreamError(report_refusal(self._session, refusal)) from refusal
        if self._offset is not None:
            self._offset += len(data)

    def drop(self) -> None:
        self._file.drop()


@types.declare_deterministic("filesystem-error-code")
def error_code(session: Session, failure: StreamError) -> str | None:
    return failure.__cause__.code if isinstance(failure.__cause__, FsError) else None


def _require_file(file: Descriptor, otherwise: str) -> None:
    if isinstance(file.node, Directory):
        raise FsError(otherwise)


@_declare_method("read-via-stream", with_session=True)
def read_via_stream(session: Session, file: Descriptor, offset: int) -> FileStream:
    _require_file(file, "is-directory")
    return FileStream(session, file, offset)


@_declare_method("write-via-stream", "append-via-stream", with_session=True)
def write_via_stream(session: Session, file: Descriptor, offset: int | None = None) -> FileStream:
    _require_file(file, "bad-descriptor")
    return FileStream(session, file, offset)


@_declare_method("read")
def read(file: Descriptor, length: int, offset: int) -> tuple[bytes, bool]:
    data = file.read(offset, min(length, CHUNK_BYTES))
    return data, not data


@_declare_method("write")
def write(file: Descriptor, data: bytes, offset: int) -> int:
    file.write(offset, data)
    return len(data)


@_declare_method("advise")
def advise(file: Descriptor, offset: int, length: int, advice: str) -> None:
    _require_file(file, "bad-descriptor")


@_declare_method("sync", "sync-data")
def sync(descriptor: Descriptor) -> None:
    """The oplog makes files durable, so there is nothing to flush."""


_declare_method("set-size")(Descriptor.resize)


# Metadata


@_declare_method("get-flags")
def get_flags(descriptor: Descriptor) -> list[str]:
    change = "mutate-directory" if isinstance(descriptor.node, Directory) else "write"
    return ["read"] * descriptor.can_read + [change] * descriptor.can_write


@_declare_method("get-type")
def get_type(descriptor: Descriptor) -> str:
    return descriptor.node.kind


def _describe_node(node: Node) -> tuple[object, ...]:
    return node.kind, node.links, node.size, *(divmod(time, _SECOND_NS) for time in node.times)


@_declare_method("stat")
def stat(descriptor: Descriptor) -> tuple[object, ...]:
    return _describe_node(descriptor.node)


@_declare_method("stat-at")
def stat_at(directory: Descriptor, flags: Flags, path: str) -> tuple[object, ...]:
    return _describe_node(directory.find_node(path, _FOLLOW in flags))


# A guest's libc takes the lower half of this hash for the inode number.
@_declare_method("metadata-hash")
def metadata_hash(descriptor: Descriptor) -> tuple[int, int]:
    return descriptor.node.ino, 0


@_declare_method("metadata-hash-at")
def metadata_hash_at(directory: Descriptor, flags: Flags, path: str) -> tuple[int, int]:
    return directory.find_node(path, _FOLLOW in flags).ino, 0


@types.declare_deterministic("[method]descriptor.is-same-object")
def is_same_object(session: Session, one: Descriptor, other: Descriptor) -> bool:
    return one.node is other.node


def _new_time(timestamp: Timestamp) -> NewTime:
    case, given = timestamp
    if case == "timestamp":
        return lambda now, old: int(given[0] * _SECOND_NS + given[1])
    return lambda now, old: now if case == "now" else old


@_declare_method("set-times")
def set_times(descriptor: Descriptor, accessed: Timestamp, modified: Timestamp) -> None:
    descriptor.set_times(descriptor.node, _new_time(accessed), _new_time(modified))


@_declare_method("set-times-at")
def set_times_at(directory: Descriptor, flags: Flags, path: str, accessed: Timestamp, modified: Timestamp) -> None:
    directory.set_times(directory.find_node(path, _FOLLOW in flags), _new_time(accessed), _new_time(modified))


# Names


@_declare_method("open-at", with_session=True)
def open_at(session: Session, directory: Descriptor, flags: Flags, path: str, how: Flags, access: Flags) -> Descriptor:
    """Like `sync`, the flags that ask for synchronous writes need no work."""
    if session.tree.semantics_version == 1 and not _SYNC_FLAGS.isdisjoint(access):
        raise FsError("unsupported")
    return directory.open(path, _FOLLOW in flags, how, "read" in access, "write" in access)


@_declare_method("link-at")
def link_at(directory: Descriptor, flags: Flags, path: str, other: Descriptor, new_path: str) -> None:
    if _FOLLOW in flags:
        raise FsError("invalid")
    directory.link(path, other, new_path)


@_declare_method("read-directory")
def read_directory(directory: Descriptor) -> Iterator[tuple[str, str]]:
    return iter(directory.list_entries())


@types.declare_deterministic("[method]directory-entry-stream.read-directory-entry")
def read_directory_entry(session: Session, entries: Iterator[tuple[str, str]]) -> Result:
    entry = next(entries, None)
    return "ok", entry and entry[::-1]


@_declare_method("create-directory-at", with_session=True)
def create_directory_at(session: Session, directory: Descriptor, path: str) -> None:
    session.tree.locks.make_directory(directory, path, session.tree.semantics_version)


@_declare_method("remove-directory-at", with_session=True)
def remove_directory_at(session: Session, directory: Descriptor, path: str) -> None:
    session.tree.locks.remove_directory(directory, path, session.tree.semantics_version)


_declare_method("symlink-at")(Descriptor.make_symlink)
_declare_method("readlink-at")(Descriptor.read_symlink)
_declare_method("rename-at")(Descriptor.rename)
_declare_method("unlink-file-at")(Descriptor.unlink)
