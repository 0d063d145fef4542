"""The stored forms of a tree: a manifest (the whole tree, by blob keys), its pages, and a change set (a difference).

All are CBOR: an array of the format version and the record, whose fields are positional. They are kept as long as the
oplog, so a change to a record or to CHUNK_BYTES needs a new version.
"""

from typing import Annotated

import cbor2
import msgspec

from ..errors import Damaged, StorageError

VERSION = 1

Count = Annotated[int, msgspec.Meta(ge=0)]
Times = tuple[Count, Count, Count]


class InitialFile(msgspec.Struct, frozen=True):
    """A file that a revision provides. `digest` is the key of its content."""

    path: str
    digest: bytes
    size: int
    writable: bool


class _Record(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    pass


class StoredNode(_Record):
    ino: Count
    times: Times


class StoredDirectory(StoredNode, tag="d"):
    entries: dict[str, Count]


class StoredSymlink(StoredNode, tag="l"):
    target: str


class StoredFile(StoredNode, tag="f"):
    size: Count
    writable: bool
    base: bytes
    base_bytes: Count
    # The blob key of each chunk in order, or None for a chunk of the base file or a hole.
    chunks: list[bytes | None]


class Manifest(_Record):
    nodes: list[StoredDirectory | StoredSymlink | StoredFile]
    installed: list[InitialFile]


class Pages(_Record):
    """An encoded manifest: the blobs of `keys` in order, followed by `last`."""

    keys: list[bytes]
    last: bytes


class ChangedNode(_Record):
    ino: Count
    times: Times
    created: bool
    linked: bool


class ChangedDirectory(ChangedNode, tag="d"):
    # For each name, its inode number before and after.
    entries: dict[str, tuple[Count | None, Count | None]]


class ChangedSymlink(ChangedNode, tag="l"):
    target: str


class ChangedFile(ChangedNode, tag="f"):
    size_before: Count
    kept_bytes: Count
    size: Count
    writes: list[tuple[Count, bytes]]


Change = ChangedDirectory | ChangedSymlink | ChangedFile


class ChangeSet(_Record):
    nodes: list[Change]


def encode(record: Manifest | Pages | ChangeSet) -> bytes:
    return cbor2.dumps([VERSION, msgspec.to_builtins(record, builtin_types=(bytes,))])


def decode[R: (Manifest, Pages, ChangeSet)](data: bytes, kind: type[R]) -> R:
    try:
        version, body = msgspec.convert(cbor2.loads(data), tuple[int, object])
        if version != VERSION:
            raise StorageError(
                f"The agent's files are stored in format {version} and this host reads format {VERSION}. "
                "Upgrade Perdure."
            )
        return msgspec.convert(body, kind, builtin_types=(bytes,))
    except (cbor2.CBORDecodeError, msgspec.ValidationError) as error:
        raise create_corruption_error(str(error)) from error


def create_corruption_error(reason: str) -> Damaged:
    return Damaged(f"The record of the agent's files is damaged: {reason}. Restore the store from a backup.")
