"""Promises."""

import asyncio
import json

import pytest

from perdure_conformance.waiting import TIMEOUT_SECONDS, wait_until_async
from perdure_host import InvalidRequest, InvocationError

pytestmark = pytest.mark.rule("D9")
YES, NO = (json.dumps({"approved": approved, "day": "2030-01-02"}) for approved in (True, False))
APPROVED = "Verdict(approved=True, day=datetime.date(2030, 1, 2))"


async def test_the_first_value_is_kept_even_before_the_wait(world):
    await world.deploy("teamwork")
    promise = await world.agent("Approval").make()
    assert [await world.admin.complete_promise(promise, value) for value in (YES, NO, YES)] == [True, False, False]
    await world.crash()
    assert await world.agent("Approval").wait(timeout=0) == await world.agent("Approval").wait() == APPROVED


async def test_a_value_wakes_an_agent_that_holds_no_memory(world, server):
    await world.start(max_resident=0)
    await world.deploy("teamwork")
    promise = await world.agent("Approval").make()
    await world.agent("Approval").wait.send(url=server.url)
    await wait_until_async(lambda: not world.host.runtime.agent_cache.agents)
    await world.crash()
    assert not server.requests
    assert await world.admin.complete_promise(promise, YES)
    await wait_until_async(lambda: server.requests)


async def test_a_value_arrives_once_wherever_the_host_crashes(world):
    await world.deploy("teamwork")
    async for point in world.each_crash():
        promise = await world.retry_across_crashes(lambda: world.agent("Approval").make.with_key("m")())
        await world.retry_across_crashes(lambda: world.agent("Approval").wait.with_key("w").send())
        decide = lambda p=promise: world.agent("Approval", f"{world.name}-b").decide.with_key("d")(p, True)  # noqa: E731
        assert await world.retry_across_crashes(decide) is True, point
        assert await world.retry_across_crashes(lambda: world.agent("Approval").wait.with_key("w")()) == APPROVED, point


async def test_a_timeout_leaves_the_promise_open(world):
    await world.deploy("teamwork")
    promise = await world.agent("Approval").make()
    with pytest.raises(InvocationError, match="TimeoutError"):
        await world.agent("Approval").wait(timeout=0.01)
    await world.crash()
    await world.admin.complete_promise(promise, YES)
    assert await world.agent("Approval").wait(timeout=60) == APPROVED


async def test_a_value_that_arrived_in_time_precedes_a_timeout_that_passed_while_the_host_was_down(world):
    await world.deploy("teamwork")
    promise = await world.agent("Approval").make()
    await world.agent("Approval").wait.with_key("w").send(timeout=2)
    await world.wait_until_idle()
    await world.admin.interrupt(world.id("Approval"))
    await world.admin.complete_promise(promise, YES)
    await asyncio.sleep(2)
    await world.crash()
    await world.admin.resume(world.id("Approval"))
    assert await world.agent("Approval").wait.with_key("w")(timeout=2) == APPROVED


@pytest.mark.rule("O9")
async def test_a_value_of_the_wrong_type_is_refused_and_the_promise_stays_open(world):
    await world.deploy("teamwork")
    promise = await world.agent("Approval").make()
    for value, message in [('{"approved": 1, "day": "2030-01-02"}', "approved"), ("{", "JSON"), ("[" * 9999, "nested")]:
        with pytest.raises(InvalidRequest, match=message):
            await world.admin.complete_promise(promise, value)
    assert await world.admin.complete_promise(promise, YES)


async def test_an_id_cannot_be_guessed(world):
    await world.deploy("teamwork")
    one, other = await world.agent("Approval").make(), await world.agent("Approval", f"{world.name}-b").make()
    token, owner = one.split(".")
    assert len(token) >= 32 and token != other.split(".")[0]
    for guess in (
        f"{other.split('.')[0]}.{owner}",
        f"{token[:-1]}.{owner}",
        f".{owner}",
        token,
        "",
        "é.\0",
        f"{token}.QQ",
    ):
        with pytest.raises(InvalidRequest, match="promise"):
            await world.admin.complete_promise(guess, YES)


async def test_another_agent_can_wait_for_it(world):
    await world.deploy("teamwork")
    promise, other = await world.agent("Approval").make(), f"{world.name}-b"
    await world.agent("Approval", other).wait_for.with_key("w").send(promise)
    await world.wait_until_idle()
    await world.crash()
    await world.agent("Approval", other).ids()
    await world.admin.complete_promise(promise, NO)
    assert await world.agent("Approval", other).wait_for.with_key("w")(promise) is False


async def test_race_gives_the_promise_that_is_completed_first(world):
    await world.deploy("teamwork")
    promises = [await world.agent("Approval").make() for _ in range(3)]
    await world.agent("Approval").first.with_key("f").send()
    await world.admin.complete_promise(promises[1], YES)
    assert await world.agent("Approval").first.with_key("f")() == 1


@pytest.mark.rule("U8", "O6")
async def test_a_fork_keeps_earlier_ids_and_makes_its_own_afterwards(world):
    await world.deploy("teamwork")
    promise, key = await world.agent("Approval").make(), await world.agent("Approval").key()
    phantom = (await world.admin.fork(world.id("Approval")))["id"][-37:-1]
    await world.crash()
    both = world.agent("Approval"), world.agent("Approval")[phantom]
    assert [await each.ids() for each in both] == [[promise]] * 2
    await world.admin.complete_promise(promise, YES)
    assert [await each.wait() for each in both] == [APPROVED] * 2
    assert len({promise, key, *[await each.make() for each in both], *[await each.key() for each in both]}) == 6


@pytest.mark.rule("U8")
async def test_a_revert_takes_back_a_value_and_a_promise(world):
    await world.deploy("teamwork")
    kept = await world.agent("Approval").make()
    dropped = await world.agent("Approval").make()
    await world.admin.complete_promise(kept, NO)
    await world.admin.revert(world.id("Approval"), invocations=1)
    with pytest.raises(InvalidRequest, match="no such promise"):
        await world.admin.complete_promise(dropped, YES)
    assert await world.admin.complete_promise(kept, YES)
    assert await world.agent("Approval").wait() == APPROVED


async def test_a_timeout_fires_for_an_agent_that_is_evicted_whenever_it_waits(world):
    await world.start(max_resident=0)
    await world.deploy("teamwork")
    await world.agent("Approval").make()
    with pytest.raises(InvocationError, match="TimeoutError"):
        await world.agent("Approval").wait(timeout=0.05)


async def test_a_value_wakes_an_agent_at_any_moment_of_its_eviction(world):
    await world.start(max_resident=0)
    await world.deploy("teamwork")
    for turns in range(25):
        agent = world.agent("Approval", f"{world.name}-{turns}")
        promise = await agent.make()
        await world.wait_until_idle()
        waiting = asyncio.ensure_future(agent.wait())
        for _ in range(turns):
            await asyncio.sleep(0)
        await world.admin.complete_promise(promise, YES)
        assert await asyncio.wait_for(waiting, TIMEOUT_SECONDS) == APPROVED
