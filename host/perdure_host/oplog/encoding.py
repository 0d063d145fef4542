"""The stored form of a sequence of entries: one CBOR array, with large payloads extracted to blobs."""

import hashlib
import io
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import cbor2
import msgspec

from ..time_slices import run_steps
from .entries import AnyEntry, End, Entry, Finished, OperationEnd, Queued, Yielded

BLOB_THRESHOLD_BYTES = 64 << 10
# Text of this length is within the threshold whatever its characters.
_MAX_INLINE_LENGTH = BLOB_THRESHOLD_BYTES // 4
_ENTRIES_PER_SEARCH = 64
MISSING_BLOB_TEXT = "\0"
#: The first byte of a blob's key. Only snapshot data is ever collected.
ENTRY_BLOB, SNAPSHOT_BLOB = b"e", b"s"
#: A longer value is stored as several blobs, which need not share a transaction.
CHUNK_SIZE = 512 << 10
# From the CBOR tags that are free for private use: the key, or the list of keys, of bytes and of text.
_BYTES_TAG, _TEXT_TAG = 80_000, 80_001
# The bytes with which the encodings of both tags begin, and those of a key.
_TAG_PREFIX, _KEY_PREFIX = b"\xda" + _BYTES_TAG.to_bytes(4)[:3], b"\x58\x21" + ENTRY_BLOB
# Around the items of a CBOR array of indefinite length.
_ARRAY_START, _ARRAY_END = b"\x9f", b"\xff"
_PAYLOAD_FIELDS: dict[type[Entry], str] = {
    End: "outcome",
    OperationEnd: "outcome",
    Queued: "arguments",
    Finished: "result",
    Yielded: "item",
}
_PAYLOAD_TAGS = [[kind.__struct_config__.tag] for kind in _PAYLOAD_FIELDS]
_UNREADABLE = cbor2.CBORDecodeError, msgspec.ValidationError, RecursionError


class _Runs(msgspec.Struct, array_like=True):
    """msgspec caches its analysis of a class, but would analyse a bare list of a union on every call."""

    if TYPE_CHECKING:
        runs: list[list[Entry]]
    else:
        runs: list[list[AnyEntry]]


def blob_key(kind: bytes, data: bytes) -> bytes:
    """Returns the key of a blob, which is also its checksum."""
    return kind + hashlib.sha256(data).digest()


def encode(entries: Sequence[Entry], blobs: dict[bytes, bytes]) -> bytes:
    """Encodes entries, and adds the blobs that they refer to to `blobs`."""
    return run_steps(encode_in_steps(entries, blobs))


def encode_in_steps(entries: Sequence[Entry], blobs: dict[bytes, bytes]) -> Generator[None, None, bytes]:
    """Like `encode`, but pauses after each blob."""
    arrays = list(msgspec.to_builtins(entries, builtin_types=(bytes,)))
    if (data := _encode_if_short(entries, arrays)) is not None:
        return data
    for start in range(0, len(arrays), _ENTRIES_PER_SEARCH):
        part = slice(start, start + _ENTRIES_PER_SEARCH)
        if len(arrays) <= _ENTRIES_PER_SEARCH or _encode_if_short(entries[part], arrays[part]) is None:
            arrays[part] = yield from _extract_blobs(arrays[part], blobs)
    return cbor2.dumps(arrays)


def _encode_if_short(entries: Sequence[Entry], arrays: Any) -> bytes | None:
    """Returns None if the entries may have a long value. The search for those is far slower than encoding."""
    for entry in entries:
        if (name := _PAYLOAD_FIELDS.get(type(entry))) and _has_long_payload(getattr(entry, name)):
            return None
    return data if len(data := cbor2.dumps(arrays)) <= BLOB_THRESHOLD_BYTES else None


def _has_long_payload(value: Any) -> bool:
    if type(value) is str or type(value) is bytes:
        return len(value) > BLOB_THRESHOLD_BYTES
    return (type(value) is tuple or type(value) is list) and any(map(_has_long_payload, value))


