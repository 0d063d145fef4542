"""Changing the code under live agents."""

import asyncio
import threading

import pytest

from perdure_conformance.cases.revisions import call, deploy_both, get_agent, update
from perdure_conformance.waiting import TIMEOUT_SECONDS, wait_until_async
from perdure_host import PerdureError

LOAD_FAILED = "Manual update failed to load snapshot:"


def list_updates(agent):
    return [(one["to"], one["mode"], one["status"], one["code"]) for one in agent["updates"]]


@pytest.mark.rule("U1")
async def test_deploying_moves_no_agent_and_a_type_keeps_its_newest_revision(world):
    old = await world.deploy("state")
    await world.agent("Tally").add()
    key = await world.agent("Retired").nap.send(0.3)
    assert await world.deploy("state") == old
    new = await world.deploy("state_next.py")
    assert new == old + 1
    await world.crash()
    assert await world.agent("Tally").code() == "old"
    assert await world.agent("Tally", f"{world.name}-later").code() == "new"
    assert await world.agent("Retired").nap.with_key(key)(0.3) == "rested"
    assert await world.agent("Retired", f"{world.name}-later").code() == "old"


@pytest.mark.rule("U4", "S6", "S10")
@pytest.mark.parametrize(
    ("agent_type", "state"),
    [
        ("Widened", {"total": 7, "labels": ["default"]}),
        ("Narrowed", {"total": 7}),
        ("Renamed", {"cents": 700}),
        ("Packed", {"total": 7}),
    ],
)
async def test_a_snapshot_of_one_revision_loads_in_another(world, agent_type, state):
    _, new = await deploy_both(world)
    await world.agent(agent_type).add(7)
    await world.agent(agent_type).code()
    assert (await update(world, agent_type, new, "manual"))["status"] == "succeeded"
    assert await world.admin.state(world.id(agent_type)) == state
    await world.crash()
    assert await world.agent(agent_type).add(1) == next(iter(state.values())) + 1
    agent = await get_agent(world, agent_type)
    assert (agent["revision"], list_updates(agent)) == (new, [(new, "manual", "succeeded", None)])
    assert agent["recovery"] == {"snapshot": agent["snapshots"]["baseline"], "replayed": 0}


@pytest.mark.rule("U4", "U5", "S6", "S11")
@pytest.mark.parametrize(
    ("agent_type", "reason"),
    [
        ("Demanding", "snapshot state does not match its declared schema: owner"),
        ("Remodelled", "a typed snapshot cannot be loaded"),
        ("Fussy", "status 7"),
    ],
)
async def test_after_a_failed_load_the_agent_serves_on(world, agent_type, reason):
    old, new = await deploy_both(world)
    await world.admin.set_config(f"load:{world.name}", "exit")
    await world.agent(agent_type).add(7)
    result = await update(world, agent_type, new, "manual")
    assert result["status"] == "failed" and result["details"].startswith(LOAD_FAILED) and reason in result["details"]
    assert await world.agent(agent_type).add(1) == 8
    await world.crash()
    assert await world.agent(agent_type).code() == "old"
    agent = await get_agent(world, agent_type)
    assert (agent["revision"], agent["snapshots"]["baseline"]) == (old, None)
    assert agent["updates"][0]["details"] == result["details"]


@pytest.mark.rule("U5", "S7")
async def test_a_manual_update_fails_if_the_save_would_lose_state(world):
    await world.deploy("state")
    await world.agent("Leaky", world.name, "global").work()
    other = await world.deploy("state", env={"CASE": world.name})
    result = await world.admin.update(f'Leaky("{world.name}", "global")', other, "manual")
    assert (result["status"], result["code"]) == ("failed", "UPDATE_SAVE_FAILED") and "SEEN" in result["details"]
    assert await world.agent("Leaky", world.name, "global").work() == 2


