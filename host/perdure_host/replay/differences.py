"""Names the parts of a request that differ from the recorded one. It quotes no value, which may be a credential."""

import json
from collections.abc import Sequence

import xxhash

from ..oplog import entries as e

#: The name and the value of each part of a request, such as `("the body", b"...")`.
RequestParts = Sequence[tuple[str, bytes]]
# Enough to tell parts apart, and too few to confirm a guess of one.
_HASH_BYTES = 2


def _hash_data(data: bytes, seed: int) -> bytes:
    return xxhash.xxh3_64_digest(data, seed)[:_HASH_BYTES]


def hash_parts(parts: RequestParts, salt: bytes) -> bytes:
    """Returns `Start.part_hashes`: for each part, a short hash of its name and one of its value."""
    seed = int.from_bytes(salt[:8])
    return b"".join([_hash_data(name.encode(), seed) + _hash_data(value, seed) for name, value in parts])


def _split_hashes(part_hashes: bytes) -> list[bytes]:
    return [part_hashes[start : start + 2 * _HASH_BYTES] for start in range(0, len(part_hashes), 2 * _HASH_BYTES)]


def _compare_parts(recorded: e.Start, attempted: e.Start, part_names: Sequence[str]) -> list[str]:
    old_hashes, new_hashes = _split_hashes(recorded.part_hashes), _split_hashes(attempted.part_hashes)
    old_names, new_names = ({each[:_HASH_BYTES] for each in hashes} for hashes in (old_hashes, new_hashes))
    differences = [
        name if part_hash[:_HASH_BYTES] in old_names else f"{name} (added)"
        for name, part_hash in zip(part_names, new_hashes, strict=True)
        if part_hash not in old_hashes
    ]
    # Headers are the only parts that a request can lack.
    if old_names - new_names or (not differences and len(old_hashes) > len(new_hashes)):
        differences.append("a header that is no longer sent")
    if not differences and old_hashes != new_hashes:
        differences.append("the order of the headers")
    return differences


def _compare_arguments(recorded: e.Start, attempted: e.Start) -> list[str]:
    """Compares the requests of two custom operations, which are JSON objects unless they are too long to store."""
    if recorded.request == attempted.request:
        return ["a private or long argument"] if recorded.request.startswith("{") else []
    try:
        old_arguments, new_arguments = json.loads(recorded.request), json.loads(attempted.request)
    except ValueError, RecursionError:
        return []
    if not (isinstance(old_arguments, dict) and isinstance(new_arguments, dict)):
        return []
    return [
        f"the argument {name}"
        for name in old_arguments | new_arguments
        if repr(old_arguments.get(name, ...)) != repr(new_arguments.get(name, ...))
    ]


def list_differences(recorded: e.Entry, attempted: e.Entry | str, part_names: Sequence[str]) -> list[str]:
    """Returns nothing unless both steps start the same function. `part_names` are those of `attempted`."""
    if (
        not (isinstance(recorded, e.Start) and isinstance(attempted, e.Start))
        or recorded.function != attempted.function
    ):
        return []
    if recorded.part_hashes and part_names:
        return _compare_parts(recorded, attempted, part_names)
    return _compare_arguments(recorded, attempted)
