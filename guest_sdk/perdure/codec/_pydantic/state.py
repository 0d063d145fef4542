"""A model's exact form: an object of its fields by name, and members that begin with `$` for all else that it holds.

Nothing is validated in either direction. A model that was built without validation may hold any value in any field, so
a value that does not fit its field's annotation is written by its class instead, under `$untyped`.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import MemberDescriptorType
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from .._annotations import get_codec
from .._core import Traversal
from .._errors import CodecError, DroppedField, TooDeep
from .._tags import escape_keys, unescape_keys
from .dynamic import DYNAMIC, get_class_reference, resolve_class_reference

if TYPE_CHECKING:
    from . import Model

#: The reference of the value's class, if that is a subclass of the annotated one.
_CLASS = "$class"
#: The names of the fields that are not in `model_fields_set`, and the other names that are.
_UNSET, _ALSO_SET = "$unset", "$also_set"
#: The fields and private attributes that have no value.
_ABSENT = "$absent"
#: The fields whose values are written by their class.
_UNTYPED = "$untyped"
#: Objects of values that are written by their class. Attributes are the rest of `__dict__`.
_EXTRA, _PRIVATE, _ATTRIBUTES = "$extra", "$private", "$attributes"
#: The keys of `__dict__`, if they are not the fields in order and then the attributes.
_ORDER = "$order"
_RESERVED_KEYS = frozenset({_CLASS, _UNSET, _ALSO_SET, _ABSENT, _UNTYPED, _EXTRA, _PRIVATE, _ATTRIBUTES, _ORDER})


@functools.cache
def _list_other_slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ if base is not BaseModel for item in vars(base).items())
    return [name for name, member in members if type(member) is MemberDescriptorType]


def _get_model_codec(cls: type) -> Model:
    return get_codec(cls)  # type: ignore[return-value]


def _convert_members(
    convert: Callable[..., Any], members: Mapping[str, Any], depth: int, traversal: Traversal
) -> dict[str, Any]:
    converted = {}
    for name, item in members.items():
        try:
            converted[name] = convert(item, depth + 1, traversal)
        except CodecError as error:
            raise error.prepend_name(name) from None
    return converted


def _write_fields(model: Model, values: dict[str, Any], depth: int, traversal: Traversal) -> dict[str, Any]:
    written, untyped = {}, []
    for name, item in values.items():
        if codec := model.fields.get(name):
            seen_count = len(traversal.seen)
            try:
                written[name] = item if type(item) in codec.plain else codec.write(item, depth + 1, traversal)
                continue
            except TooDeep:
                raise
            except CodecError:
                traversal.truncate_seen(seen_count)
        written |= _convert_members(DYNAMIC.write, {name: item}, depth, traversal)
        untyped.append(name)
    return written | {_UNTYPED: untyped} if untyped else written


def write_model(model: Model, value: BaseModel, depth: int, traversal: Traversal) -> dict[str, Any]:
    cls = type(value)
    if cls is not model.cls:
        return {_CLASS: get_class_reference(cls), **write_model(_get_model_codec(cls), value, depth, traversal)}
    if not cls.model_config.get("frozen"):
        traversal.register_mutable(value)
    if slot := next((name for name in _list_other_slots(cls) if hasattr(value, name)), None):
        raise CodecError(f"{model.name} has no such field, so it would be lost; declare it", slot)
    held, declared = vars(value), cls.__pydantic_fields__
    try:
        fields_set, extra, private = value.model_fields_set, value.model_extra, value.__pydantic_private__
    except AttributeError:
        raise CodecError(f"this {model.name} has not been initialized") from None
    fields = {name: held[name] for name in declared if name in held}
    attributes = {name: item for name, item in held.items() if name not in declared}
    if name := next((name for name in fields if name.startswith("$")), None):
        raise CodecError("a field whose name begins with $ cannot be saved; give it that name as its alias", name)
    written = _write_fields(model, fields, depth, traversal)
    names = {
        _UNSET: [name for name in (*fields, *(extra or ())) if name not in fields_set],
        _ALSO_SET: sorted(fields_set.difference(fields, extra or ())),
        _ABSENT: [*_list_missing(declared, held), *_list_missing(cls.__private_attributes__, private or {})],
        _ORDER: [] if list(held) == [*fields, *attributes] else list(held),
    }
    written |= {key: found for key, found in names.items() if found}
    for key, members in ((_EXTRA, extra), (_PRIVATE, private), (_ATTRIBUTES, attributes or None)):
        if members != _get_initial_members(cls, key):
            written[key] = (
                None if members is None else escape_keys(_convert_members(DYNAMIC.write, members, depth, traversal))
            )
    return written


def _list_missing(names: Iterable[str], members: Mapping[str, Any]) -> list[str]:
    return [name for name in names if name not in members]


def _get_initial_members(cls: type[BaseModel], key: str) -> dict[str, Any] | None:
    """Return the value that the member `key` has when it is left out."""
    has_dict = (
        cls.model_config.get("extra") == "allow" if key == _EXTRA else key == _PRIVATE and cls.__private_attributes__
    )
    return {} if has_dict else None


def _read_fields(model: Model, data: dict[str, Any], depth: int, traversal: Traversal) -> dict[str, Any]:
    declared, untyped = model.cls.__pydantic_fields__, data.get(_UNTYPED, ())
    fields: dict[str, Any] = {}
    for name, item in data.items():
        if name in declared:
            codec = DYNAMIC if name in untyped else model.fields.get(name)
            if codec is None:
                raise CodecError("the field's type has changed to one that its saved value does not have", name)
            fields |= _convert_members(codec.read, {name: item}, depth, traversal)
        elif traversal.strict and name not in _RESERVED_KEYS:
            raise DroppedField(model.name, name)
    return fields


def _add_new_fields(model: Model, fields: dict[str, Any], absent: list[str]) -> dict[str, Any]:
    """Return `fields` in order, with a value for each field that the class has gained since the save."""
    complete: dict[str, Any] = {}
    for name, field in model.cls.__pydantic_fields__.items():
        if name in fields:
            complete[name] = fields[name]
        elif name in absent:
            continue
        elif not field.is_required():
            complete[name] = field.get_default(call_default_factory=True, validated_data=complete)
        elif name in model.fields and model.fields[name].is_optional:
            complete[name] = None
        else:
            raise CodecError(f"this field of {model.name} is missing and has no default", name)
    return complete


def _read_members(
    model: Model, data: dict[str, Any], key: str, depth: int, traversal: Traversal
) -> dict[str, Any] | None:
    members = data.get(key, _get_initial_members(model.cls, key))
    if members is not None and type(members) is not dict:
        raise CodecError("expected an object", key)
    return members and _convert_members(DYNAMIC.read, unescape_keys(members), depth, traversal)


def read_model(model: Model, data: Any, depth: int, traversal: Traversal) -> BaseModel:
    if type(data) is not dict:
        raise model.create_mismatch_error(data)
    if _CLASS in data:
        subclass = resolve_class_reference(data[_CLASS])
        if not (isinstance(subclass, type) and issubclass(subclass, model.cls)):
            raise CodecError(f"expected {model.name}, got {subclass!r}")
        model = _get_model_codec(subclass)
    cls, absent = model.cls, data.get(_ABSENT, [])
    saved_fields = _read_fields(model, data, depth, traversal)
    extra, private, attributes = (
        _read_members(model, data, key, depth, traversal) for key in (_EXTRA, _PRIVATE, _ATTRIBUTES)
    )
    fields_set = {*saved_fields, *(extra or ()), *data.get(_ALSO_SET, ())}.difference(data.get(_UNSET, ()))
    for name in cls.__pydantic_fields__.keys() & (extra or {}).keys() - saved_fields.keys() - {*absent}:
        # A newer version of the class declares what was an extra field.
        saved_fields[name] = (extra or {}).pop(name)
    held = _add_new_fields(model, saved_fields, absent) | (attributes or {})
    held = {name: held[name] for name in data.get(_ORDER, ()) if name in held} | held
    for name, attribute in cls.__private_attributes__.items():
        if private is not None and name not in private and name not in absent:
            default = attribute.get_default(call_default_factory=True, validated_data=held)
            if default is not PydanticUndefined:
                private[name] = default
    value = object.__new__(cls)
    slots = {
        "__dict__": held,
        "__pydantic_fields_set__": fields_set,
        "__pydantic_extra__": extra,
        "__pydantic_private__": private,
    }
    for name, item in slots.items():
        # A RootModel has None as class attributes in place of two slots.
        if item is not None or not hasattr(value, name):
            object.__setattr__(value, name, item)
    return value