@pytest.mark.rule("U5")
async def test_an_unknown_target_or_one_without_the_type_is_not_found(world):
    old, new = await deploy_both(world)
    await world.agent("Retired").add()
    for to in (new, old + 1000):
        assert (await update(world, "Retired", to, "auto"))["code"] == "UPDATE_TARGET_NOT_FOUND"
    assert [one["status"] for one in (await get_agent(world, "Retired"))["updates"]] == ["failed", "failed"]
    assert await world.agent("Retired").add() == 2


async def hold_in_loader(world, to):
    await world.admin.set_config(f"load:{world.name}", "wait")
    asking = asyncio.ensure_future(world.admin.update(world.id("Fussy"), to, "manual"))
    await wait_until_async(lambda: world.oplog(world.id("Fussy"), "update-requested"))
    await asyncio.sleep(0.1)
    return asking


@pytest.mark.rule("U4")
async def test_an_interrupt_during_the_load_leaves_the_update_for_the_next_start(world):
    old, new = await deploy_both(world)
    await world.agent("Fussy").add(7)
    asking = await hold_in_loader(world, new)
    await world.admin.interrupt(world.id("Fussy"))
    assert ((await asking)["status"], (await get_agent(world, "Fussy"))["revision"]) == ("pending", old)
    await world.admin.set_config(f"load:{world.name}", None)
    await world.crash()
    await world.admin.resume(world.id("Fussy"))
    assert [await world.agent("Fussy").code(), await world.agent("Fussy").add()] == ["new", 8]


@pytest.mark.rule("U5")
async def test_an_update_that_is_superseded_while_it_loads_has_no_effect(world):
    old, new = await deploy_both(world)
    await world.agent("Fussy").add(7)
    first = await hold_in_loader(world, new)
    second = asyncio.ensure_future(world.admin.update(world.id("Fussy"), old + 1000))
    assert (await first)["code"] == "UPDATE_SUPERSEDED"
    await world.admin.set_config(f"load:{world.name}", None)
    assert (await second)["code"] == "UPDATE_TARGET_NOT_FOUND"
    assert await world.agent("Fussy").code() == "old"


@pytest.mark.rule("U2")
@pytest.mark.parametrize("mode", ["auto", "manual"])
async def test_an_update_repairs_a_constructor_that_fails(world, mode):
    _, new = await deploy_both(world)
    with pytest.raises(PerdureError, match="not on this revision"):
        await world.agent("Unborn").add()
    assert (await update(world, "Unborn", new, mode))["status"] == "succeeded"
    assert await world.agent("Unborn").add() == 1
    await world.crash()
    assert await world.agent("Unborn").add() == 2


@pytest.mark.rule("U3", "S6")
async def test_an_incompatible_snapshot_is_kept_and_a_repeated_update_replays(world):
    _, new = await deploy_both(world)
    for _ in range(3):
        await world.agent("Demanding").add()
    usable = (await get_agent(world, "Demanding"))["snapshots"]["usable"]
    result = await update(world, "Demanding", new, "auto")
    assert result["code"] == "UPDATE_SNAPSHOT_INCOMPATIBLE" and "owner" in result["details"]
    assert (await get_agent(world, "Demanding"))["snapshots"]["usable"] == usable != []
    assert (await update(world, "Demanding", new, "auto"))["status"] == "succeeded"
    await world.crash()
    assert await world.agent("Demanding").add() == 4
    assert (await get_agent(world, "Demanding"))["recovery"] == {"snapshot": None, "replayed": 3}
    assert await world.admin.state(world.id("Demanding")) == {"total": 4, "owner": world.name}


@pytest.mark.rule("S10")
async def test_a_baseline_that_does_not_load_fails_the_start(world):
    _, new = await deploy_both(world)
    await world.agent("Fussy").add(7)
    await update(world, "Fussy", new, "manual")
    await world.admin.set_config(f"load:{world.name}", "raise")
    await world.crash()
    with pytest.raises(PerdureError, match="the loader gave up"):
        await world.agent("Fussy").add()
    assert await world.oplog(world.id("Fussy"), "snapshot-rejected") == []
    await world.admin.set_config(f"load:{world.name}", None)
    assert await world.agent("Fussy").add() == 8


