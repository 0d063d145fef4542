"""The memory budget for instances, and invocations that die with their host."""

import asyncio
import logging

import pytest

from perdure_conformance.waiting import wait_until_async
from perdure_host import InvocationError
from perdure_host.process_memory import read_private_bytes
from perdure_host.testing.clock import ControllableClock

pytestmark = pytest.mark.rule("G6")
MIB = 1 << 20
BUDGET_BYTES = 128 * MIB


def get_instance_count(world):
    return world.host.runtime.get_stats().instance_count


def get_execution(world, agent_id):
    agent = world.host.runtime.agent_cache.agents.get(agent_id)
    return agent and agent.worker.execution


async def measure_peak_growth(calls):
    """Returns the results of the future `calls`, and the peak growth of private memory until it is done."""
    initial_bytes, sizes = read_private_bytes(), []
    while not calls.done():
        sizes.append(read_private_bytes() - initial_bytes)
        await asyncio.sleep(0.002)
    return await calls, max(sizes)


async def test_instances_that_have_freed_large_temporaries_stay_within_the_budget(world):
    await world.start(max_resident=1000, max_resident_bytes=BUDGET_BYTES)
    await world.deploy("core")
    await world.agent("Glutton").allocate(1)
    initial_bytes = read_private_bytes()
    for number in range(20):
        assert await world.agent("Glutton", f"{world.name}-{number}").allocate(20 * MIB) == 20 * MIB
        assert read_private_bytes() - initial_bytes < 1.2 * BUDGET_BYTES
    stats = world.host.runtime.get_stats()
    assert 3 <= stats.instance_count <= 7
    assert 60 * MIB < stats.instance_bytes <= BUDGET_BYTES


async def test_concurrent_calls_that_each_need_most_of_the_budget_all_finish(world):
    await world.start(max_resident_bytes=BUDGET_BYTES)
    await world.deploy("core")
    await world.agent("Glutton").allocate(1)
    gluttons = [world.agent("Glutton", f"{world.name}-{number}") for number in range(6)]
    calls = asyncio.gather(*(glutton.accumulate(60 * MIB) for glutton in gluttons))
    results, peak_bytes = await measure_peak_growth(calls)
    assert results == [1] * 6
    # Without the budget they take 360 MiB.
    assert peak_bytes < 1.2 * BUDGET_BYTES


async def test_concurrent_calls_that_each_make_one_large_allocation_take_turns(world):
    await world.start(max_resident=1000, max_resident_bytes=BUDGET_BYTES)
    await world.deploy("core")
    await world.agent("Glutton").allocate(1)
    gluttons = [world.agent("Glutton", f"{world.name}-{number}") for number in range(12)]
    calls = asyncio.gather(*(glutton.allocate(40 * MIB) for glutton in gluttons))
    results, peak_bytes = await measure_peak_growth(calls)
    assert results == [40 * MIB] * 12
    # Without turns they take 480 MiB. One allocation may exceed the budget.
    assert peak_bytes < 1.1 * BUDGET_BYTES + 40 * MIB


async def test_a_call_that_allocates_without_end_fails_within_the_budget(world):
    await world.start(max_resident_bytes=BUDGET_BYTES)
    await world.deploy("core")
    with pytest.raises(InvocationError, match=r"134,217,728.*max_memory_bytes"):
        await world.agent("Glutton").accumulate(4 * BUDGET_BYTES)
    assert world.host.runtime.get_stats().instance_bytes == 0


async def test_most_calls_hit_in_a_cycle_over_more_agents_than_fit(world):
    await world.start(max_resident=40)
    await world.deploy("core")
    names, hit_count = [f"{world.name}-{number}" for number in range(44)], 0
    for cycle in range(7):
        for name in names:
            hit_count += cycle > 1 and get_execution(world, world.id("Counter", name)) is not None
            assert await world.agent("Counter", name).increment() == cycle + 1
    assert hit_count > 0.6 * 5 * len(names)


async def test_a_burst_of_new_agents_reuses_memory_until_they_are_called_again(world, monkeypatch):
    # A loaded machine must not make these replays look slow.
    monkeypatch.setattr("perdure_host.agents.cache._MAX_PROBATION_REPLAY_SECONDS", 60)
    await world.start(max_resident=1000)
    await world.deploy("core")
    counters, instance_counts = [world.agent("Counter", f"{world.name}-{number}") for number in range(300)], []
    for value in range(1, 4):
        assert await asyncio.gather(*(counter.increment() for counter in counters)) == [value] * len(counters)
        instance_counts.append(get_instance_count(world))
    assert instance_counts[0] < instance_counts[2] == len(counters)


