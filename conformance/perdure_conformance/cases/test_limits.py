"""Limits, and agents that would hold up others."""

import asyncio
import os
import tracemalloc

import pytest

from perdure_conformance.server import Reply
from perdure_conformance.waiting import wait_until_async
from perdure_host import InvalidRequest, InvocationError
from perdure_host.errors import Overloaded, TooLarge

MIB = 1 << 20
LIMIT = 10_000
ONE_OVER = r"10,001 bytes.*limit of 10,000.*"


@pytest.mark.rule("G1")
async def test_an_argument_one_byte_over_its_limit_is_refused(world):
    await world.start(max_payload_bytes=LIMIT)
    await world.deploy("core")
    max_size = LIMIT - len('{"text":""}')
    assert await world.agent("Glutton").measure("x" * max_size) == max_size
    for text in ("x" * (max_size + 1), "é" + "x" * (max_size - 1)):
        with pytest.raises(TooLarge, match=ONE_OVER + "max_payload_bytes"):
            await world.agent("Glutton").measure(text)
    assert len(await world.oplog(world.id("Glutton"), "queued")) == 1


@pytest.mark.rule("G1")
async def test_a_result_one_byte_over_its_limit_fails_the_call_once(world):
    await world.start(max_payload_bytes=LIMIT)
    await world.deploy("core")
    assert len(await world.agent("Glutton").produce(LIMIT - 2)) == LIMIT - 2
    for limit in (LIMIT, 2 * LIMIT, LIMIT // 2):
        await world.start(max_payload_bytes=limit)
        with pytest.raises(InvocationError, match=ONE_OVER + "max_payload_bytes"):
            await world.agent("Glutton").produce.with_key("k")(LIMIT - 1)
        assert await world.agent("Glutton").produced() == 2


@pytest.mark.rule("G1")
async def test_a_response_one_byte_over_its_limit_is_an_error_and_is_not_retried(world, server):
    await world.start(max_payload_bytes=LIMIT)
    await world.deploy("core")
    server.routes["/fits"] = lambda request: Reply(b"x" * LIMIT)
    server.routes["/over"] = lambda request: Reply(b"x" * (LIMIT + 1))
    # The body fits, and only the quotes of its JSON take the result over.
    with pytest.raises(InvocationError, match="its result is 10,002 bytes"):
        await world.agent("Payer").request("GET", f"{server.url}/fits")
    error = await world.agent("Payer").request("GET", f"{server.url}/over")
    assert all(part in error for part in ("error: ", "10,001", "10,000", "max_payload_bytes"))
    assert len(server.requests) == 2


@pytest.mark.rule("G1", "S5")
async def test_a_snapshot_one_byte_over_its_limit_is_skipped(world):
    await world.start(max_snapshot_bytes=LIMIT)
    await world.deploy("core")
    max_size = LIMIT - len(b'\x02....{"tag":"anonymous"}')
    for size in (max_size, max_size + 1):
        await world.agent("Hoarder").resize(size)
        await world.wait_until_idle()
    [saved] = await world.oplog(world.id("Hoarder"), "snapshot")
    [skipped] = await world.oplog(world.id("Hoarder"), "snapshot-skipped")
    assert saved["size"] == LIMIT
    assert all(part in skipped["reason"] for part in ("10,001", "10,000", "max_snapshot_bytes"))
    await world.crash()
    assert await world.agent("Hoarder").resize(0) == max_size + 1


@pytest.mark.rule("G1", "O13")
async def test_a_payload_of_64_mib_is_within_the_default_limits(world):
    await world.deploy("core")
    assert await world.agent("Glutton").measure("x" * 64 * MIB) == 64 * MIB
    assert await world.agent("Glutton").produce(64 * MIB) == "x" * 64 * MIB
    await world.admin.delete(world.id("Glutton"))


@pytest.mark.rule("G1")
async def test_deep_nesting_is_refused_and_traps_nothing(world):
    await world.deploy("core")

    def build_nested_list(depth):
        value = []
        for _ in range(depth - 1):
            value = [value]
        return value

    await world.agent("Glutton").take(build_nested_list(100))
    for depth in (2000, 100_000):
        with pytest.raises(InvalidRequest, match=r"nested|deep"):
            await world.agent("Glutton").take(build_nested_list(depth))
    assert await world.agent("Glutton").produced() == 0


@pytest.mark.rule("G1")
async def test_a_full_queue_refuses_calls_until_it_drains(world):
    await world.start(max_queue=3)
    await world.deploy("core")
    counter = world.agent("Counter")
    await counter.increment()
    await world.admin.interrupt(world.id("Counter"))
    keys = [await counter.increment.send() for _ in range(3)]
    with pytest.raises(Overloaded, match=r"3 calls.*max_queue"):
        await counter.increment()
    assert await counter.increment.with_key(keys[0]).send() == keys[0]
    await world.admin.resume(world.id("Counter"))
    assert await counter.increment.with_key(keys[-1])() == 4
    assert await counter.increment() == 5


@pytest.mark.rule("G1", "O11")
async def test_too_much_memory_fails_the_agent_and_names_the_setting(world):
    await world.start(max_memory_bytes=128 * MIB)
    await world.deploy("core")
    assert await world.agent("Glutton").allocate(16 * MIB) == 16 * MIB
    with pytest.raises(InvocationError, match=r"134,217,728.*max_memory_bytes"):
        await world.agent("Glutton").allocate(128 * MIB)
    assert (await world.admin.get(world.id("Glutton")))["status"] == "failed"


@pytest.mark.rule("G1", "O11")
async def test_endless_computing_fails_the_agent_and_waiting_does_not(world):
    await world.start(max_cpu_seconds=0.5)
    await world.deploy("core")
    assert await world.agent("Sleeper").nap(0.7) == 1
    with pytest.raises(InvocationError, match=r"0\.5 s.*max_cpu_seconds"):
        await world.agent("Glutton").trap("spin")
    await world.admin.revert(world.id("Glutton"))
    assert await world.agent("Glutton").produced() == 0


@pytest.mark.rule("G1")
async def test_replaying_fifty_thousand_entries_is_not_charged_to_a_call(world, server):
    await world.deploy("core")
    await world.agent("Payer").read_clock_between(server.url, 50_000)
    await world.agent("Glutton").compute(3_000_000)
    await world.start(max_cpu_seconds=0.1)
    assert await world.agent("Payer").history() == []
    assert await world.agent("Glutton").produced() == 0
    found = await world.admin.get(world.id("Payer"))
    assert (found["entries"] > 50_000, found["recovery"]["replayed"]) == (True, 1)


@pytest.mark.rule("G1")
async def test_a_step_reads_nothing_of_a_long_oplog(world, monkeypatch):
    await world.start(max_resident=10)
    await world.deploy("core")
    await world.agent("Glutton").read_clock(50_000)
    with monkeypatch.context() as patch:
        patch.setattr(world.host.runtime.services.store, "read_rows", lambda *_: pytest.fail("the oplog was read"))
        for _ in range(20):
            assert await world.agent("Glutton").read_clock(1) == 1


@pytest.mark.rule("G1")
async def test_many_large_answers_accumulate_in_neither_guest_nor_host(world, soak):
    count, size = (1_000_000, 1000) if soak else (2100, 100_000)
    # Either side fails if it keeps half of what passes through it.
    max_size = 96 * MIB
    await world.start(max_memory_bytes=max_size)
    await world.deploy("core")
    await world.admin.set_config(world.name, "x" * size)
    await world.agent("Glutton").produce(1)
    tracemalloc.start()
    try:
        assert await world.agent("Glutton").read_config(world.name, count) == count * size > 2 * max_size
        await world.admin.crash(world.id("Glutton"))
        assert await world.agent("Glutton").produced() == 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < max_size


@pytest.mark.rule("G2")
async def test_spinning_sleeping_and_trapping_agents_hold_up_no_other(world):
    await world.deploy("core")
    stuck = [("Glutton", f"{world.name}-{number}") for number in range(min(os.cpu_count(), 8) + 1)]
    for spinner in stuck:
        await world.agent(*spinner).trap.send("spin")
    stuck += [("Glutton", f"{world.name}-reader"), ("Counter", f"{world.name}-sleeper")]
    await world.agent(*stuck[-2]).read_clock.send(10**12)
    await world.agent(*stuck[-1]).append_digit.send(1, 3600)

    async def all_running():
        return all([(await world.admin.get(world.id(*one)))["calls"][0]["running"] for one in stuck])

    try:
        await wait_until_async(all_running)
        trapped = asyncio.ensure_future(world.agent("Glutton").trap("abort"))
        assert [await world.agent("Counter").increment() for _ in range(10)] == list(range(1, 11))
        assert await world.agent("Glutton", f"{world.name}-worker").compute(200_000) == 200_000
        with pytest.raises(InvocationError):
            await trapped
        assert await all_running()
    finally:
        for one in stuck:
            await world.admin.delete(world.id(*one))
