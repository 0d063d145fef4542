"""Formats and parses agent ids and handle ids.

An agent id is `Type(arguments)`, or `Type(arguments)[uuid]` for a phantom. Both kinds of id are stored.
"""

import ast
import base64
import contextlib
import json
import re
from collections.abc import Sequence
from json.encoder import encode_basestring
from typing import Any, NamedTuple, Self

from perdure import codec

from .errors import InvalidRequest, NotFound, TooLarge

MAX_ID_CHARACTERS = 2000
_MAX_ID_NESTING = 50
_PHANTOM = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class AgentId(NamedTuple):
    """The parts of a canonical agent id. `str` joins them again."""

    agent_type: str
    #: The constructor's arguments, as comma-separated literals.
    arguments: str
    phantom: str | None

    @classmethod
    def parse(cls, agent_id: str) -> Self:
        """Splits an id that `format_agent_id` returned. For text that a user typed, see `api.syntax.parse_id`."""
        agent_type, _, remainder = agent_id.partition("(")
        arguments, _, suffix = remainder.rpartition(")")
        return cls(agent_type, arguments, suffix[1:-1] or None)

    def decode_arguments(self) -> list[Any]:
        """Returns the constructor's arguments as JSON values."""
        return list(ast.literal_eval(f"[{self.arguments}]"))

    def with_phantom(self, phantom: str) -> Self:
        _check_phantom(phantom)
        return self._replace(phantom=phantom)

    def __str__(self) -> str:
        text = f"{self.agent_type}({self.arguments})"
        return f"{text}[{self.phantom}]" if self.phantom else text


def format_agent_id(agent_type: str, identity: Sequence[Any], phantom: str | None) -> str:
    """Returns the id of the agent whose constructor arguments are the JSON values `identity`."""
    if phantom is not None:
        _check_phantom(phantom)
    text = f"{agent_type}({', '.join(map(_format_literal, identity))})"
    if len(text) > MAX_ID_CHARACTERS:
        raise TooLarge(f"the agent's id has {len(text):,} characters, over the limit of {MAX_ID_CHARACTERS:,}")
    return f"{text}[{phantom}]" if phantom else text


def format_id_prefix(agent_type: str) -> str:
    """Returns the text that the ids of all agents of `agent_type`, and no other ids, start with."""
    return f"{agent_type}("


def _check_phantom(phantom: str) -> None:
    if not _PHANTOM.fullmatch(phantom):
        raise InvalidRequest(f"a phantom id is a UUID in lower case, not {phantom!r}")


def _format_literal(value: Any, depth: int = 0) -> str:
    """Formats a JSON value as a one-line Python literal in which every character is printable."""
    match value:
        case str():
            text = encode_basestring(value)
            return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        case list() | dict() if depth >= _MAX_ID_NESTING:
            raise TooLarge(f"an argument is nested more than {_MAX_ID_NESTING} levels deep")
        case list():
            return f"[{', '.join(_format_literal(item, depth + 1) for item in value)}]"
        case dict():
            members = (f"{_format_literal(key)}: {_format_literal(item, depth + 1)}" for key, item in value.items())
            return f"{{{', '.join(members)}}}"
        case None | bool():
            return repr(value)
    return codec.dumps(value)


def encode_handle_id(agent_id: str, token: str) -> str:
    """Returns a promise's id or an invocation's receipt, which needs no escaping in a URL or a shell command."""
    return f"{token}.{base64.urlsafe_b64encode(agent_id.encode()).decode().rstrip('=')}"


def decode_handle_id(handle_id: str) -> tuple[str, str]:
    """Returns the agent id and the token. Raises NotFound unless `encode_handle_id` can return `handle_id`."""
    token, _, encoded = handle_id.partition(".")
    with contextlib.suppress(ValueError):
        agent_id = base64.urlsafe_b64decode(encoded + "==").decode()
        if agent_id and (agent_id + token).isprintable() and encode_handle_id(agent_id, token) == handle_id:
            return agent_id, token
    raise NotFound(f"{handle_id[:200]!r} is not the id of a promise or a call")


def format_agent_principal(agent_id: str) -> str:
    return json.dumps({"tag": "agent", "val": {"agent_id": agent_id}}, separators=(",", ":"))
