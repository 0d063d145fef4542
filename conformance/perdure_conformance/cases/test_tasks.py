"""Async methods: requests in parallel, the order of their answers, and cancellation."""

import threading

import pytest

from perdure_conformance.waiting import TIMEOUT_SECONDS, wait_until_async
from perdure_host import PerdureError


@pytest.mark.rule("D10")
async def test_answers_replay_in_the_order_in_which_they_arrived(world, server):
    await world.deploy("effects")
    gates = {number: server.hold(f"/{number}") for number in (1, 2, 3)}
    arguments = [f"{server.url}/{number}" for number in gates], f"{server.url}/then"
    await world.agent("Tasks").chains.with_key("k").send(*arguments)
    await wait_until_async(lambda: len(server.requests) == 3)
    for number in (3, 1):
        gates[number].set()
        await wait_until_async(lambda number=number: server.seen(f"/then?number={number}"))
    last = server.hold("/then", answer=False)
    gates[2].set()
    await wait_until_async(lambda: server.seen("/then?number=2"))

    await world.crash()
    last.set()
    assert await world.agent("Tasks").chains.with_key("k")(*arguments) == [3, 1, 2]
    assert [len(server.seen(f"/{number}")) for number in gates] == [1, 1, 1]
    assert len({request.key for request in server.requests if request.method == "POST"}) == 3


@pytest.mark.rule("D10")
async def test_parallel_chains_finish_after_a_crash_at_any_point(world, server):
    await world.deploy("effects")
    async for point in world.each_crash():
        arguments = [f"{server.url}/first"] * 2, f"{server.url}/{world.name}"
        order = await world.retry_across_crashes(
            lambda given=arguments: world.agent("Tasks").chains.with_key("k")(*given)
        )
        assert sorted(order) == [1, 2]
        assert len({request.key for request in server.requests if world.name in request.path}) == 2, point


@pytest.mark.rule("D10")
async def test_requests_are_in_flight_together(world, server):
    await world.deploy("effects")
    together = threading.Barrier(50, timeout=TIMEOUT_SECONDS)
    server.routes["/"] = lambda request: (together.wait(), server.echo(request))[1]
    assert await world.agent("Tasks").fan_out(server.url + "/", 50) == 50
    assert len(await world.agent("Tasks").chains([server.url + "/"] * 50, f"{server.url}/then")) == 50
    assert len(server.seen("/")) == 100


@pytest.mark.rule("D10")
async def test_a_cancelled_request_is_closed_and_not_sent_again(world, server):
    await world.deploy("effects")
    server.hold("/", answer=False)
    assert await world.agent("Tasks").give_up(server.url + "/") == "timed out"
    assert [end.get("cancelled") for end in await world.oplog(world.id("Tasks"), "end")] == [True]
    await world.crash()
    await world.agent("Tasks").sleep(0)
    await world.wait_until_idle()
    assert len(server.requests) <= 1


@pytest.mark.rule("D10")
async def test_tasks_left_running_are_cancelled_and_joined(world, server):
    await world.deploy("effects")
    await world.agent("Tasks").leave_running(server.url)
    assert [request.answered for request in server.requests] == [True]


@pytest.mark.rule("D10", "S8")
async def test_tasks_run_in_the_same_order_in_every_instance(world):
    await world.deploy("effects")
    first = await world.agent("Tasks").set_orders()
    for _ in range(4):
        assert await world.agent("Tasks").run_inside() == [0, 1, 4]
        await world.wait_until_idle()
        await world.admin.crash(world.id("Tasks"))
        assert await world.agent("Tasks").set_orders() == first
    assert not await world.oplog(world.id("Tasks"), "snapshot-rejected")


@pytest.mark.rule("D10")
async def test_a_deadlock_is_an_exception(world):
    await world.deploy("effects")
    with pytest.raises(PerdureError, match="deadlock"):
        await world.agent("Tasks").deadlock()
    assert await world.agent("Tasks").sleep(0.01) >= 0.01
