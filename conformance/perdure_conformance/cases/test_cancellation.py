"""Cancelling an invocation that is running."""

import asyncio

import pytest

from perdure_conformance.server_process import ServerProcess
from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import InvocationError
from perdure_host.errors import Conflict, NotFound

pytestmark = pytest.mark.rule("R2")


async def start_waiting(world, server, method, *arguments, is_held):
    """Sends `method` with the key `k`, and returns once it waits."""
    await world.deploy("teamwork")
    server.hold("/held")
    handle = getattr(world.agent("Cancellable"), method).with_key("k")
    await handle.send(server.url, *arguments)
    await (wait_until_async(lambda: server.seen("/held")) if is_held else world.wait_until_idle())
    return handle


async def assert_cancelled(pending):
    with pytest.raises(InvocationError) as raised:
        await pending
    assert raised.value.code == "cancelled"


def list_paths(server):
    return [request.path for request in server.requests if request.path != "/held"]


@pytest.mark.parametrize("wait", ["request", "operation", "sleep", "promise"])
async def test_a_sync_method_runs_its_finally_block_and_saga(world, server, wait):
    block = await start_waiting(world, server, "block", wait, is_held=wait in ("request", "operation"))
    agent_id = world.id("Cancellable")
    with pytest.raises(Conflict, match="--running"):
        await world.admin.cancel(agent_id, "k")
    await world.admin.cancel(agent_id, "k", running=True)
    await assert_cancelled(block(server.url, wait))
    await world.admin.cancel(agent_id, "k", running=True)
    assert list_paths(server) == ["/cleanup", "/undo"]
    assert (await world.admin.get(agent_id))["last_failure"] is None
    await world.admin.crash(agent_id)
    assert await world.agent("Cancellable").list_events() == ["waiting", "cleaned"]
    assert await world.admin.verify(agent_id) == []
    assert list_paths(server) == ["/cleanup", "/undo"]


async def test_an_open_request_is_closed_before_the_cleanup(world, server):
    block = await start_waiting(world, server, "block", "request", is_held=True)
    await block.cancel("k")
    await assert_cancelled(block(server.url, "request"))
    calls = [entry for entry in await world.oplog(world.id("Cancellable")) if entry["kind"] in ("start", "end")]
    assert (calls[1]["start"], calls[1]["cancelled"]) == (calls[0]["index"], True)


@pytest.mark.parametrize("wait", ["await", "request", "operation", "async operation"])
async def test_each_task_of_an_async_method_is_cancelled_once(world, server, wait):
    method = await start_waiting(world, server, "wait_in_tasks", wait, is_held=wait != "await")
    await method.cancel("k")
    await assert_cancelled(method(server.url, wait))
    events = await world.agent("Cancellable").list_events()
    assert sorted(events[-2:]) == ["sibling cleaned", "waiter cleaned"]
    assert await world.admin.verify(world.id("Cancellable")) == []


async def test_a_method_that_handles_the_cancellation_keeps_its_result(world, server):
    ignore, gate = await start_waiting(world, server, "ignore", is_held=True), server.hold("/after")
    await ignore.cancel("k")
    await wait_until_async(lambda: server.seen("/after"))
    # Neither a second request nor a recovery delivers the cancellation again.
    await ignore.cancel("k")
    await world.admin.crash(world.id("Cancellable"))
    gate.set()
    assert await ignore(server.url) == "handled"
    with pytest.raises(Conflict, match="has finished"):
        await ignore.cancel("k")
    assert await world.admin.verify(world.id("Cancellable")) == []


async def test_a_cancellation_survives_a_crash_at_any_commit(world, server):
    await world.deploy("teamwork")
    async for _ in world.each_crash():
        url = f"{server.url}/{world.name}"

        async def run_and_cancel(url=url):
            block = world.agent("Cancellable").block.with_key("k")
            await block.send(url, "sleep")
            await wait_until_async(world.agent("Cancellable").list_events)
            await block.cancel("k")
            try:
                await block(url, "sleep")
            except InvocationError as error:
                return error.code

        assert await world.retry_across_crashes(run_and_cancel) == "cancelled"
        assert len({request.key for request in server.requests if world.name in request.path}) == 2


async def test_a_cancellation_waits_for_an_interrupted_agent_and_spares_the_next_call(world, server):
    block, agent_id = await start_waiting(world, server, "block", "sleep", is_held=False), world.id("Cancellable")
    following = asyncio.ensure_future(block.with_key("next")(f"{server.url}/next", "request"))
    await world.admin.interrupt(agent_id)
    await block.cancel("k")
    await world.admin.update(agent_id, await world.deploy("teamwork", env={"changed": "yes"}))
    assert list_paths(server) == []
    await world.admin.resume(agent_id)
    await assert_cancelled(block(server.url, "sleep"))
    assert await following is None
    assert await world.admin.verify((await world.admin.fork(agent_id))["id"]) == []
    await world.admin.revert(agent_id, invocations=2)
    assert await block.with_key("again")(f"{server.url}/again", "request") is None


async def test_an_agent_cancels_the_call_that_it_started(world, server):
    await world.deploy("teamwork")
    parent, _ = world.agent("Cancellable"), server.hold("/held")
    await parent.start_child(f"{world.name}-child", server.url)
    await wait_until_async(lambda: server.seen("/held"))
    assert await parent.cancel_child(False) == [False]
    assert await parent.cancel_child(True) == [True, "cancelled"]
    assert list_paths(server) == ["/cleanup", "/undo"]
    with pytest.raises(NotFound):
        await parent.block.cancel("unknown")


@pytest.mark.rule("G4")
def test_only_its_principal_or_the_admin_cancels_a_call(perdure, server):
    serving = ServerProcess(perdure, GUESTS / "teamwork")
    owner, other = (perdure("token", "create", name).stdout.strip() for name in ("owner", "other"))
    arguments = {"url": server.url, "wait": "sleep"}
    for key, token in [("first", owner), ("second", serving.token), ("third", None)]:
        assert serving.post("/send/Cancellable/a/block", arguments, key=key, token=owner).status == 202
        wait_until(lambda: serving.admin("get", agent='Cancellable("a")')["status"] == "sleeping")
        assert serving.post("/cancel/Cancellable/a", key=key).status == 401
        assert serving.post("/cancel/Cancellable/a", key=key, token=other).status == 404
        fields = {"agent": 'Cancellable("a")', "key": key}
        assert serving.post("/client/cancel", fields | {"running": True}, token=other).status == 404
        assert serving.post("/client/read_items", fields, token=other).status == 404
        assert serving.post("/cancel/Cancellable/a", token=owner).status == 400
        if token:
            assert serving.post("/cancel/Cancellable/a", key=key, token=token).json == {"cancelled": True}
        else:
            perdure("agent", "cancel", 'Cancellable("a")', key, "--running")
        assert serving.post("/call/Cancellable/a/block", arguments, key=key, token=owner).error == (410, "cancelled")
    assert serving.post("/client/delete", {"agent": 'Cancellable("a")'}, token=owner).status == 404
    assert list_paths(server) == ["/cleanup", "/undo"] * 3
