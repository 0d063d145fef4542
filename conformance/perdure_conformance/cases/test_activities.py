"""Activities: functions of the app that run in worker processes of the host."""

import asyncio
import os
import signal
import sys
import threading
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

from perdure_conformance.server import Reply
from perdure_conformance.server_process import ServerProcess
from perdure_conformance.waiting import TIMEOUT_SECONDS, wait_until, wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import InvocationError, PerdureError
from perdure_host.build import Source, build
from perdure_host.settings import load_settings
from perdure_host.testing.clock import ControllableClock

APP = GUESTS / "activities"
HOUR_MICROSECONDS = 3600 * 10**6


@pytest.fixture(autouse=True)
def local_workers(set_host_variable, host_settings):
    """The cases inspect the workers' processes, so the host must be on this machine."""
    set_host_variable("ACTIVITY_VARIABLE", "from the host")
    if host_settings.get("database"):
        # A database does not remember the source that an earlier host was given.
        host_settings["allow_activities"] = True


def add_route(server, path, *commands):
    """Returns a URL that gives each attempt the next of `commands`, and then the last one again."""
    server.routes[path] = lambda _: Reply(commands[min(len(server.seen(path)), len(commands)) - 1].encode())
    return server.url + path


def is_running(process_id):
    """A zombie does not count: an orphan stays one in a container that has no init process."""
    try:
        os.kill(process_id, 0)
        return sys.platform != "linux" or Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except ProcessLookupError, FileNotFoundError:
        return False


def list_process_ids(server, path):
    """Returns the ids of a hanging worker and its child, once both have reported."""
    return (
        [int(request.body) for request in (*server.seen(path), *server.seen(f"{path}/child"))]
        if server.seen(f"{path}/child")
        else []
    )


async def wait_for_exit(process_ids):
    assert process_ids
    await wait_until_async(lambda: not any(map(is_running, process_ids)))


@pytest.mark.rule("A1")
async def test_an_activity_runs_natively_with_typed_values_and_the_agents_context(world):
    await world.deploy(APP, env={"region": "default"})
    biller = world.agent("Biller")
    billed = await biller.bill({"amount": Decimal("9.90"), "due": date(2030, 1, 31)})
    assert billed == [{"amount": "10.90", "due": "2030-01-31"}, {"amount": "17.00", "due": "2030-01-31"}]
    assert "hunter2" not in str(await world.oplog(world.id("Biller")))

    context = await biller.describe()
    assert context.pop("platform") != "wasi"
    assert context == {"agent": world.id("Biller"), "region": "default", "variable": "from the host"}
    await world.admin.set_config("region", "eu")
    assert (await biller.describe())["region"] == "eu"


@pytest.mark.rule("A1")
async def test_replay_never_runs_a_finished_activity(world, server):
    await world.deploy(APP)
    url = add_route(server, "/a", "ok")
    async for _ in world.each_crash():
        server.requests.clear()
        call = lambda: world.agent("Biller").run.with_key("k")("once", url=url, count=2)  # noqa: E731
        assert await world.retry_across_crashes(call) == ["ok", "ok"]
        keys = [request.key for request in server.requests]
        assert len(set(keys)) == 2 and len(keys) <= 3
        assert keys == sorted(keys, key=keys.index), "only the unfinished call is repeated"
    starts = await world.oplog(world.id("Biller"), "start")
    assert [(start["function"], start["effect"]) for start in starts] == [("activities.start", "write-remote")] * 2


@pytest.mark.rule("A1")
async def test_queries_and_snapshot_hooks_cannot_use_activities(world, server):
    await world.deploy(APP)
    with pytest.raises(InvocationError, match="ReadOnlyError"):
        await world.agent("Biller").run_in_query(server.url)
    assert not server.requests
    assert await world.agent("HookedBiller").get_text() == "abab"
    await world.wait_until_idle()
    assert "ReadOnlyError" in (await world.admin.get(world.id("HookedBiller")))["snapshots"]["skipped"]


