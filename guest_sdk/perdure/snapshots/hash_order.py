"""Saves the state that determines the order of an agent's sets: its objects' identity hashes and each hash table's
layout.

A set that is rebuilt from its members has another order, since that depends on all earlier insertions and removals.
The saved and the loaded agent are walked in the same order, and objects are paired by class and sets by content.
An object with no counterpart, as after an update, is left unchanged.
"""

import base64
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from perdure._introspection import memory
from perdure._introspection.object_graph import get_attributes
from perdure._patches import identity_hash

_SCALARS = (type(None), bool, int, float, str, bytes)
_SETS = (set, frozenset)
_HASH_MASK = 0xFFFFFFFF


def _describe_content(value: object) -> str:
    """Return a sort key that is the same before a save and after a load."""
    if isinstance(value, tuple):
        return repr([_describe_content(item) for item in value])
    if not identity_hash.is_hashed_by_identity(type(value)):
        return repr(value) if type(value) in _SCALARS else ""
    return repr(
        [type(value).__qualname__, *(held for held in get_attributes(value).values() if type(held) in _SCALARS)]
    )


def _order_members(members: Iterable[object]) -> list[object]:
    if set(map(type, members)).issubset(_SCALARS):
        return []
    return sorted(members, key=_describe_content)


def _list_objects(roots: Iterable[object]) -> tuple[dict[str, list[object]], list[Any]]:
    """Return the objects that hash by identity, by class name, and the containers that depend on hashes."""
    objects, containers = defaultdict(list), []
    for value in identity_hash.walk_objects(roots, _order_members):
        cls = type(value)
        if issubclass(cls, (dict, tuple, *_SETS)):
            containers.append(value)
        elif identity_hash.is_hashed_by_identity(cls) and not issubclass(cls, type | FunctionType):
            objects[cls.__qualname__].append(value)
    return objects, containers


def _select_sets(containers: list[Any]) -> list[Any]:
    return [container for container in containers if isinstance(container, _SETS)] if memory.IS_AVAILABLE else []


def _encode_words(words: array[int]) -> str:
    return base64.b64encode(zlib.compress(words, 1)).decode()


def _decode_words(text: str) -> array[int]:
    return array("I", zlib.decompress(base64.b64decode(text)))


def capture_order(roots: Iterable[object]) -> dict[str, Any]:
    """Return the hashes and set layouts that are reachable from `roots`, as JSON for `restore_order`."""
    objects, containers = _list_objects(roots)
    numbers = {name: list(map(identity_hash.find_number, instances)) for name, instances in objects.items()}
    tables = []
    for members in _select_sets(containers):
        keys, hashes, finger = memory.read_set_table(members)
        # A hash of 0 marks an empty slot, except in these slots.
        zero_slots = []
        if hashes.count(0) != keys.count(0):
            zero_slots = [index for index, key in enumerate(keys) if key and not hashes[index]]
        tables.append([_encode_words(hashes), zero_slots, finger])
    return {"numbers": {name: found for name, found in numbers.items() if any(found)}, "sets": tables}


def restore_order(roots: Iterable[object], captured: dict[str, Any]) -> None:
    if not (captured.get("numbers") or captured.get("sets")):
        return
    objects, containers = _list_objects(roots)
    renumbered = False
    for name, numbers in captured["numbers"].items():
        if len(numbers) == len(objects.get(name, ())):
            for value, number in zip(objects[name], numbers, strict=True):
                if number is not None and number != identity_hash.find_number(value):
                    renumbered |= identity_hash.try_set_number(value, number)
    if renumbered:
        for container in containers:
            if isinstance(container, tuple | frozenset):
                memory.clear_cached_hash(container)
        # Innermost first, since the hash of a frozenset follows from its table.
        for container in reversed(containers):
            if not isinstance(container, tuple):
                _rehash_container(container)
    _restore_tables(_select_sets(containers), captured["sets"])


def _rehash_container(container: Any) -> None:
    if set(map(type, container)).issubset(_SCALARS):
        return
    if isinstance(container, dict):
        items = list(container.items())
        container.clear()
        for key, value in items:
            container[key] = value
    else:
        memory.rehash_set(container)


def _restore_tables(sets: list[Any], tables: list[Any]) -> None:
    saved: dict[tuple[int, int], deque[tuple[array[int], list[int], int]]] = defaultdict(deque)
    for text, zero_slots, finger in tables:
        hashes = _decode_words(text)
        indexes = [index for index, value in enumerate(hashes) if value and value != memory.DELETED_HASH]
        indexes += zero_slots
        saved[len(indexes), sum(map(hashes.__getitem__, indexes))].append((hashes, indexes, finger))
    for members in sets:
        member_hashes = [hash(member) & _HASH_MASK for member in members]
        if not (candidates := saved.get((len(members), sum(member_hashes)))):
            continue
        hashes, indexes, finger = candidates.popleft()
        indexes.sort(key=hashes.__getitem__)
        if [hashes[index] for index in indexes] == sorted(member_hashes):
            slots = dict(zip(indexes, sorted(members, key=lambda member: hash(member) & _HASH_MASK), strict=True))
            memory.write_set_table(members, slots, hashes, finger)
