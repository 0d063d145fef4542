"""Codecs for types with named fields: dataclasses, NamedTuples and TypedDicts.

A record exists before its fields are filled in, so that a field can refer back to it.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from types import MemberDescriptorType
from typing import Any

from ._core import MAX_DEPTH, Codec, Rank, Schema, Traversal, create_depth_error, format_generic_name
from ._errors import CodecError, DroppedField, format_value
from ._mappings import get_entries
from ._scalars import Literals
from ._sequences import build_tuple_schema
from ._tags import MAPPING_TAGS, SEQUENCE_TAGS, build_object_schema, escape_keys, get_tag, unescape_keys


class Record(Codec):
    kinds = frozenset({dict})

    def __init__(self, cls: Any, arguments: Sequence[Codec]) -> None:
        self.cls = cls
        self.tag, self.classes = cls.__name__, (cls,)
        self.name = format_generic_name(self.tag, arguments)
        self.fields: dict[str, Codec] = {}
        self.required: set[str] = set()

    def convert_fields(
        self, is_writing: bool, members: Mapping[str, Any], depth: int, traversal: Traversal
    ) -> dict[str, Any]:
        """Write or read the fields that are present. An unknown field is skipped only when state is read."""
        if depth >= MAX_DEPTH:
            raise create_depth_error()
        fields = self.fields
        converted = {}
        for name, item in members.items():
            codec = fields.get(name)
            if codec is None:
                if is_writing or not traversal.state:
                    known = ", ".join(fields) or "none"
                    raise CodecError(f"{self.name} has no field {format_value(name)}; its fields are {known}")
                if traversal.strict:
                    raise DroppedField(self.name, name)
            elif type(item) in codec.plain:
                converted[name] = item
            else:
                try:
                    converted[name] = (codec.write if is_writing else codec.read)(item, depth + 1, traversal)
                except CodecError as error:
                    error.prepend_name(name)
                    raise
        if len(converted) != len(fields):
            for name in fields:
                if name not in converted and name in self.required:
                    if is_writing or not (traversal.state and fields[name].is_optional):
                        raise self.create_missing_field_error(name)
                    converted[name] = None
        return converted

    def create_missing_field_error(self, name: str) -> CodecError:
        return CodecError(f"this field of {self.name} is missing and has no default", name)

    def get_members(self, data: Any) -> dict[str, Any]:
        if type(data) is not dict or (len(data) == 2 and type(data := self.strip_tag(data)) is not dict):
            raise self.create_mismatch_error(data)
        return data

    def has_keys(self, keys: Collection[str]) -> bool:
        return self.required.issubset(keys) and all(key in self.fields for key in keys)

    def matches_shape(self, data: Any) -> bool:
        return self.has_keys(data) and all(self.fields[name].accepts_json_kind(item) for name, item in data.items())

    @cached_property
    def _literals(self) -> dict[str, Codec]:
        return {name: codec for name, codec in self.fields.items() if isinstance(codec, Literals)}

    def is_likely_match(self, data: Any) -> bool:
        if type(data) is not dict or not self.has_keys(data):
            return False
        return all(codec.accepts_json_kind(data[name]) for name, codec in self._literals.items() if name in data)

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return self.add_definition(definitions, lambda: self.build_definition(definitions))

    def build_definition(self, definitions: dict[str, Schema]) -> Schema:
        properties = {name: codec.build_schema(definitions) for name, codec in self.fields.items()}
        return build_object_schema(properties, [name for name in self.fields if name in self.required])

    def check_class(self, value: Any) -> None:
        if type(value) is not self.cls:
            raise (
                self.create_subclass_error(value) if isinstance(value, self.cls) else self.create_mismatch_error(value)
            )


class Dataclass(Record):
    def __init__(self, cls: Any, arguments: Sequence[Codec]) -> None:
        super().__init__(cls, arguments)
        fields = dataclasses.fields(cls)
        self._defaults = {field.name: default for field in fields if (default := _get_default_factory(field))}
        self._set_late = {field.name for field in fields if not field.init}
        self._mutable = not (cls.__dataclass_params__.frozen and cls.__eq__ is not object.__eq__)
        self.required = {field.name for field in fields} - self._defaults.keys() - self._set_late
        # `Box[int](...)` leaves `__orig_class__` on the instance; it is not part of the value.
        self._allowed = {field.name for field in fields} | {"__orig_class__"}
        self._other_slots = [
            name
            for base in cls.__mro__
            for name, member in vars(base).items()
            if type(member) is MemberDescriptorType and name not in self._allowed
        ]

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        self.check_class(value)
        if traversal.state:
            self._check_state(value, traversal)
        if depth >= MAX_DEPTH:
            raise create_depth_error()
        written = {}
        try:
            for name, codec in self.fields.items():
                item = getattr(value, name)
                written[name] = item if type(item) in codec.plain else codec.write(item, depth + 1, traversal)
        except CodecError as error:
            error.prepend_name(name)
            raise
        except AttributeError:
            raise CodecError(f"this field of {self.name} is not set", name) from None
        return written

    def _check_state(self, value: Any, traversal: Traversal) -> None:
        if self._mutable:
            traversal.register_mutable(value)
        names = getattr(value, "__dict__", ())
        if self._other_slots:
            names = [*names, *(name for name in self._other_slots if hasattr(value, name))]
        if not self._allowed.issuperset(names):
            extra = next(name for name in names if name not in self._allowed)
            raise CodecError(f"{self.name} has no such field, so it would be lost; declare it", extra)

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        members = self.convert_fields(False, self.get_members(data), depth, traversal)
        try:
            if traversal.state or not self.cls.__dataclass_params__.init:
                value = object.__new__(self.cls)
                if len(members) != len(self.fields):
                    members = {name: self._get_member_value(members, name) for name in self.fields}
            elif self._set_late:
                value = self.cls(**{name: members.pop(name) for name in members.keys() - self._set_late})
            else:
                return self.cls(**members)
        except CodecError, RecursionError, MemoryError:
            raise
        except Exception as error:
            raise CodecError(f"{self.name} refused the value: {type(error).__name__}: {error}") from error
        for name, item in members.items():
            object.__setattr__(value, name, item)
        return value

    def _get_member_value(self, members: dict[str, Any], name: str) -> Any:
        if name in members:
            return members[name]
        if name in self._defaults:
            return self._defaults[name]()
        if not self.fields[name].is_optional:
            raise self.create_missing_field_error(name)
        return None


def _get_default_factory(field: dataclasses.Field[Any]) -> Callable[[], Any] | None:
    if field.default is not dataclasses.MISSING:
        return lambda: field.default
    return None if field.default_factory is dataclasses.MISSING else field.default_factory


class NamedTuple(Record):
    """Encodes a NamedTuple as an array, or in state as an object, which stays valid when its fields change."""

    kinds = frozenset({list, dict})

    def __init__(self, cls: Any, arguments: Sequence[Codec]) -> None:
        super().__init__(cls, arguments)
        self.required = set(cls._fields) - cls._field_defaults.keys()

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        self.check_class(value)
        if traversal.state and (extra := getattr(value, "__dict__", None)):
            raise CodecError(f"{self.name} has no such field, so it would be lost", next(iter(extra)))
        written = self.convert_fields(True, self._name_items(value), depth, traversal)
        return written if traversal.state else list(written.values())

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        data = self.strip_tag(data)
        if type(data) is list:
            if len(data) > len(self.fields):
                raise CodecError(f"expected {self.name}, got a length of {len(data)}")
            data = self._name_items(data)
        members = self.cls._field_defaults | self.convert_fields(False, self.get_members(data), depth, traversal)
        return self.cls._make(map(members.get, self.fields))

    def _name_items(self, items: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.fields, items, strict=False))

    def accepts_tag(self, tag: str) -> bool:
        return tag == self.tag or tag in SEQUENCE_TAGS

    def matches_shape(self, data: Any) -> bool:
        return len(data) <= len(self.fields) and super().matches_shape(
            self._name_items(data) if type(data) is list else data
        )

    def build_definition(self, definitions: dict[str, Schema]) -> Schema:
        parts = [{"title": name, **codec.build_schema(definitions)} for name, codec in self.fields.items()]
        return build_tuple_schema(parts, len(self.required))


class TypedDict(Record):
    rank = Rank.DICT

    def __init__(self, cls: Any, arguments: Sequence[Codec]) -> None:
        super().__init__(cls, arguments)
        self.tag, self.classes = "dict", (dict,)

    def accepts_value(self, value: Any) -> bool:
        literals = self._literals.items()
        return self.has_keys(value) and all(
            codec.accepts_value(value[name]) for name, codec in literals if name in value
        )

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if type(value) is not dict:
            self.check_subclass(value, traversal)
        if traversal.state:
            traversal.register_mutable(value)
        return escape_keys(self.convert_fields(True, value, depth, traversal))

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        if get_tag(data) is not None:
            data = get_entries(self, data)
        return self.convert_fields(False, unescape_keys(self.get_members(data)), depth, traversal)

    def accepts_tag(self, tag: str) -> bool:
        return tag in MAPPING_TAGS

    def matches_shape(self, data: Any) -> bool:
        return super().matches_shape(unescape_keys(data))
