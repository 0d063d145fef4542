"""Operations and features through each interface, at a usual size and at ten times that.

The size is the number of calls in an agent's history. It also scales the streamed items and the payloads.
"""

import asyncio
import contextlib
import functools
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Awaitable, Callable

import aiohttp
from measuring import APPS, COMMAND, median_seconds, report, start_server

from perdure import WebhookRequest
from perdure_host import Client, Host, InvocationError
from perdure_host.api.operations import Operations

APP = APPS / "features.py"
#: The agent with the long history, and the one whose features are timed.
AGENT, OTHER_AGENT = 'Account("a")', 'Account("b")'
TOKEN = "benchmark"
RUN_COUNT, INTERFACE_COUNT, CALLS_PER_FAILURE = 3, 3, 100
# The largest payload is within the default of `max_webhook_bytes`.
PAYLOAD_BYTES_PER_CALL = 12

type Workloads = dict[str, Callable[[], Awaitable[object]]]


def list_api_workloads(api: Host | Client[Operations], size: int, fork_ids: list[str]) -> Workloads:
    other, payload_bytes = api.agent("Account", "b"), size * PAYLOAD_BYTES_PER_CALL

    async def read_oplog() -> None:
        first = 1
        while page := await api.admin.oplog(AGENT, first):
            first = page[-1]["index"] + 1

    async def read_stream() -> None:
        assert [item async for item in other.generate_items.stream(size)] == list(range(size))

    async def cancel_call() -> None:
        await other.wait.cancel(await other.wait.send())
        await other.add()

    async def compact_fork() -> None:
        result = await api.admin.compact(fork_ids.pop())
        assert result["to"], result["reason"]

    return {
        "call": api.agent("Account", "a").add,
        **{name: functools.partial(getattr(api.admin, name), AGENT) for name in ("get", "state", "verify", "fork")},
        "oplog": read_oplog,
        "activity": lambda: other.call_activity(payload_bytes),
        "send, cancel and call": cancel_call,
        "webhook": lambda: other.receive_event(WebhookRequest(bytes(payload_bytes), {})),
        "stream": read_stream,
        "failures": lambda: api.admin.invocations(failed=True, since="24h"),
        "compact": compact_fork,
    }


def list_command_workloads(data: str, size: int, fork_ids: list[str]) -> Workloads:
    async def run_command(*arguments: str) -> None:
        line = [*COMMAND, *arguments, "--data", data]
        await asyncio.to_thread(subprocess.run, line, check=True, stdout=subprocess.DEVNULL)

    async def cancel_call() -> None:
        key = uuid.uuid4().hex
        await run_command("call", f"{OTHER_AGENT}.wait()", "--send", "--idempotency-key", key)
        await run_command("agent", "cancel", OTHER_AGENT, key, "--running")
        await run_command("call", f"{OTHER_AGENT}.add()")

    names = "get", "state", "verify", "fork", "oplog"
    return {
        "call": lambda: run_command("call", f"{AGENT}.add()"),
        **{name: functools.partial(run_command, "agent", name, AGENT) for name in names},
        "activity": lambda: run_command("call", f"{OTHER_AGENT}.call_activity({size * PAYLOAD_BYTES_PER_CALL})"),
        "send, cancel and call": cancel_call,
        "stream": lambda: run_command("call", f"{OTHER_AGENT}.generate_items({size})"),
        "failures": lambda: run_command("invocation", "list", "--failed", "--since", "24h"),
        "compact": lambda: run_command("agent", "compact", fork_ids.pop()),
    }


async def post_webhook(session: aiohttp.ClientSession, size: int) -> None:
    body = bytes(size * PAYLOAD_BYTES_PER_CALL)
    async with session.post("/webhook/Account/b/receive_event", data=body) as response:
        assert await response.json() == len(body)


async def report_workloads(title: str, workloads: Workloads) -> None:
    for name, workload in workloads.items():
        report(f"{title}: {name}", await median_seconds(workload, RUN_COUNT) * 1e3, "ms")


async def create_history(host: Host, size: int) -> list[str]:
    """Returns the ids of forks that have the same history, since each can be compacted only once."""
    account = host.agent("Account", "a")
    for _ in range(size // CALLS_PER_FAILURE):
        await asyncio.gather(*(account.add() for _ in range(CALLS_PER_FAILURE - 1)))
        with contextlib.suppress(InvocationError):
            await account.fail()
    return [(await host.admin.fork(AGENT))["id"] for _ in range(RUN_COUNT * INTERFACE_COUNT)]


async def main(size: int) -> None:
    with tempfile.TemporaryDirectory(prefix="perdure-benchmark-") as data:
        async with Host(data) as host:
            await host.deploy(APP)
            fork_ids = await create_history(host, size)
            await report_workloads(f"size {size:,}, Python API", list_api_workloads(host, size, fork_ids))
        await report_workloads(f"size {size:,}, command line", list_command_workloads(data, size, fork_ids))
        with start_server("--data", data, PERDURE_TOKEN=TOKEN) as (_, url):
            async with Client(url, TOKEN) as client, aiohttp.ClientSession(url) as session:
                workloads = list_api_workloads(client, size, fork_ids)
                workloads["webhook"] = lambda: post_webhook(session, size)
                await report_workloads(f"size {size:,}, HTTP", workloads)


if __name__ == "__main__":
    for history_size in (200, 2000) if "--quick" in sys.argv else (2000, 20_000):
        asyncio.run(main(history_size))
