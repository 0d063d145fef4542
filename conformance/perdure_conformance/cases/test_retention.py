"""Expiry, compaction, garbage collection, and the list of invocations."""

import asyncio
import contextlib
import os

import pytest

from perdure_conformance.server_process import ServerProcess
from perdure_conformance.world import GUESTS
from perdure_host import InvalidRequest, InvocationError
from perdure_host.errors import HistoryDropped, NotFound
from perdure_host.testing.clock import ControllableClock

HOUR, DAY = 3600, 86_400


@pytest.fixture
def advance(world):
    """Starts the host on a clock that a case moves, and returns a function that moves it by some seconds."""
    clock = ControllableClock(None)

    async def advance_clock(seconds):
        if world.settings.get("clock") is not clock:
            await world.start(clock=clock)
        await world.wait_until_idle()
        clock.jump_to(clock.now() + seconds * 10**6)
        for _ in range(2):
            await world.host.runtime.wake_due_agents()
            await world.wait_until_idle()

    return advance_clock


async def list_names(world):
    return [agent["id"].partition(world.name)[2][:-2] for agent in await world.admin.agents(contains=world.name)]


async def append_and_compact(world, count=2):
    for _ in range(count):
        await world.agent("Archive").append()
    await world.wait_until_idle()
    result = await world.admin.compact(world.id("Archive"))
    assert result["reason"] is None
    return result["to"]


@pytest.mark.rule("K1")
async def test_only_an_agent_that_asks_for_it_expires_and_only_when_idle(world, advance):
    await advance(0)
    await world.deploy("teamwork")
    for name in "idle", "called", "queried", "scheduled":
        await world.agent("Expiring", world.name + name).add()
    await world.agent("Archive", world.name + "kept").append()
    await world.agent("Expiring", world.name + "scheduled").add_later("10d")
    await world.crash()
    await advance(6 * DAY)
    await world.agent("Expiring", world.name + "called").add()
    await world.agent("Expiring", world.name + "queried").read()
    await world.crash()
    await advance(DAY + 1)
    assert await list_names(world) == ["kept", "called", "queried", "scheduled"]
    await advance(6 * DAY + 2 * HOUR)
    assert await list_names(world) == ["kept", "scheduled"]
    await advance(400 * DAY)
    assert await list_names(world) == ["kept"]
    assert await world.agent("Expiring", world.name + "idle").add() == 1


@pytest.mark.rule("K2")
async def test_compaction_keeps_timers_promises_keys_and_forks(world, server, advance):
    await advance(0)
    await world.deploy("teamwork")
    archive, agent_id = world.agent("Archive"), world.id("Archive")
    await archive.append.with_key("old")("x" * 100_000)
    await archive.append_later("3d", server.url)
    completed, still_open = await archive.create_promise(True), await archive.create_promise(True)
    await world.admin.complete_promise(completed, "1")
    await advance(2 * DAY)
    earlier_fork = (await world.admin.fork(agent_id))["id"]
    assert await archive.append.with_key("recent")("x") == [100_000, 1]
    await archive.generate.with_key("stream")(3)
    before = await world.oplog(agent_id)
    index = await append_and_compact(world, 3)
    await world.crash()

    archive, kept = world.agent("Archive"), await world.oplog(agent_id)
    assert (kept[0]["kind"], kept[0]["to"]) == ("compacted", index)
    assert len([entry for entry in kept if entry["index"] < index]) < len(before) / 2
    assert await archive.append.with_key("recent")("x") == [100_000, 1]
    assert await archive.generate.with_key("stream")(3) == [0, 1, 2]
    assert await archive.append.with_key("old")("") == [100_000, 1, 0, 0, 0, 0]
    assert await world.admin.complete_promise(still_open, "2")
    assert await archive.wait_for_promises() == [1, 2]
    await advance(2 * DAY)
    assert len(server.requests) == 1
    for each_id in agent_id, earlier_fork, (await world.admin.fork(agent_id))["id"]:
        assert await world.admin.verify(each_id) == []
    assert (await world.admin.state(earlier_fork, 5))["sizes"] == []
    blob_sizes = world.host.runtime.store.list_blob_sizes(get_number(world), b"", 1000)
    assert not [key for key, _ in blob_sizes if key[:1] == b"e"]


