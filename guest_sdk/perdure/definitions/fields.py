"""An agent's fields: the attributes that its class and bases annotate."""

import dataclasses
import enum
import functools
import inspect
import sqlite3
import types
from collections.abc import Callable
from typing import Any

from perdure.codec import Codec
from perdure.definitions.annotations import is_transient, list_union_members
from perdure.definitions.declaration import CopiedDefault, copy_default
from perdure.definitions.signature import InvalidDefinition, require_codec, resolve_annotation

UNSET: Any = object()


class FieldKind(enum.Enum):
    STATE = enum.auto()
    TRANSIENT = enum.auto()
    DATABASE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    kind: FieldKind
    default: Callable[[], object] | None
    """A function that returns a new copy of the default value."""
    codec: Codec | None = None
    """Set for the state of an agent that is saved as typed JSON."""
    optional: bool = False
    """Whether a database field may hold None."""

    def get(self, instance: object) -> Any:
        """Return the field's value, or UNSET. This bypasses the agent's `__getattr__`."""
        try:
            return object.__getattribute__(instance, self.name)
        except AttributeError:
            return UNSET

    def set(self, instance: object, value: object) -> None:
        object.__setattr__(instance, self.name, value)


def is_computed(cls: type, name: str) -> bool:
    """Return whether the attribute is a data descriptor, such as a property, that stores no value under `name`."""
    member = inspect.getattr_static(cls, name, None)
    return inspect.isdatadescriptor(member) and not isinstance(member, types.MemberDescriptorType)


def resolve_field(cls: type, name: str, owner: type, annotation: object, typed: bool) -> Field:
    """Resolve the field `name`. If `typed`, the SDK saves the field, so its type must be supported."""
    default = _get_default_factory(cls, name)
    description = f"field {name!r}"
    if is_transient(annotation):
        return Field(name, FieldKind.TRANSIENT, default)
    try:
        annotation = resolve_annotation(annotation, owner.__module__, owner, description)
    except InvalidDefinition:
        if typed:
            raise
        return Field(name, FieldKind.STATE, default)
    if is_transient(annotation):
        return Field(name, FieldKind.TRANSIENT, default)
    if _is_descriptor(inspect.getattr_static(cls, name, None)):
        raise InvalidDefinition(
            f"{description} has the name of a method or cached property; rename one, or annotate it Transient[...]"
        )
    members = [member for member in list_union_members(annotation) if member is not type(None)]
    if members == [sqlite3.Connection]:
        return Field(name, FieldKind.DATABASE, default, optional=len(list_union_members(annotation)) > 1)
    if members == [sqlite3.Cursor]:
        annotation = None  # The agent runs, but a save fails while the field holds a cursor.
    hint = ". To leave the field out of snapshots, annotate it Transient[...]"
    return Field(name, FieldKind.STATE, default, require_codec(annotation, description, hint) if typed else None)


def _is_descriptor(member: object) -> bool:
    return hasattr(type(member), "__get__") and not isinstance(member, CopiedDefault | types.MemberDescriptorType)


def _get_default_factory(cls: type, name: str) -> Callable[[], object] | None:
    value = inspect.getattr_static(cls, name, UNSET)
    if isinstance(value, dataclasses.Field):
        raise InvalidDefinition(
            f"field {name!r} uses dataclasses.field() outside a @dataclass; assign the default itself"
        )
    if isinstance(value, CopiedDefault):
        value = value.value
    elif value is UNSET or hasattr(type(value), "__get__"):
        declared = getattr(cls, "__dataclass_fields__", {}).get(name, dataclasses.field())
        if declared.default_factory is not dataclasses.MISSING:
            return declared.default_factory  # type: ignore[no-any-return]
        if declared.default is dataclasses.MISSING:
            return None
        value = declared.default
    try:
        copy_default(value)
    except Exception as error:
        raise InvalidDefinition(
            f"the default of field {name!r} cannot be copied for each instance ({error}); "
            "set it in __init__, or annotate it ClassVar[...]"
        ) from None
    return functools.partial(copy_default, value)
