"""Adds pydantic's JSON Schema of a model to the definitions of a manifest."""

import json
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, models_json_schema
from pydantic_core import to_json

from .._core import Schema, SchemaDefinitions

_PREFIX = "#/components/schemas/"
_MODES: tuple[JsonSchemaMode, ...] = ("validation", "serialization")


class _Generator(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def emit_warning(self, kind: Any, detail: str) -> None:
        pass


def _rename_references(schema: Any, names: dict[str, str]) -> Any:
    if isinstance(schema, dict):
        return {key: _rename_references(item, names) for key, item in schema.items()}
    if isinstance(schema, list):
        return [_rename_references(item, names) for item in schema]
    if isinstance(schema, str) and schema.startswith(_PREFIX):
        name = schema.removeprefix(_PREFIX)
        return _PREFIX + names.get(name, name)
    return schema


def build_model_schema(cls: type[BaseModel], definitions: dict[str, Schema]) -> Schema:
    """Return a reference to the schema of `cls`. A definition whose name is taken by another gets a suffix."""
    if cls is BaseModel:
        return {"type": "object"}
    references, document = models_json_schema(
        [(cls, mode) for mode in _MODES], ref_template=_PREFIX + "{model}", schema_generator=_Generator
    )
    added = json.loads(to_json(document["$defs"], inf_nan_mode="strings"))
    numbers = dict.fromkeys(added, 1)
    while True:
        names = {name: name if number == 1 else f"{name}_{number}" for name, number in numbers.items()}
        renamed = {name: _rename_references(schema, names) for name, schema in added.items()}
        # A new name changes the schemas that refer to it, which may then conflict in turn.
        if not (conflicts := [name for name in added if definitions.get(names[name], renamed[name]) != renamed[name]]):
            break
        for name in conflicts:
            numbers[name] += 1
    definitions.update({names[name]: schema for name, schema in renamed.items()})
    as_input, as_output = (_rename_references(references[cls, mode], names) for mode in _MODES)
    direction = definitions.direction if isinstance(definitions, SchemaDefinitions) else None
    chosen: Schema = as_output if direction == "output" else as_input
    return chosen if direction or as_input == as_output else {"anyOf": [as_input, as_output]}
