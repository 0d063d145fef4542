"""Agents that move data through files, directly or with SQLite."""

import os
import random
import sqlite3
from pathlib import Path

from perdure import agent


@agent
class Disk:
    def __init__(self, name: str) -> None:
        pass

    def write(self, size: int, block_bytes: int) -> None:
        block = random.randbytes(block_bytes)
        with open("/data", "wb") as file:
            for _ in range(size // block_bytes):
                file.write(block)

    def read(self, block_bytes: int) -> int:
        with open("/data", "rb") as file:
            return sum(map(len, iter(lambda: file.read(block_bytes), b"")))

    def write_files(self, count: int, size: int) -> None:
        for number in range(count):
            Path(f"/tmp/{number}").write_bytes(bytes(size))

    def read_files(self, count: int) -> int:
        return sum(len(Path(f"/tmp/{number}").read_bytes()) for number in range(count))


@agent
class Table:
    row_count: int = 0

    def __init__(self, name: str) -> None:
        self.db = sqlite3.connect("/rows.db")
        self.db.execute("create table rows (id integer primary key, body)")

    def fill(self, row_count: int, row_bytes: int) -> None:
        self.row_count += row_count
        with self.db:
            self.db.executemany("insert into rows (body) values (?)", [(random.randbytes(row_bytes),)] * row_count)

    def scan(self) -> int:
        return int(self.db.execute("select total(length(body)) from rows").fetchone()[0])

    def read_rows(self, count: int) -> int:
        query = "select body from rows where id = ?"
        return sum(len(self.db.execute(query, (row,)).fetchone()[0]) for row in self._sample_rows(count))

    def change_rows(self, count: int) -> None:
        for row in self._sample_rows(count):
            with self.db:
                self.db.execute("update rows set body = zeroblob(length(body)) where id = ?", (row,))

    def _sample_rows(self, count: int) -> list[int]:
        return random.sample(range(1, self.row_count + 1), count)


@agent(snapshot="every(1)")
class Directory:
    def __init__(self, name: str) -> None:
        os.mkdir("/notes")

    def write(self, count: int, text: str) -> None:
        for number in range(count):
            Path(f"/notes/{number}").write_text(f"{number} {text}")

    def read(self) -> int:
        return sum(len(path.read_text()) for path in Path("/notes").iterdir())


@agent(snapshot="every(1)")
class Database:
    db: sqlite3.Connection

    def __init__(self, name: str) -> None:
        self.db = sqlite3.connect("/rows.db")
        self.db.execute("create table rows (id integer primary key, body)")

    def fill(self, rows: int, row_bytes: int) -> int:
        body = random.randbytes(row_bytes)
        with self.db:
            self.db.executemany("insert into rows (body) values (?)", [(body,)] * rows)
        return os.path.getsize("/rows.db")

    def change(self, row: int) -> None:
        with self.db:
            self.db.execute("update rows set body = randomblob(length(body)) where id = ?", (row,))
