"""When snapshots are taken, and how recovery uses them."""

import asyncio

import pytest

from perdure_conformance.waiting import wait_until_async
from perdure_host import PerdureError


async def list_snapshots(world, agent_id):
    await world.wait_until_idle()
    return await world.oplog(agent_id, "snapshot")


async def get_recovery(world, agent_id):
    return (await world.admin.get(agent_id))["recovery"]


async def restart_host(world):
    await world.wait_until_idle()
    await world.crash()


async def add(world, agent_type, times):
    return [await world.agent(agent_type).add() for _ in range(times)][-1]


@pytest.mark.rule("S1")
async def test_every_n_counts_successful_invocations_across_restarts(world):
    await world.deploy("state")
    await add(world, "EveryThird", 2)
    with pytest.raises(PerdureError, match="refused"):
        await world.agent("EveryThird").refuse()
    assert await list_snapshots(world, world.id("EveryThird")) == []
    await restart_host(world)
    await add(world, "EveryThird", 5)
    assert [entry["state"] for entry in await list_snapshots(world, world.id("EveryThird"))] == [
        {"count": 3},
        {"count": 6},
    ]


@pytest.mark.rule("S1")
@pytest.mark.parametrize("crashes", [False, True])
async def test_periodic_saves_an_idle_agent_once_after_the_interval(world, crashes):
    await world.deploy("state")
    for agent_type in ("Hourly", "Unsaved", "Often"):
        await add(world, agent_type, 2)
    if crashes:
        await world.crash()

    async def get_saved_states():
        return [entry["state"] for entry in await list_snapshots(world, world.id("Often"))]

    async def is_saved():
        return {"count": 2} in await get_saved_states()

    await wait_until_async(is_saved)
    await asyncio.sleep(0.7)
    assert (await get_saved_states()).count({"count": 2}) == 1
    assert await list_snapshots(world, world.id("Hourly")) == await list_snapshots(world, world.id("Unsaved")) == []
    assert (await world.admin.get(world.id("Hourly")))["wake_at"] is None


@pytest.mark.rule("S1")
@pytest.mark.parametrize(("policy", "expected"), [("disabled", []), ("every(2)", [{"count": 1}, {"count": 3}])])
async def test_a_setting_replaces_the_default_schedule(world, policy, expected):
    await world.start(default_snapshot_policy=policy)
    await world.deploy("state")
    await world.agent("Scheduled").compute(10_000_000)
    for agent_type in ("Scheduled", "EveryThird"):
        await add(world, agent_type, 3)
    assert [entry["state"] for entry in await list_snapshots(world, world.id("Scheduled"))] == expected
    assert len(await list_snapshots(world, world.id("EveryThird"))) == 1


@pytest.mark.rule("S1")
async def test_the_default_schedule_saves_once_the_tail_is_costly(world):
    await world.deploy("state")
    await add(world, "Scheduled", 20)
    cheap = len(await list_snapshots(world, world.id("Scheduled")))
    assert cheap < 5
    await world.agent("Scheduled").compute(10_000_000)
    assert len(await list_snapshots(world, world.id("Scheduled"))) == cheap + 1


@pytest.mark.rule("S2")
async def test_a_reply_does_not_wait_for_the_save(world):
    await world.deploy("state")
    await world.admin.set_config(f"save:{world.name}", "wait")
    assert await add(world, "Troubled", 2) == 2
    assert await world.oplog(world.id("Troubled"), "snapshot") == []
    await world.admin.set_config(f"save:{world.name}", None)
    assert len(await list_snapshots(world, world.id("Troubled"))) == 1


@pytest.mark.rule("S2", "S8")
@pytest.mark.parametrize("seed", [None, 42])
async def test_the_tail_replays_with_its_own_random_numbers(world, seed):
    await world.deploy("state")
    dice = f'Dice("{world.name}", {seed})'
    for _ in range(8):
        rolls, _ = await world.agent("Dice", world.name, seed).roll()
    await restart_host(world)
    later, third = await world.agent("Dice", world.name, seed).roll()
    assert (later[:8], len(set(later)), third) == (rolls, 9, "0.33333")
    [snapshot] = await list_snapshots(world, dice)
    assert await get_recovery(world, dice) == {"snapshot": snapshot["index"], "replayed": 3}
    assert await world.oplog(dice, "snapshot-rejected") == []
    assert await world.admin.verify(dice) == []


@pytest.mark.rule("S8")
async def test_an_agent_evicted_after_each_call_answers_like_one_that_stays_loaded(world):
    await world.deploy("state")
    answers = []
    for max_resident in (10, 0):
        await world.start(max_resident=max_resident)
        name = f"{world.name}-{max_resident}"
        results = [await world.agent("Dice", name, 7).roll() for _ in range(12)]
        answers.append((results, await world.admin.state(f'Dice("{name}", 7)')))
    assert answers[0] == answers[1]


