"""Serializes an operation's declared error as JSON, and deserializes it with its type, arguments and attributes.

Exceptions have no annotations, so each value is stored with the name of its type. Deserializing never calls `__init__`,
whose parameters need not match `args`.
"""

import functools
import importlib
import types
from collections.abc import Iterator
from typing import Any

from perdure.codec import CodecError, UnsupportedType, get_codec

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class UnserializableError(Exception):
    """The error contains a value that cannot be deserialized from JSON."""


def serialize_error(error: BaseException) -> dict[str, Any]:
    """Return `error` as JSON for `deserialize_error`."""
    try:
        return _encode_error(error)
    except (CodecError, UnsupportedType, RecursionError) as cause:
        raise UnserializableError from cause


def deserialize_error(recorded: dict[str, Any]) -> BaseException:
    """Return a new exception that equals the recorded one."""
    cls = _resolve_class_path(recorded["type"])
    args = tuple(map(_decode_value, recorded["args"]))
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin.__new__(cls, *args)
    # These bypass `__setattr__` and properties, with which a frozen dataclass rejects assignments.
    vars(BaseException)["args"].__set__(error, args)
    slots = dict(_list_slots(cls))
    for name, value in recorded["attributes"].items():
        if name in slots:
            slots[name].__set__(error, _decode_value(value))
        else:
            vars(error)[name] = _decode_value(value)
    return error


def _encode_error(error: BaseException) -> dict[str, Any]:
    attributes = dict(vars(error))
    for name, slot in _list_slots(type(error)):
        # A built-in slot that was never set reads as None, and OSError prints one that is set to None.
        if hasattr(error, name) and (getattr(error, name) is not None or slot.__objclass__.__module__ != "builtins"):
            attributes[name] = getattr(error, name)
    return {
        "type": get_class_path(type(error)),
        "args": [_encode_value(value) for value in error.args],
        "attributes": {name: _encode_value(value) for name, value in attributes.items()},
    }


def _list_slots(cls: type) -> Iterator[tuple[str, types.MemberDescriptorType]]:
    for base in cls.__mro__:
        # A group's own slots are read-only, and follow from its arguments.
        if base not in (BaseException, BaseExceptionGroup):
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    yield name, member


def _encode_value(value: object) -> Any:
    cls = type(value)
    if value is None or cls in (bool, int, str):
        return value
    if isinstance(value, BaseException):
        return {"error": _encode_error(value)}
    if isinstance(value, dict) and cls is dict:
        return {"dict": [[_encode_value(key), _encode_value(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple | set | frozenset) and cls in _COLLECTIONS.values():
        return {cls.__name__: [_encode_value(item) for item in value]}
    return {"type": get_class_path(cls), "value": get_codec(cls).encode(value)}


def _decode_value(encoded: Any) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    if "type" in encoded:
        return get_codec(_resolve_class_path(encoded["type"])).decode(encoded["value"])
    [(kind, content)] = encoded.items()
    if kind == "error":
        return deserialize_error(content)
    if kind == "dict":
        return {_decode_value(key): _decode_value(item) for key, item in content}
    return _COLLECTIONS[kind](map(_decode_value, content))


def get_class_path(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    try:
        if _resolve_class_path(name) is cls:
            return name
    except ImportError, AttributeError:
        pass
    raise UnserializableError


def _resolve_class_path(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))
