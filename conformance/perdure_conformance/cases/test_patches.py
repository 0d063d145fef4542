"""Changing the code under an invocation that waits, and what a divergence reports."""

import json

import pytest

from perdure_conformance.waiting import wait_until_async
from perdure_conformance.world import GUESTS


async def update_to(world, version, agent_id=None):
    revision = await world.deploy("effects", env={"VERSION": version})
    return await world.admin.update(agent_id or world.id("Refunds"), revision)


async def start_refund(world, server):
    """Starts a refund that posts 5 and then waits, and returns its approval."""
    approval, request_count = await world.agent("Refunds").create_approval(), len(server.requests)
    await world.agent("Refunds").refund.with_key("k").send(server.url, 5, True)
    await wait_until_async(lambda: len(server.requests) > request_count)
    await world.wait_until_idle()
    return approval


@pytest.mark.rule("U9")
async def test_a_patch_reaches_an_invocation_that_awaits_a_promise(world, server):
    await world.deploy("effects")
    approval = await start_refund(world, server)
    assert (await update_to(world, "cents"))["code"] == "UPDATE_REPLAY_FAILED"
    assert (await update_to(world, "patched"))["status"] == "succeeded"
    await world.crash()
    assert await world.agent("Refunds").get_amounts() == [5]
    await world.admin.complete_promise(approval, "true")
    assert await world.agent("Refunds").refund.with_key("k")(server.url, 5, True) == [5, 600]
    assert [json.loads(request.body) for request in server.requests] == [5, 600]
    assert [entry["name"] for entry in await world.oplog(world.id("Refunds"), "patched")] == ["refund-in-cents"]

    await world.crash()
    fork_id = (await world.admin.fork(world.id("Refunds")))["id"]
    assert await world.agent("Refunds")[fork_id[-37:-1]].refund(server.url, 8, False) == [5, 600, 800]
    # The old branch is needed until a snapshot covers the history that it wrote.
    assert (await update_to(world, "cents"))["status"] == "failed"
    for dollars in (1, 2):
        await world.agent("Refunds").refund(server.url, dollars, False)
    await world.wait_until_idle()
    assert await world.admin.verify(world.id("Refunds")) == []
    assert (await update_to(world, "cents"))["status"] == "succeeded"
    assert await world.agent("Refunds").refund(server.url, 3, False) == [5, 600, 100, 200, 300]


@pytest.mark.rule("U9")
async def test_a_later_revision_may_omit_the_call_while_the_invocation_waits(world, server):
    await world.deploy("effects", env={"VERSION": "patched"})
    approval = await start_refund(world, server)
    assert (await update_to(world, "dollars"))["status"] == "failed"
    assert (await update_to(world, "cents"))["status"] == "succeeded"
    await world.admin.complete_promise(approval, "true")
    assert await world.agent("Refunds").refund.with_key("k")(server.url, 5, True) == [500, 600]


@pytest.mark.rule("U9", "U8")
async def test_a_revert_leaves_no_marker_for_the_history_that_follows(world, server):
    await world.deploy("effects")
    refunds = world.agent("Refunds")
    await refunds.refund(server.url, 1, False)
    last_index = len(await world.oplog(world.id("Refunds")))
    await update_to(world, "patched")
    assert await refunds.refund(server.url, 2, False) == [1, 200]
    await world.admin.revert(world.id("Refunds"), last_index)
    assert await refunds.refund(server.url, 2, False) == [1, 2]
    assert (await update_to(world, "patched"))["status"] == "succeeded"
    assert await refunds.refund(server.url, 3, False) == [1, 2, 300]


@pytest.mark.rule("O7")
async def test_a_divergence_names_the_line_and_the_part_of_the_request(world, server):
    await world.deploy("effects")
    await world.agent("Refunds").make_requests(server.url)
    source_lines = (GUESTS / "effects/patches.py").read_text().splitlines()
    for version, statement, difference in [
        ("body", "# request", "the body"),
        ("path", "# request", "the path"),
        ("query", "# request", "the query"),
        ("header", "# request", "the header Authorization"),
        ("no header", "# request", "a header that is no longer sent"),
        ("argument", "record_refund(500", "the argument amount"),
        ("private", "record_refund(500", "a private or long argument"),
        ("message", "# message", "the arguments"),
        ("clock", "# clock", None),
        ("result", "# result", None),
    ]:
        details = (await update_to(world, version))["details"]
        line_number = next(number for number, line in enumerate(source_lines, 1) if statement in line)
        assert f"effects/patches.py:{line_number}, in Refunds.make_requests" in details
        assert f"The requests differ in {difference}." in details if difference else "differ in" not in details
        assert "credential" not in details