@pytest.mark.rule("A1", "A5")
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("missing argument", "TypeError: repeat_text.*missing a required argument: 'count'"),
        ("wrong type", "TypeError: bad argument to repeat_text: count: expected int"),
        ("secret argument", "TypeError: an argument of repeat_text holds a placeholder"),
        ("secret inside", r"ActivityError: RuntimeError: secret\('key'\) works only in agent code"),
        ("C_LIBRARY", "RuntimeError: 'C_LIBRARY' exists only in activities"),
        ("PROCESS_ID", "RuntimeError: 'PROCESS_ID' exists only in activities"),
    ],
)
async def test_misuse_is_reported(world, kind, message):
    await world.deploy(APP)
    with pytest.raises(InvocationError, match=message):
        await world.agent("Biller").misuse(kind)


@pytest.mark.rule("A2")
async def test_declared_errors_keep_their_class_and_others_are_wrapped(world, server):
    await world.deploy(APP)
    biller = world.agent("Biller")
    declined = await biller.run("hourly", url=add_route(server, "/declined", "decline"))
    assert declined == {"class": "Expired", "text": "card expired", "reason": "card expired"}

    failed = await biller.run("once", url=add_route(server, "/failed", "disconnect"))
    assert (failed["class"], failed["code"], failed["type"]) == ("ActivityError", "exception", "ConnectionError")
    assert failed["message"] == "cannot reach postgresql://***@db/billing"
    assert 'File "app.py"' in failed["traceback"] and "in obey_server" in failed["traceback"]
    assert len(server.requests) == 2
    output = await world.output(world.id("Biller"))
    assert output.startswith("obeying decline\nobeying disconnect\n") and failed["traceback"] in output
    assert "hunter2" not in output
    subclass = await biller.run("once", url=add_route(server, "/subclass", "time out"))
    assert subclass == {"class": "TimeoutError", "text": "no reply"}, "the guest lacks the subclass"
    assert await world.admin.verify(world.id("Biller")) == []


@pytest.mark.rule("A2", "G1")
async def test_oversized_values_are_refused(world):
    await world.start(max_payload_bytes=10_000)
    await world.deploy(APP)
    biller = world.agent("Biller")
    assert await biller.repeat("é", 4000) == 4000
    for error in (await biller.repeat("é", 5000), await biller.repeat("é", 0, 5000)):
        assert error["code"] == "too-large" and "max_payload_bytes" in error["message"]
    assert await world.output(world.id("Biller")) == "written by native code\n" * 2
    await world.start(max_payload_bytes=100 << 20)
    assert await world.agent("Biller").repeat("x", 2, 5 << 20) == 10 << 20


@pytest.mark.rule("A3")
async def test_retries_follow_the_policy_under_one_key(world, server):
    await world.deploy(APP)
    biller = world.agent("Biller")
    assert await biller.run("retries", url=add_route(server, "/a", "disconnect", "disconnect", "ok")) == ["ok"]
    assert (await biller.run("retries", url=add_route(server, "/b", "disconnect")))["type"] == "ConnectionError"
    assert (await biller.run("retries", url=add_route(server, "/c", "fail")))["type"] == "KeyError"
    assert [len(server.seen(path)) for path in ("/a", "/b", "/c")] == [3, 3, 1]
    assert len({request.key for request in server.requests}) == 3


@pytest.mark.rule("A3")
async def test_retry_counts_and_delays_survive_crashes_and_hold_no_instance(world, server):
    await world.start(clock=(clock := ControllableClock()))
    await world.deploy(APP)
    url = add_route(server, "/a", "fail")
    await world.agent("Biller").run.with_key("k").send("hourly", url=url)
    for attempt_count in (1, 2):
        await wait_until_async(lambda: len(server.requests) == attempt_count)  # noqa: B023
        await wait_until_async(lambda: not world.host.runtime.get_stats().instance_count)
        await world.wait_until_idle()
        await world.crash()
        await world.wait_until_idle()
        assert (await world.admin.get(world.id("Biller")))["status"] == "sleeping"
        assert len(server.requests) == attempt_count
        clock.jump_to(clock.now() + HOUR_MICROSECONDS)
        await world.host.runtime.wake_due_agents()
    assert (await world.agent("Biller").run.with_key("k")("hourly", url=url))["type"] == "KeyError"
    assert len(server.requests) == 3 and len({request.key for request in server.requests}) == 1


@pytest.mark.rule("A3")
async def test_a_timeout_kills_the_attempt_and_its_children(world, server):
    await world.deploy(APP)
    assert await world.agent("Biller").run("retries", url=add_route(server, "/a", "hang", "ok")) == ["ok"]
    await wait_for_exit([int(server.seen(path)[0].body) for path in ("/a", "/a/child")])
    [attempt] = await world.oplog(world.id("Biller"), "attempt")
    assert attempt["reason"] == "the activity run_with_retries did not finish within 2 s"


