"""Codecs for dicts. Order is preserved. The JSON is an object if the keys encode as text or are declared ints, or else
pairs.
"""

import re
from collections import Counter, OrderedDict, defaultdict
from typing import Any

from . import _factories
from ._core import MAX_DEPTH, Codec, Rank, Schema, Traversal, create_depth_error, format_generic_name
from ._errors import CodecError, format_value
from ._sequences import MIN_BULK_LENGTH, are_all_plain, build_hashed_collection, build_tuple_schema, convert_items
from ._tags import (
    MAPPING_TAGS,
    VALUE,
    build_object_schema,
    build_tagged_schema,
    escape_keys,
    get_tag,
    unescape_keys,
    wrap_in_tag,
)
from ._text import convert_without_digit_limit

_RANKS: dict[type, Rank] = {
    dict: Rank.DICT,
    OrderedDict: Rank.ORDERED_DICT,
    defaultdict: Rank.DEFAULTDICT,
    Counter: Rank.COUNTER,
}
MAPPING_CLASSES = tuple(_RANKS)

_INT_KEY = re.compile("0|-?[1-9][0-9]*")


def get_entries(codec: Codec, data: Any) -> Any:
    """Return the object or pairs inside the tag of any dict class."""
    inner = codec.strip_tag(data)
    return inner.get("items") if get_tag(data) == "defaultdict" and type(inner) is dict else inner