@pytest.mark.rule("S2", "S17")
async def test_a_crash_at_any_commit_keeps_the_count_and_the_newest_snapshots(world):
    await world.deploy("state")
    async for _ in world.each_crash():
        for size in (2000, 3000, 4000):
            await world.retry_across_crashes(lambda: world.agent("Blob").fill.with_key(f"k{size}")(size))  # noqa: B023
            await world.retry_across_crashes(world.wait_until_idle)
        assert await world.retry_across_crashes(lambda: world.admin.verify(world.id("Blob"))) == []
        assert await world.retry_across_crashes(lambda: world.agent("Blob").size()) == 4000


@pytest.mark.rule("S3")
async def test_loading_skips_the_constructor_and_gets_a_fresh_context(world):
    await world.deploy("state")
    phantom = "123e4567-e89b-12d3-a456-426614174000"
    await world.agent("Ledger", world.name, 5)[phantom].add(2)
    await restart_host(world)
    await world.admin.set_config(f"ledger:{world.name}", "set since")
    entries, built, context = await world.agent("Ledger", world.name, 5)[phantom].origin()
    assert (entries, built) == ([5, 2], False)
    assert context == {
        "identity": [world.name, 5],
        "id": f'Ledger("{world.name}", 5)[{phantom}]',
        "phantom": phantom,
        "principal": "anonymous",
        "config": "set since",
    }


@pytest.mark.rule("S4", "S5")
async def test_hooks_may_read_but_not_write_or_call_out(world, server):
    await world.deploy("state")
    await world.agent("Trying").aim(server.url)
    await restart_host(world)
    before = await world.oplog(world.id("Trying"))
    outcomes = await world.agent("Trying").outcomes()
    both = dict.fromkeys(["post", "get", "remote write", "local write", "get in a read"], "refused")
    both |= dict.fromkeys(["local read", "clock", "random"], "done")
    assert outcomes == {"save": both | {"file": "refused"}, "load": both | {"file": "done"}}
    await world.wait_until_idle()
    assert server.requests == []
    gained = (await world.oplog(world.id("Trying")))[len(before) :]
    assert [entry["kind"] for entry in gained] == ["queued", "invoked", "finished", "snapshot"]


@pytest.mark.rule("S5")
@pytest.mark.parametrize(("fault", "reason"), [("raise", "the hook gave up"), ("exit", "status 7")])
async def test_a_failed_save_is_logged_and_skipped(world, fault, reason):
    await world.deploy("state")
    await world.admin.set_config(f"save:{world.name}", f"{fault} 2")
    assert await add(world, "Troubled", 3) == 3
    shown = await world.admin.get(world.id("Troubled"))
    assert shown["failure"] is None and reason in shown["snapshots"]["skipped"]
    await add(world, "Troubled", 1)
    assert len(await list_snapshots(world, world.id("Troubled"))) == 1
    assert (await world.admin.get(world.id("Troubled")))["snapshots"]["skipped"] is None


@pytest.mark.rule("S5")
async def test_what_a_save_hook_changes_does_not_last(world):
    await world.deploy("state")
    assert [await world.agent("Meddler").count() for _ in range(3)] == [0, 0, 0]
    assert "self.saves" in (await world.admin.get(world.id("Meddler")))["snapshots"]["skipped"]


@pytest.mark.rule("S7", "U7")
async def test_a_lossy_save_is_refused_by_name_and_replay_still_recovers(world):
    await world.deploy("state")
    names = {
        "global": "SEEN",
        "class": "Leaky.made",
        "late": "late.TABLE",
        "undeclared": "self.extra",
        "type": "left[0]",
        "shared": "right",
        "unflushed": "/notes.txt",
    }
    for fault in [*names, "none"]:
        await world.agent("Leaky", world.name, fault).work()
    await restart_host(world)
    for fault, name in names.items():
        leaky = f'Leaky("{world.name}", "{fault}")'
        assert await world.agent("Leaky", world.name, fault).work() == 2
        assert await list_snapshots(world, leaky) == []
        assert name in (await world.admin.get(leaky))["snapshots"]["skipped"]
        assert name in "".join(await world.admin.verify(leaky))
    assert await world.agent("Leaky", world.name, "none").work() == 2
    assert len(await list_snapshots(world, f'Leaky("{world.name}", "none")')) == 2


