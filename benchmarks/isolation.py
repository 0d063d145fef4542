"""How much one agent delays the others: a bystander and /healthz are each called 100 times a second in every scenario.

Requests are sent on schedule whether or not earlier ones have been answered, so a stall counts for its whole length.
"""

import asyncio
import contextlib
import multiprocessing
import os
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import click
import psutil
import uvloop
from aiohttp import web
from measuring import APPS, COMMAND, measure_seconds

from perdure_conformance.postgres import Postgres
from perdure_host import Client, InvocationError
from perdure_host.api.operations import Operations

PROBES_PER_SECOND = 100
MIN_SECONDS = 2
ROUND_TRIP_SECONDS = 0.002
TOKEN = "a-token-for-this-benchmark"
MIB = 1 << 20
#: The server's settings in the scenarios that do not use the defaults.
SCENARIO_ENVIRONMENTS = {
    "distant-postgres": {"PERDURE_MAX_RESIDENT": "100"},
    "large-instances": {"PERDURE_MAX_RESIDENT_BYTES": str(512 * MIB)},
    "endless-allocation": {"PERDURE_MAX_RESIDENT_BYTES": str(512 * MIB)},
}


class Setup(NamedTuple):
    client: Client[Operations]
    directory: Path
    peer_url: str
    #: 1, or less for a quick run.
    scale: float

    def scale_count(self, count: int) -> int:
        return max(1, int(count * self.scale))

    def get_hog(self, name: object = "hog") -> Any:
        return self.client.agent("Hog", str(name))


#: A scenario prepares itself, yields, and then does what is measured.
type Scenario = Callable[[Setup], AsyncIterator[None]]
SCENARIOS: dict[str, Scenario] = {}


def register_scenario(scenario: Scenario) -> Scenario:
    SCENARIOS[scenario.__name__.removeprefix("run_").replace("_", "-")] = scenario
    return scenario


async def run_concurrently(calls: Iterable[Awaitable[object]], client_count: int = 32) -> None:
    pending = iter(calls)

    async def run_client() -> None:
        for call in pending:
            await call

    await asyncio.gather(*(run_client() for _ in range(client_count)))


async def write_large_history(setup: Setup) -> None:
    for _ in range(setup.scale_count(200)):
        await setup.get_hog().echo(os.urandom(500_000).hex())