@pytest.mark.rule("A3")
async def test_a_segfault_repeats_only_its_own_attempt(world, server):
    await world.deploy(APP)
    gate = server.hold("/bystander")
    bystander = asyncio.ensure_future(world.agent("Biller", "bystander").run("once", url=f"{server.url}/bystander"))
    await wait_until_async(lambda: server.requests)
    biller = world.agent("Biller")
    assert await biller.run("once", url=add_route(server, "/a", "segfault", "ok")) == ["ok"]
    assert len({request.key for request in server.seen("/a")}) == 1
    failure = await biller.run("once", url=add_route(server, "/b", "segfault"))
    assert (failure["code"], len(server.seen("/b"))) == ("worker-died", 3) and "SIGSEGV" in failure["message"]
    assert "in obey_server" in await world.output(world.id("Biller"))
    gate.set()
    assert len(await bystander) == len(server.seen("/bystander")) == 1


@pytest.mark.rule("A3")
def test_no_worker_outlives_a_killed_host(perdure, server):
    call = f'Biller("a").run("once", url="{add_route(server, "/a", "hang", "ok")}")'
    host = perdure.start("run", APP, call)
    process_ids = wait_until(lambda: list_process_ids(server, "/a"))
    os.kill(host.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, process_ids)))
    assert perdure.json("run", APP, call) == [["ok"]]
    assert len(server.seen("/a")) == 2 and len({request.key for request in server.requests}) == 1
    assert not is_running(int(server.seen("/a")[1].body))


@pytest.mark.rule("A4")
async def test_activities_run_in_parallel_up_to_the_limit_of_workers(world, server):
    await world.start(max_activity_workers=3)
    await world.deploy(APP)
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)
    server.routes["/a"] = lambda _: Reply(b"%d" % barrier.wait())
    assert sorted(await world.agent("Biller").gather([f"{server.url}/a"] * 6)) == [*"001122"]
    assert len({request.body for request in server.requests}) == 3
    assert len({request.key for request in server.requests}) == 6


@pytest.mark.rule("A4")
@pytest.mark.parametrize("method", ["abandon", "race_and_cancel"])
async def test_cancelling_a_task_or_a_future_kills_the_attempt(world, server, method):
    await world.deploy(APP)
    server.routes["/gate"] = lambda _: wait_until(lambda: server.seen("/a/child")) and Reply(b"fast")
    result = await getattr(world.agent("Biller"), method)(add_route(server, "/a", "hang"), f"{server.url}/gate")
    assert result == (True if method == "abandon" else [True, "fast", [True, False], "cancelled"])
    await wait_for_exit(list_process_ids(server, "/a"))
    assert await world.admin.verify(world.id("Biller")) == []


@pytest.mark.rule("A4")
@pytest.mark.parametrize("method", ["run", "begin"])
async def test_cancelling_the_invocation_kills_the_attempt(world, server, method):
    await world.deploy(APP)
    arguments = {"url": add_route(server, "/a", "hang")} | ({"name": "once"} if method == "run" else {})
    call = asyncio.ensure_future(getattr(world.agent("Biller"), method).with_key("k")(**arguments))
    process_ids = await wait_until_async(lambda: list_process_ids(server, "/a"))
    if method == "begin":
        with pytest.raises(InvocationError, match="ReadOnlyError"):
            await world.agent("Biller").peek()
    await world.admin.cancel(world.id("Biller"), "k", running=True)
    with pytest.raises(InvocationError) as raised:
        await call
    assert raised.value.code == "cancelled"
    await wait_for_exit(process_ids)
    assert await world.admin.verify(world.id("Biller")) == []


@pytest.mark.rule("A4")
async def test_a_started_activity_finishes_and_its_future_survives_a_snapshot(world, server):
    await world.deploy(APP)
    await world.agent("Biller").begin(add_route(server, "/a", "ok"))
    assert [request.answered for request in server.requests] == [True]
    await world.wait_until_idle()
    await world.crash()
    assert await world.agent("Biller").collect() == ["ok", "ok"]
    assert (await world.admin.get(world.id("Biller")))["recovery"]["replayed"] == 0
    assert await world.agent("Biller").peek() == "ok"
    with pytest.raises(InvocationError, match="cannot leave the agent"):
        await world.agent("Biller").leak_future()

    await world.agent("Biller").operate(server.url)
    assert await world.admin.verify(world.id("Biller")) == []
    assert sorted(request.path for request in server.requests) == ["/a", "/awaited", "/unawaited"]


