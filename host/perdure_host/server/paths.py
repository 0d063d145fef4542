"""Parses a path such as `Counter/a/increment`. The constructor's schema gives the type of each segment."""

import contextlib
import functools
from types import NoneType
from typing import Any
from urllib.parse import parse_qs, unquote_to_bytes

from perdure import codec

from ..agents.references import Arguments, Target
from ..errors import InvalidRequest, NotFound
from ..revisions.catalog import Catalog, Revision

_JSON_CLASSES: dict[str, set[type]] = {
    "null": {NoneType},
    "boolean": {bool},
    "integer": {int},
    "number": {int, float},
    "string": {str},
    "array": {list},
    "object": {dict},
}


def decode_segment(segment: bytes) -> str:
    try:
        return (unquote_to_bytes(segment) if b"%" in segment else segment).decode()
    except UnicodeDecodeError:
        raise InvalidRequest("the path is not percent-encoded UTF-8") from None


def parse_path(catalog: Catalog, path: bytes, query: bytes) -> tuple[Target, str]:
    agent_path, separator, method = path.rpartition(b"/")
    if not separator:
        raise NotFound("the path must name a type, its constructor's arguments and a method: /call/Counter/a/increment")
    return parse_agent_path(catalog, agent_path, query), decode_segment(method)


def parse_agent_path(catalog: Catalog, path: bytes, query: bytes) -> Target:
    name, *segments = map(decode_segment, path.split(b"/"))
    revision = catalog.get_newest(name)
    parameters = revision.types[name].parameters
    if len(segments) > len(parameters):
        template = "/".join([name, *(f"{{{parameter.name}}}" for parameter in parameters)])
        raise NotFound(f"the path has too many parts for {template}; write a slash in an argument as %2F")
    positional, named = [], {}
    for parameter, classes, text in zip(parameters, _get_constructor_classes(revision, name), segments, strict=False):
        value = text if classes is None else _parse_segment(text, classes)
        if parameter.keyword_only:
            named[parameter.name] = value
        else:
            positional.append(value)
    return Target(name, Arguments(positional, named), _parse_phantom_id(query) if query else None)


def _parse_phantom_id(query: bytes) -> str:
    match parse_qs(query.decode("latin-1"), keep_blank_values=True):
        case {"phantom": [phantom], **others} if not others:
            return phantom.lower()
    raise InvalidRequest("the only query parameter is phantom=UUID; a method's arguments go in the JSON body")


def _parse_segment(text: str, classes: set[type]) -> Any:
    """Parses `text` as JSON if that gives one of `classes`.

    Otherwise returns it as a string, for the guest to validate.
    """
    with contextlib.suppress(codec.CodecError):
        if type(value := codec.loads(text)) in classes:
            return value
    return text


@functools.lru_cache(256)
def _get_constructor_classes(revision: Revision, name: str) -> list[set[type] | None]:
    """Returns the JSON classes of each constructor parameter, or None for one that is always a string."""
    schemas = revision.record.manifest.schemas
    class_sets = [get_json_classes(parameter.schema, schemas) for parameter in revision.types[name].parameters]
    return [None if classes <= {str} else classes for classes in class_sets]


def get_json_classes(schema: Any, schemas: dict[str, Any]) -> set[type]:
    """Returns the classes of the JSON values that `schema` accepts, or an empty set if it is unconstrained."""
    if not isinstance(schema, dict):
        return set()
    if "$ref" in schema:
        name = str(schema["$ref"]).rpartition("/")[2]
        return get_json_classes(schemas.get(name), schemas | {name: None})
    kinds = schema.get("type", [])
    return set[type]().union(
        *(_JSON_CLASSES.get(kind, ()) for kind in (kinds if isinstance(kinds, list) else [kinds])),
        *(get_json_classes(option, schemas) for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))),
        map(type, schema.get("enum", ())),
    )
