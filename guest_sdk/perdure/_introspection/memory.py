"""Reads and writes the few fields of CPython's own structures that Python code cannot reach.

The offsets are those of CPython 3.14 on wasm32, and `verify_layout` checks them during each build. The extension
module comes from Perdure's build, so a component that the plain componentize-py command made does not have it.
"""

import gc
import importlib
import importlib.util
import sys
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

_EXTENSION = "_perdure_memory"
IS_AVAILABLE = sys.platform == "wasi" and importlib.util.find_spec(_EXTENSION) is not None
_HALVES: list[memoryview] = []
if IS_AVAILABLE:
    _HALVES = [getattr(importlib.import_module(_EXTENSION), half).cast("I") for half in ("low", "high")]

_MIN_IMMORTAL_REFERENCE_COUNT, _IMMORTAL_REFERENCE_COUNT = 1 << 30, 5 << 28
# Indexes of 32-bit words in PyTypeObject.
_TP_HASH, _TP_FLAGS = 15, 21
_IMMUTABLE_TYPE_FLAG = 1 << 8
# The same in PySetObject. A table has two words for each slot: the key and its hash.
_FILL, _MASK, _TABLE, _SET_HASH, _FINGER, _SMALL_TABLE = 2, 4, 5, 6, 7, 8
_SMALL_SLOT_COUNT = 8
# The same in PyTupleObject.
_TUPLE_HASH = 3
#: The hash of a slot whose key was removed, and a hash that is not cached yet. No object has this hash.
DELETED_HASH = 0xFFFFFFFF


def _view_words(address: int, word_count: int) -> memoryview:
    half, offset = divmod(address, 1 << 31)
    return _HALVES[half][offset // 4 : offset // 4 + word_count]


def _view_type(cls: type) -> memoryview:
    return _view_words(id(cls), _TP_FLAGS + 1)


def _view_set(members: Any) -> memoryview:
    return _view_words(id(members), _SMALL_TABLE + 2 * _SMALL_SLOT_COUNT)


def _view_table(members: Any) -> memoryview:
    header = _view_set(members)
    return _view_words(header[_TABLE], 2 * (header[_MASK] + 1))


def verify_layout() -> None:
    """Raise RuntimeError if the interpreter's structures differ from the offsets above."""
    sample = {3, 5}
    sample.pop()
    header, pair = _view_set(sample), (len(sample), 1)
    if (
        header[_FILL:_TABLE].tolist() != [2, 1, _SMALL_SLOT_COUNT - 1]
        or (header[_TABLE], header[_FINGER]) != (id(sample) + 4 * _SMALL_TABLE, 4)
        or _view_table(sample)[7:12].tolist() != [DELETED_HASH, 0, 0, id(5), 5]
        or hash(pair) & DELETED_HASH != _view_words(id(pair), _TUPLE_HASH + 1)[_TUPLE_HASH]
        or _view_type(int)[_TP_FLAGS] != int.__flags__
        or _view_type(list)[_TP_HASH] != _view_type(dict)[_TP_HASH]
    ):
        raise RuntimeError(f"perdure._introspection.memory does not know the object layout of CPython {sys.version}")


def make_immortal(addresses: Iterable[int]) -> None:
    """Stop counting references to the objects at `addresses`, in the low half of memory. They are never freed."""
    words = _HALVES[0]
    for address in addresses:
        if words[address >> 2] < _MIN_IMMORTAL_REFERENCE_COUNT:
            words[address >> 2] = _IMMORTAL_REFERENCE_COUNT


def redirect_hash_slots(classes: Iterable[type]) -> None:
    """Make `hash()` look up `__hash__` for instances of these built-in classes, as it does for a Python class."""
    python_slot = _view_type(type("Hashed", (), {"__hash__": lambda _: 0}))[_TP_HASH]
    for cls in classes:
        _view_type(cls)[_TP_HASH] = python_slot


def set_class_attribute(cls: type, name: str, value: object) -> None:
    """Set an attribute of an immutable class."""
    words = _view_type(cls)
    words[_TP_FLAGS] &= ~_IMMUTABLE_TYPE_FLAG
    setattr(cls, name, value)
    words[_TP_FLAGS] |= _IMMUTABLE_TYPE_FLAG


class SetTable(NamedTuple):
    """The hash table of a set or frozenset, which decides its present and future order."""

    #: For each slot, the address of its key or 0, and the key's hash.
    keys: array[int]
    hashes: array[int]
    #: The slot at which `pop` starts to search.
    finger: int


def read_set_table(members: Any) -> SetTable:
    words = array("I", _view_table(members).tobytes())
    return SetTable(words[0::2], words[1::2], _view_set(members)[_FINGER])


def write_set_table(members: Any, slots: dict[int, object], hashes: array[int], finger: int) -> None:
    """Rearrange a set. `slots` must hold each of its members exactly once, at an index where `hashes` has its hash."""
    slot_count = len(hashes)
    # CPython allocates the new table, for `donor`, and frees the old one with it. `pop` never resizes a table.
    donor = set(dict.fromkeys(range(slot_count // 2 - 1) if slot_count > _SMALL_SLOT_COUNT else [0]))
    while donor:
        donor.pop()
    if len(_view_table(donor)) != 2 * slot_count or len(slots) != len(members):
        raise ValueError(f"a table of {slot_count} slots with {len(slots)} keys does not fit this set")
    deleted_key = _view_table(donor)[0]
    keys = array("I", [deleted_key if slot_hash == DELETED_HASH else 0 for slot_hash in hashes])
    for index, member in slots.items():
        keys[index] = id(member)
    words = array("I", bytes(8 * slot_count))
    words[0::2], words[1::2] = keys, hashes

    was_enabled = gc.isenabled()
    gc.disable()  # The collector must not visit either set while its header and table disagree.
    header, donor_header = _view_set(members), _view_set(donor)
    old_table, new_table = _view_table(members), _view_table(donor)
    old_table[:] = memoryview(bytes(old_table.nbytes)).cast("I")
    for target, table, source_header in (
        (members, new_table, donor_header.tolist()),
        (donor, old_table, header.tolist()),
    ):
        target_header, is_small = _view_set(target), len(table) == 2 * _SMALL_SLOT_COUNT
        target_header[_SMALL_TABLE:] = memoryview(bytes(8 * _SMALL_SLOT_COUNT)).cast("I")
        target_header[_TABLE] = id(target) + 4 * _SMALL_TABLE if is_small else source_header[_TABLE]
        target_header[_MASK] = source_header[_MASK]
    _view_table(members)[:] = memoryview(words)
    header[_FILL], header[_FINGER], donor_header[_FILL] = slot_count - keys.count(0), finger, 0
    if was_enabled:
        gc.enable()


def clear_cached_hash(value: tuple[object, ...] | frozenset[object]) -> None:
    if IS_AVAILABLE:
        index = _TUPLE_HASH if isinstance(value, tuple) else _SET_HASH
        _view_words(id(value), index + 1)[index] = DELETED_HASH


def rehash_set(members: Any) -> None:
    """Rebuild the table of a set or frozenset whose members' hashes have changed."""
    if not IS_AVAILABLE:
        if isinstance(members, set):
            items = list(members)
            members.clear()
            members.update(items)
        return
    rebuilt = set(list(members))  # noqa: C414 - A set would copy the old hashes.
    keys, hashes, finger = read_set_table(rebuilt)
    write_set_table(members, dict(zip((i for i, key in enumerate(keys) if key), rebuilt, strict=True)), hashes, finger)
