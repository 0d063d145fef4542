"""Methods marked `@query`."""

import asyncio

import pytest

from perdure_conformance.waiting import wait_until_async
from perdure_host import InvalidRequest, InvocationError, PerdureError

pytestmark = pytest.mark.rule("O19")


async def test_a_query_sees_the_state_at_each_kind_of_wait(world, server):
    await world.deploy("teamwork")
    job, gates = world.agent("Job"), {name: server.hold(f"/{name}") for name in ("request", "operation")}
    await job.work.send(server.url, 3600)
    for name, gate in gates.items():
        await wait_until_async(lambda name=name: server.seen(f"/{name}"))
        assert [await job.last(), await job.last()] == [name, name]
        gate.set()
    await wait_until_async(lambda: has_reached(job, "sleep"))
    await world.crash()
    assert await world.agent("Job").progress() == ["made", "request", "operation", "sleep"]
    assert len(server.requests) == 2


async def has_reached(job, label):
    return await job.last() == label


async def test_a_query_inside_an_async_method_does_not_disturb_it(world, server):
    await world.deploy("teamwork")
    job, gate = world.agent("Job"), server.hold("/request")
    call = asyncio.create_task(job.work_async(server.url))
    await wait_until_async(lambda: server.requests)
    assert await asyncio.gather(job.last(), job.last(2), job.progress()) == ["async", "made", ["made", "async"]]
    gate.set()
    await call
    assert await job.last() == "done"


async def test_a_query_sees_every_call_before_it_and_leaves_no_entry(world):
    await world.deploy("teamwork")
    job = world.agent("Job")
    for n in range(10):
        await (job.step if n % 2 else job.step.send)(str(n))
        assert await job.last() == str(n)
    await world.wait_until_idle()
    before = await world.oplog(world.id("Job"))
    await job.progress()
    assert await world.oplog(world.id("Job")) == before


async def test_nothing_that_a_query_changes_lasts(world):
    await world.deploy("teamwork")
    job = world.agent("Job")
    for how, answer in [("field", 2), ("global", 1), ("who", "anonymous"), ("random", True)]:
        assert [await job.meddle(how), await job.meddle(how)] == [answer, answer]
    await job.step("a")
    assert await job.progress() == ["made", "a"]
    assert await job.seen_draws() == await job.all_draws()


async def test_a_query_can_have_no_effect(world, server):
    await world.deploy("teamwork")
    job = world.agent("Job")
    for how in ("get", "operation", "send", "promise", "file"):
        with pytest.raises(InvocationError, match=r"ReadOnlyError|Read-only|not permitted"):
            await job.meddle(how, server.url)
    with pytest.raises(PerdureError, match="trapped"):
        await job.meddle("trap")
    with pytest.raises(InvalidRequest, match="query"):
        await job.progress.send()
    assert not server.requests
    assert await job.progress() == ["made"]


@pytest.mark.rule("O2", "O10", "O11")
async def test_a_query_creates_its_agent_and_reports_one_that_has_failed(world):
    await world.deploy("teamwork")
    assert await asyncio.gather(*(world.agent("Job").progress() for _ in range(3))) == [["made"]] * 3
    assert (await world.admin.get(world.id("Job")))["invocations"] == 0
    with pytest.raises(InvocationError, match="a bad name"):
        await world.agent("Job", f"bad-{world.name}").progress()
    for method in (world.agent("Job").abort, world.agent("Job").progress):
        with pytest.raises(InvocationError, match="has failed"):
            await method()


@pytest.mark.rule("D8")
async def test_a_callee_can_query_the_agent_that_waits_for_it(world):
    await world.deploy("teamwork")
    assert await world.agent("Job").ask(f"{world.name}-b") == ["made", "asking"]


@pytest.mark.rule("U8")
async def test_a_query_follows_a_revert_and_an_update(world):
    await world.deploy("teamwork")
    job = world.agent("Job")
    for label in "abcd":
        await job.step(label)
    assert await job.last() == "d"
    await world.admin.revert(world.id("Job"), invocations=2)
    assert await job.last() == "b"
    await world.admin.update(world.id("Job"), await world.deploy("teamwork", env={"RELEASE": world.name}), "manual")
    await job.step("e")
    assert await job.progress() == ["made", "a", "b", "e"]
