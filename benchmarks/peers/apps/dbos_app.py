"""The DBOS worker. DBOS is a library, so the load loop runs here, in process.

Usage: dbos_app.py DATABASE_URL. Takes one JSON command per line on stdin and answers on stdout.
"""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import probe
from dbos import DBOS, DurableObject, SetWorkflowID

draw = DBOS.step()(probe.draw)


@DBOS.step()
def blob(index: int) -> str:
    return probe.blob(index)


def draw_many(count: int) -> float:
    return sum(draw() for _ in range(count))


@DBOS.durable_object("counter")
class Counter(DurableObject):
    @DBOS.workflow()
    def add(self, amount: int) -> int:
        value = int(self.state.get("value", 0)) + amount
        self.state.set("value", value)
        return value


@DBOS.workflow()
def steps(count: int) -> float:
    return draw_many(count)


@DBOS.workflow()
def produce_items(count: int) -> None:
    for index in range(count):
        DBOS.write_stream("items", index)
    DBOS.close_stream("items")


def receive_items(count: int) -> list[int]:
    handle = DBOS.start_workflow(produce_items, count)
    return list(DBOS.read_stream(handle.workflow_id, "items", polling_interval_sec=0.01))


@DBOS.workflow()
def payload(index: int) -> int:
    return len(blob(index))


@DBOS.workflow()
def parked(count: int) -> float:
    probe.mark("entered")
    total = draw_many(count)
    probe.mark("stepped", total)
    DBOS.recv(timeout_seconds=600)
    return total


def increment(key: str) -> int:
    return Counter.ref(key).add(1)


def load(keys: list[str], calls: int, seconds: float) -> list[list[float]]:
    """The threaded twin of `System.load`."""
    deadline = time.perf_counter() + seconds

    def client(key: str) -> list[float]:
        samples: list[float] = []
        value = increment(key)
        while len(samples) < calls and (start := time.perf_counter()) < deadline:
            value += 1
            if increment(key) != value:
                raise AssertionError(f"{key} lost count")
            samples.append(time.perf_counter() - start)
        return samples

    with ThreadPoolExecutor(len(keys)) as pool:
        return list(pool.map(client, keys))


def increment_counters(keys: list[str], client_count: int, timeout_seconds: float) -> list[int]:
    """`System.increment_counters`, with a thread for each client."""
    deadline, pending_keys, values = time.perf_counter() + timeout_seconds, iter(keys), []

    def run_client(_: int) -> None:
        while time.perf_counter() < deadline and (key := next(pending_keys, None)):
            values.append(increment(key))

    with ThreadPoolExecutor(client_count) as pool:
        list(pool.map(run_client, range(client_count)))
    return values


def park(count: int) -> None:
    with SetWorkflowID("parked"):
        DBOS.start_workflow(parked, count)


def release() -> Any:
    DBOS.send("parked", True)
    return DBOS.retrieve_workflow("parked").get_result(polling_interval_sec=0.05)


COMMANDS: list[Callable[..., Any]] = [increment, load, increment_counters, steps, receive_items, payload, park, release]

if __name__ == "__main__":
    # No conductor key and no OTLP: DBOS then opens no port and talks only to its database.
    DBOS(
        config={
            "name": "bench",
            "system_database_url": sys.argv[1],
            "enable_otlp": False,
            "log_level": "WARNING",
            "notification_listener_polling_interval_sec": 0.05,
        }
    )
    DBOS.launch()
    probe.mark("ready")
    commands = {command.__name__: command for command in COMMANDS}
    for line in sys.stdin:
        name, *args = json.loads(line)
        print(json.dumps(commands[name](*args)), flush=True)
    DBOS.destroy()
