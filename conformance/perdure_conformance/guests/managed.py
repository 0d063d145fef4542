"""Agents that operators revert, inspect and update. `managed_next.py` is the revision that follows."""

import filecmp
import os
import sqlite3
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from perdure import Promise, RemoteError, Transient, agent, http, query, remote, schedule, send, start

RECENT: Transient[list[int]] = [1, 2, 3]


@agent
class Recorder:
    labels: list[str] = []
    stack: Transient[list[int]] = [1, 2, 3]

    def __init__(self, name: str) -> None: ...

    def add(self, label: str) -> list[str]:
        self.labels.append(label)
        return self.labels

    def fail(self, message: str) -> None:
        raise ValueError(message)

    def abort(self, url: str = "") -> None:
        if url:
            http.post(url)
        os.abort()

    def send_to_self(self, url: str) -> None:
        send(self.add, "sent to self")
        self.abort(url)

    def schedule_call(self, name: str, seconds: float, method: str, argument: str) -> None:
        schedule(seconds, getattr(remote(Recorder)(name), method), argument)

    def join(self, name: str) -> str:
        try:
            return repr(start(remote(Recorder)(name).add, "joined").result())
        except RemoteError as error:
            return error.code

    def wait_for_promise(self) -> None:
        self.add("waiting")
        Promise[int]().result()

    def spin(self, url: str = "") -> None:
        self.add("before the wait")
        if url:
            http.post(url)
        self.add("spinning")
        print("spinning")
        while True:
            pass

    def count_to(self, count: int) -> int:
        print("counting")
        return sum(1 for _ in range(count))

    def read_variable(self) -> str | None:
        return os.environ.get("A")

    def read_file(self, path: str) -> str | None:
        return Path(path).read_text() if Path(path).exists() else None

    def show(self, text: str, raw: bytes = b"") -> None:
        print(text)
        os.write(1, raw)

    @query
    def get_labels(self) -> list[str]:
        return self.labels

    @query
    def pop(self, source: str) -> int:
        if source == "environment":
            os.environ["DEPTH"] = str(int(os.environ.get("DEPTH", "4")) - 1)
            return int(os.environ["DEPTH"])
        return (self.stack if source == "field" else RECENT).pop()


@agent
class Reader:
    file: Transient[TextIO | None] = None

    def __init__(self, name: str) -> None:
        Path("/lines").write_text("1\n2\n")
        self.file = open("/lines")  # noqa: SIM115

    @query
    def read_line(self) -> str:
        return self.file.readline()


@agent(snapshot="every(3)")
class Prober:
    """Keeps what it observes of the machine."""

    results: list[str] = []

    def __init__(self, name: str) -> None: ...

    def get_results(self) -> list[str]:
        return self.results

    def allocate(self, size: int) -> None:
        try:
            bytearray(size)
            self.results.append("allocated")
        except MemoryError:
            self.results.append("refused")

    def make_nan(self, infinity: float) -> str:
        return struct.pack(">d", infinity - infinity).hex()

    def compare_files(self) -> bool:
        Path("/a").write_text("balance=100")
        Path("/b").write_text("balance=999")
        self.results.append(str(os.stat("/b").st_mtime_ns))
        return filecmp.cmp("/a", "/b")

    def write_synchronously(self) -> str:
        descriptor = os.open("/synced", os.O_WRONLY | os.O_CREAT | os.O_SYNC | os.O_DSYNC)
        os.write(descriptor, b"stored")
        os.close(descriptor)
        return Path("/synced").read_text()

    def use_lock_directories(self) -> list[bool]:
        connection = sqlite3.connect("/data.db", autocommit=True)
        connection.execute("create table t (x)")
        with open("/empty", "w"):
            paths = [Path("/empty.lock"), Path("/data.db.lock")]
            for path in paths:
                path.mkdir()
            connection.execute("insert into t values (1)")
            checks = [path.is_dir() for path in paths]
            try:
                os.mkdir("/data.db.lock")
            except FileExistsError as error:
                checks.append(error.filename == "/data.db.lock")
            for path in paths:
                path.rmdir()
        connection.close()
        return checks + [not path.exists() for path in paths]

    def measure_sleep(self, seconds: float) -> list[float]:
        """Returns the process time before and after a sleep, and after a computation."""
        before = time.process_time()
        time.sleep(seconds)
        after = time.process_time()
        sum(range(300_000))
        return [before, after, time.process_time_ns() / 1e9]


@agent(snapshot="every(1)")
class Cached:
    """Makes its request only while its transient cache is empty, so a restored instance differs from a replayed one."""

    cache: Transient[list[int]] = []

    def __init__(self, name: str) -> None: ...

    def fetch(self, url: str, then_url: str = "") -> int:
        if not self.cache:
            self.cache.append(http.get(url).status)
        if then_url:
            http.post(then_url)
        return self.cache[0]


@dataclass
class Wallet:
    dollars: int = 0


@agent(snapshot="every(1)")
class Savings:
    dollars: int = 0

    def __init__(self, name: str) -> None: ...

    def deposit(self, amount: int) -> None:
        self.dollars += amount


@agent(snapshot="every(1)")
class NestedSavings:
    wallet: Wallet = Wallet()

    def __init__(self, name: str) -> None: ...

    def deposit(self, amount: int) -> None:
        self.wallet.dollars += amount


@agent
class Converted:
    dollars: int = 0

    def __init__(self, name: str) -> None: ...

    def deposit(self, amount: int) -> int:
        self.dollars += amount
        return self.dollars


@agent
class Extended:
    count: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self) -> int:
        self.count += 1
        return self.count
