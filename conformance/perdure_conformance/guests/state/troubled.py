"""Hooks that fail, or do what hooks may not. The configuration keys `save:NAME` and `load:NAME` say how."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Self

from perdure import Effect, ReadOnlyError, RestoreContext, Transient, agent, config, durable, http

TOTALS: list[int] = []


@durable(Effect.WRITE_REMOTE)
def write_remote(url: str) -> None:
    http.post(url)


@durable(Effect.WRITE_LOCAL)
def write_local() -> None: ...


@durable(Effect.READ_REMOTE)
def read_remote(url: str) -> int:
    return http.get(url).status


@durable(Effect.READ_LOCAL)
def read_local() -> int:
    return 1


def attempts(url):
    """What becomes of each thing that a hook might try."""
    actions = {
        "post": lambda: http.post(url),
        "get": lambda: http.get(url),
        "remote write": lambda: write_remote(url),
        "local write": write_local,
        "get in a read": lambda: read_remote(url),
        "local read": read_local,
        "clock": time.time,
        "random": lambda: os.urandom(8),
        "file": lambda: Path("/tmp/from-hook").write_text("x"),
    }
    outcomes = {}
    for name, action in actions.items():
        try:
            action()
            outcomes[name] = "done"
        except ReadOnlyError, OSError:
            outcomes[name] = "refused"
    return outcomes


@agent(snapshot="every(1)")
class Trying:
    url: str
    tried: Transient[dict[str, dict[str, str]]] = {}

    def __init__(self, name: str) -> None: ...

    def aim(self, url: str) -> None:
        self.url = url

    def outcomes(self) -> dict[str, dict[str, str]]:
        return self.tried

    def save_snapshot(self) -> bytes:
        return json.dumps([self.url, attempts(self.url)]).encode()

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        loaded = object.__new__(cls)
        loaded.url, saving = json.loads(data)
        loaded.tried = {"save": saving, "load": attempts(loaded.url)}
        return loaded


def misbehave(how, count):
    """`how` is a fault, and after it the counts at which it happens, if not at all of them."""
    fault, *counts = how.split() or [""]
    if counts and str(count) not in counts:
        return
    if fault == "raise":
        raise ValueError("the hook gave up")
    if fault == "exit":
        sys.exit(7)
    if fault == "memory":
        bytearray(1 << 30)
    if fault.startswith("http"):
        http.post(fault)


@agent(snapshot="every(2)")
class Troubled:
    count: int = 0

    def __init__(self, name: str) -> None:
        self.name = name

    def add(self) -> int:
        self.count += 1
        return self.count

    def save_snapshot(self) -> bytes:
        while config(f"save:{self.name}") == "wait":
            time.sleep(0.01)
        misbehave(config(f"save:{self.name}", ""), self.count)
        return bytes([self.count])

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        loaded = cls(*context.identity)
        loaded.count = data[0]
        misbehave(context.config(f"load:{loaded.name}", ""), loaded.count)
        return loaded


@agent(snapshot="every(2)")
class Forgetful:
    """Its hooks leave out `path`, the global that `total` changes, and the cache that `recall` fills."""

    count: int = 0
    path: str = "/first"
    cache: Transient[list[int]] = []

    def __init__(self, name: str) -> None: ...

    def steer(self, path: str) -> None:
        self.path = path

    def post(self, url: str) -> int:
        http.post(url + self.path)
        self.count += 1
        return self.count

    def total(self) -> None:
        TOTALS.append(self.count)

    def recall(self) -> int:
        self.cache.append(self.count)
        return len(self.cache)

    def save_snapshot(self) -> bytes:
        return bytes([self.count])

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        loaded = cls("")
        loaded.count = data[0]
        return loaded
