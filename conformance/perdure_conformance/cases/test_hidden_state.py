"""State outside an agent's fields: globals, caches, generators, locks and open files."""

import random

import pytest

STATEFUL_CACHES = ["get_token", "get_start_time", "get_registry", "Caches._get_first_call_count"]


@pytest.mark.rule("D4")
@pytest.mark.parametrize("kind", ["global", "transient", "context", "file", "log", "buffer", "dispatch", "enum"])
async def test_a_body_that_changes_outer_state_is_replayed(world, kind):
    await world.deploy("recovery.py")
    counts = []
    for _ in range(2):
        counts += [await world.agent("SideEffects").change(kind) for _ in range(2)]
        await world.admin.crash(world.id("SideEffects"))
    assert counts == [1, 2, 3, 4]
    assert all("replayed" in end for end in await world.oplog(world.id("SideEffects"), "operation-end"))


@pytest.mark.rule("D4")
async def test_a_body_that_only_reads_outer_state_is_skipped(world):
    await world.deploy("recovery.py")
    assert [await world.agent("SideEffects").read_rate() for _ in range(2)] == [6, 6]
    ends = await world.oplog(world.id("SideEffects"), "operation-end")
    assert [end["outcome"] for end in ends] == [{"result": 6}] * 2


@pytest.mark.rule("S7", "S8")
@pytest.mark.parametrize(
    "name", [*STATEFUL_CACHES, "HASHER", "SETTINGS", "EVENT", "SIMPLE_QUEUE", "Kind.ORDER", "BUFFER_LOGGER"]
)
async def test_a_save_is_skipped_for_state_in_a_cache_or_a_library_object(world, name):
    await world.deploy("recovery.py")
    first = await world.agent("Caches").use(name)
    await world.wait_until_idle()
    await world.admin.crash(world.id("Caches"))
    assert await world.agent("Caches").use(name) == first
    reason = (await world.oplog(world.id("Caches"), "snapshot-skipped"))[0]["reason"]
    assert f"recovery.{name.removesuffix('.ORDER')}" in reason
    assert ("its cache" in reason) == (name in STATEFUL_CACHES)


@pytest.mark.rule("S7")
async def test_a_cache_of_a_pure_function_does_not_block_a_save(world):
    await world.deploy("recovery.py")
    assert await world.agent("Caches").use("pure") == "[405450, {'eur': [1.0]}, True, 'PA']"
    await world.wait_until_idle()
    assert await world.oplog(world.id("Caches"), "snapshot-skipped") == []
    assert len(await world.oplog(world.id("Caches"), "snapshot")) == 1


@pytest.mark.rule("S8")
async def test_sets_keep_their_order_through_snapshot_hooks(world):
    await world.deploy("recovery.py")
    for seed in range(12):
        expected = await world.agent("PickledSets", f"{world.name}-undisturbed").change(seed)
        assert await world.agent("PickledSets").change(seed) == expected, seed
        await world.wait_until_idle()
        await world.admin.crash(world.id("PickledSets"))
    assert len(await world.oplog(world.id("PickledSets"), "snapshot")) == 12
    assert (await world.admin.get(world.id("PickledSets")))["recovery"]["replayed"] == 0


@pytest.mark.rule("S8")
async def test_a_set_that_on_restore_rebuilds_keeps_its_order(world):
    await world.deploy("recovery.py")
    for label in (9, 3, 7, 1, 5, 8):
        expected = await world.agent("RebuiltIndex", f"{world.name}-undisturbed").add(label)
        assert await world.agent("RebuiltIndex").add(label) == expected
        await world.wait_until_idle()
        await world.admin.crash(world.id("RebuiltIndex"))


@pytest.mark.rule("O5")
async def test_a_generator_without_a_seed_differs_for_each_agent_and_replays(world):
    await world.deploy("recovery.py")
    draws = []
    for name in (world.name, f"{world.name}-other"):
        for _ in range(2):
            draws += await world.agent("SideEffects", name).draw()
            await world.admin.crash(world.id("SideEffects", name))
        assert await world.agent("SideEffects", name).draw_seeded() == random.Random(7).random()
    assert len(set(draws)) == len(draws)


@pytest.mark.rule("D10")
async def test_locks_and_futures_work_across_invocations(world):
    await world.deploy("recovery.py")
    assert await world.agent("SideEffects").contend() == [0, 1, 2]
    assert await world.agent("SideEffects").contend() == [0, 1, 2, 3]


@pytest.mark.rule("D4", "D8")
async def test_an_async_function_may_be_under_a_plain_decorator(world, server):
    await world.deploy("recovery.py")
    assert await world.agent("SideEffects").call_wrapped(server.url) == [42, 200, 200]
    await world.admin.crash(world.id("SideEffects"))
    assert await world.agent("SideEffects").double(1) == 2
    assert len(server.requests) == 2
