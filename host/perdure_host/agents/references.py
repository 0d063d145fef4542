"""How a caller names an agent and passes arguments, and the conversion of those to stored JSON."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from perdure import codec

from ..errors import InvalidRequest, TooLarge
from ..revisions.manifest import Parameter
from ..settings import format_limit_error
from ..time_slices import LARGE_PAYLOAD_BYTES

#: JSON levels. A value that is 200 levels deep may take up to five for each.
MAX_NESTING = 1000
# An item takes about as long to encode as this much text.
_BYTES_PER_ITEM = 64
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", str: "string"}


class Arguments(msgspec.Struct, frozen=True):
    """JSON values, as `perdure.codec.to_json` makes them."""

    positional: Sequence[Any] = ()
    named: Mapping[str, Any] = {}


class Target(msgspec.Struct, frozen=True):
    """An agent as a caller names it. Several targets may resolve to one agent id."""

    agent_type: str
    arguments: Arguments
    phantom: str | None = None


class Call(NamedTuple):
    target: Target
    method: str
    arguments: Arguments
    key: str | None = None
    principal: str | None = None


def bind_arguments(description: str, parameters: Iterable[Parameter], arguments: Arguments) -> Mapping[str, Any]:
    """Returns the arguments by name, binding positional ones to `parameters`. The guest validates the rest."""
    if not arguments.positional:
        return arguments.named
    names = [parameter.name for parameter in parameters]
    if len(arguments.positional) > len(names):
        count = len(arguments.positional)
        raise InvalidRequest(f"{description} takes {len(names)} positional arguments ({', '.join(names)}), not {count}")
    bound = dict(zip(names, arguments.positional, strict=False))
    if duplicates := bound.keys() & arguments.named.keys():
        raise InvalidRequest(f"{description} got two values for {min(duplicates)}")
    return bound | dict(arguments.named)


def can_skip_guest_validation(parameters: Sequence[Parameter], named: Mapping[str, Any]) -> bool:
    """Returns whether the manifest alone shows that the guest accepts these arguments."""
    plain_count = 0
    for parameter in parameters:
        if parameter.name in named:
            plain_count += _JSON_TYPES.get(type(named[parameter.name])) in parameter.plain
        elif parameter.required:
            return False
    return plain_count == len(named)


def find_plain_identity(parameters: Sequence[Parameter], named: Mapping[str, Any]) -> list[Any] | None:
    """Returns a constructor's arguments in order, or None if only a guest can complete or validate them."""
    if len(named) != len(parameters) or not can_skip_guest_validation(parameters, named):
        return None
    return [named[parameter.name] for parameter in parameters]


def is_large_value(value: Any) -> bool:
    """Returns whether encoding a JSON value may take more than a time slice. It examines only a part of a large one."""
    size, pending = 0, [value]
    while pending and size <= LARGE_PAYLOAD_BYTES:
        item = pending.pop()
        if type(item) is str:
            size += len(item)
        elif isinstance(item, dict | list) and (size := size + _BYTES_PER_ITEM * len(item)) <= LARGE_PAYLOAD_BYTES:
            pending += item.values() if isinstance(item, dict) else item
    return size > LARGE_PAYLOAD_BYTES


def encode_json(description: str, value: Any, limit_bytes: int) -> str:
    """Encodes a JSON value for a guest, and checks its size and depth. `description` names it in errors."""
    try:
        text = codec.dumps(value)
    except codec.CodecError as error:
        raise InvalidRequest(f"{description}: {error}") from None
    size = len(text) if text.isascii() else len(text.encode())
    if size > limit_bytes:
        raise TooLarge(format_limit_error(description, size, "max_payload_bytes", limit_bytes))
    if size > 2 * MAX_NESTING and text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(list(value.values()) if isinstance(value, dict) else [value])
    return text


def _check_nesting(values: Sequence[Any]) -> None:
    """Raises TooLarge if `values` are nested deeply enough to exhaust a guest's stack."""
    for _ in range(MAX_NESTING + 1):
        containers = [value for value in values if isinstance(value, list | dict)]
        if not containers:
            return
        values = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    raise TooLarge(f"an argument is nested more than {MAX_NESTING} levels deep")
