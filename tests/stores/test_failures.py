"""Real servers on a real PostgreSQL, and what is done to both."""

import asyncio
import contextlib
import itertools
import signal
import subprocess
import sys

import pytest

from perdure_conformance.postgres import Postgres
from perdure_conformance.waiting import wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import Client, Host
from perdure_host.errors import Stopped, Unreachable
from support.bank import ACCOUNTS, audit_accounts, generate_transfers

MESSAGING_GUEST = GUESTS / "teamwork"


@pytest.fixture
def command(perdure, database):
    perdure.env |= {f"PERDURE_{name.upper()}": value for name, value in database.items()}
    perdure.env |= {"PERDURE_LEASE_SECONDS": "1.5", "PERDURE_TOKEN": "test"}
    return perdure


@pytest.fixture
def serve(command, tmp_path):
    """Starts servers, and gives each process a `url`."""
    started = []

    def serve(count):
        arguments = [sys.executable, "-m", "perdure_host", "serve", "--port", "0"]
        with (tmp_path / "servers.log").open("ab") as log:
            for _ in range(count):
                started.append(subprocess.Popen(arguments, env=command.env, stdout=subprocess.PIPE, stderr=log))
        for process in started[-count:]:
            process.url = process.stdout.readline().split()[-1].decode()
        return started[-count:]

    yield serve
    for process in started:
        process.kill()
        process.communicate()
    print((tmp_path / "servers.log").read_text())


def list_leases(postgres, database):
    """How many shards each lease has, and how many writes it has made."""
    schema = database["database_schema"]
    rows = postgres.query(
        f"SELECT epoch, count(*), commits FROM {schema}.fences JOIN {schema}.shards USING (epoch) GROUP BY 1"
    )
    return {epoch: (shards, commits) for epoch, shards, commits in rows}


async def wait_for_leases(postgres, database, count):
    def are_all_shards_leased():
        found = list_leases(postgres, database)
        return len(found) == count and sum(shards for shards, _ in found.values()) == 256 and found

    return await wait_until_async(are_all_shards_leased)


@pytest.mark.rule("O15", "D8")
async def test_transfers_happen_once_through_a_kill_a_freeze_and_a_restart(command, serve, postgres, database):
    command("deploy", MESSAGING_GUEST)
    killed, frozen, steady = servers = serve(3)
    await wait_for_leases(postgres, database, 3)
    waiting, made, done = iter(generate_transfers(6, 20_000)), [], asyncio.Event()

    async def run_client(clients):
        """Retries on the next host whenever one does not respond."""
        while not done.is_set():
            transfer = next(waiting)
            for client in clients:
                with contextlib.suppress(Unreachable, Stopped):
                    await transfer.call(client)
                    break
            made.append(transfer)
            await asyncio.sleep(0.02)

    async def progress():
        enough = len(made) + 30
        await wait_until_async(lambda: len(made) >= enough)

    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(Client(server.url, "test")) for server in servers]
        async with asyncio.TaskGroup() as customers:
            for n in range(6):
                customers.create_task(run_client(itertools.islice(itertools.cycle(clients), n, None)))
            # One client never calls the host that will be frozen, and so never waits for it.
            customers.create_task(run_client(itertools.repeat(clients[2])))
            await progress()
            killed.kill()
            before = await wait_for_leases(postgres, database, 2)
            await progress()

            frozen.send_signal(signal.SIGSTOP)
            ended = before.keys() - await wait_for_leases(postgres, database, 1)
            await progress()
            frozen.send_signal(signal.SIGCONT)
            assert ended and ended.isdisjoint(await wait_for_leases(postgres, database, 2))
            await progress()

            await asyncio.to_thread(postgres.stop, signal.SIGQUIT)
            await asyncio.to_thread(postgres.start)
            await progress()
            done.set()
        await audit_accounts(clients[1], made)
        for name in ACCOUNTS:
            assert await clients[2].admin.verify(f'Account("{name}")') == []
    for server in frozen, steady:
        server.terminate()
        assert server.wait() == 0
    assert list_leases(postgres, database) == {}


