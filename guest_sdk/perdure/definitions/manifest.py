"""Builds the manifest, which describes an app's agent types to the host."""

import dataclasses
import inspect
from collections.abc import Collection
from typing import Any, Literal

from perdure.codec import Codec, SchemaDefinitions, use_direction
from perdure.definitions.definition import Definition
from perdure.definitions.signature import REQUIRED, Signature

_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", str: "string"}


def build_manifest(definitions: Collection[Definition], mounts: list[str]) -> dict[str, Any]:
    schemas = SchemaDefinitions()
    return {
        "agents": [_describe_agent(definition, schemas) for definition in definitions],
        "schemas": schemas,
        "mounts": mounts,
        "cancellable": True,
        "state_query": True,
        "warnings": [warning for definition in definitions for warning in definition.warnings],
    }


def _build_schema(codec: Codec, schemas: dict[str, Any], direction: Literal["input", "output"]) -> dict[str, Any]:
    with use_direction(schemas, direction):
        return codec.build_schema(schemas)


def _describe_agent(definition: Definition, schemas: dict[str, Any]) -> dict[str, Any]:
    policy = dataclasses.asdict(definition.declaration.policy)
    return {
        "name": definition.name,
        "doc": inspect.cleandoc(definition.cls.__doc__ or ""),
        "ephemeral": definition.declaration.ephemeral,
        "version": definition.declaration.version,
        "retention": definition.declaration.retention,
        "history_retention": definition.declaration.history_retention,
        "snapshot": {key: value for key, value in policy.items() if value is not None},
        "parameters": _describe_parameters(definition.constructor, schemas),
        "methods": [
            {
                "name": name,
                "doc": method.doc,
                "query": method.is_query,
                "stream": method.item is not None,
                "webhook": method.is_webhook,
                "schedules": [{"expression": each.expression, "timezone": each.timezone} for each in method.schedules],
                "parameters": _describe_parameters(method.signature, schemas),
                "result": _build_schema(method.result, schemas, "output"),
            }
            for name, method in definition.methods.items()
        ],
    }


def _describe_parameters(signature: Signature, schemas: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {
            "name": parameter.name,
            "schema": _build_schema(parameter.codec, schemas, "input"),
            "required": parameter.default is REQUIRED,
            "plain": [name for kind, name in _JSON_TYPES.items() if kind in parameter.codec.plain],
            "keyword_only": parameter.kind is inspect.Parameter.KEYWORD_ONLY,
        }
        for parameter in signature.parameters.values()
    ]
