"""Revert, fork, delete, and the state at a past index."""

import asyncio
import contextlib

import pytest

from perdure_conformance.cases.revisions import call, deploy_both, get_agent, update
from perdure_conformance.waiting import wait_until_async
from perdure_host import PerdureError
from perdure_host.errors import Conflict

pytestmark = pytest.mark.rule("U8")
PHANTOM = "123e4567-e89b-12d3-a456-426614174000"


async def last_index(world, agent_type, kind=None):
    await world.wait_until_idle()
    return (await world.oplog(world.id(agent_type), kind))[-1]["index"]


@pytest.mark.rule("O9")
async def test_reverting_one_invocation_undoes_exactly_the_last_successful_call(world):
    await world.deploy("state")
    await world.agent("Tally").add(1)
    with pytest.raises(PerdureError, match="expected int"):
        await world.agent("Tally").add("5")
    await world.agent("Tally").add.with_key("good")(5)
    before = await world.oplog(world.id("Tally"))
    await world.admin.revert(world.id("Tally"), invocations=1)
    after = await world.oplog(world.id("Tally"))
    assert [entry["kind"] for entry in after] == [*(entry["kind"] for entry in before), "reverted"]
    await world.crash()
    with pytest.raises(PerdureError) as refused:
        await world.agent("Tally").add.with_key("good")(5)
    assert refused.value.code == "reverted"
    assert await world.agent("Tally").add(1) == 2
    with pytest.raises(PerdureError, match="2 invocations that can be undone"):
        await world.admin.revert(world.id("Tally"), invocations=3)


async def test_a_revert_lists_remote_writes_and_refuses_to_cut_one(world, server):
    await world.deploy("state")
    await world.agent("Tally").pay(server.url)
    start = await last_index(world, "Tally", "start")
    with pytest.raises(PerdureError, match="between the Start"):
        await world.admin.revert(world.id("Tally"), to=start)
    result = await world.admin.revert(world.id("Tally"), to=start - 1)
    assert [entry["index"] for entry in result["not_undone"]] == [start]
    await world.agent("Tally").pay(server.url)
    assert await world.agent("Tally").add() == 11
    assert len({request.key for request in server.requests}) == len(server.requests) == 2


@pytest.mark.rule("O11")
async def test_a_revert_recovers_a_failed_agent(world):
    _, new = await deploy_both(world)
    await world.agent("Tally").add(5)
    with pytest.raises(PerdureError, match="status 3"):
        await world.agent("Tally").leave()
    assert await world.admin.state(world.id("Tally")) == {"total": 5}
    assert (await update(world, "Tally", new, "auto"))["code"] == "UPDATE_AGENT_FAILED"
    await world.admin.revert(world.id("Tally"))
    assert await world.agent("Tally").add() == 6


@pytest.mark.parametrize(("drop_queued", "expected"), [(False, ["reverted", 12]), (True, ["reverted", "reverted"])])
async def test_a_revert_cancels_the_waiting_invocation(world, drop_queued, expected):
    await world.deploy("state")
    await world.agent("Tally").add(5)
    calls = asyncio.gather(world.agent("Tally").nap(3600), world.agent("Tally").add(7), return_exceptions=True)
    await wait_until_async(lambda: count_pending(world, 2))
    await world.wait_until_idle()
    await world.admin.revert(world.id("Tally"), drop_queued=drop_queued)
    assert [getattr(outcome, "code", outcome) for outcome in await calls] == expected
    await world.crash()
    agent = await get_agent(world, "Tally")
    assert (agent["status"], agent["wake_at"]) == ("idle", None)
    assert await world.agent("Tally").add() == (6 if drop_queued else 13)


async def count_pending(world, count):
    return (await get_agent(world, "Tally"))["pending"] == count


@pytest.mark.rule("S17")
async def test_a_revert_reaches_back_past_collected_snapshots_and_can_be_reverted(world):
    await world.deploy("state")
    for size in range(5000, 5005):
        await world.agent("Blob").fill(size)
    end = await last_index(world, "Blob")
    await world.admin.revert(world.id("Blob"), invocations=4)
    await world.crash()
    assert await world.agent("Blob").size() == 5000
    await world.admin.revert(world.id("Blob"), to=end)
    await world.crash()
    assert await world.agent("Blob").size() == 5004
    assert await world.admin.verify(world.id("Blob")) == []


@pytest.mark.rule("S10", "S17")
async def test_the_past_on_either_side_of_an_update_can_be_read_and_returned_to(world):
    old, new = await deploy_both(world)
    renamed = world.id("Renamed")
    await world.agent("Renamed").add(3)
    before = await last_index(world, "Renamed")
    await update(world, "Renamed", new, "manual")
    baseline = (await get_agent(world, "Renamed"))["snapshots"]["baseline"]
    await world.agent("Renamed").add()
    after = await last_index(world, "Renamed")
    for _ in range(6):
        await world.agent("Renamed").add()
    end = await last_index(world, "Renamed")
    states = [await world.admin.state(renamed, at) for at in (before - 1, before, baseline, after, end)]
    assert states == [{"total": 0}, {"total": 3}, {"total": 3}, {"cents": 301}, {"cents": 307}]
    assert await last_index(world, "Renamed") == end
    for to, revision, expected in [(before, old, 4), (after, new, 302), (baseline, old, 4)]:
        assert (await world.admin.revert(renamed, to=to))["revision"] == revision
        await world.crash()
        assert await world.agent("Renamed").add() == expected
        agent = await get_agent(world, "Renamed")
        assert agent["snapshots"]["baseline"] == (baseline if revision == new else None)
        assert len(agent["updates"]) == (revision == new)


