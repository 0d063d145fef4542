"""Waiting for many calls, futures, promises and timers costs a constant for each."""

import asyncio
import datetime

import pytest

from perdure import as_completed, race
from perdure_host import InvocationError

pytestmark = pytest.mark.rule("D10")


@pytest.mark.parametrize("method", ["sum_by_race", "sum_as_completed", "sum_by_gather"])
async def test_each_child_takes_a_few_entries(world, method):
    await world.deploy("teamwork")
    count, agent_id = 200, world.id("Collector")
    assert await getattr(world.agent("Collector"), method)(count) == sum(number**2 for number in range(count))
    assert (await world.admin.get(agent_id))["entries"] < 8 * count
    assert await world.admin.verify(agent_id) == []


@pytest.mark.parametrize("method", ["sum_by_race", "sum_as_completed"])
async def test_a_fan_in_survives_a_crash_in_its_middle(world, method):
    await world.deploy("teamwork")
    await world.agent("Square", f"{world.name}-0").compute(0)
    await world.admin.interrupt(world.id("Square", f"{world.name}-0"))
    await getattr(world.agent("Collector"), method).with_key("k").send(30)
    await world.wait_until_idle()
    await world.crash()
    revision = await world.deploy("teamwork", env={"changed": "yes"})
    assert (await world.admin.update(world.id("Collector"), revision))["status"] == "succeeded"
    await world.admin.resume(world.id("Square", f"{world.name}-0"))
    assert await getattr(world.agent("Collector"), method).with_key("k")(30) == sum(number**2 for number in range(30))


@pytest.mark.parametrize(("method", "arguments"), [("collect", [20]), ("collect_async", [])])
async def test_promises_are_received_in_the_order_of_completion(world, method, arguments):
    await world.deploy("teamwork")
    collector, order = world.agent("Collector"), [(7 * number) % 20 for number in range(20)]
    ids = await collector.create_promises(20)
    call = asyncio.ensure_future(getattr(collector, method)(*arguments))
    for count, number in enumerate(order):
        await asyncio.sleep(0)
        await world.wait_until_idle()
        if count % 7 == 1:
            assert await collector.list_received() == order[:count]
            await world.admin.crash(world.id("Collector"))
            await world.wait_until_idle()
        await world.admin.complete_promise(ids[number], str(number))
    assert await call == order
    assert await world.admin.verify(world.id("Collector")) == []


@pytest.mark.parametrize("function", [race, as_completed])
def test_a_value_that_is_no_future_is_refused(function):
    with pytest.raises(TypeError, match=f"{function.__name__} takes futures from `start` and promises, not int"):
        list(function([1]))


async def test_as_completed_can_stop_early_time_out_and_be_cancelled(world):
    await world.deploy("teamwork")
    collector = world.agent("Collector")
    await world.admin.complete_promise((await collector.create_promises(3))[1], "5")
    assert await collector.collect(1) == [5]
    with pytest.raises(InvocationError, match="TimeoutError"):
        await collector.collect(2, 0.05)
    await collector.collect.with_key("k").send(2)
    await world.wait_until_idle()
    await collector.collect.cancel("k")
    with pytest.raises(InvocationError, match="cancelled"):
        await collector.collect.with_key("k")(2)
    assert await collector.list_received() == [5]
    assert await world.admin.verify(world.id("Collector")) == []


@pytest.mark.rule("D9")
async def test_a_timer_that_fires_does_not_store_the_others_again(world):
    await world.deploy("teamwork")
    alarm, count = world.agent("Alarm"), 1000
    await alarm.set({str(number): 86_400 + number for number in range(count)})
    await world.wait_until_idle()
    store, sizes = world.host.runtime.store, []
    commit = store.commit

    def measure_commit(writes):
        sizes.extend(len(write.head.checkpoint) for write in writes if write.head)
        commit(writes)

    store.commit = measure_commit
    await alarm.set_at("now", datetime.datetime.now(datetime.UTC))
    await world.wait_until_idle()
    assert sizes and max(sizes) < 1000
    await world.crash()
    assert (await world.admin.get(world.id("Alarm")))["timers"] == count
    assert (await world.admin.get((await world.admin.fork(world.id("Alarm")))["id"]))["timers"] == 0