@pytest.mark.rule("K2")
async def test_a_completed_promise_is_kept_while_the_state_holds_it(world, advance):
    await advance(0)
    await world.deploy("teamwork")
    held, forgotten = [await world.agent("Archive").create_promise(is_kept) for is_kept in (True, False)]
    for promise in held, forgotten:
        await world.admin.complete_promise(promise, "1")
    await advance(2 * DAY)
    for _ in range(2):
        await world.agent("Archive").generate(0)
    await world.wait_until_idle()
    await world.admin.compact(world.id("Archive"))
    assert await world.agent("Archive").wait_for_promises() == [1]
    with pytest.raises(NotFound):
        await world.admin.complete_promise(forgotten, "1")


def get_number(world):
    return world.host.runtime.store.find_agent(world.id("Archive"))[0]


@pytest.mark.rule("K2")
async def test_dropped_history_is_refused_and_the_rest_is_usable(world):
    await world.deploy("teamwork")
    agent_id, admin = world.id("Archive"), world.admin
    await world.agent("Archive").append()
    assert "no snapshot" in (await admin.compact(agent_id))["reason"]
    index = await append_and_compact(world, 3)
    await world.agent("Archive").append("x")
    for operation in admin.state(agent_id, index - 1), admin.revert(agent_id, 3), admin.revert(agent_id, None, 2):
        with pytest.raises(HistoryDropped, match=f"before index {index} was dropped"):
            await operation
    assert (await admin.state(agent_id, index))["sizes"] == [0] * 4
    await admin.revert(agent_id)
    for mode in "auto", "manual":
        assert (await admin.update(agent_id, await world.deploy("teamwork", env={"mode": mode}), mode))["code"] is None
    assert await append_and_compact(world) > index
    assert await admin.read_file(agent_id, "/sizes") == b"[0, 0, 0, 0, 0, 0]"
    outline = await admin.outline(agent_id)
    assert len(outline["marks"]) == (await admin.get(agent_id))["entries"]
    assert [summary["text"] for summary in await admin.summaries(agent_id, [2, 3])] == ["dropped"] * 2
    assert await admin.verify(agent_id) == []


@pytest.mark.rule("K2")
async def test_a_query_is_answered_after_the_position_of_its_replica_is_dropped(world):
    await world.deploy("teamwork")
    await world.agent("Archive").append()
    assert await world.agent("Archive").count_sizes() == 1
    await append_and_compact(world, 3)
    assert await world.agent("Archive").count_sizes() == 4


@pytest.mark.rule("K2")
async def test_history_retention_applies_to_timers_that_fire_after_a_longer_idle_time(world, server, advance):
    await advance(0)
    await world.deploy("teamwork")
    for _ in range(2):
        await world.agent("Archive").append_later("100d", server.url)
    for _ in range(10):
        await advance(20 * DAY)
    assert len(server.requests) == 2
    assert (await world.oplog(world.id("Archive")))[0]["to"] == (await world.admin.get(world.id("Archive")))["entries"]


@pytest.mark.rule("K2")
async def test_a_snapshot_from_which_replay_diverges_is_not_compacted_to(world):
    await world.deploy("teamwork")
    assert [await world.agent("Archive").count_unsaved() for _ in range(3)] == [1, 2, 3]
    result = await world.admin.compact(world.id("Archive"))
    assert (result["to"], "diverged" in result["reason"]) == (0, True)
    assert await world.agent("Archive").count_unsaved() == 4


@pytest.mark.rule("K2", "O4")
async def test_a_crash_at_any_commit_of_a_compaction_leaves_the_agent_whole(world):
    await world.deploy("teamwork")
    async for _ in world.each_crash():
        for number in range(3):
            await world.retry_across_crashes(lambda n=number: world.agent("Archive").append.with_key(str(n))("x" * n))
        await world.retry_across_crashes(lambda: world.admin.compact(world.id("Archive")))
        assert await world.retry_across_crashes(lambda: world.agent("Archive").append.with_key("last")()) == [
            0,
            1,
            2,
            0,
        ]
        assert await world.retry_across_crashes(lambda: world.agent("Archive").append.with_key("0")("")) == [0]
        assert await world.retry_across_crashes(lambda: world.admin.verify(world.id("Archive"))) == []