def _extract_blobs(value: Any, blobs: dict[bytes, bytes]) -> Generator[None, None, Any]:
    if isinstance(value, list | tuple):
        items = list(value)
        for index, item in enumerate(items):
            if isinstance(item, list | tuple) or (isinstance(item, str | bytes) and len(item) > _MAX_INLINE_LENGTH):
                items[index] = yield from _extract_blobs(item, blobs)
        return items
    if len(value) <= BLOB_THRESHOLD_BYTES and (isinstance(value, bytes) or len(value.encode()) <= BLOB_THRESHOLD_BYTES):
        return value
    keys = []
    for start in range(0, len(value), CHUNK_SIZE):
        chunk = value[start : start + CHUNK_SIZE]
        data = chunk.encode() if isinstance(chunk, str) else chunk
        keys.append(blob_key(ENTRY_BLOB, data))
        blobs[keys[-1]] = data
        yield
    return cbor2.CBORTag(_TEXT_TAG if isinstance(value, str) else _BYTES_TAG, keys if len(keys) > 1 else keys[0])


def decode(data: bytes, read_blob: Callable[[bytes], bytes]) -> list[Entry]:
    """Raises ValueError unless `data` holds entries. Errors from `read_blob` pass through."""
    return run_steps(decode_in_steps(data, read_blob))


def decode_in_steps(
    data: bytes, read_blob: Callable[[bytes], bytes], *, with_payloads: bool = True
) -> Generator[None, None, list[Entry]]:
    """Like `decode`, but pauses after each blob.

    Without `with_payloads`, `MISSING_BLOB_TEXT` replaces the blobs of the entries that have arguments or a result.
    """
    references: list[cbor2.CBORTag] = []

    def collect_tag(tag: cbor2.CBORTag, _immutable: bool) -> cbor2.CBORTag:
        references.append(tag)
        return tag

    try:
        arrays = cbor2.loads(data, tag_hook=collect_tag)
        for index, array in enumerate(arrays if references and isinstance(arrays, list) else ()):
            is_omitted = not with_payloads and isinstance(array, list) and array[:1] in _PAYLOAD_TAGS
            arrays[index] = yield from _insert_blobs(array, _get_missing_blob if is_omitted else read_blob)
        return _convert_arrays([arrays])[0]
    except _UNREADABLE as error:
        raise ValueError(str(error)) from None


def _get_missing_blob(_key: bytes) -> bytes:
    return MISSING_BLOB_TEXT.encode()


def decode_without_blobs(data: bytes) -> list[Entry]:
    """Like `decode`, with `MISSING_BLOB_TEXT` in place of each blob."""
    return decode(data, _get_missing_blob)


def split_entries(data: bytes) -> list[Any]:
    """Returns the entries as arrays, with their references to blobs, for `join_entries`."""
    return list(cbor2.loads(data))


def join_entries(arrays: Sequence[Any]) -> bytes:
    return cbor2.dumps(arrays)


def count_blob_references(data: bytes) -> int:
    """Returns an estimate, for which `data` need not be valid."""
    return data.count(_KEY_PREFIX) if _TAG_PREFIX in data else 0


def list_blob_references(data: bytes) -> set[bytes]:
    keys: set[bytes] = set()

    def collect_keys(tag: cbor2.CBORTag, _immutable: bool) -> None:
        keys.update([tag.value] if isinstance(tag.value, bytes) else tag.value)

    cbor2.loads(data, tag_hook=collect_keys)
    return keys


def decode_plain(runs: Iterable[bytes]) -> list[list[Entry]] | None:
    """Decodes many rows at once, which is several times faster. Returns None if any is corrupt or refers to a blob."""
    try:
        arrays = cbor2.loads(b"".join([_ARRAY_START, *runs, _ARRAY_END]), tag_hook=_refuse_tag)
        return _convert_arrays(arrays)
    except _UNREADABLE:
        return None


def _convert_arrays(arrays: Any) -> list[list[Entry]]:
    return msgspec.convert((arrays,), _Runs, builtin_types=(bytes,)).runs


def _refuse_tag(tag: cbor2.CBORTag, _immutable: bool) -> None:
    raise cbor2.CBORDecodeError


def _insert_blobs(value: Any, read_blob: Callable[[bytes], bytes]) -> Generator[None, None, Any]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, list | cbor2.CBORTag):
                value[index] = yield from _insert_blobs(item, read_blob)
    if not isinstance(value, cbor2.CBORTag):
        return value
    keys = value.value if isinstance(value.value, list | tuple) else [value.value]
    if value.tag not in (_BYTES_TAG, _TEXT_TAG) or not all(isinstance(key, bytes) for key in keys):
        raise ValueError(f"unknown CBOR tag {value.tag}")
    # Unlike a join, this holds one chunk at a time, and so touches half as much memory.
    output = io.BytesIO()
    for key in keys:
        output.write(read_blob(key))
        yield
    data = output.getvalue()
    return data.decode() if value.tag == _TEXT_TAG else data
