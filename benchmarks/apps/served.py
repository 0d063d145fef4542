"""The agents that `server.py` measures."""

import time

from perdure import agent


@agent(snapshot="every(1)")
class Saved:
    value: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self, by: int = 1) -> int:
        self.value += by
        return self.value


@agent
class Counter:
    value: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self, by: int = 1) -> int:
        self.value += by
        return self.value

    def text(self, size: int) -> str:
        return "x" * size

    def spin(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            sum(range(1_000_000))