@pytest.mark.rule("U6", "S6", "S17")
async def test_a_migration_is_applied_once_along_a_chain_of_updates(world):
    _, new = await deploy_both(world)
    await world.agent("Renamed").add(3)
    await update(world, "Renamed", new, "manual")
    expected = 300
    for number, (mode, calls) in enumerate([("auto", 1), ("manual", 4), ("auto", 3)]):
        for _ in range(calls):
            expected += 1
            assert await world.agent("Renamed").add() == expected
        await world.wait_until_idle()
        await world.crash()
        target = await world.deploy("state_next.py", env={"CASE": f"{world.name}-{number}"})
        assert (await update(world, "Renamed", target, mode))["status"] == "succeeded"
        assert (await get_agent(world, "Renamed"))["snapshots"]["usable"] == []
        await world.crash()
    assert await world.agent("Renamed").add() == expected + 1
    assert await world.admin.verify(world.id("Renamed")) == []


@pytest.mark.rule("U3", "U4", "S10")
@pytest.mark.parametrize("mode", ["auto", "manual"])
async def test_what_a_migration_makes_up_is_the_same_at_every_start(world, mode):
    _, new = await deploy_both(world)
    for source in ("uuid", "clock", "random"):
        stamped = f'Stamped("{world.name}", "{source}")'
        for _ in range(3):
            await world.agent("Stamped", world.name, source).add()
        assert (await world.admin.update(stamped, new, mode))["status"] == "succeeded"
        stamp, kept = await world.agent("Stamped", world.name, source).read()
        assert stamp and kept == world.name
        await world.crash()
        assert await world.agent("Stamped", world.name, source).read() == [stamp, kept]
        assert await world.admin.state(stamped) == {"total": 3, "stamp": stamp}


@pytest.mark.rule("U3", "S10")
async def test_a_migration_that_differs_at_each_load_is_refused_in_the_middle_of_an_invocation(world):
    _, new = await deploy_both(world)
    stamped = world.agent("Stamped", world.name, "uuid")
    for _ in range(2):
        await stamped.add()
    await stamped.nap.send(3600)
    await world.wait_until_idle()
    result = await world.admin.update(f'Stamped("{world.name}", "uuid")', new, "auto")
    assert result["status"] == "failed" and "different state each time" in result["details"]


@pytest.mark.rule("U7")
async def test_a_dry_run_answers_like_the_update_and_leaves_no_trace(world, server):
    _, new = await deploy_both(world)
    await world.agent("Tally").pay(server.url)
    await world.agent("Narrowed").code()
    await world.agent("Demanding").add()
    for agent_type, mode, code in [
        ("Tally", "auto", None),
        ("Narrowed", "auto", "UPDATE_REPLAY_FAILED"),
        ("Narrowed", "manual", None),
        ("Demanding", "manual", "UPDATE_SNAPSHOT_INCOMPATIBLE"),
    ]:
        before = await world.oplog(world.id(agent_type))
        tried = await world.admin.try_update(world.id(agent_type), new, mode)
        assert await world.oplog(world.id(agent_type)) == before
        assert tried["code"] == code
        assert await update(world, agent_type, new, mode) == tried
    assert len(server.requests) == 1


@pytest.mark.rule("U2", "U6")
async def test_a_crash_at_any_commit_of_an_automatic_update(world, server):
    old, new = await deploy_both(world)
    async for _ in world.each_crash():
        await call(world, "Tally", "add", 10, key="add")
        await update(world, "Tally", new, "auto")
        assert await call(world, "Tally", "add", 1, key="after") == 11
        agent = await get_agent(world, "Tally")
        assert (agent["revision"], list_updates(agent)) == (new, [(new, "auto", "succeeded", None)])
    assert (await update(world, "Tally", old, "auto"))["status"] == "succeeded"
    assert await world.agent("Tally").code() == "old"


