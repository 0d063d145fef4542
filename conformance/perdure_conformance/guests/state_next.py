"""The revision that follows `state/changing.py`."""

import random
import sys
import time
import uuid
from pathlib import Path
from typing import Any, Self

from perdure import RestoreContext, agent, cron, http


class Summing:
    total: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self, amount: int = 1) -> int:
        self.total += amount
        return self.total

    def code(self) -> str:
        return "new"


@agent
class Tally(Summing):
    def pay(self, url: str) -> str:
        http.post(url)
        self.total += 10
        return "paid"

    def relay(self, url: str) -> str:
        self.pay(url)
        return "ended on the new code"


@agent(snapshot="every(2)")
class Assisted(Summing): ...


@agent(version=2)
class Stamped(Summing):
    stamp: str = ""

    def __init__(self, name: str, source: str) -> None: ...

    def nap(self, seconds: float) -> None:
        time.sleep(seconds)

    def read(self) -> tuple[str, str]:
        return self.stamp, Path("/kept").read_text()

    def on_restore(self, context: RestoreContext) -> None:
        if context.version == 1:
            self.stamp = str({"uuid": uuid.uuid4, "clock": time.time, "random": random.random}[context.identity[1]]())


@agent
class Widened(Summing):
    labels: list[str] = ["default"]


@agent(version=2)
class Narrowed(Summing): ...


@agent(snapshot="every(2)", version=2)
class Renamed:
    cents: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self, amount: int = 1) -> int:
        self.cents += amount
        return self.cents

    @classmethod
    def migrate_snapshot(cls, state: dict[str, Any], from_version: int) -> dict[str, Any]:
        return {"cents": 100 * state.get("total", state.get("cents"))}


@agent(snapshot="every(2)")
class Demanding(Summing):
    owner: str

    def __init__(self, name: str) -> None:
        self.owner = name


@agent(version=2)
class Packed(Summing):
    def save_snapshot(self) -> bytes:
        return str(self.total).encode()

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        loaded = cls("")
        loaded.total = int.from_bytes(data) if context.version == 1 else int(data)
        return loaded


@agent
class Remodelled(Packed): ...


@agent
class Fussy(Summing):
    """The configuration key `load:NAME` says what its loading does."""

    def on_restore(self, context: RestoreContext) -> None:
        while (how := context.config(f"load:{context.identity[0]}")) == "wait":
            time.sleep(0.01)
        if how == "exit":
            sys.exit(7)
        if how == "raise":
            raise ValueError("the loader gave up")


@agent
class Unborn(Summing): ...


@agent(snapshot="every(3)")
class Alarm:
    """Follows `scheduled.py`: one schedule is changed, one is removed, and one is added."""

    runs: list[str] = []
    behavior: str = ""

    def __init__(self, name: str) -> None: ...

    def configure(self, behavior: str = "") -> None:
        self.behavior = behavior

    @cron("15 * * * *")
    def ring(self) -> None:
        self.runs.append("changed")

    def sweep(self) -> None:
        self.runs.append("sweep")

    @cron("45 * * * *")
    def report(self) -> None:
        self.runs.append("added")
