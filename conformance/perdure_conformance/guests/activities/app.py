"""An agent with activities. Each reports its attempts to the case's server, whose reply tells it what to do."""

import asyncio
import ctypes
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from native_probe import PROCESS_ID, DriverError, report_attempt

from perdure import (
    ActivityError,
    Effect,
    Future,
    Private,
    Promise,
    activity,
    agent,
    agent_id,
    config,
    durable,
    query,
    race,
    retry,
    secret,
    start,
)

C_LIBRARY = ctypes.PyDLL(None)


@dataclass
class Invoice:
    amount: Decimal
    due: date


class Declined(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Expired(Declined):
    pass


def obey_server(url: str) -> str:
    command = report_attempt(url)
    print(f"obeying {command[:20]}")
    match command:
        case "decline":
            raise Expired("card expired")
        case "disconnect":
            raise ConnectionError("cannot reach postgresql://app:hunter2@db/billing")
        case "time out":
            raise DriverError("no reply")
        case "fail":
            raise KeyError("missing")
        case "segfault":
            ctypes.string_at(0)
        case "hang":
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            report_attempt(f"{url}/child", child.pid)
            C_LIBRARY.sleep(600)  # It holds the GIL.
    return command


@activity(errors=(Declined, TimeoutError))
def run_once(url: str) -> str:
    return obey_server(url)


@activity(retry=retry.immediate().max_retries(2), retry_on=(ConnectionError, TimeoutError), timeout="2s")
def run_with_retries(url: str) -> str:
    return obey_server(url)


@activity(retry=retry.periodic("1h").max_retries(2), errors=(Declined,))
def run_hourly(url: str) -> str:
    return obey_server(url)


@activity(effect=Effect.READ_REMOTE)
async def run_async(url: str) -> str:
    return await asyncio.to_thread(obey_server, url)


@activity
def add_fee(invoice: Invoice, fee: Decimal = Decimal(1), *, token: Private[str] = "") -> Invoice:
    return Invoice(invoice.amount + fee + len(token), invoice.due)


@activity
def describe_context() -> dict[str, str | None]:
    variable = os.environ.get("PERDURE_SECRET_KEY") or os.environ.get("ACTIVITY_VARIABLE")
    return {"agent": agent_id(), "region": config("region"), "variable": variable, "platform": sys.platform}


@activity
def repeat_text(text: str, count: int) -> str:
    os.write(1, b"written by native code\n")
    return text * count


@activity
def read_secret() -> str:
    return secret("key")


@durable(Effect.WRITE_REMOTE)
def start_in_operation(url: str) -> str:
    start(run_once, f"{url}/unawaited")
    return run_once(f"{url}/awaited")


def describe_error(error: Exception) -> dict[str, str]:
    return {"class": type(error).__name__, "text": str(error), **vars(error)}


@agent(snapshot="every(1)")
class Biller:
    pending: Future[str] | None = None
    replies: list[str] = []

    def __init__(self, name: str) -> None:
        pass

    def run(self, name: str, *, url: str, count: int = 1) -> list[str] | dict[str, str]:
        function = {"once": run_once, "retries": run_with_retries, "hourly": run_hourly}[name]
        try:
            for _ in range(count):
                self.replies.append(function(url))
        except (Declined, TimeoutError, ActivityError) as error:
            return describe_error(error)
        return self.replies

    def bill(self, invoice: Invoice) -> list[Invoice]:
        return [add_fee(invoice), add_fee(invoice, fee=Decimal("0.10"), token="hunter2")]

    def describe(self) -> dict[str, str | None]:
        return describe_context()

    def repeat(self, text: str, count: int, input_count: int = 1) -> int | dict[str, str]:
        try:
            return len(repeat_text(text * input_count, count))
        except ActivityError as error:
            return describe_error(error)

    def misuse(self, kind: str) -> object:
        match kind:
            case "missing argument":
                return repeat_text("a")
            case "wrong type":
                return repeat_text("a", "b")
            case "secret argument":
                return repeat_text(secret("key"), 1)
            case "secret inside":
                return read_secret()
            case _:
                return globals()[kind] + 1

    async def gather(self, urls: list[str]) -> list[str]:
        return list(await asyncio.gather(*map(run_async, urls)))

    async def abandon(self, url: str, gate_url: str) -> bool:
        task = asyncio.create_task(run_async(url))
        await run_async(gate_url)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    def race_and_cancel(self, slow_url: str, fast_url: str) -> list[object]:
        slow, fast = start(run_once, slow_url), start(run_async, fast_url)
        winner = race([slow, Promise[str](), fast])
        try:
            slow.result(timeout=0.01)
        except TimeoutError:
            cancellations = [slow.cancel(), fast.cancel()]
        try:
            slow.result()
        except ActivityError as error:
            return [winner is fast, winner.result(), cancellations, error.code]

    def begin(self, url: str) -> None:
        self.pending = start(run_once, url)

    async def collect(self) -> list[str]:
        return [await self.pending, self.pending.result()]

    def leak_future(self) -> Future[str] | None:
        return self.pending

    def operate(self, url: str) -> str:
        reply = start_in_operation(url)
        time.sleep(0.01)
        return reply

    @query
    def run_in_query(self, url: str) -> str:
        return run_once(url)

    @query
    def peek(self) -> str:
        return self.pending.result()


@agent(snapshot="every(1)")
class HookedBiller:
    def __init__(self, name: str) -> None:
        self.text = repeat_text("ab", 2)

    def get_text(self) -> str:
        return self.text

    def save_snapshot(self) -> bytes:
        return repeat_text("a", 1).encode()

    @classmethod
    def load_snapshot(cls, data: bytes, context: object) -> object:
        return cls.__new__(cls)


@activity
def get_process_id() -> int:
    return PROCESS_ID
