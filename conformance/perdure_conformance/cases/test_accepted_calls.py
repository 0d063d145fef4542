"""Calls that nobody waits for: what a trap and a revert do to them, and how their failures are reported."""

import asyncio
import json
import logging

import pytest

from perdure_conformance.server_process import ServerProcess
from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import InvocationError


async def wait_for_field(world, name, expected):
    async def is_reached():
        return (await world.admin.get(world.id("Recorder")))[name] == expected

    await wait_until_async(is_reached)


async def send_behind_a_trap(world, server, labels, method="abort"):
    """Returns the event that lets the trap happen."""
    await world.deploy("managed.py")
    gate = server.hold("/trap")
    await getattr(world.agent("Recorder"), method).with_key("trap").send(f"{server.url}/trap")
    await wait_until_async(lambda: server.requests)
    for label in labels:
        await world.agent("Recorder").add.with_key(label).send(label)
    return gate


@pytest.mark.rule("U8", "O11")
@pytest.mark.parametrize("crashes", [False, True])
async def test_calls_queued_behind_a_trap_run_in_order_after_the_revert(world, server, crashes):
    (await send_behind_a_trap(world, server, "abc")).set()
    await wait_for_field(world, "status", "failed")
    if crashes:
        await world.crash()
    with pytest.raises(InvocationError, match=r"has failed.*this call then runs"):
        await world.agent("Recorder").add.with_key("b")("b")
    result = await world.admin.revert(world.id("Recorder"))
    assert (result["queued"], result["dropped"]) == (3, [])
    if crashes:
        await world.crash()
    assert await world.agent("Recorder").add.with_key("b")("b") == ["a", "b"]
    assert await world.agent("Recorder").add("d") == ["a", "b", "c", "d"]
    with pytest.raises(InvocationError, match="reverted"):
        await world.agent("Recorder").abort.with_key("trap")(f"{server.url}/trap")
    await world.crash()
    assert await world.agent("Recorder").get_labels() == ["a", "b", "c", "d"]
    assert len(server.requests) == 1


@pytest.mark.rule("U8")
async def test_a_revert_drops_queued_calls_on_request_and_lists_them(world, server):
    (await send_behind_a_trap(world, server, "ab")).set()
    await wait_for_field(world, "status", "failed")
    result = await world.admin.revert(world.id("Recorder"), drop_queued=True)
    assert [(call["key"], call["arguments"]) for call in result["dropped"]] == [(x, {"label": x}) for x in "ab"]
    with pytest.raises(InvocationError, match="reverted"):
        await world.agent("Recorder").add.with_key("a")("a")
    assert await world.agent("Recorder").add("c") == ["c"]


@pytest.mark.rule("U8", "O11")
async def test_a_call_whose_caller_got_the_failure_does_not_run_after_the_revert(world, server):
    gate = await send_behind_a_trap(world, server, "a")
    call = asyncio.create_task(world.agent("Recorder").add.with_key("awaited")("awaited"))
    joining = asyncio.create_task(world.agent("Recorder", f"{world.name}-b").join(world.name))
    await wait_for_field(world, "pending", 4)
    gate.set()
    with pytest.raises(InvocationError, match="has failed"):
        await call
    assert await joining == "agent-failed"
    await world.admin.revert(world.id("Recorder"))
    assert await world.agent("Recorder").add("b") == ["a", "b"]


@pytest.mark.rule("U8")
async def test_a_revert_drops_what_the_undone_invocation_sent_to_its_own_agent(world, server):
    (await send_behind_a_trap(world, server, "a", "send_to_self")).set()
    await wait_for_field(world, "status", "failed")
    result = await world.admin.revert(world.id("Recorder"))
    assert [call["arguments"] for call in result["dropped"]] == [{"label": "sent to self"}]
    assert [entry["function"] for entry in result["not_undone"]] == ["http.start"]
    assert await world.agent("Recorder").add("b") == ["a", "b"]


@pytest.mark.rule("U8", "D9")
async def test_a_revert_keeps_another_agents_timer_and_never_repeats_one_that_began(world, server):
    await world.deploy("managed.py")
    recorder, other = world.agent("Recorder"), world.agent("Recorder", f"{world.name}-b")
    await recorder.add("a")
    await other.schedule_call(world.name, 0.001, "abort", server.url)
    await wait_for_field(world, "status", "failed")
    [due] = await world.oplog(world.id("Recorder"), "due")
    result = await world.admin.revert(world.id("Recorder"), to=due["index"] - 1)
    assert [call["method"] for call in result["dropped"]] == ["abort"]
    await recorder.add("undone")
    await other.schedule_call(world.name, 3600, "add", "later")
    await world.admin.revert(world.id("Recorder"))
    await world.crash()
    assert await world.agent("Recorder").add("b") == ["a", "b"]
    assert [call["method"] for call in (await world.admin.get(world.id("Recorder")))["scheduled"]] == ["add"]
    assert len(server.requests) == 1


@pytest.mark.rule("U8")
async def test_reverting_a_revert_runs_no_kept_call_twice(world, server):
    (await send_behind_a_trap(world, server, "a")).set()
    await wait_for_field(world, "status", "failed")
    await world.admin.revert(world.id("Recorder"))
    assert await world.agent("Recorder").add.with_key("a")("a") == ["a"]
    [reverted] = await world.oplog(world.id("Recorder"), "reverted")
    await world.admin.revert(world.id("Recorder"), to=reverted["index"])
    assert await world.agent("Recorder").add("b") == ["b"]


@pytest.mark.rule("O10")
def test_the_failure_of_a_sent_or_scheduled_call_is_logged_counted_and_shown(perdure):
    serving = ServerProcess(perdure, GUESTS / "managed.py")
    assert serving.post("/call/Recorder/a/fail", {"message": "reported to its caller"}).status == 422
    assert serving.post("/send/Recorder/a/fail", {"message": "sent"}).status == 202
    serving.post("/call/Recorder/b/schedule_call", {"name": "a", "seconds": 0.01, "method": "fail", "argument": "due"})

    def get_errors():
        return [line for line in map(json.loads, list(serving.log)) if line["level"] == "error"]

    wait_until(lambda: len(get_errors()) == 2)
    for line, message in zip(get_errors(), ["sent", "due"], strict=True):
        assert line["message"].endswith(f'Recorder("a").fail failed: ValueError: {message}')
        assert "in fail" in line["traceback"]
    metrics = serving.get("/metrics", serving.token).body.decode()
    assert 'perdure_background_call_failures_total{method="fail",type="Recorder"} 2.0' in metrics
    failure = serving.admin("get", agent='Recorder("a")')["last_failure"]
    assert (failure["method"], failure["type"], failure["message"]) == ("fail", "ValueError", "due")
    assert "ValueError: due" in perdure("agent", "get", 'Recorder("a")').stdout


@pytest.mark.rule("O10", "G5")
async def test_an_embedding_application_gets_the_traceback_without_control_codes(world, data_directory, caplog):
    await world.deploy("managed.py")
    await world.agent("Recorder").fail.send("\x1b[2J")
    [record] = await wait_until_async(lambda: [record for record in caplog.records if record.levelno == logging.ERROR])
    assert "in fail" in record.getMessage() and "\x1b" not in record.getMessage()