@pytest.mark.rule("K2")
async def test_history_retention_keeps_its_period_and_drops_the_rest(world, advance):
    await advance(0)
    await world.deploy("teamwork")
    agent_id, indexes, counts = world.id("Archive"), [], []
    for _ in range(20):
        await asyncio.gather(world.agent("Archive").append(), world.agent("Archive").append())
        await world.agent("Stateless").echo("x")
        await advance(5 * DAY)
        indexes.append((await world.admin.get(agent_id))["entries"])
        counts.append((len(await world.oplog(agent_id)), len(await world.oplog(world.id("Stateless")))))
    assert max(counts[15:]) <= max(counts[:15])
    assert counts[-1][1] == counts[-2][1] < 12
    assert len((await world.admin.state(agent_id, indexes[-6]))["sizes"]) == 30
    with pytest.raises(HistoryDropped):
        await world.admin.state(agent_id, indexes[5])


@pytest.mark.rule("K4")
async def test_failures_of_all_agents_are_listed_newest_first(world, advance):
    await advance(0)
    await world.deploy("teamwork")
    with contextlib.suppress(InvocationError):
        await world.agent("Archive").fail("old")
    await advance(2 * DAY)
    await world.agent("Archive").fail_later()
    await world.agent("Expiring").add()
    await advance(HOUR + 1)
    await world.admin.fork(world.id("Archive"))
    await world.crash()

    async def list_outcomes(**options):
        summaries, page = [], {"next": None}
        while (page := await world.admin.invocations(limit=1, before=page["next"], **options))["next"]:
            summaries += page["invocations"]
        return [(summary["method"], summary.get("error", {}).get("message")) for summary in summaries]

    failures = [("fail", message) for message in ("scheduled", "sent", "old")]
    assert await list_outcomes(failed=True) == failures
    assert await list_outcomes(failed=True, since="24h") == failures[:2]
    assert await list_outcomes(type="Expiring", since="2001-01-01") == [("add", None)]
    assert len(await list_outcomes()) == 5
    with pytest.raises(InvalidRequest, match="since takes a duration"):
        await world.admin.invocations(since="yesterday")
    with pytest.raises(NotFound, match="no agent type 'Misspelled'"):
        await world.admin.invocations(type="Misspelled")
    await world.admin.delete(world.id("Archive"))
    assert await list_outcomes(failed=True) == []


@pytest.mark.rule("K3", "K1", "K4")
def test_commands_delete_in_bulk_and_return_disk_space_while_a_server_runs(perdure, data_directory):
    serving = ServerProcess(perdure, GUESTS / "served/app.py")
    assert serving.post("/call/Ledger/a/refuse", {"text": "broken"}).status == 422
    perdure("deploy", GUESTS / "teamwork")
    for name in "a", "b":
        for _ in range(10):
            assert serving.post(f"/call/Archive/{name}/append", {"text": os.urandom(500_000).hex()}).status == 200
    serving.post("/call/Archive/b/append_later", {"delay": "1d", "url": ""})
    (failure,) = perdure.json("invocation", "list", "--failed", "--since", "24h", "--json")
    assert (failure["agent"], failure["method"], failure["error"]["message"]) == ('Ledger("a")', "refuse", "broken")
    assert "ValueError: broken" in perdure("invocation", "list", "--type", "Ledger").stdout

    assert perdure("agent", "delete", "--type", "Archive", "--idle-for", "1h").stdout == ""
    for options in ["--dry-run"], []:
        assert perdure("agent", "delete", "--type", "Archive", "--idle-for", "0s", *options).stdout == 'Archive("a")\n'
    assert 'Archive("b") now begins at index' in perdure("agent", "compact", "--all").stdout
    perdure("deploy", GUESTS / "core")
    perdure("deploy", GUESTS / "served/app.py", "--env", "changed=yes")
    assert perdure.json("gc", "--json")[0]["revisions"] == []
    assert (data_directory / "perdure.db").stat().st_size < 3 << 20

    perdure("agent", "delete", 'Ledger("a")')
    assert perdure.json("gc", "--json")[0]["revisions"] == [1]
    assert serving.post("/call/Ledger/a/add").json == 1
    assert "was removed" in serving.admin("update", agent='Ledger("a")', to=1)["details"]
    assert len(serving.post("/call/Archive/b/append").json) == 11


@pytest.mark.rule("K2")
async def test_a_verification_may_overlap_a_compaction(world):
    await world.deploy("teamwork")
    for _ in range(40):
        await world.agent("Archive").append()
    await world.wait_until_idle()
    agent_id = world.id("Archive")
    differences, result = await asyncio.gather(world.admin.verify(agent_id), world.admin.compact(agent_id))
    assert (differences, result["reason"]) == ([], None)
