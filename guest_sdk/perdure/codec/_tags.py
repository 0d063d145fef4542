"""The tagged form, `{"$type": name, "$value": data}`.

An object is a tag only if it has exactly those two keys. A user's object with the same keys gets one
more `$` on each, and so does one that already looks escaped, which keeps the mapping one to one.
"""

from typing import Any

TYPE = "$type"
VALUE = "$value"
SEQUENCE_TAGS = frozenset({"list", "tuple", "set", "frozenset", "deque"})
MAPPING_TAGS = frozenset({"dict", "OrderedDict", "defaultdict", "Counter"})


def wrap_in_tag(name: str, data: Any) -> dict[str, Any]:
    return {TYPE: name, VALUE: data}


def get_tag(data: Any) -> str | None:
    if type(data) is dict and len(data) == 2 and TYPE in data and VALUE in data:
        name = data[TYPE]
        # A malformed tag matches no type, so it is rejected like any unknown one.
        return name if type(name) is str else "?"
    return None


def escape_keys(members: dict[str, Any]) -> dict[str, Any]:
    return {"$" + key: item for key, item in members.items()} if _has_tag_keys(members) else members


def unescape_keys(members: dict[str, Any]) -> dict[str, Any]:
    return {key[1:]: item for key, item in members.items()} if _has_tag_keys(members) else members


def _has_tag_keys(members: dict[str, Any]) -> bool:
    if len(members) != 2:
        return False
    first, second = members
    if first[:1] != "$":
        return False
    dollars = first[: len(first) - len(first.lstrip("$"))]
    return {first, second} == {dollars + "type", dollars + "value"}


def build_tagged_schema(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    return build_object_schema({TYPE: {"const": name}, VALUE: schema}, [TYPE, VALUE])


def build_object_schema(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
