"""The first form of the agents that `state_next.py` changes."""

import sys
import time
from pathlib import Path
from typing import Self

from perdure import RestoreContext, agent, http, idempotency_key


class Summing:
    total: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self, amount: int = 1) -> int:
        self.total += amount
        return self.total

    def code(self) -> str:
        """The next revision cannot replay a call of this."""
        return "old"


@agent
class Tally(Summing):
    def pay(self, url: str) -> str:
        http.post(url)
        self.total += 10
        return "paid"

    def relay(self, url: str) -> str:
        http.post(url)
        self.total += 10
        return "ended on the old code"

    def key(self) -> str:
        return idempotency_key()

    def nap(self, seconds: float) -> None:
        self.total += 100
        time.sleep(seconds)

    def leave(self) -> None:
        self.total += 100
        sys.exit(3)


@agent(snapshot="every(2)")
class Assisted(Summing): ...


@agent(snapshot="every(2)")
class Stamped(Summing):
    def __init__(self, name: str, source: str) -> None:
        Path("/kept").write_text(name)

    def nap(self, seconds: float) -> None:
        time.sleep(seconds)


@agent
class Widened(Summing): ...


@agent
class Narrowed(Summing):
    unused: list[str] = ["x"]


@agent(snapshot="every(2)")
class Renamed(Summing): ...


@agent(snapshot="every(2)")
class Demanding(Summing): ...


@agent
class Remodelled(Summing): ...


@agent
class Fussy(Summing): ...


@agent
class Packed(Summing):
    def save_snapshot(self) -> bytes:
        return self.total.to_bytes(2)

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        loaded = cls("")
        loaded.total = int.from_bytes(data)
        return loaded


@agent
class Unborn(Summing):
    def __init__(self, name: str) -> None:
        raise ValueError("not on this revision")


@agent
class Retired(Summing):
    def nap(self, seconds: float) -> str:
        time.sleep(seconds)
        return "rested"
