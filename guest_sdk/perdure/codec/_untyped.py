"""The codec for values without an annotation. Plain JSON stays plain, and every other built-in type is tagged.

A tag never makes the reader look up a class: an application's classes are read only where an
annotation names them.
"""

import dataclasses
import sys
from enum import Enum
from functools import cache
from types import NoneType
from typing import Any

from ._core import Codec, Schema, Traversal, run_traversal
from ._errors import CodecError
from ._handles import find_registration
from ._mappings import MAPPING_CLASSES, create_mapping_codec
from ._records import Dataclass
from ._scalars import SCALAR_TAGS, find_scalar_codec, get_enum_codec, get_scalar_codec
from ._sequences import SEQUENCE_CLASSES, create_sequence_codec
from ._tags import get_tag, wrap_in_tag


def is_model_class(cls: type) -> bool:
    """Return whether `cls` is a pydantic model, without importing pydantic."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and base in cls.__mro__


class Untyped(Codec):
    name = "Any"
    tag = ""
    plain = frozenset({NoneType, bool, int, str})
    kinds = plain | {float, list, dict}
    classes = tuple(kinds)

    def __init__(self) -> None:
        self._by_class: dict[type, Codec] = {
            float: get_scalar_codec("float"),
            **{cls: create_sequence_codec(cls, self) for cls in SEQUENCE_CLASSES},
            **{cls: create_mapping_codec(cls, self, self, self) for cls in MAPPING_CLASSES},
        }
        self._by_tag = {codec.tag: codec for codec in self._by_class.values()}

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        cls = type(value)
        if cls in self.plain:
            return value
        codec = self._by_class.get(cls) or find_scalar_codec(cls)
        if codec is None:
            return self._write_instance(value, depth, traversal)
        data = codec.write(value, depth, traversal)
        return data if type(data) is cls else codec.add_tag(data)

    def _write_instance(self, value: Any, depth: int, traversal: Traversal) -> Any:
        cls: type = type(value)
        if traversal.any_class:
            if registration := find_registration(cls):
                return wrap_in_tag(cls.__name__, self.write(registration.save(value), depth, traversal))
            if is_model_class(cls):
                from ._annotations import get_codec

                return (codec := get_codec(cls)).add_tag(codec.write(value, depth, traversal))
            if isinstance(value, Enum):
                return wrap_in_tag(cls.__name__, get_enum_codec(cls).write(value, depth, traversal))
            if dataclasses.is_dataclass(cls):
                return wrap_in_tag(cls.__name__, _get_untyped_dataclass_codec(cls).write(value, depth, traversal))
            if isinstance(value, tuple):
                return wrap_in_tag(cls.__name__, self.write(list(value), depth, traversal))
            raise CodecError(f"{cls.__name__} has no JSON form; use built-in types or a dataclass")
        raise CodecError(
            f"{cls.__name__} cannot be kept without an annotation that names it; "
            "annotate this place with a supported type, or use built-in types"
        )

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        if type(data) in self.plain:
            return data
        tag = get_tag(data)
        if tag is None:
            if type(data) not in self.kinds:
                raise CodecError(f"expected JSON, got {type(data).__name__}")
            return self._by_class[type(data)].read(data, depth, traversal)
        if tag not in self._by_tag and tag not in SCALAR_TAGS:
            raise CodecError(f"{tag[:80]} is no built-in type, so it needs an annotation that names it")
        return (self._by_tag.get(tag) or get_scalar_codec(tag)).read(data, depth, traversal)

    def accepts_tag(self, tag: str) -> bool:
        return tag in self._by_tag or tag in SCALAR_TAGS

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return {}


UNTYPED = Untyped()


@cache
def _get_untyped_dataclass_codec(cls: Any) -> Codec:
    codec = Dataclass(cls, ())
    codec.fields = {field.name: UNTYPED for field in dataclasses.fields(cls)}
    return codec


def to_json(value: Any) -> Any:
    """Return the JSON of a value whose annotation is unknown. Any codec that accepts the value can decode it."""
    return run_traversal(UNTYPED.write, value, Traversal(state=False, any_class=True))
