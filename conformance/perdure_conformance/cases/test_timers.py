"""Sleeps and scheduled calls."""

import asyncio
import datetime
import math

import pytest

from perdure_conformance.waiting import wait_until_async
from perdure_host import InvocationError

pytestmark = pytest.mark.rule("D9")


def list_paths(server):
    return [request.path for request in server.requests]


async def test_timers_fire_once_in_order_of_time(world, server):
    await world.deploy("teamwork")
    await world.agent("Alarm").set({"c": 1.5, "a": 0, "b": 1}, server.url)
    await wait_until_async(lambda: len(server.requests) == 3)
    assert list_paths(server) == ["/a", "/b", "/c"]


async def test_a_timer_fires_once_wherever_the_host_crashes(world):
    await world.deploy("teamwork")
    async for point in world.each_crash():
        other = f"{world.name}-b"
        await world.retry_across_crashes(
            lambda other=other: world.agent("Alarm").set.with_key("k")({"a": 0.02}, on=other)
        )
        await world.retry_across_crashes(lambda other=other: wait_until_async(world.agent("Alarm", other).rung))
        await world.retry_across_crashes(lambda other=other: world.agent("Alarm", other).ring.with_key("k")("end"))
        assert await world.retry_across_crashes(lambda other=other: world.agent("Alarm", other).rung()) == [
            "a",
            "end",
        ], point


@pytest.mark.rule("O12")
async def test_overdue_timers_and_sleeps_continue_after_a_restart_with_no_request(world, server):
    await world.deploy("teamwork")
    sleeper = f"{world.name}-b"
    await world.agent("Alarm", sleeper).rung()
    await world.agent("Alarm").set({"b": 2.1, "a": 2}, server.url)
    await world.agent("Alarm", sleeper).nap.send(2, f"{server.url}/nap")
    await world.wait_until_idle()
    await world.kill()
    await asyncio.sleep(2.3)
    assert not server.requests
    await world.start()
    await wait_until_async(lambda: len(server.requests) == 3)
    await world.wait_until_idle()
    await world.crash()
    assert await world.agent("Alarm").rung() == ["a", "b"]
    assert sorted(list_paths(server)) == ["/a", "/b", "/nap/awake"]


async def test_a_timer_can_be_cancelled_until_it_fires(world):
    await world.deploy("teamwork")
    alarm = world.agent("Alarm")
    await alarm.set({"soon": 0, "dropped": 1, "kept": 1.1})
    assert await alarm.cancel("dropped") is True
    await world.crash()
    alarm = world.agent("Alarm")
    assert await alarm.cancel("soon") is False
    await wait_until_async(lambda: has_fired(alarm, "kept"))
    assert await alarm.rung() == ["soon", "kept"]


async def has_fired(alarm, label):
    return label in await alarm.rung()


async def test_a_time_in_any_zone_and_one_that_has_passed(world):
    await world.deploy("teamwork")
    alarm, zone = world.agent("Alarm"), datetime.timezone(datetime.timedelta(hours=-7))
    await alarm.set_at("tomorrow", datetime.datetime.now(zone) + datetime.timedelta(hours=6))
    await alarm.set_at("past", datetime.datetime(1960, 1, 1, tzinfo=zone))
    await alarm.set_at("soon", datetime.datetime.now(zone) + datetime.timedelta(seconds=0.2))
    await wait_until_async(lambda: has_fired(alarm, "soon"))
    assert await alarm.rung() == ["past", "soon"]


async def test_odd_durations_have_a_defined_result_and_affect_no_other_timer(world):
    await world.deploy("teamwork")
    alarm = world.agent("Alarm")
    await alarm.set({"other": 0.5})
    for seconds in (0, 1e-9):
        assert await alarm.nap(seconds) >= 0
    for seconds in (-1, 300 * 365 * 86400, math.inf, math.nan):
        with pytest.raises(InvocationError, match="ValueError"):
            await alarm.nap(seconds)
        with pytest.raises(InvocationError, match="ValueError"):
            await alarm.set({"odd": seconds})
    await wait_until_async(lambda: has_fired(alarm, "other"))
    assert sorted(await alarm.rung()) == ["awake", "awake", "other"]


async def test_a_long_sleep_holds_no_memory(world):
    await world.deploy("teamwork")
    await world.agent("Alarm").nap.send(3600)
    await wait_until_async(lambda: not world.host.runtime.agent_cache.agents)
    assert (await world.admin.get(world.id("Alarm")))["status"] == "sleeping"


@pytest.mark.rule("G2")
async def test_fifty_suspended_agents_with_two_instance_slots(world):
    await world.start(max_resident=2)
    await world.deploy("teamwork")
    alarms = [world.agent("Alarm", f"{world.name}-{n}") for n in range(50)]
    slept = await asyncio.gather(*(alarm.nap(0.05) for alarm in alarms * 2))
    assert min(slept) >= 0.05
    assert [await alarm.rung() for alarm in alarms] == [["awake", "awake"]] * 50


@pytest.mark.rule("U2", "U4")
@pytest.mark.parametrize("mode", ["auto", "manual"])
async def test_timers_survive_an_update(world, mode):
    await world.deploy("teamwork")
    await world.agent("Alarm").set({"a": 1})
    revision = await world.deploy("teamwork", env={"RELEASE": world.name})
    assert (await world.admin.update(world.id("Alarm"), revision, mode))["status"] == "succeeded"
    await world.crash()
    assert await wait_until_async(world.agent("Alarm").rung) == ["a"]


@pytest.mark.rule("U8")
async def test_a_revert_cancels_dropped_timers_and_a_fork_has_none(world):
    await world.deploy("teamwork")
    alarm, other = world.agent("Alarm"), world.agent("Alarm", f"{world.name}-b")
    await alarm.set({"kept": 3.5})
    await alarm.set({"dropped": 3})
    await alarm.set({"dropped": 3}, on=f"{world.name}-b")
    await world.admin.revert(world.id("Alarm"), invocations=2)
    phantom = (await world.admin.fork(world.id("Alarm")))["id"][-37:-1]
    assert await wait_until_async(alarm.rung) == ["kept"]
    assert await other.rung() == await alarm[phantom].rung() == []