async def test_a_revert_first_proves_that_the_agent_starts_from_there(world):
    _, new = await deploy_both(world)
    await world.agent("Fussy").add(5)
    await update(world, "Fussy", new, "manual")
    await world.agent("Fussy").add()
    await world.admin.set_config(f"load:{world.name}", "raise")
    with pytest.raises(PerdureError, match="nothing was reverted"):
        await world.admin.revert(world.id("Fussy"))
    await world.admin.set_config(f"load:{world.name}", None)
    assert await world.agent("Fussy").add() == 7


async def test_a_crash_at_any_commit_of_a_revert(world):
    await world.deploy("state")
    async for _ in world.each_crash():
        for amount in (1, 20):
            await call(world, "Assisted", "add", amount, key=f"add-{amount}")
        finished = await world.retry_across_crashes(lambda: world.oplog(world.id("Assisted"), "finished"))
        await world.retry_across_crashes(lambda: world.admin.revert(world.id("Assisted"), to=finished[1]["index"]))  # noqa: B023
        assert await call(world, "Assisted", "add", 300, key="after") == 301


@pytest.mark.rule("O6")
async def test_a_fork_has_the_history_but_its_own_keys_and_no_pending_work(world):
    await world.deploy("state")
    await world.agent("Tally").add(5)
    first = await world.agent("Tally").key()
    await world.agent("Tally").nap.send(3600)
    await world.agent("Tally").add.send(7)
    await world.wait_until_idle()
    copy = (await world.admin.fork(world.id("Tally"), phantom=PHANTOM))["id"]
    with pytest.raises(PerdureError, match="exists already"):
        await world.admin.fork(world.id("Tally"), phantom=PHANTOM)
    await world.crash()
    assert [(await world.admin.get(one))["pending"] for one in (world.id("Tally"), copy)] == [2, 0]
    assert first in [entry.get("result") for entry in await world.oplog(copy, "finished")]
    await world.admin.revert(world.id("Tally"))
    assert len({first, await world.agent("Tally").key(), await world.agent("Tally")[PHANTOM].key()}) == 3
    assert [await world.agent("Tally")[PHANTOM].add(1), await world.agent("Tally").add(2)] == [6, 14]


async def test_a_crash_at_any_commit_of_a_large_fork_or_deletion_leaves_all_or_nothing(world):
    await world.deploy("state")
    await world.agent("Blob").fill(size := 1_100_000)
    await world.wait_until_idle()
    name, blob_id = world.name, world.id("Blob")
    copy_id = f"{blob_id}[{PHANTOM}]"

    async def fork_and_delete():
        with contextlib.suppress(Conflict):
            await world.admin.fork(blob_id, phantom=PHANTOM)
        assert await world.agent("Blob", name)[PHANTOM].size() == size
        await world.admin.delete(copy_id)

    async for _ in world.each_crash():
        await world.retry_across_crashes(fork_and_delete)
        world.faults.point = None
        await world.host.runtime.controller.orphans.delete_abandoned()
        assert world.host.runtime.store.list_orphans() == {}
    assert await world.agent("Blob", name).size() == size


async def test_a_fork_of_the_past_outlives_its_source(world):
    await world.deploy("state")
    await world.agent("Blob").fill(5000)
    at = await last_index(world, "Blob")
    await world.agent("Blob").fill(6000)
    await world.wait_until_idle()
    copy = (await world.admin.fork(world.id("Blob"), at, PHANTOM))["id"]
    await world.admin.delete(world.id("Blob"))
    await world.crash()
    assert await world.agent("Blob")[PHANTOM].size() == 5000
    assert (await world.admin.get(copy))["recovery"] == {"snapshot": at, "replayed": 0}


@pytest.mark.rule("O6")
async def test_an_agent_that_is_deleted_and_made_again_starts_from_the_beginning(world, server):
    await world.deploy("state")
    await world.agent("Tally").pay.with_key("pay")(server.url)
    await world.admin.delete(world.id("Tally"))
    with pytest.raises(PerdureError, match="no agent"):
        await world.admin.get(world.id("Tally"))
    await world.agent("Tally").pay.with_key("pay")(server.url)
    assert len({request.key for request in server.requests}) == 2
    napping = asyncio.ensure_future(world.agent("Tally").nap(5))
    await wait_until_async(lambda: count_pending(world, 1))
    await world.admin.delete(world.id("Tally"))
    with pytest.raises(PerdureError, match="deleted"):
        await napping
    assert await world.agent("Tally").add() == 1
    await world.crash()
    assert await world.agent("Tally").add() == 2
