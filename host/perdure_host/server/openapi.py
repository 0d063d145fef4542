"""The OpenAPI 3.1 description of the deployed agent types, from their manifests."""

from typing import Any

from ..revisions.catalog import Catalog, Revision
from ..revisions.manifest import AgentType, Method, Parameter
from .paths import get_json_classes

Json = dict[str, Any]
_SCHEMA_PREFIX = "#/components/schemas/"
# No class of an app can have this name.
_ERROR_SCHEMA_NAME = "perdure-error"
_STRING = {"type": "string"}
_KEY_PARAMETER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A repeated key joins the first call, or returns its outcome.",
    "schema": {"type": "string", "minLength": 1, "maxLength": 1024},
}
_PHANTOM_PARAMETER = {
    "name": "phantom",
    "in": "query",
    "description": "Names another agent with the same constructor arguments.",
    "schema": {"type": "string", "format": "uuid"},
}


def build_document(catalog: Catalog, *, require_token: bool) -> Json:
    details = _build_object_schema(
        {"code": _STRING, "message": _STRING, "type": _STRING, "traceback": _STRING}, ["code", "message"]
    )
    schemas: Json = {_ERROR_SCHEMA_NAME: _build_object_schema({"error": details}, ["error"])}
    paths: Json = {}
    tags = []
    newest = {name: revision for revision in catalog.list_revisions() for name in revision.types}
    for revision in sorted(set(newest.values()), key=lambda revision: -revision.number):
        revision_schemas = revision.record.manifest.schemas
        # Two apps may each define a class with the same name.
        suffix = f"-{revision.number}" if revision_schemas.keys() & schemas.keys() else ""
        schemas |= {name + suffix: _rename_references(schema, suffix) for name, schema in revision_schemas.items()}
        for agent in revision.types.values():
            if newest[agent.name] is revision:
                tags.append({"name": agent.name, "description": agent.doc or ""})
                paths |= _build_paths(revision, agent, suffix)
    paths["/promise/{id}"] = {"post": _build_promise_operation()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Perdure agents", "version": str(max((r.number for r in newest.values()), default=0))},
        "tags": tags,
        "paths": paths,
        "security": [{"token": []}] if require_token else [{}, {"token": []}],
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _rename_references(schema: Any, suffix: str) -> Any:
    if isinstance(schema, list):
        return [_rename_references(item, suffix) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value + suffix if key == "$ref" and isinstance(value, str) else _rename_references(value, suffix)
        for key, value in schema.items()
    }


def _build_object_schema(properties: Json, required: list[str]) -> Json:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _build_content(schema: Any) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


def _build_responses(status: str, description: str, schema: Any) -> Json:
    error = _build_content({"$ref": _SCHEMA_PREFIX + _ERROR_SCHEMA_NAME})
    return {
        status: {"description": description, **_build_content(schema)},
        "4XX": {"description": "The request was refused or, with 422, the method raised an exception.", **error},
        "5XX": {"description": "The server is busy or stopping, or the agent has failed.", **error},
    }


def _build_path_parameter(revision: Revision, parameter: Parameter, suffix: str) -> Json:
    classes = get_json_classes(parameter.schema, revision.record.manifest.schemas)
    schema = _rename_references(parameter.schema, suffix) if classes else _STRING
    form = _build_content(schema) if classes & {list, dict} else {"schema": schema}
    return {"name": parameter.name, "in": "path", "required": True, **form}


def _build_paths(revision: Revision, agent: AgentType, suffix: str) -> Json:
    prefix = "/".join([agent.name, *(f"{{{parameter.name}}}" for parameter in agent.parameters)])
    parameters = [
        *(_build_path_parameter(revision, parameter, suffix) for parameter in agent.parameters),
        _PHANTOM_PARAMETER,
        _KEY_PARAMETER,
    ]
    paths = {}
    for method in agent.methods:
        shared = {"tags": [agent.name], "parameters": parameters, "requestBody": _build_request_body(method, suffix)}
        routes = {"call": _build_responses("200", "The method's result.", _rename_references(method.result, suffix))}
        if method.stream:
            routes["call"]["200"]["content"]["text/event-stream"] = {"schema": _STRING}
            routes["call"]["200"]["description"] = "The array of the items, or a server-sent event for each."
        if not method.query:
            routes["send"] = _build_responses(
                "202", "The call is queued, and on disk.", _build_object_schema({"key": _STRING}, ["key"])
            )
        for route, responses in routes.items():
            metadata = {"operationId": f"{route}.{agent.name}.{method.name}", "description": method.doc or ""}
            paths[f"/{route}/{prefix}/{method.name}"] = {"post": {**metadata, **shared, "responses": responses}}
        if method.webhook:
            paths[f"/webhook/{prefix}/{method.name}"] = {
                "post": _build_webhook_operation(agent, method, parameters[:-2], suffix)
            }
    paths[f"/cancel/{prefix}"] = {
        "post": {
            "operationId": f"cancel.{agent.name}",
            "description": "Cancels the caller's own call, even if it is running. One that has finished gives 409.",
            "tags": [agent.name],
            "parameters": [*parameters[:-1], _KEY_PARAMETER | {"required": True, "description": "The call's key."}],
            "responses": _build_responses(
                "200",
                "The cancellation is on disk.",
                _build_object_schema({"cancelled": {"const": True}}, ["cancelled"]),
            ),
        }
    }
    return paths


def _build_webhook_operation(agent: AgentType, method: Method, parameters: list[Any], suffix: str) -> Json:
    responses = _build_responses("200", "The method's result.", _rename_references(method.result, suffix))
    return {
        "operationId": f"webhook.{agent.name}.{method.name}",
        "description": method.doc or "",
        "tags": [agent.name],
        "security": [],
        "parameters": parameters,
        "requestBody": {"content": {"*/*": {}}},
        "responses": responses | {"202": {"description": "The request is on disk, and has not finished."}},
    }


def _build_request_body(method: Method, suffix: str) -> Json:
    required = [parameter.name for parameter in method.parameters if parameter.required]
    properties = {parameter.name: _rename_references(parameter.schema, suffix) for parameter in method.parameters}
    return {"required": bool(required), **_build_content(_build_object_schema(properties, required))}


def _build_promise_operation() -> Json:
    return {
        "operationId": "promise",
        "description": "Completes a promise with the body. A promise that has a value keeps it, and answers 409.",
        "security": [],
        "parameters": [{"name": "id", "in": "path", "required": True, "schema": _STRING}],
        "requestBody": _build_content({}),
        "responses": _build_responses(
            "200", "The value is on disk.", _build_object_schema({"completed": {"const": True}}, ["completed"])
        ),
    }