@pytest.mark.rule("U4", "U6")
async def test_a_crash_at_any_commit_of_a_manual_update(world):
    _, new = await deploy_both(world)
    async for _ in world.each_crash():
        await call(world, "Renamed", "add", 3, key="add")
        await update(world, "Renamed", new, "manual")
        assert await call(world, "Renamed", "add", 1, key="after") == 301
        assert list_updates(await get_agent(world, "Renamed")) == [(new, "manual", "succeeded", None)]


@pytest.mark.rule("U3", "U6", "S10")
async def test_a_crash_at_any_commit_of_a_snapshot_assisted_update(world):
    _, new = await deploy_both(world)
    async for _ in world.each_crash():
        # Only a snapshot lets the new code skip the first call. A crash may delay that snapshot until the third.
        await call(world, "Assisted", "code", key="code")
        for number in (1, 2):
            await call(world, "Assisted", "add", key=f"add-{number}")
        await world.retry_across_crashes(world.wait_until_idle)
        [snapshot] = (await get_agent(world, "Assisted"))["snapshots"]["usable"]
        await update(world, "Assisted", new, "auto")
        await world.crash()
        assert await call(world, "Assisted", "add", key="after") == 3
        agent = await get_agent(world, "Assisted")
        assert (agent["revision"], agent["snapshots"]["baseline"]) == (new, snapshot)


@pytest.mark.rule("U2", "U5")
@pytest.mark.parametrize(
    ("mode", "code"), [("auto", "UPDATE_REPLAY_FAILED"), ("manual", "UPDATE_SNAPSHOT_INCOMPATIBLE")]
)
async def test_a_crash_at_any_commit_of_a_failing_update(world, mode, code):
    old, new = await deploy_both(world)
    async for _ in world.each_crash():
        await call(world, "Remodelled", "code", key="code")
        assert (await update(world, "Remodelled", new, mode))["code"] == code
        assert await call(world, "Remodelled", "code", key="after") == "old"
        agent = await get_agent(world, "Remodelled")
        assert (agent["revision"], set(list_updates(agent))) == (old, {(new, mode, "failed", code)})


@pytest.mark.rule("U2", "U4", "U6")
@pytest.mark.parametrize(("mode", "code"), [("auto", "new"), ("manual", "old")])
async def test_a_crash_at_any_commit_of_an_update_in_the_middle_of_an_invocation(world, server, mode, code):
    _, new = await deploy_both(world)
    gate = threading.Event()
    server.routes["/relay"] = lambda request: server.echo(request) if gate.wait(TIMEOUT_SECONDS) else None

    async def release_after_update_request():
        await wait_until_async(
            lambda: world.oplog(world.id("Tally"), "updated" if mode == "auto" else "update-requested")
        )
        gate.set()

    async for point in world.each_crash():
        gate.clear()
        url = f"{server.url}/relay?{world.name}"
        sent = lambda: server.seen(f"/relay?{world.name}")  # noqa: E731
        await world.retry_across_crashes(lambda: world.agent("Tally").relay.with_key("relay").send(url))  # noqa: B023
        await world.retry_across_crashes(lambda: wait_until_async(sent))  # noqa: B023
        await world.retry_across_crashes(
            lambda: asyncio.gather(world.admin.update(world.id("Tally"), new, mode), release_after_update_request())
        )
        assert await call(world, "Tally", "relay", url, key="relay") == f"ended on the {code} code"
        assert await call(world, "Tally", "add", key="after") == 11
        assert list_updates(await get_agent(world, "Tally")) == [(new, mode, "succeeded", None)]
        assert len({request.key for request in sent()}) == 1
        assert point or len(sent()) == 1
