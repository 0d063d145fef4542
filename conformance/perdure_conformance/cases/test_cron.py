"""Methods that run on a schedule. The clock of `timed_host` starts at 09:30 UTC on 28 March 2030."""

from datetime import UTC, datetime, timedelta

import pytest

from perdure_conformance.world import GUESTS
from perdure_host import InvocationError

ALARM = 'Alarm("a")'
HOUR = timedelta(hours=1)


def get_runs(host, agent_id=ALARM):
    host.settle()
    return [run.removeprefix("03-28 ") for run in host.admin.state(agent_id)["runs"]]


def get_next_times(host, agent_id=ALARM):
    schedules = host.admin.get(agent_id)["schedules"]
    return [(schedule["method"], schedule["next"] and schedule["next"][11:16]) for schedule in schedules]


@pytest.mark.rule("C1")
def test_the_deployment_creates_an_agent_that_runs_once_a_day_across_daylight_saving(timed_host):
    assert get_runs(timed_host, "Nightly()") == []
    assert timed_host.admin.get("Nightly()")["schedules"] == [
        {
            "method": "run",
            "expression": "30 2 * * *",
            "timezone": "Europe/Berlin",
            "next": "2030-03-29T01:30:00.000000+00:00",
        }
    ]
    timed_host.deploy(GUESTS / "scheduled.py")
    assert [agent["id"] for agent in timed_host.admin.agents()] == ["Nightly()"]

    timed_host.advance(timedelta(days=4))
    # 02:30 does not exist on 31 March, so that run is at 03:00.
    assert get_runs(timed_host, "Nightly()") == ["03-29 01:30", "03-30 01:30", "03-31 01:00", "04-01 00:30"]

    timed_host.crash(down_for=datetime(2030, 10, 26, 12, tzinfo=UTC))
    timed_host.advance(timedelta(days=2))
    # One run makes up for the downtime, and 02:30 comes twice on 27 October.
    assert get_runs(timed_host, "Nightly()")[4:] == ["10-26 12:00", "10-27 00:30", "10-28 01:30"]


@pytest.mark.rule("C1")
def test_a_failed_run_does_not_end_a_schedule_and_a_slow_one_skips_occurrences(timed_host):
    timed_host.agent("Alarm", "a").configure("raise")
    timed_host.advance(2 * HOUR)
    assert get_runs(timed_host) == ["10:00", "11:00"]
    assert timed_host.admin.get(ALARM)["last_failure"]["key"] == "cron:ring:2030-03-28T11:00:00Z"

    timed_host.agent("Alarm", "a").configure("slow")
    timed_host.advance(2 * HOUR)
    timed_host.crash()
    assert timed_host.admin.get(ALARM)["pending"] <= 2
    timed_host.advance(5 * HOUR)
    timed_host.admin.cancel(ALARM, "cron:ring:2030-03-28T18:00:00Z", True)
    runs = get_runs(timed_host)
    assert runs.count("sweep") == 1, "two expressions with the same occurrence invoke the method once"
    assert [run for run in runs if run != "sweep"] == ["10:00", "11:00", "12:00", "15:00", "18:00"]


@pytest.mark.rule("C1")
def test_an_agent_whose_constructor_fails_gets_no_timer(timed_host):
    with pytest.raises(InvocationError, match="invalid"):
        timed_host.agent("Alarm", "invalid").configure()
    assert timed_host.admin.get('Alarm("invalid")')["timers"] == 0


@pytest.mark.rule("C1")
async def test_no_crash_loses_or_duplicates_a_timer(world):
    await world.deploy("scheduled.py")
    async for _ in world.each_crash():
        await world.retry_across_crashes(lambda: world.agent("Alarm").configure.with_key("k")())
        info = await world.retry_across_crashes(lambda: world.admin.get(world.id("Alarm")))
        assert sorted(call["method"] for call in info["scheduled"] + info["calls"]) == ["ring", "sweep"]


@pytest.mark.rule("C2")
def test_an_update_adds_changes_and_removes_schedules_and_a_revert_restores_them(timed_host):
    timed_host.agent("Alarm", "a").configure()
    before_update = timed_host.admin.get(ALARM)["entries"]
    timed_host.deploy(GUESTS / "state_next.py")
    assert get_next_times(timed_host) == [("ring", "10:00"), ("sweep", "12:00"), ("sweep", "12:00")]

    assert timed_host.admin.update(ALARM)["status"] == "succeeded"
    timed_host.crash()
    assert get_next_times(timed_host) == [("ring", "10:15"), ("report", "09:45")]
    timed_host.advance(HOUR)
    assert get_runs(timed_host) == ["added", "changed"]
    assert timed_host.admin.get(ALARM)["timers"] == 2

    timed_host.admin.revert(ALARM, before_update)
    timed_host.advance(HOUR)
    assert get_runs(timed_host) == ["10:30", "11:00"], "the restored timer of 10:00 was overdue"
    assert timed_host.admin.get(ALARM)["timers"] == 2


@pytest.mark.rule("C2")
def test_schedules_continue_after_a_cancellation_an_interruption_a_trap_and_a_fork(timed_host):
    timed_host.agent("Alarm", "a").configure()
    timed_host.admin.cancel(ALARM, "cron:sweep:2030-03-28T12:00:00Z")
    timed_host.admin.cancel(ALARM, "cron:ring:2030-03-28T10:00:00Z")
    timed_host.advance(2 * HOUR)
    assert get_runs(timed_host) == ["11:00"]

    timed_host.admin.interrupt(ALARM)
    timed_host.advance(3 * HOUR)
    timed_host.admin.resume(ALARM)
    assert get_runs(timed_host) == ["11:00", "14:30"]

    timed_host.agent("Alarm", "a").configure("trap")
    timed_host.advance(3 * HOUR)
    assert timed_host.admin.get(ALARM)["status"] == "failed"
    timed_host.admin.revert(ALARM, None, 2)
    copy = timed_host.admin.fork(ALARM)["id"]
    timed_host.crash()
    timed_host.advance(HOUR)
    assert get_runs(timed_host) == get_runs(timed_host, copy) == ["11:00", "14:30", "18:00"]


@pytest.mark.rule("C2")
def test_a_schedule_survives_compaction(timed_host):
    timed_host.agent("Alarm", "a").configure()
    timed_host.advance(5 * HOUR)
    runs = get_runs(timed_host)
    assert timed_host.admin.compact(ALARM)["to"] > 1
    timed_host.crash()
    timed_host.advance(2 * HOUR)
    assert get_runs(timed_host) == [*runs, "15:00", "16:00"]
    assert get_next_times(timed_host) == [("ring", "17:00"), ("sweep", "12:00"), ("sweep", "00:00")]
