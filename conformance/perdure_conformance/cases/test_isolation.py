"""No agent, slow store or unread log holds up the rest of the host. Nothing here is timed: a stall hangs the case."""

import asyncio
import contextlib
import datetime
import gc
import itertools
import json
import sqlite3
import threading
import urllib.request

import pytest

from perdure_conformance.server_process import SERVED, ServerProcess
from perdure_conformance.stream_server import StreamServer
from perdure_conformance.waiting import TIMEOUT_SECONDS, wait_until, wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host.agents.agent import Agent
from perdure_host.errors import NotFound
from perdure_host.hostcalls.agent_session import AgentSession
from perdure_host.testing.clock import ControllableClock

pytestmark = pytest.mark.rule("G2")


async def test_work_that_needs_no_commit_goes_on_while_one_is_stalled(world, data_directory):
    await world.deploy("teamwork")
    producer, other = world.agent("Producer"), world.agent("Producer", f"{world.name}-other")
    await producer.count(0)
    await producer.list_events()
    await world.wait_until_idle()
    with contextlib.closing(sqlite3.connect(data_directory / "perdure.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        calls = [asyncio.ensure_future(other.count(1))]
        await wait_until_async(lambda: world.host.runtime.committer.is_writing)
        calls += [asyncio.ensure_future(other.count.with_key("k")(2)) for _ in range(2)]
        assert await producer.list_events() == ["closed"]
        assert world.id("Producer") in [agent["id"] for agent in await world.admin.agents()]
        assert not any(call.done() for call in calls)
    assert await asyncio.gather(*calls) == [[0], [0, 1], [0, 1]]
    await world.crash()
    assert await world.agent("Producer", f"{world.name}-other").list_events() == ["closed"] * 2


async def test_an_agent_that_is_deleted_during_its_first_commit_stays_deleted(world):
    await world.deploy("core")
    store, has_begun, may_end = world.host.runtime.store, threading.Event(), threading.Event()
    commit = store.commit
    store.commit = lambda writes: (has_begun.set(), may_end.wait(TIMEOUT_SECONDS), commit(writes))
    call = asyncio.ensure_future(world.agent("Counter").increment.send())
    await wait_until_async(has_begun.is_set)
    deletion = asyncio.ensure_future(world.admin.delete(world.id("Counter")))
    await asyncio.sleep(0)
    may_end.set()
    await asyncio.gather(call, deletion)
    assert await world.admin.agents(contains=world.name) == []


async def test_another_agent_is_served_during_a_replay(world):
    await world.deploy("core")
    counter, other = world.agent("Counter"), world.agent("Counter", f"{world.name}-other")
    await asyncio.gather(other.increment(), *(counter.increment() for _ in range(3000)))
    await world.admin.crash(world.id("Counter"))
    recovery = asyncio.ensure_future(counter.increment())

    def count_replayed_calls():
        agent = world.host.runtime.agent_cache.agents.get(world.id("Counter"))
        return agent and agent.worker.execution and agent.worker.execution.replayed_count

    assert await wait_until_async(count_replayed_calls) < 3000
    assert (await other.increment(), await recovery) == (2, 3001)


async def test_a_call_goes_ahead_of_due_timers(world):
    await world.start(max_resident=0)
    await world.deploy("teamwork")
    names, now = [f"{world.name}-{number}" for number in range(150)], datetime.datetime.now(datetime.UTC)
    await asyncio.gather(
        *(world.agent("Alarm", name).set_at("due", now + datetime.timedelta(days=1)) for name in names)
    )
    await world.stop()
    await world.start(clock=create_shifted_clock(days=2))
    await asyncio.sleep(0)
    await world.agent("Producer").count(0)
    await world.wait_until_idle()
    answered_at = (await world.oplog(world.id("Producer"), "finished"))[-1]["time"]
    fired_at = [(await world.oplog(world.id("Alarm", name), "finished"))[2]["time"] for name in names]
    assert sum(time < answered_at for time in fired_at) < len(names) / 3


def create_shifted_clock(days):
    clock = ControllableClock(None)
    clock.jump_to(clock.now() + days * 86_400_000_000)
    return clock


@pytest.mark.rule("O13")
async def test_a_payload_of_several_commits_is_whole_or_absent_after_any_crash(world):
    await world.deploy("core")
    text = "".join(f"é{number}" for number in range(300_000))
    async for _ in world.each_crash():
        await world.retry_across_crashes(lambda: world.agent("Glutton").produced.with_key("first")())
        assert await world.retry_across_crashes(lambda: world.agent("Glutton").measure.with_key("k")(text)) == len(text)
        queued = await world.retry_across_crashes(lambda: world.oplog(world.id("Glutton"), "queued"))
        assert [entry["arguments"] for entry in queued] == [{}, {"text": text}]


async def test_a_large_value_is_replayed_without_reading_it_on_the_event_loop(world, monkeypatch):
    await world.deploy("core")
    await world.agent("Glutton").measure("".join(f"é{number}" for number in range(900_000)))
    await world.crash()
    store, threads = world.host.runtime.store, []
    read_blob = store.read_blob
    monkeypatch.setattr(store, "read_blob", lambda *key: threads.append(threading.current_thread()) or read_blob(*key))
    assert await world.agent("Glutton").produce(1) == "x"
    assert len(threads) > 5
    assert threading.current_thread() not in threads


async def test_replays_of_large_values_take_turns_and_a_stopped_one_blocks_none(world, monkeypatch):
    await world.start(max_resident_bytes=64 << 20)
    await world.deploy("core")
    names = [f"{world.name}-{number}" for number in range(4)]
    for name in names:
        await world.agent("Glutton", name).measure("".join(f"{name[-1]}{number}" for number in range(500_000)))
    await world.crash()
    store, agent_numbers = world.host.runtime.store, []
    read_blob = store.read_blob
    monkeypatch.setattr(store, "read_blob", lambda number, key: agent_numbers.append(number) or read_blob(number, key))
    calls = [asyncio.ensure_future(world.agent("Glutton", name).produce(1)) for name in names]
    await wait_until_async(lambda: agent_numbers)
    await world.admin.crash(world.id("Glutton", names[0]))
    assert await asyncio.gather(*calls) == ["x"] * 4
    assert len(list(itertools.groupby(agent_numbers))) <= 5


@pytest.mark.parametrize("iteration_count", range(6))
async def test_a_query_that_races_with_a_deletion_is_answered_or_not_found(world, iteration_count):
    await world.deploy("teamwork")
    producer = world.agent("Producer")
    await producer.count(0)
    requests = [asyncio.ensure_future(request) for request in (producer.count(0), producer.list_events())]
    for _ in range(iteration_count):
        await asyncio.sleep(0)
    await world.admin.delete(world.id("Producer"))
    async with asyncio.timeout(TIMEOUT_SECONDS):
        outcomes = await asyncio.gather(*requests, return_exceptions=True)
    assert [outcome for outcome in outcomes if not isinstance(outcome, list | NotFound)] == []


async def test_small_commits_do_not_share_the_transactions_of_a_large_value(world, monkeypatch):
    await world.deploy("core")
    glutton, counter = world.agent("Glutton"), world.agent("Counter")
    await asyncio.gather(glutton.produced(), counter.increment())
    store, groups = world.host.runtime.store, []
    commit = store.commit
    monkeypatch.setattr(store, "commit", lambda writes: commit(writes) or groups.append(list(writes)))
    call = asyncio.ensure_future(glutton.measure("".join(f"é{number}" for number in range(2_000_000))))
    while not call.done():
        await counter.increment()
    indexes = [index for index, writes in enumerate(groups) if any(write.has_only_blobs for write in writes)]
    assert len(indexes) > 5
    assert any(index not in indexes for index in range(indexes[0], indexes[-1]))
    assert [groups[index] for index in indexes if index - 1 in indexes and len(groups[index]) > 1] == []


async def test_an_evicted_agent_is_freed_without_a_garbage_collection(world):
    def list_referenced_ids():
        return [each.journal.agent_id for each in gc.get_objects() if type(each) in (Agent, AgentSession)]

    await world.start(max_resident=0)
    await world.deploy("teamwork")
    gc.collect()
    gc.disable()
    try:
        for _ in range(2):
            await world.agent("Caller").each_way(world.name)
            await world.agent("Producer").list_events()
        await wait_until_async(lambda: not world.host.runtime.agent_cache.agents)
        # A thread that has run a guest keeps its last job until it is scheduled again.
        await wait_until_async(lambda: not any(world.name in agent_id for agent_id in list_referenced_ids()))
    finally:
        gc.enable()


async def test_no_agent_takes_the_whole_connection_pool(world):
    await world.start(max_connections=16)
    await world.deploy("effects")
    async with StreamServer() as peer:
        for name in "first", "second":
            await world.agent("Tasks", f"{world.name}-{name}").fan_out.send(f"{peer.url}/{name}", 16)
            await wait_until_async(lambda path=f"/{name}": any(each.path == path for each in peer.exchanges))
        call = asyncio.ensure_future(world.agent("Tasks").fan_out(f"{peer.url}/third", 1))
        while (exchange := await peer.accept_request()).path != "/third":
            pass
        await exchange.send(b"", is_last=True)
        await call
        assert [exchange.path for exchange in peer.exchanges] == ["/first"] * 4 + ["/second"] * 2 + ["/third"]


@pytest.mark.rule("G1")
async def test_the_output_of_an_invocation_is_limited(world):
    await world.start(max_output_bytes=10)
    await world.deploy("served/app.py")
    await world.agent("Ledger").note("x" * 100)
    await world.agent("Ledger").note("short")
    kept, notice, following = (await world.output(world.id("Ledger"))).splitlines()
    assert (kept, "max_output_bytes" in notice, following) == ("x" * 10, True, "short")


def test_a_server_whose_log_is_not_read_serves_on_and_counts_the_dropped_records(perdure):
    process = perdure.start("serve", SERVED, "--port", 0)
    url = process.stdout.readline().split()[-1]

    def fetch(path, body=None):
        with urllib.request.urlopen(url + path, body, TIMEOUT_SECONDS) as response:
            return response.read().decode()

    for _ in range(30):
        fetch("/call/Ledger/a/note", json.dumps({"text": "x" * 200_000}).encode())
    assert "\nperdure_log_records_dropped_total 0.0" not in fetch("/metrics")
    process.terminate()
    assert process.wait(TIMEOUT_SECONDS) == 0


@pytest.mark.rule("O14")
def test_a_server_is_unhealthy_while_its_commits_fail(perdure, data_directory):
    serving = ServerProcess(perdure, GUESTS / "core")
    with contextlib.closing(sqlite3.connect(data_directory / "perdure.db", isolation_level=None)) as database:
        for table in "oplog", "named":
            database.execute(
                f"CREATE TRIGGER fail_{table} BEFORE INSERT ON {table} BEGIN SELECT raise(ABORT, 'x'); END"
            )
        assert serving.post("/call/Counter/a/increment").status == 503
        assert serving.get("/healthz").error == (503, "storage")
        database.executescript("DROP TRIGGER fail_oplog; DROP TRIGGER fail_named")
    wait_until(lambda: serving.get("/healthz").status == 200)
