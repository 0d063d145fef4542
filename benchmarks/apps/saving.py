"""Agents with a large state in each form of snapshot, and small ones."""

import random
import sqlite3
from collections.abc import Iterator
from typing import Self

from perdure import MultipartSnapshot, RestoreContext, SnapshotPart, agent

PIECE_BYTES = 1 << 16


def pieces(size: int) -> Iterator[bytes]:
    """No two are alike, since a store keeps equal chunks once."""
    base = random.Random(0).randbytes(PIECE_BYTES - 8)
    return (number.to_bytes(8) + base for number in range(size // PIECE_BYTES))


class Large:
    """The second call, after `fill`, sets off a snapshot."""

    def touch(self) -> None: ...


@agent(snapshot="every(2)")
class Bytes(Large):
    data: bytes = b""

    def fill(self, size: int) -> None:
        self.data = b"".join(pieces(size))

    def save_snapshot(self) -> bytes:
        return self.data

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        loaded = cls()
        loaded.data = data
        return loaded


@agent(snapshot="every(2)")
class Multipart(Large):
    data: bytes = b""

    def fill(self, size: int) -> None:
        self.data = b"".join(pieces(size))

    def save_snapshot_parts(self) -> MultipartSnapshot:
        return MultipartSnapshot(None, {"data": SnapshotPart(self.data)})

    @classmethod
    def load_snapshot_parts(cls, snapshot: MultipartSnapshot, context: RestoreContext) -> Self:
        loaded = cls()
        loaded.data = snapshot.require_part("data", "application/octet-stream")
        return loaded


@agent(snapshot="every(2)")
class Database(Large):
    db: sqlite3.Connection

    def fill(self, size: int) -> None:
        self.db = sqlite3.connect(":memory:")
        with self.db:
            self.db.execute("create table pieces (data)")
            self.db.executemany("insert into pieces values (?)", zip(pieces(size)))


@agent(snapshot="every(2)")
class Typed(Large):
    texts: list[str] = []

    def fill(self, size: int) -> None:
        self.texts = [piece.hex() for piece in pieces(size // 2)]


@agent(snapshot="every(100)")
class Counter:
    value: int = 0

    def __init__(self, number: int) -> None: ...

    def increment(self) -> int:
        self.value += 1
        return self.value


@agent(snapshot="every(1)")
class Sleeper:
    values: list[int] = []

    def __init__(self, size: int) -> None:
        self.values = list(range(size))

    def size(self) -> int:
        return len(self.values)
