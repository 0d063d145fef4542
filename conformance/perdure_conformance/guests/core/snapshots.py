"""Agents that save themselves as custom bytes."""

import json
import os
from typing import Self

from perdure import RestoreContext, agent, config, http


@agent(snapshot="every(2)")
class Ledger:
    """Holds a list of numbers, and saves it as a JSON array. The configuration key `name` steers its hooks.

    With `spoil` it saves bytes that do not load. With `forget` the loader drops the last number, and with
    a URL the loader POSTs to it and ignores a refusal.
    """

    items: list[int] = []

    def __init__(self, name: str) -> None:
        self.name = name

    def add(self, number: int, url: str) -> list[int]:
        """Appends `number` times the environment variable `SCALE` (1 if unset), POSTs the list, and returns it."""
        self.items.append(number * int(os.environ.get("SCALE", 1)))
        http.post(url, json=self.items)
        return self.items

    def read(self) -> list[int]:
        """Returns the list."""
        return self.items

    def save_snapshot(self) -> bytes:
        return b"spoiled" if config(self.name) == "spoil" else json.dumps(self.items).encode()

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        ledger = cls(*context.identity)
        ledger.items = json.loads(data)
        steering = context.config(ledger.name, "")
        if steering == "forget":
            ledger.items.pop()
        elif steering.startswith("http"):
            try:
                http.post(steering)
            except RuntimeError as refusal:
                print(refusal)
        return ledger


@agent(snapshot="every(1)")
class Hoarder:
    """Holds a size, at first 0, and saves that many zero bytes."""

    size: int = 0

    def __init__(self, name: str) -> None:
        pass

    def resize(self, size: int) -> int:
        """Sets the size and returns the one before."""
        before, self.size = self.size, size
        return before

    def save_snapshot(self) -> bytes:
        return bytes(self.size)

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        hoarder = cls(*context.identity)
        hoarder.size = len(data)
        return hoarder
