"""Typed JSON, the encoding of arguments, results and saved state. See docs/values.md."""

from ._annotations import get_codec
from ._core import MAX_DEPTH, Codec, SchemaDefinitions, use_direction
from ._errors import CodecError, DroppedField, UnsupportedType
from ._handles import register_handle
from ._text import dumps, loads
from ._untyped import to_json

__all__ = [
    "MAX_DEPTH",
    "Codec",
    "CodecError",
    "DroppedField",
    "SchemaDefinitions",
    "UnsupportedType",
    "dumps",
    "get_codec",
    "loads",
    "register_handle",
    "to_json",
    "use_direction",
]