@pytest.mark.rule("S9", "S4")
@pytest.mark.parametrize("fault", ["raise", "exit", "post"])
async def test_recovery_falls_back_one_snapshot_at_a_time(world, server, fault):
    await world.deploy("state")
    troubled, fault = world.id("Troubled"), server.url if fault == "post" else fault
    await add(world, "Troubled", 4)
    older, newer = [entry["index"] for entry in await list_snapshots(world, troubled)]
    await world.admin.set_config(f"load:{world.name}", f"{fault} 4")
    await restart_host(world)
    assert await add(world, "Troubled", 1) == 5
    assert await get_recovery(world, troubled) == {"snapshot": older, "replayed": 2}
    await world.admin.set_config(f"load:{world.name}", f"{fault} 2 4")
    await restart_host(world)
    assert await add(world, "Troubled", 1) == 6
    assert await get_recovery(world, troubled) == {"snapshot": None, "replayed": 5}
    assert [entry["snapshot"] for entry in await world.oplog(troubled, "snapshot-rejected")] == [newer, older]
    assert server.requests == []


@pytest.mark.rule("S9")
async def test_a_snapshot_whose_tail_diverges_is_rejected_once_with_no_effect(world, server):
    await world.deploy("state")
    # An evicted agent would load the bad snapshot before it had a tail to expose it.
    await world.start(max_resident=10)
    forgetful = world.id("Forgetful")
    for _ in range(3):
        await world.agent("Forgetful").post(server.url)
    await world.agent("Forgetful").steer("/second")
    await world.agent("Forgetful").post(server.url)
    good, bad = [entry["index"] for entry in await list_snapshots(world, forgetful)]
    for _ in range(2):
        await restart_host(world)
        with pytest.raises(PerdureError):
            await world.agent("Forgetful").post("no address")
        assert (await get_recovery(world, forgetful))["snapshot"] == good
    assert [entry["snapshot"] for entry in await world.oplog(forgetful, "snapshot-rejected")] == [bad]
    assert [request.path for request in server.requests] == ["/first"] * 3 + ["/second"]


@pytest.mark.rule("S9")
async def test_a_load_that_runs_out_of_memory_rejects_nothing(world):
    await world.deploy("state")
    await add(world, "Troubled", 2)
    [snapshot] = await list_snapshots(world, world.id("Troubled"))
    await world.admin.set_config(f"load:{world.name}", "memory")
    await world.start(max_memory_bytes=256 << 20)
    assert await add(world, "Troubled", 1) == 3
    assert (await world.admin.get(world.id("Troubled")))["snapshots"]["usable"] == [snapshot["index"]]


@pytest.mark.rule("S17")
async def test_only_the_two_newest_payloads_stay(world):
    await world.deploy("state")
    for size in (100_000, 100_001, 100_002, 100_003):
        await world.agent("Blob").fill(size)
    snapshots = await list_snapshots(world, world.id("Blob"))
    assert [entry.get("collected", False) for entry in snapshots] == [True, True, False, False]
    assert await world.admin.verify(world.id("Blob")) == []


@pytest.mark.rule("G1", "S5")
async def test_a_snapshot_one_byte_over_the_limit_is_skipped(world):
    await world.deploy("state")
    await world.start(max_snapshot_bytes=5024)
    await world.agent("Blob").fill(5000)
    await world.agent("Blob").fill(5001)
    assert [entry["size"] for entry in await list_snapshots(world, world.id("Blob"))] == [5024]
    [skipped] = await world.oplog(world.id("Blob"), "snapshot-skipped")
    assert all(text in skipped["reason"] for text in ("5,025", "5,024", "max_snapshot_bytes"))
    await restart_host(world)
    assert await world.agent("Blob").size() == 5001


@pytest.mark.rule("U7")
@pytest.mark.parametrize(
    ("method", "arguments", "finding"),
    [("steer", ["/second"], "path is not"), ("total", [], "TOTALS"), ("recall", [], "diverged")],
)
async def test_verify_finds_state_that_hooks_leave_out(world, method, arguments, finding):
    await world.deploy("state")
    await world.start(max_resident=10)
    for _ in range(2):
        await getattr(world.agent("Forgetful"), method)(*arguments)
    await world.wait_until_idle()
    before = await world.oplog(world.id("Forgetful"))
    assert finding in "".join(await world.admin.verify(world.id("Forgetful")))
    assert await world.oplog(world.id("Forgetful")) == before


@pytest.mark.rule("U7")
async def test_verify_passes_an_agent_that_continues_taking_snapshots(world):
    await world.deploy("state")
    await world.agent("Blob").fill(2_000_000)
    work = asyncio.gather(*(world.agent("Blob").fill(2_000_001 + more) for more in range(6)))
    while not work.done():
        assert await world.admin.verify(world.id("Blob")) == []
        await asyncio.sleep(0.01)
    await work