async def set_timers_together(
    set_timers: Callable[[str, int, float], Awaitable[object]], count: int, margin: float
) -> None:
    """Calls `set_timers` with a name, `count` and a timestamp, and returns a second before that time.

    A sample whose timers never fire shows how long it takes to set them all. `margin` multiplies that time.
    """
    sample_count, never = max(1, count // 20), time.time() + 86_400
    await set_timers("warm-up ", 1, never)
    sample_seconds = await measure_seconds(set_timers("sample ", sample_count, never))
    due_time = time.time() + 2 + margin * sample_seconds * count / sample_count
    await set_timers("", count, due_time)
    if time.time() > due_time:
        raise click.ClickException("the timers fell due before all were set; run it again on a quiet machine")
    await asyncio.sleep(due_time - time.time() - 1)


@register_scenario
async def run_idle(setup: Setup) -> AsyncIterator[None]:
    yield


@register_scenario
async def run_long_replay(setup: Setup) -> AsyncIterator[None]:
    """Recovery, a query, an earlier state and a revert, after 100,000 calls with no snapshot."""
    hog, admin, count = setup.get_hog(), setup.client.admin, setup.scale_count(100_000)
    await run_concurrently(hog.add() for _ in range(count))
    await admin.crash('Hog("hog")')
    yield
    await hog.add()
    await hog.read()
    await admin.state('Hog("hog")', 3 * count)
    await admin.revert('Hog("hog")')


@register_scenario
async def run_fork(setup: Setup) -> AsyncIterator[None]:
    """A fork of 200 MB of history."""
    await write_large_history(setup)
    yield
    await setup.client.admin.fork('Hog("hog")')


@register_scenario
async def run_deletion(setup: Setup) -> AsyncIterator[None]:
    """The deletion of an agent with 200 MB of history."""
    await write_large_history(setup)
    yield
    await setup.client.admin.delete('Hog("hog")')


@register_scenario
async def run_fork_on_postgres(setup: Setup) -> AsyncIterator[None]:
    """A fork of 200 MB of history, and its deletion."""
    await write_large_history(setup)
    yield
    await setup.client.admin.delete((await setup.client.admin.fork('Hog("hog")'))["id"])


@register_scenario
async def run_large_replay(setup: Setup) -> AsyncIterator[None]:
    """The replay of a response of 90 MiB."""
    await setup.get_hog().download(f"{setup.peer_url}/bytes/{setup.scale_count(90)}")
    await setup.client.admin.crash('Hog("hog")')
    yield
    await setup.get_hog().add()


@register_scenario
async def run_large_response(setup: Setup) -> AsyncIterator[None]:
    yield
    await setup.get_hog().download(f"{setup.peer_url}/bytes/{setup.scale_count(90)}")


@register_scenario
async def run_stalled_disk(setup: Setup) -> AsyncIterator[None]:
    """No commit ends for 2 s, because another connection has the write lock. The bystander is queried."""
    yield
    with contextlib.closing(sqlite3.connect(setup.directory / "perdure.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        call = asyncio.ensure_future(setup.get_hog().add())
        await asyncio.sleep(2)
    await call


@register_scenario
async def run_stalled_postgres(setup: Setup) -> AsyncIterator[None]:
    """The database's processes are stopped for 2 s. Only /healthz can be answered."""
    processes = [process for process in psutil.Process().children(recursive=True) if process.name() == "postgres"]
    yield
    try:
        for process in processes:
            process.suspend()
        await asyncio.sleep(2)
    finally:
        for process in processes:
            process.resume()


@register_scenario
async def run_distant_postgres(setup: Setup) -> AsyncIterator[None]:
    """A round trip to the database takes 2 ms. 16 calls at a time, with keys, go to 600 agents, of which 100 fit."""
    numbers = range(setup.scale_count(600))
    await run_concurrently(setup.get_hog(number).add() for number in numbers)
    yield
    await run_concurrently((setup.get_hog(number).add.with_key(str(number))() for number in numbers), client_count=16)


@register_scenario
async def run_large_argument(setup: Setup) -> AsyncIterator[None]:
    """A call with 10 MB of text, and its replay."""
    text = os.urandom(setup.scale_count(5_000_000)).hex()
    yield
    await setup.get_hog().echo(text)
    await setup.client.admin.crash('Hog("hog")')
    await setup.get_hog().add()


@register_scenario
async def run_many_activities(setup: Setup) -> AsyncIterator[None]:
    """10,000 activities that one call starts together."""
    yield
    await setup.get_hog().run_activities(setup.scale_count(10_000))


@register_scenario
async def run_large_stream(setup: Setup) -> AsyncIterator[None]:
    """A response of 90 MiB that is read as a stream, and its replay."""
    yield
    await setup.get_hog().stream_download(f"{setup.peer_url}/bytes/{setup.scale_count(90)}")
    await setup.client.admin.crash('Hog("hog")')
    await setup.get_hog().add()


@register_scenario
async def run_large_model(setup: Setup) -> AsyncIterator[None]:
    """A pydantic model with 50,000 nested ones is validated, kept in the state, saved in a snapshot and returned."""
    lines = [{"sku": f"item {number}", "count": number} for number in range(setup.scale_count(50_000))]
    yield
    await setup.client.agent("Basket", "a").replace({"lines": lines})


@register_scenario
async def run_unread_stderr(setup: Setup) -> AsyncIterator[None]:
    """An agent prints 10 MB. In every scenario, the server's stderr is a pipe that nobody reads."""
    yield
    await setup.get_hog().write_lines(setup.scale_count(100_000))


@register_scenario
async def run_timers_of_many_agents(setup: Setup) -> AsyncIterator[None]:
    """3,000 agents, most of them not in memory, have a timer at the same time."""

    async def set_timers(prefix: str, count: int, due_time: float) -> None:
        await run_concurrently(setup.get_hog(f"{prefix}{number}").set_timers(1, due_time) for number in range(count))

    await set_timers_together(set_timers, count := setup.scale_count(3000), margin=3)
    yield
    await asyncio.sleep(1)
    # Agents that are in memory run first, so a sample of all of them shows the end.
    for number in range(0, count, max(1, count // 100)):
        while (info := await setup.client.admin.get(f'Hog("{number}")'))["timers"] or info["pending"]:
            await asyncio.sleep(0.5)


@register_scenario
async def run_timers_of_one_agent(setup: Setup) -> AsyncIterator[None]:
    """100,000 timers fall due together."""

    async def set_timers(prefix: str, count: int, due_time: float) -> None:
        await setup.get_hog(f"{prefix}hog").set_timers(count, due_time)

    await set_timers_together(set_timers, setup.scale_count(100_000) - 1, margin=1.7)
    yield
    while (info := await setup.client.admin.get('Hog("hog")'))["timers"] or info["pending"]:
        await asyncio.sleep(0.5)


@register_scenario
async def run_slow_peers(setup: Setup) -> AsyncIterator[None]:
    """Two agents hold 1,000 requests each, and a third then reaches the same peer."""
    yield
    for name in "first", "second":
        await setup.get_hog(name).fetch_all.send(f"{setup.peer_url}/slow", setup.scale_count(1000))
    await asyncio.sleep(2)
    await setup.get_hog().download(f"{setup.peer_url}/bytes/0")


@register_scenario
async def run_parallel_requests(setup: Setup) -> AsyncIterator[None]:
    yield
    await setup.get_hog().fetch_all(f"{setup.peer_url}/bytes/0", setup.scale_count(10_000))


@register_scenario
async def run_many_children(setup: Setup) -> AsyncIterator[None]:
    yield
    await setup.get_hog().call_children(setup.scale_count(10_000))


@register_scenario
async def run_many_subscribers(setup: Setup) -> AsyncIterator[None]:
    """20 subscribers read the 100,000 items of one call."""

    async def count_items() -> int:
        return sum([1 async for _ in setup.get_hog().generate.with_key("k").stream(setup.scale_count(100_000))])

    yield
    await asyncio.gather(*(count_items() for _ in range(20)))


@register_scenario
async def run_large_instances(setup: Setup) -> AsyncIterator[None]:
    """92 agents allocate 20 MiB and 20 allocate 100 MiB, with a budget of 512 MiB."""
    yield
    for number, size in enumerate([20] * setup.scale_count(92) + [100] * setup.scale_count(20)):
        await setup.get_hog(number).allocate(size * MIB)


@register_scenario
async def run_endless_allocation(setup: Setup) -> AsyncIterator[None]:
    yield
    with contextlib.suppress(InvocationError):
        await setup.get_hog().accumulate(1024 * MIB)


@register_scenario
async def run_polling_loops(setup: Setup) -> AsyncIterator[None]:
    """500 agents send a request every 15 s."""
    count = setup.scale_count(500)
    await run_concurrently(setup.get_hog(number).poll.send(f"{setup.peer_url}/bytes/0", 4) for number in range(count))
    yield
    await asyncio.sleep(35 * setup.scale)


@register_scenario
async def run_many_queries(setup: Setup) -> AsyncIterator[None]:
    """Queries in turn over 70 agents with 10,000 messages each."""
    chats = [setup.client.agent("Chat", str(number)) for number in range(setup.scale_count(70))]
    for chat in chats:
        await chat.append(10_000)
    yield
    for chat in chats * 20:
        await chat.count_messages()


@register_scenario
async def run_cyclic_scan(setup: Setup) -> AsyncIterator[None]:
    """Calls in turn over 1,100 agents, of which 1,000 fit."""
    yield
    for number in [*range(setup.scale_count(1100))] * 5:
        await setup.get_hog(number).add()


async def serve_peer(connection: Connection) -> None:
    """/bytes/COUNT has that many MiB. /slow never answers."""

    async def answer_request(request: web.BaseRequest) -> web.Response:
        if request.path == "/slow":
            await asyncio.Event().wait()
        return web.Response(body=os.urandom(int(request.path.rpartition("/")[2]) << 20))

    server = await asyncio.get_running_loop().create_server(web.Server(answer_request), "127.0.0.1", 0, backlog=2048)
    connection.send(server.sockets[0].getsockname()[1])
    await asyncio.to_thread(connection.recv)


async def serve_delaying_proxy(connection: Connection, port: int) -> None:
    """Forwards connections to `port`, and delays what their clients send by `ROUND_TRIP_SECONDS`."""

    async def forward_data(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay_seconds: float) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(MIB):
                await asyncio.sleep(delay_seconds)
                writer.write(data)

    async def forward_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(forward_data(reader, far_writer, ROUND_TRIP_SECONDS), forward_data(far_reader, writer, 0))

    server = await asyncio.start_server(forward_connection, "127.0.0.1", 0)
    connection.send(server.sockets[0].getsockname()[1])
    await asyncio.to_thread(connection.recv)


async def probe_server(connection: Connection, url: str, method: str) -> None:
    """Sends back the latencies of the bystander and of /healthz, between two messages."""
    connection.recv()
    latencies: tuple[list[float], list[float]] = [], []
    connector, headers = aiohttp.TCPConnector(limit=0), {"Authorization": f"Bearer {TOKEN}"}
    async with aiohttp.ClientSession(url, connector=connector, headers=headers) as session:

        async def send_probe(verb: str, path: str, samples: list[float]) -> None:
            start_time = time.perf_counter()
            async with session.request(verb, path) as response:
                await response.read()
                if verb == "POST":
                    response.raise_for_status()
            samples.append(time.perf_counter() - start_time)

        await send_probe("POST", f"/call/Bystander/a/{method}", [])
        connection.send(None)
        async with asyncio.TaskGroup() as group:
            next_time = time.monotonic()
            while not connection.poll():
                group.create_task(send_probe("POST", f"/call/Bystander/a/{method}", latencies[0]))
                group.create_task(send_probe("GET", "/healthz", latencies[1]))
                next_time += 1 / PROBES_PER_SECOND
                await asyncio.sleep(next_time - time.monotonic())
    connection.send(latencies)


def run_process(function: Callable[..., Any], *arguments: object) -> None:
    uvloop.run(function(*arguments))


def start_process(stack: contextlib.AsyncExitStack, function: Callable[..., Any], *arguments: object) -> Connection:
    """Runs `function` in a process of its own, so that the scenario's client does not delay it."""
    near, far = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=run_process, args=(function, far, *arguments))
    process.start()
    stack.callback(near.close)
    stack.callback(process.kill)
    return near


def start_database(stack: contextlib.AsyncExitStack, scenario_name: str) -> str:
    """Returns the URL of a new PostgreSQL server."""
    url: str = stack.enter_context(Postgres()).url
    if scenario_name != "distant-postgres":
        return url
    port = urlsplit(url).port
    return url.replace(f":{port}/", f":{start_process(stack, serve_delaying_proxy, port).recv()}/")


async def measure_scenario(name: str, scale: float) -> None:
    async with contextlib.AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-benchmark-")))
        store = ["--database", start_database(stack, name)] if "postgres" in name else ["--data", directory]
        command = [
            *COMMAND,
            "serve",
            APPS / ("baskets.py" if name == "large-model" else "hogs.py"),
            "--port",
            "0",
            "--allow-net",
            "127.0.0.1",
            *store,
        ]
        server = stack.enter_context(
            subprocess.Popen(
                list(map(str, command)),
                env=os.environ | {"PERDURE_TOKEN": TOKEN} | SCENARIO_ENVIRONMENTS.get(name, {}),
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        )
        stack.callback(server.kill)
        assert server.stdout
        url = server.stdout.readline().split()[-1]
        peer = start_process(stack, serve_peer)
        peer_url = f"http://127.0.0.1:{peer.recv()}"
        steps = SCENARIOS[name](Setup(await stack.enter_async_context(Client(url, TOKEN)), directory, peer_url, scale))
        prober = start_process(stack, probe_server, url, "read" if name == "stalled-disk" else "add")
        await anext(steps)
        prober.send(None)
        prober.recv()
        start_time = time.perf_counter()
        await anext(steps, None)
        seconds = time.perf_counter() - start_time
        await asyncio.sleep(MIN_SECONDS - seconds)
        prober.send(None)
        cells = [f"{name:<24}{seconds:>8.1f}"]
        for samples in map(sorted, prober.recv()):
            cells += (f"{1000 * sample:>12,.1f}" for sample in (samples[len(samples) * 99 // 100], samples[-1]))
        print(*cells, sep="", flush=True)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--quick", is_flag=True, help="A hundredth of the sizes, to see that everything works.")
def main(names: tuple[str, ...], quick: bool) -> None:
    print(f"{'':<24}{'':>8}{'bystander, ms':>24}{'/healthz, ms':>24}")
    print(f"{'scenario':<24}{'s':>8}", *(f"{title:>12}" for title in ("p99", "max") * 2), sep="")
    for name in names or SCENARIOS:
        uvloop.run(measure_scenario(name, 0.01 if quick else 1))


if __name__ == "__main__":
    main()