async def test_instances_and_replicas_that_have_long_been_idle_are_evicted(world):
    await world.start(max_resident=100, clock=(clock := ControllableClock()))
    await world.deploy("teamwork")
    jobs = [world.agent("Job", f"{world.name}-{number}") for number in range(70)]
    for job in jobs:
        assert await job.progress() == ["made"]
    assert len(world.host.runtime.agent_cache.idle_replicas) == get_instance_count(world) == 70
    for _ in range(2):
        clock.jump_to(clock.now() + 2 * 86_400_000_000)
        await wait_until_async(lambda: not world.host.runtime.agent_cache.idle_replicas)
    await wait_until_async(lambda: world.host.runtime.get_stats().instance_bytes == 0)
    assert await jobs[0].progress() == ["made"]


async def test_query_replicas_count_against_the_budget(world):
    await world.start(max_resident=1000, max_resident_bytes=16 * MIB)
    await world.deploy("teamwork")
    for number in range(30):
        assert await world.agent("Job", f"{world.name}-{number}").progress() == ["made"]
    assert 0 < len(world.host.runtime.agent_cache.idle_replicas) + get_instance_count(world) < 30
    assert world.host.runtime.get_stats().instance_bytes <= 16 * MIB


async def test_a_polling_loop_keeps_its_instance_shows_as_sleeping_and_survives_a_kill(world, server):
    await world.start(max_resident=10, clock=(clock := ControllableClock()))
    await world.deploy("core")
    await world.agent("Sleeper").poll.send(server.url, 15, 8)
    executions = []
    for count in range(1, 9):
        await wait_until_async(lambda count=count: len(server.requests) == count)
        await world.wait_until_idle()
        info = await world.admin.get(world.id("Sleeper"))
        assert (info["status"], len(server.requests)) == ("sleeping", count)
        executions.append(get_execution(world, world.id("Sleeper")))
        if count == 6:
            await world.crash()
            await world.wait_until_idle()
        clock.jump_to(clock.now() + 15_000_000)
    assert executions[1] is not None
    assert executions[1:6] == [executions[1]] * 5
    assert await world.agent("Sleeper").nap(0) == 1


async def test_an_invocation_that_keeps_dying_with_its_host_is_named_and_backed_off(world, caplog):
    await world.start(clock=(clock := ControllableClock()))
    await world.deploy("core")
    agent_id = world.id("Glutton")

    async def wait_until_computing():
        await wait_until_async(lambda: (execution := get_execution(world, agent_id)) and execution.is_invoking)

    async def is_blocked():
        return (await world.admin.get(agent_id))["status"] == "blocked"

    await world.agent("Glutton").produced()
    await world.agent("Glutton").trap.send("spin")
    # A host that stops in order does not count.
    for _ in range(4):
        await wait_until_computing()
        clock.jump_to(clock.now() + 1_000_000)
        await world.start()
    clock.freeze_time()
    for _ in range(3):
        await wait_until_computing()
        assert not caplog.records
        clock.jump_to(clock.now() + 1_000_000)
        await world.crash()
    await wait_until_async(is_blocked)
    [record] = caplog.records
    assert record.levelno == logging.ERROR
    assert f"died 3 times in a row while it ran {agent_id}.trap" in record.message
    assert await world.agent("Counter").increment() == 1
    # This host dies without the invocation, so the earlier deaths no longer count.
    await world.crash()
    clock.jump_to(clock.now() + 1_000_000)
    for _ in range(3):
        await wait_until_computing()
        assert caplog.records == [record]
        clock.jump_to(clock.now() + 1_000_000)
        await world.crash()
    await wait_until_async(is_blocked)
    # The scheduler opens the agent before its backoff has ended.
    await world.host.runtime.wake_due_agents()
    await world.wait_until_idle()
    clock.jump_to(clock.now() + 1_000_000)
    await wait_until_computing()
    await world.crash()
    await wait_until_async(lambda: "backed off for 2 s" in caplog.text)
    # The backoff ends only on a host that has been up for all of it.
    for _ in range(3):
        await world.wait_until_idle()
        await world.crash()
        clock.jump_to(clock.now() + 1_900_000)
        await world.host.runtime.wake_due_agents()
        await asyncio.sleep(0.02)
        assert await is_blocked()
    clock.jump_to(clock.now() + 100_000)
    await wait_until_computing()
    await world.admin.interrupt(agent_id)
    assert (await world.admin.get(agent_id))["status"] == "interrupted"
