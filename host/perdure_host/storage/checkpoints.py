"""The stored form of an agent's status, which saves folding the whole oplog when the agent is opened.

A checkpoint's version is derived from the names and types of all its fields, so adding, removing, renaming or
retyping a field of `Status` invalidates stored checkpoints by itself. Their status is then folded again.
"""

import contextlib
import functools
import typing
import zlib
from collections.abc import Callable

import msgspec
import xxhash

from ..errors import Damaged
from ..replay.status import Status

#: Increment this when `Status.apply_entry` changes what an existing field holds for an existing oplog.
_FOLD_VERSION = 1
_CHECKSUM_BYTES = 4


class Notes(msgspec.Struct):
    """The result of the latest recovery. It is not part of the agent's history."""

    snapshot: int | None = None
    replayed: int = 0
    problem: str | None = None
    #: When a periodic snapshot of the invocations since the last one is due.
    snapshot_due_at: int | None = None
    #: How many hosts in a row have died while they ran the invocation queued at `crash_call`.
    crash_count: int = 0
    crash_call: int = 0
    #: When the latest of those counted attempts began.
    crash_counted_at: int = 0
    #: Until when that invocation is backed off.
    backoff_until: int | None = None
    #: The id of the host that runs no suspected invocation during that backoff, until the backoff has ended.
    pausing_host: int | None = None


class Checkpoint(msgspec.Struct):
    index: int
    #: None if it was stored under another version.
    status: Status | None
    notes: Notes
    #: The key of the blob that holds a large status.
    status_key: bytes | None = None


class _Envelope(msgspec.Struct):
    index: int
    status: msgspec.Raw
    notes: msgspec.Raw
    #: Format 1 stored no version.
    version: int = 0
    status_key: bytes | None = None


def describe_type(annotation: object) -> str:
    """Returns text that changes whenever a field reachable from `annotation` changes its name or type."""
    if isinstance(annotation, typing.TypeAliasType):
        return describe_type(annotation.__value__)
    if arguments := typing.get_args(annotation):
        return f"{describe_type(typing.get_origin(annotation))}[{','.join(map(describe_type, arguments))}]"
    if not isinstance(annotation, type):
        return repr(annotation)
    fields = typing.get_type_hints(annotation)
    return f"{annotation.__name__}({','.join(f'{name}:{describe_type(field)}' for name, field in fields.items())})"


@functools.cache
def _compute_version() -> int:
    return xxhash.xxh3_64_intdigest(f"{_FOLD_VERSION} {describe_type(Status)} {describe_type(Notes)}".encode())


def encode_checkpoint(
    index: int, status: Status | msgspec.Raw | None, notes: Notes, status_key: bytes | None = None
) -> bytes:
    """`status` may be encoded already. With `status_key` it is None, and the blob with that key holds it."""
    fields = {"index": index, "status": status, "notes": notes, "version": _compute_version(), "status_key": status_key}
    data = msgspec.msgpack.encode(fields)
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES) + data


def decode_checkpoint(stored: bytes, read_blob: Callable[[bytes], bytes] | None = None) -> Checkpoint:
    """Decodes `stored`. A corrupt checkpoint has `index=0` and `status=None`. A large status needs `read_blob`."""
    if isinstance(stored, bytes):
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if data and zlib.crc32(data).to_bytes(_CHECKSUM_BYTES) == checksum:
            envelope = msgspec.msgpack.decode(data, type=_Envelope)
            encoded, key = envelope.status, envelope.status_key
            with contextlib.suppress(Damaged):
                if envelope.version == _compute_version() and (key is None or read_blob):
                    status = msgspec.msgpack.decode(read_blob(key) if key and read_blob else encoded, type=Status)
                    return Checkpoint(envelope.index, status, msgspec.msgpack.decode(envelope.notes, type=Notes), key)
            return Checkpoint(envelope.index, None, Notes(), key)
    return Checkpoint(0, None, Notes())
