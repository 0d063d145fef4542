"""Calls on PostgreSQL make no round trip on the event loop's thread."""

import asyncio
import random
import threading

import pytest

from perdure_conformance.waiting import wait_until_async
from perdure_conformance.world import HostFixture
from perdure_host.storage.journal import Journal


@pytest.fixture
def remote_world(database):
    return HostFixture(database | {"allow_net": ["127.0.0.1"], "max_resident": 0})


def record_loop_queries(world, monkeypatch):
    connection, queries = world.host.runtime.store.link, []
    fetch_rows = connection.fetch_rows

    def record_query(query, *arguments):
        if threading.current_thread() is threading.main_thread():
            queries.append(query)
        return fetch_rows(query, *arguments)

    monkeypatch.setattr(connection, "fetch_rows", record_query)
    return queries


async def test_creating_waking_and_calling_agents_leaves_the_event_loop_free(remote_world, server, monkeypatch):
    world = remote_world
    await world.deploy("teamwork")
    try:
        await world.agent("Producer").count(0)
        queries = record_loop_queries(world, monkeypatch)
        caller, callee = world.agent("Caller"), world.agent("Callee")
        for count in 4, 8:
            assert len(await caller.each_way.with_key(f"key {count}")(world.name)) == count - 1
            await world.wait_until_idle()
        assert await callee.fetch(f"{server.url}/a") == "/a"
        assert queries == []
    finally:
        await world.stop()


async def test_calls_keep_their_order_while_the_store_is_sometimes_slow(remote_world, monkeypatch):
    world, generator = remote_world, random.Random(0)
    await world.deploy("teamwork")
    try:
        monkeypatch.setattr(world.host.runtime.store, "can_read_promptly", lambda **_: generator.random() < 0.5)
        assert (await asyncio.gather(*map(world.agent("Callee").add, range(50))))[-1] == list(range(50))
    finally:
        await world.stop()


async def test_an_agent_that_is_deleted_after_it_was_prefetched_stays_deleted(remote_world, monkeypatch):
    world = remote_world
    await world.deploy("teamwork")
    try:
        runtime, callee = world.host.runtime, world.agent("Callee")
        await callee.add(1)
        await wait_until_async(lambda: not runtime.agent_cache.agents)
        run_read = runtime.committer.run_read

        async def read_and_delete(read, **options):
            result = await run_read(read, **options)
            if isinstance(result, tuple) and isinstance(result[0], Journal):
                monkeypatch.undo()
                await world.admin.delete(world.id("Callee"))
            return result

        monkeypatch.setattr(runtime.committer, "run_read", read_and_delete)
        assert await callee.add(2) == [2]
    finally:
        await world.stop()


async def test_concurrent_calls_with_one_key_run_once_and_in_order(remote_world):
    world = remote_world
    await world.deploy("teamwork")
    try:
        callee = world.agent("Callee")
        for first in 0, 10:
            numbers = [number for number in range(first, first + 10) for _ in range(2)]
            results = await asyncio.gather(*(callee.add.with_key(str(number))(number) for number in numbers))
            assert results == [list(range(number + 1)) for number in numbers]
            await world.wait_until_idle()
    finally:
        await world.stop()
