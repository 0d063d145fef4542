"""Codecs for collections that encode as arrays. A set is sorted, so its JSON does not depend on hashing."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

from ._core import MAX_DEPTH, Codec, Rank, Schema, Traversal, create_depth_error, format_generic_name
from ._errors import CodecError
from ._tags import MAPPING_TAGS, build_object_schema
from ._text import dumps

_RANKS: dict[type, Rank] = {
    list: Rank.LIST,
    tuple: Rank.TUPLE,
    set: Rank.SET,
    frozenset: Rank.FROZENSET,
    deque: Rank.DEQUE,
}
SEQUENCE_CLASSES = tuple(_RANKS)

# Below this length, checking all item types first costs more than it saves.
MIN_BULK_LENGTH = 8


def convert_items(
    codec: Codec, is_writing: bool, items: Collection[Any], depth: int, traversal: Traversal
) -> list[Any]:
    """Write or read the items of one collection. An error's path starts with the item's index."""
    if depth >= MAX_DEPTH:
        raise create_depth_error()
    if len(items) >= MIN_BULK_LENGTH and are_all_plain(codec, items):
        return list(items)
    plain, convert = codec.plain, codec.write if is_writing else codec.read
    depth += 1
    converted: list[Any] = []
    try:
        for item in items:
            converted.append(item if type(item) in plain else convert(item, depth, traversal))
    except CodecError as error:
        error.prepend_key(len(converted))
        raise
    return converted


def are_all_plain(codec: Codec, items: Collection[Any]) -> bool:
    """Return whether every item is its own JSON."""
    found = set(map(type, items))
    if found <= codec.plain:
        return True
    return found == {float} and float in codec.classes and math.isfinite(sum(items))


def build_hashed_collection(collect: Any, items: list[Any], description: str) -> Any:
    """Build a set or dict with `collect`. Raise CodecError if an item is unhashable or repeated."""
    try:
        collection = collect(items)
    except TypeError as error:
        raise CodecError(f"a {description} must be hashable: {error}") from None
    if len(collection) != len(items):
        raise CodecError(f"a {description} is repeated")
    return collection


class _Array(Codec):
    kinds = frozenset({list})

    def accepts_json_kind(self, data: Any) -> bool:
        return super().accepts_json_kind(data) and type(self.strip_tag(data)) in self.kinds

    def accepts_tag(self, tag: str) -> bool:
        # Any class whose JSON is an array is accepted, including an application's NamedTuples.
        return tag not in MAPPING_TAGS

    def get_items(self, data: Any) -> list[Any]:
        items = data if type(data) is list else self.strip_tag(data)
        if type(items) is not list:
            raise self.create_mismatch_error(data)
        return items


class Items(_Array):
    """A list, or a tuple of any length."""

    def __init__(self, cls: type, item: Codec) -> None:
        self._class, self._item = cls, item
        self._mutable = cls not in (tuple, frozenset)
        self.tag, self.classes, self.parts, self.rank = cls.__name__, (cls,), (item,), _RANKS[cls]
        self.name = format_generic_name(self.tag, self.parts)
        if cls is tuple:
            self.name = self.name.removesuffix("]") + ", ...]" if "[" in self.name else self.name

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if type(value) is not self._class:
            self.check_subclass(value, traversal)
        if traversal.state and self._mutable:
            traversal.register_mutable(value)
        return convert_items(self._item, True, value, depth, traversal)

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        items = convert_items(self._item, False, self.get_items(data), depth, traversal)
        return items if self._class is list else self._class(items)

    def matches_shape(self, data: Any) -> bool:
        return are_all_plain(self._item, data) or all(map(self._item.accepts_json_kind, data))

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": "array", "items": self._item.build_schema(definitions)}


class Set(Items):
    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        items = super().write(value, depth, traversal)
        found = set(map(type, items))
        items.sort(key=None if found == {str} or found <= {int, float} else dumps)
        return items

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        return build_hashed_collection(
            self._class, convert_items(self._item, False, self.get_items(data), depth, traversal), "set member"
        )


class Deque(Items):
    """An array, or `{"items": [...], "maxlen": n}` if it is bounded."""

    kinds = frozenset({list, dict})

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        items = super().write(value, depth, traversal)
        return items if value.maxlen is None else {"items": items, "maxlen": value.maxlen}

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        inner, maxlen = self.strip_tag(data), None
        if type(inner) is dict and self.matches_shape(inner):
            data, maxlen = self.get_items(inner["items"]), inner["maxlen"]
            if type(maxlen) is not int or not len(data) <= maxlen < 2**31:
                raise CodecError("maxlen must be an int from the number of items up to 2**31 - 1")
        return deque(convert_items(self._item, False, self.get_items(data), depth, traversal), maxlen)

    def matches_shape(self, data: Any) -> bool:
        return data.keys() == {"items", "maxlen"} if type(data) is dict else super().matches_shape(data)

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        items = super().build_schema(definitions)
        bounded = {"items": items, "maxlen": {"type": "integer", "minimum": 0}}
        return {"anyOf": [items, build_object_schema(bounded, list(bounded))]}


class FixedTuple(_Array):
    tag = "tuple"
    classes = (tuple,)
    rank = Rank.TUPLE

    def __init__(self, parts: Sequence[Codec]) -> None:
        self.parts = parts
        self.name = f"tuple[{', '.join(part.name for part in parts) or '()'}]"

    def accepts_value(self, value: Any) -> bool:
        return len(value) == len(self.parts)

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if type(value) is not tuple:
            self.check_subclass(value, traversal)
        return self._convert_items(True, value, depth, traversal)

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        return tuple(self._convert_items(False, self.get_items(data), depth, traversal))

    def _convert_items(self, is_writing: bool, items: Sequence[Any], depth: int, traversal: Traversal) -> list[Any]:
        if len(items) != len(self.parts):
            raise CodecError(f"expected {self.name}, got a length of {len(items)}")
        if depth >= MAX_DEPTH:
            raise create_depth_error()
        converted: list[Any] = []
        try:
            for part, item in zip(self.parts, items, strict=True):
                if type(item) not in part.plain:
                    item = (part.write if is_writing else part.read)(item, depth + 1, traversal)
                converted.append(item)
        except CodecError as error:
            error.prepend_key(len(converted))
            raise
        return converted

    def matches_shape(self, data: Any) -> bool:
        return self.accepts_value(data) and all(
            part.accepts_json_kind(item) for part, item in zip(self.parts, data, strict=True)
        )

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return build_tuple_schema([part.build_schema(definitions) for part in self.parts], len(self.parts))


def build_tuple_schema(parts: list[Schema], required: int) -> Schema:
    prefix = {"prefixItems": parts} if parts else {}
    return {"type": "array", **prefix, "minItems": required, "maxItems": len(parts)}


def create_sequence_codec(cls: type, item: Codec) -> Codec:
    return (Deque if cls is deque else Set if cls in (set, frozenset) else Items)(cls, item)
