"""Typed state: an agent's annotated fields as a JSON object."""

import functools
import re
import sqlite3
from typing import Any

from perdure.codec import Codec, CodecError, DroppedField, to_json
from perdure.definitions.definition import Definition
from perdure.errors import SnapshotError
from perdure.snapshots.connections import describe_database
from perdure.snapshots.parts import create_schema_error

_PREVIEW_CHARACTERS = 200


def encode_state(definition: Definition, instance: object, seen: dict[int, str]) -> dict[str, Any]:
    """Encode the fields, or raise SnapshotError if they would not round-trip. `seen` has the objects held elsewhere."""
    values = definition.get_persistent_attributes(instance)
    for name in values:
        if name not in definition.fields:
            raise SnapshotError(
                f"self.{name} is not declared, so a snapshot would lose it; annotate it in the class, "
                "as Transient[...] if it need not be saved"
            )
    state = {}
    for name, field in definition.fields.items():
        if field.codec is None:
            continue
        if name not in values:
            raise SnapshotError(f"field {name!r} has no value; give it a default, or set it in __init__")
        try:
            state[name] = field.codec.encode_state(values[name], seen, name)
        except CodecError as error:
            raise SnapshotError(f"the state would not be restored as it is: {error}") from None
    return state


@functools.cache
def _classify_types(codec: Codec) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names of the types within `codec` that are written with a tag, and of those that never are."""
    codecs = [codec]
    for each in codecs:
        codecs += [part for part in (*each.parts, *getattr(each, "fields", {}).values()) if part not in codecs]
    tagged = frozenset(member.name for each in codecs for member in each.list_tagged_members())
    return tagged, frozenset(each.name for each in codecs if not each.plain) - tagged


def list_untagged_types(definition: Definition) -> dict[str, list[str]]:
    """Return each field's untagged types, as JSON for `check_widened_types`."""
    found = {name: _classify_types(field.codec)[1] for name, field in definition.fields.items() if field.codec}
    return {name: sorted(type_names) for name, type_names in found.items() if type_names}


def check_widened_types(definition: Definition, saved_types: dict[str, list[str]]) -> None:
    """Raise SnapshotError if a saved value could load as another member of a union, such as a `date` as a `str`."""
    for name, type_names in saved_types.items():
        codec = definition.fields[name].codec if name in definition.fields else None
        if codec and (widened := _classify_types(codec)[0].intersection(type_names)):
            raise create_schema_error(
                f"{name}: a saved {min(widened)} has no tag, and could load as another member of its new union; "
                "raise `version` in @agent, and add the tag in migrate_snapshot"
            )


def decode_state(definition: Definition, state: object, *, strict: bool) -> object:
    """Return a new instance, without calling `__init__`. If `strict`, no saved value may be dropped, at any depth."""
    if not isinstance(state, dict):
        raise create_schema_error(f"expected an object with the fields of {definition.name}")
    instance = object.__new__(definition.cls)
    for name, field in definition.fields.items():
        if field.codec is not None and name in state:
            try:
                field.set(instance, field.codec.decode_state(state[name], strict=strict))
            except CodecError as error:
                raise create_schema_error(str(error.prepend_name(name))) from None
        elif field.default is not None:
            field.set(instance, field.default())
        elif field.codec is not None and field.codec.is_optional:
            field.set(instance, None)
        elif field.codec is not None:
            raise create_schema_error(f"{name}: the field is missing; give it a default in the class")
    for name in state if strict else ():
        if name not in definition.fields or definition.fields[name].codec is None:
            dropped_field = DroppedField(definition.name, name)
            raise create_schema_error(str(dropped_field)) from dropped_field
    return instance


def get_readable_state(definition: Definition, instance: object, changed_globals: list[str]) -> dict[str, Any]:
    """Return the state for display, and for `verify` to compare. A value with no JSON form is shown as text."""
    attributes = definition.get_persistent_attributes(instance)
    state = {name: _encode_readable_value(definition, name, value) for name, value in attributes.items()}
    return state | {f"global {name}": "changed" for name in changed_globals}


def _encode_readable_value(definition: Definition, name: str, value: object) -> Any:
    field = definition.fields.get(name)
    encoders = [field.codec.encode, to_json] if field and field.codec else [to_json]
    for encode in encoders:
        try:
            return encode(value)
        except CodecError, RecursionError:
            continue
    if isinstance(value, sqlite3.Connection):
        return describe_database(value)
    if type(value).__repr__ is object.__repr__:
        return f"<{type(value).__name__}>"
    # An address differs in each run.
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))[:_PREVIEW_CHARACTERS]
