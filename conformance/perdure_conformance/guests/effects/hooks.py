"""An agent whose snapshot hooks call the host's functions directly, around the SDK."""

import dataclasses
import enum
import json
import typing
from typing import Any, Self

from perdure import RestoreContext, agent
from perdure._runtime import bindings


def example(hint: Any, text: str) -> Any:
    if typing.get_origin(hint) is not None:
        return None if type(None) in typing.get_args(hint) else []
    if dataclasses.is_dataclass(hint):
        return hint(*(example(each, text) for each in typing.get_type_hints(hint).values()))
    if issubclass(hint, enum.Enum):
        return list(hint)[-1]
    return text if hint is str else hint(1)


def try_each(names: list[str], text: str) -> dict[str, str]:
    """The host's refusal of each `interface.function`, or an empty string."""
    refusals = dict.fromkeys(names, "")
    for name in names:
        interface, function = name.replace("-", "_").split(".")
        call = getattr(getattr(bindings, interface), function)
        hints = typing.get_type_hints(call)
        try:
            call(*(example(hint, text) for parameter, hint in hints.items() if parameter != "return"))
        except bindings.Err as refusal:
            refusals[name] = refusal.value
    return refusals


@agent(snapshot="every(1)")
class Meddler:
    def __init__(self, url: str, names: list[str]) -> None:
        self.url, self.names = url, names
        self.refusals: list[dict[str, str]] = []

    def save_snapshot(self) -> bytes:
        return json.dumps(try_each(self.names, self.url)).encode()

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        restored = cls(*context.identity)
        restored.refusals = [json.loads(data), try_each(restored.names, restored.url)]
        return restored

    def report(self) -> list[dict[str, str]]:
        return self.refusals
