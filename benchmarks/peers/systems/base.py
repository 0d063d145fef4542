"""The interface that the workloads require of a system."""

import asyncio
import json
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from processes import Processes

APPS = Path(__file__).resolve().parent.parent / "apps"


def assert_equal(actual: object, expected: object, what: str) -> None:
    if actual != expected:
        raise AssertionError(f"{what}: got {actual!r}, expected {expected!r}")


class System(ABC):
    """The process that runs the user's code is named "worker"."""

    def __init__(self, installed: Path, processes: Processes, database: str | None) -> None:
        self.installed = installed
        self.processes = processes
        #: An empty PostgreSQL database, for a system that is to use one.
        self.database = database

    def prepare_app(self) -> None:  # noqa: B027
        """Does, untimed, what a user does once for an app."""

    async def start(self) -> None:
        """Starts everything, the worker included, with no data."""
        await self.start_worker()

    async def first_answer(self) -> int:
        return await self.increment("first")

    @abstractmethod
    async def start_worker(self) -> None:
        """Returns once the worker can take work."""

    @abstractmethod
    async def increment(self, key: str) -> int:
        """Durably adds one to a counter, and returns its new value."""

    @abstractmethod
    async def steps(self, count: int) -> None:
        """Runs one invocation of `count` steps."""

    async def run_activities(self, count: int) -> None:
        """Runs one invocation of `count` steps on native CPython, where a peer runs all of its steps."""
        await self.steps(count)

    async def receive_items(self, count: int) -> list[int] | None:
        """Subscribes to an invocation that streams `range(count)`. Returns None if the system has no streams."""
        return None

    @abstractmethod
    async def payload(self, index: int) -> int:
        """Runs one invocation with one step that records `probe.blob(index)`, and returns its size."""

    @abstractmethod
    async def start_parked_invocation(self, count: int) -> None:
        """Begins an invocation that makes `count` steps and then waits for `release`."""

    @abstractmethod
    async def release(self) -> float:
        """Wakes the parked invocation, and returns the sum of its steps."""

    async def wait_for_parked_sum(self) -> float:
        """Waits until the parked invocation has made its steps."""
        return (await self.mark("stepped"))["total"]

    async def replay_seconds(self) -> float:
        """How long the parked invocation's steps took to replay. Checks that none of them ran again."""
        entered, stepped = await self.mark("entered"), await self.mark("stepped")
        assert_equal(stepped["draws"], 0, "steps that ran again")
        return stepped["at"] - entered["at"]

    async def load(self, keys: Sequence[str], calls: int, seconds: float) -> list[list[float]]:
        """The latencies of one closed-loop client for each key, after a first call that learns the count."""
        deadline = time.perf_counter() + seconds

        async def client(key: str) -> list[float]:
            samples: list[float] = []
            value = await self.increment(key)
            while len(samples) < calls and (start := time.perf_counter()) < deadline:
                value += 1
                assert_equal(await self.increment(key), value, key)
                samples.append(time.perf_counter() - start)
            return samples

        return await asyncio.gather(*map(client, keys))

    async def increment_counters(self, keys: Sequence[str], client_count: int, timeout_seconds: float) -> list[int]:
        """Increments each key once, in order, until the timeout. Returns the new values, in any order."""
        deadline, pending_keys, values = time.perf_counter() + timeout_seconds, iter(keys), []

        async def run_client() -> None:
            while time.perf_counter() < deadline and (key := next(pending_keys, None)):
                values.append(await self.increment(key))

        await asyncio.gather(*(run_client() for _ in range(client_count)))
        return values

    async def count_loaded_agents(self) -> int | None:
        """Returns how many agents are in memory, or None if the system does not report it."""
        return None

    def spawn_python_worker(self, *arguments: object, **options: int) -> None:
        self.processes.spawn_process("worker", sys.executable, *arguments, env={"PYTHONPATH": str(APPS)}, **options)

    async def mark(self, name: str) -> dict[str, float]:
        """Waits for the present worker to call `probe.mark(name)`."""

        async def read() -> dict[str, float]:
            return dict(json.loads(re.findall(rf"MARK {name} (.*)\n", self.processes.log("worker").read_text())[0]))

        return await self.processes.retry(read, IndexError)
