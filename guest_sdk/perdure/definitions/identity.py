"""An agent's identity: its constructor's arguments, as a canonical JSON array."""

from typing import Any

from perdure.codec import CodecError, dumps, loads
from perdure.definitions.signature import BadArguments, Signature


def compute_identity(constructor: Signature, arguments: Any) -> str:
    # A value's own defaults or `__post_init__` may make it differ each time that it is read.
    first, second = (_canonicalize_arguments(constructor, arguments) for _ in range(2))
    round_tripped = _canonicalize_arguments(constructor, first)
    for name, canonical in first.items():
        if not dumps(canonical) == dumps(second[name]) == dumps(round_tripped[name]):
            raise BadArguments(
                f"{name}: the value changes each time it is read, so it cannot identify an agent; "
                "give each of its fields, and keep __post_init__ from changing them"
            )
    return dumps(list(first.values()))


def _canonicalize_arguments(constructor: Signature, arguments: Any) -> dict[str, Any]:
    values, canonical = constructor.decode(arguments), {}
    for name, parameter in constructor.parameters.items():
        try:
            canonical[name] = parameter.codec.encode_identity(values.get(name, parameter.default))
        except CodecError as error:
            raise BadArguments(str(error.prepend_name(name))) from None
    return canonical


def decode_identity(constructor: Signature, identity: str) -> dict[str, Any]:
    """Return the constructor's arguments. Parameters that were added after the agent's creation take their defaults."""
    encoded = loads(identity)
    if len(encoded) > len(constructor.parameters):
        count = len(constructor.parameters)
        raise BadArguments(f"the agent's id has {len(encoded)} arguments, but its constructor takes {count}")
    values = constructor.decode(dict(zip(constructor.parameters, encoded, strict=False)))
    return {name: values.get(name, parameter.default) for name, parameter in constructor.parameters.items()}