@pytest.mark.rule("A4", "U8")
async def test_a_fork_keeps_finished_activities_and_a_revert_stops_a_running_one(world, server):
    await world.deploy(APP)
    await world.agent("Biller").run("once", url=add_route(server, "/a", "ok"))
    await world.agent("Biller").run.send("once", url=add_route(server, "/b", "hang"))
    process_ids = await wait_until_async(lambda: list_process_ids(server, "/b"))
    reverted = await world.admin.revert(world.id("Biller"))
    assert [entry["function"] for entry in reverted["not_undone"]] == ["activities.start"]
    await wait_for_exit(process_ids)
    phantom = (await world.admin.fork(world.id("Biller")))["id"].rpartition("[")[2][:-1]
    assert await world.agent("Biller")[phantom].run("once", url=f"{server.url}/a") == ["ok", "ok"]
    assert len({request.key for request in server.seen("/a")}) == len(server.seen("/a")) == 2


@pytest.mark.rule("A5")
async def test_an_agent_runs_its_own_revision_until_an_update_between_retries(world, server):
    await world.start(clock=(clock := ControllableClock()))
    await world.deploy(APP)
    url = add_route(server, "/a", "ok", "ok", "fail")
    await world.agent("Biller").run("hourly", url=url)
    await world.deploy("activities_next.py", as_overlay=True)
    await world.crash()
    await world.agent("Biller").run.with_key("k").send("hourly", url=url, count=2)
    await wait_until_async(lambda: world.oplog(world.id("Biller"), "attempt"))
    assert (await world.agent("Biller", "new").run("hourly", url=url))[0].startswith("fixed")

    assert (await world.admin.update(world.id("Biller")))["status"] == "succeeded"
    clock.jump_to(clock.now() + HOUR_MICROSECONDS)
    replies = await world.agent("Biller").run.with_key("k")("hourly", url=url, count=2)
    assert replies == ["ok", "ok", f"fixed {server.requests[2].key}"] and len(server.requests) == 3


@pytest.mark.rule("A6")
async def test_a_components_activities_need_the_setting(world, server):
    cache_dir = load_settings().cache_dir
    component = await asyncio.to_thread(build, Source(APP, cache_dir), cache_dir, lambda _: None)
    await world.start(allow_activities=False)
    with pytest.raises(PerdureError, match="--allow-activities"):
        await world.deploy(component)
    assert not await world.admin.revisions()
    await world.start(allow_activities=True)
    await world.deploy(component)
    url = add_route(server, "/a", "ok")
    assert await world.agent("Biller").run("once", url=url) == ["ok"]

    await world.start(allow_activities=False)
    with pytest.raises(PerdureError, match="--allow-activities"):
        await world.agent("Biller").run.with_key("k")("once", url=url)
    assert (await world.admin.get(world.id("Biller")))["status"] == "blocked" and len(server.requests) == 1
    await world.deploy(APP)
    await wait_until_async(lambda: len(server.requests) == 2)
    assert await world.agent("Biller").run.with_key("k")("once", url=url) == ["ok", "ok"]


@pytest.mark.rule("A6")
def test_a_deployment_through_a_server_needs_the_flag(perdure, data_directory):
    served = ServerProcess(perdure)
    assert "--allow-activities" in perdure("deploy", APP, "--allow-activities", status=1).stderr
    served.stop()
    served = ServerProcess(perdure, "--allow-activities")
    assert perdure.json("run", APP, 'Biller("a").repeat("ab", 2)') == [4]
    served.stop()
    assert "--allow-activities" in perdure("call", 'Biller("a").repeat("ab", 2)', status=1).stderr
    assert perdure.json("call", "--allow-activities", 'Biller("a").repeat("ab", 2)') == [4]
    served = ServerProcess(perdure, APP)
    assert perdure.json("run", APP, 'Biller("b").repeat("ab", 3)') == [6]
    served.stop()
    assert perdure.json("call", 'Biller("b").repeat("ab", 4)') == [8]