@pytest.mark.rule("O15")
async def test_a_host_that_is_continued_neither_appends_nor_answers_from_memory(command, serve, database, server):
    command("deploy", MESSAGING_GUEST)
    (frozen,) = serve(1)
    async with Client(frozen.url, "test") as client:
        assert await client.agent("Account", "a").change("old", 1) == 1001
        assert await client.agent("Account", "a").peek() == 1001
        gate = server.hold("/slow")
        fetching = asyncio.ensure_future(client.agent("Callee", "a").fetch(f"{server.url}/slow"))
        await wait_until_async(lambda: server.seen("/slow"))
        frozen.send_signal(signal.SIGSTOP)
        # Its reply is ready for when it wakes, and differs from the one that its successor gets.
        gate.set()
        await wait_until_async(lambda: server.requests[0].answered)
        async with Host(**database, allow_net=["127.0.0.1"]) as successor:
            assert await successor.agent("Account", "a").change("new", 1) == 1002
            assert await successor.agent("Callee", "a").add(1) == [1]
            before = await successor.admin.oplog('Callee("a")')
            peeking = asyncio.ensure_future(client.agent("Account", "a").peek())
            await asyncio.sleep(0.1)
            frozen.send_signal(signal.SIGCONT)
            assert (await peeking, await fetching) == (1002, "/slow")
            assert await client.admin.oplog('Callee("a")') == before
    assert len(server.requests) == 2


async def test_a_host_frozen_inside_a_transaction_does_not_block_its_successor(database):
    from support.stores import open_leased_store

    with contextlib.closing(open_leased_store(**database, lease_seconds=0.5)) as frozen:
        frozen.link.fetch_rows("BEGIN")
        frozen.link.fetch_rows("SELECT pass_fence(?, 2)", [frozen.lease.epoch])
        async with Host(**database) as successor:
            await wait_until_async(lambda: len(successor.runtime.services.store.lease.shards) == 256)


def test_commands_work_with_and_without_a_server(command, serve):
    call = 'Account("a").change("t", 1)'
    assert command.json("run", MESSAGING_GUEST, call, 'Teller("t").transfer("u", "a", "b", 5)') == [1001, None]
    (running,) = serve(1)
    assert command.json("call", call) == [997]
    assert command.json("agent", "state", 'Account("b")')[0]["balance"] == 1005
    running.kill()
    assert command.json("call", call) == [998]


async def test_a_server_stops_on_sigterm_while_the_database_is_down(command, serve, postgres):
    command.env["PERDURE_DATABASE_SECONDS"] = "3600"
    (running,) = serve(1)
    postgres.stop()
    try:
        # By now its scan for due work has found the connection broken.
        await asyncio.sleep(1)
        running.terminate()
        await wait_until_async(lambda: running.poll() is not None)
    finally:
        postgres.start()
    assert running.returncode == 0


@pytest.mark.rule("D12")
async def test_the_barrier_waits_for_a_standby_and_survives_its_promotion(needs_postgres):
    with Postgres() as primary, Postgres(primary, slot="standby") as standby:
        both = f"postgresql://perdure@127.0.0.1:{primary.port},127.0.0.1:{standby.port}/postgres"
        async with Host(database=both, database_seconds=100) as host:
            await host.deploy(MESSAGING_GUEST)
            caller = host.agent("Caller", "a")
            assert [await caller.barrier(copies) for copies in (1, 2, 3)] == [1, 2, 2]

            standby.stop()
            assert await caller.each_way("b") == [1, 2, 3]
            assert await caller.barrier(1) == 1
            blocked = asyncio.ensure_future(caller.barrier(2))
            assert not (await asyncio.wait([blocked], timeout=1))[0]
            assert await host.agent("Account", "other").change("meanwhile", 1) == 1001
            await asyncio.to_thread(standby.start)
            assert await blocked == 2

            # What follows the last barrier never reaches the standby, though this host has it in memory.
            assert await caller.barrier(2) == 2
            standby.stop()
            assert await host.agent("Callee", "b").add(5) == [1, 2, 3, 4, 5]
            assert await host.deploy(MESSAGING_GUEST, env={"LOST": "1"}) == 2
            primary.stop(signal.SIGQUIT)
            standby.start()
            standby.promote_standby()

            assert await host.agent("Callee", "b").add(6) == [1, 2, 3, 4, 6]
            assert await host.agent("Account", "other").peek() == 1001
            assert await caller.barrier(2) == 1
            assert [revision["revision"] for revision in await host.admin.revisions()] == [1]


async def test_a_standby_without_a_slot_counts_while_it_is_connected(needs_postgres):
    from support.stores import open_leased_store

    with Postgres() as primary, Postgres(primary) as standby:
        await wait_until_async(lambda: primary.query("SELECT FROM pg_stat_replication WHERE state = 'streaming'"))
        with contextlib.closing(open_leased_store(database=primary.url)) as store:
            store.set_value("config", "name", "value")
            assert await store.wait_for_replicas(9) == 2
            standby.stop()
            await wait_until_async(lambda: not primary.query("SELECT FROM pg_stat_replication"))
            assert await store.wait_for_replicas(2) == 1
