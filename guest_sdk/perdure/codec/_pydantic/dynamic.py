"""Writes a value inside a model by its class, where no annotation says what it is. Only state is read this way."""

import dataclasses
import functools
import importlib
import json
import typing
from enum import Enum
from types import NoneType
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter

from .._annotations import get_codec
from .._core import MAX_DEPTH, Traversal, create_depth_error
from .._errors import CodecError, UnsupportedType
from .._handles import find_registration
from .._tags import VALUE, get_tag, wrap_in_tag
from .._text import dumps
from .._untyped import Untyped

#: Its value is a class reference and the JSON of an instance.
_INSTANCE_TAG = "instance"
SECRET_CLASSES = (Secret, SecretStr, SecretBytes)


def _describe_type(annotation: Any) -> Any:
    if annotation is None or annotation is NoneType:
        return None
    generic = getattr(annotation, "__pydantic_generic_metadata__", {})
    if origin := generic.get("origin") or typing.get_origin(annotation):
        return [_describe_type(origin), *map(_describe_type, generic.get("args") or typing.get_args(annotation))]
    return f"{annotation.__module__}:{getattr(annotation, '__qualname__', None) or annotation.__name__}"


@functools.cache
def _find_class_reference(cls: type) -> str | None:
    try:
        reference = _describe_type(cls)
        return dumps(reference) if resolve_class_reference(reference) is cls else None
    except AttributeError, CodecError:
        return None


def get_class_reference(cls: type) -> Any:
    """Return JSON that names `cls`: `module:name`, or for a generic class an array of that and its arguments."""
    if (text := _find_class_reference(cls)) is None:
        raise CodecError(f"{cls.__name__} could not be found again by its name; define it at the top level of a module")
    return json.loads(text)


def resolve_class_reference(reference: Any) -> Any:
    try:
        if type(reference) is list:
            origin, *arguments = map(resolve_class_reference, reference)
            return origin[tuple(arguments)]
        if reference is None:
            return NoneType
        module, _, path = reference.partition(":")
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except CodecError:
        raise
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise CodecError(f"the saved class {reference} does not exist: {error}") from None


def _has_codec(cls: type) -> bool:
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return (
        is_named_tuple
        or issubclass(cls, BaseModel | Enum)
        or dataclasses.is_dataclass(cls)
        or bool(find_registration(cls))
    )


@functools.cache
def _get_adapter(cls: type) -> TypeAdapter[Any]:
    return TypeAdapter(cls)


def _write_with_adapter(value: Any) -> Any:
    """Return pydantic's JSON of a value such as a URL or a path, if that gives the same value back."""
    cls: type = type(value)
    try:
        text = _get_adapter(cls).dump_json(value, warnings="error")
        restored = _get_adapter(cls).validate_json(text)
        if type(restored) is cls and restored == value and repr(restored) == repr(value):
            return json.loads(text, parse_constant=str)
    except MemoryError:
        raise
    except Exception:
        pass
    raise CodecError(f"{cls.__name__} has no JSON form that gives the same value back")


class _Dynamic(Untyped):
    def _write_instance(self, value: Any, depth: int, traversal: Traversal) -> Any:
        cls = type(value)
        if depth >= MAX_DEPTH:
            raise create_depth_error()
        if isinstance(value, SECRET_CLASSES):
            data = self.write(value.get_secret_value(), depth + 1, traversal)
        elif _has_codec(cls):
            try:
                data = get_codec(cls).write(value, depth, traversal)
            except UnsupportedType as error:
                raise CodecError(str(error)) from None
        else:
            data = _write_with_adapter(value)
        return wrap_in_tag(_INSTANCE_TAG, [get_class_reference(cls), data])

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        if get_tag(data) != _INSTANCE_TAG:
            return super().read(data, depth, traversal)
        try:
            reference, inner = data[VALUE]
            cls = resolve_class_reference(reference)
            if issubclass(cls, SECRET_CLASSES):
                return cls(self.read(inner, depth + 1, traversal))
            if _has_codec(cls):
                return get_codec(cls).read(inner, depth, traversal)
            return _get_adapter(cls).validate_json(dumps(inner))
        except CodecError:
            raise
        except (TypeError, ValueError) as error:
            raise CodecError(f"the saved value no longer fits its class: {error}") from None


DYNAMIC = _Dynamic()