class Mapping(Codec):
    def __init__(self, cls: type, key: Codec, item: Codec) -> None:
        self._class, self._key, self._item = cls, key, item
        self.tag, self.classes, self.parts, self.rank = cls.__name__, (cls,), (key, item), _RANKS[cls]
        self.name = format_generic_name(
            self.tag, (key,) if cls is Counter and item.name == "float | int" else self.parts
        )
        # A union, which has no tag of its own, may tag some of its ints.
        self._int_keys = bool(key.tag) and key.kinds == {int}
        self.kinds = frozenset({dict} if self._int_keys or key.textual else {dict, list})

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        entries = self.write_entries(value, depth, traversal)
        if traversal.identity and (type(entries) is list or self._class is OrderedDict):
            return self.add_tag(entries)
        return entries

    def write_entries(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if type(value) is not self._class:
            self.check_subclass(value, traversal)
        if traversal.state:
            traversal.register_mutable(value)
        if depth >= MAX_DEPTH:
            raise create_depth_error()
        if self._has_text_keys(value):
            return escape_keys(self._convert_items(True, value, depth, traversal))
        keys = self._convert_keys(True, value, depth, traversal)
        items = self._convert_items(True, value, depth, traversal).values()
        if self._int_keys:
            keys = convert_without_digit_limit(lambda numbers: list(map(str, numbers)), keys)
        if all(type(key) is str for key in keys):
            return escape_keys(build_hashed_collection(dict, list(zip(keys, items, strict=True)), "key"))
        return list(map(list, zip(keys, items, strict=True)))

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        entries = self.read_entries(data, depth, traversal)
        return entries if self._class is dict else self._class(entries)

    def read_entries(self, data: Any, depth: int, traversal: Traversal) -> dict[Any, Any]:
        if depth >= MAX_DEPTH:
            raise create_depth_error()
        if get_tag(data) is not None:
            data = get_entries(self, data)
        elif type(data) not in self.kinds:
            raise self.create_mismatch_error(data)
        if type(data) is dict and get_tag(data) is None:
            data = unescape_keys(data)
            if str in self._key.plain:
                return self._convert_items(False, data, depth, traversal)
            keys, items = list(map(_parse_int_key, data) if self._int_keys else data), list(data.values())
        elif _is_pairs(data):
            keys, items = [pair[0] for pair in data], [pair[1] for pair in data]
        else:
            raise CodecError(f"{self.create_mismatch_error(data)}; write an object or an array of [key, value] pairs")
        pairs = list(zip(self._convert_keys(False, keys, depth, traversal), items, strict=True))
        return self._convert_items(False, build_hashed_collection(dict, pairs, "key"), depth, traversal)

    def _has_text_keys(self, value: dict[Any, Any]) -> bool:
        return str in self._key.plain and set(map(type, value)) <= {str}

    def _convert_keys(self, is_writing: bool, keys: Any, depth: int, traversal: Traversal) -> list[Any]:
        try:
            return convert_items(self._key, is_writing, keys, depth, traversal)
        except CodecError as error:
            error.prepend_name("keys()")
            raise

    def _convert_items(
        self, is_writing: bool, entries: dict[Any, Any], depth: int, traversal: Traversal
    ) -> dict[Any, Any]:
        codec = self._item
        if len(entries) >= MIN_BULK_LENGTH and are_all_plain(codec, entries.values()):
            return dict(entries)
        plain, convert = codec.plain, codec.write if is_writing else codec.read
        depth += 1
        converted = {}
        try:
            for key, item in entries.items():
                converted[key] = item if type(item) in plain else convert(item, depth, traversal)
        except CodecError as error:
            error.prepend_key(key)
            raise
        return converted

    def accepts_tag(self, tag: str) -> bool:
        return tag in MAPPING_TAGS

    def matches_shape(self, data: Any) -> bool:
        if type(data) is list:
            return _is_pairs(data) and all(
                self._key.accepts_json_kind(k) and self._item.accepts_json_kind(v) for k, v in data
            )
        admits_key = _INT_KEY.fullmatch if self._int_keys else self._key.accepts_json_kind
        return all(map(admits_key, unescape_keys(data))) and all(map(self._item.accepts_json_kind, data.values()))

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        key, item = self._key.build_schema(definitions), self._item.build_schema(definitions)
        members: Schema = {"type": "object", "additionalProperties": item}
        if list in self.kinds:
            return {"anyOf": [members, {"type": "array", "items": build_tuple_schema([key, item], 2)}]}
        if self._int_keys:
            members["propertyNames"] = {"pattern": f"^({_INT_KEY.pattern})$"}
        elif str not in self._key.plain:
            members["propertyNames"] = key
        return members


class DefaultDict(Mapping):
    """Encodes a defaultdict like a dict if its factory is the class of its values, or else tagged, with the default."""

    def __init__(self, key: Codec, item: Codec, untyped: Codec) -> None:
        super().__init__(defaultdict, key, item)
        self._untyped = untyped

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        entries = self.write_entries(value, depth, traversal)
        factory = value.default_factory
        if factory is _factories.get_implied_factory(self._item):
            return entries
        if factory is None:
            return wrap_in_tag(self.tag, {"items": entries, "factory": None})
        if _factories.is_constant(factory):
            # The default is a temporary object, so its id must not be added to `traversal.seen`.
            default = self._untyped.write(factory(), depth + 1, Traversal(state=traversal.state))
            return wrap_in_tag(self.tag, {"items": entries, "default": default})
        if traversal.state:
            raise CodecError(
                "this defaultdict's factory cannot be saved; use the class of its values, "
                "or a lambda made only of constants and built-in collections"
            )
        return entries

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        entries = self.read_entries(data, depth, traversal)
        factory = _factories.get_implied_factory(self._item)
        if get_tag(data) == self.tag and type(inner := data[VALUE]) is dict:
            if "default" in inner:
                factory = _factories.create_constant_factory(self._untyped.read(inner["default"], depth + 1, traversal))
            elif "factory" in inner:
                factory = None
        return defaultdict(factory, entries)

    def add_tag(self, data: Any) -> Any:
        return super().add_tag(data if get_tag(data) else {"items": data})

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        entries = super().build_schema(definitions)
        inner = build_object_schema({"items": entries, "default": {}, "factory": {"type": "null"}}, ["items"])
        return {"anyOf": [entries, build_tagged_schema(self.tag, inner)]}


def _is_pairs(data: Any) -> bool:
    return type(data) is list and all(type(pair) is list and len(pair) == 2 for pair in data)


def _parse_int_key(text: str) -> int:
    if not _INT_KEY.fullmatch(text):
        raise CodecError(f"expected an int as the key, got {format_value(text)}")
    return convert_without_digit_limit(int, text)


def create_mapping_codec(cls: type, key: Codec, item: Codec, untyped: Codec) -> Codec:
    return DefaultDict(key, item, untyped) if cls is defaultdict else Mapping(cls, key, item)
