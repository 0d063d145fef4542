"""Recovery is invisible: a generated program gives the same results and effects however often it is recovered."""

import random

from perdure_conformance.faults import CrashPoint
from support.apps import write_files
from support.programs import METHOD_COUNT, generate_app

CALL_COUNT = 14


def choose_methods(seed):
    """The last method ends all snapshots, so it comes only in the second half."""
    generator = random.Random(seed)
    first_half = [generator.randrange(METHOD_COUNT - 1) for _ in range(CALL_COUNT // 2)]
    return [
        *range(METHOD_COUNT - 1),
        *first_half,
        *(generator.choice([METHOD_COUNT - 1] * 3 + [0, 1, 2]) for _ in range(5)),
    ]


async def run_program(world, server, agent_type, methods, disturbances):
    """Returns the results, and the requests as a peer that honours idempotency keys would apply them."""
    server.requests.clear()
    results = []
    for number, method in enumerate(methods):
        disturbance = disturbances.choice(["none", "evict", "restart", "crash"]) if disturbances and number else "none"
        if disturbance == "evict":
            await world.admin.crash(world.id(agent_type))
        elif disturbance == "restart":
            await world.crash()
        elif disturbance == "crash":
            world.faults.commits = 0
            world.faults.point = CrashPoint(disturbances.randint(1, 8), disturbances.random() < 0.5)

        def call(method=method, number=number):
            return getattr(world.agent(agent_type), f"step{method}").with_key(f"call-{number}")(server.url)

        results.append(await world.retry_across_crashes(call))
        world.faults.point = None
        if world.faults.dead.is_set():
            await world.crash()
        await world.wait_until_idle()
    writes = {request.key: request.body for request in server.requests if request.method == "POST"}
    return results, list(writes.values())


async def test_recovered_programs_equal_undisturbed_ones(world, server, tmp_path, soak):
    seeds = range(120 if soak else 10)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/programs.py").write_text(generate_app(seeds))
    await world.deploy(tmp_path / "app/programs.py")
    for seed in seeds:
        methods = choose_methods(seed)
        world.name = f"undisturbed-{seed}"
        expected = await run_program(world, server, f"Plain{seed}", methods, None)
        for agent_type in (f"Plain{seed}", f"Saved{seed}"):
            world.name = f"disturbed-{seed}"
            assert await run_program(world, server, agent_type, methods, random.Random(seed)) == expected, agent_type
            # A program that has changed a global is refused a snapshot, which `verify` reports too.
            problems = await world.admin.verify(world.id(agent_type))
            assert [problem for problem in problems if "since its module was loaded" not in problem] == [], agent_type
            assert await world.oplog(world.id(agent_type), "snapshot-rejected") == [], agent_type
        skipped = await world.oplog(world.id(f"Saved{seed}"), "snapshot-skipped")
        assert len(await world.oplog(world.id(f"Saved{seed}"), "snapshot")) >= 2, skipped


SETS = """
import enum

from perdure import agent

class Item:
    def __init__(self, label):
        self.label = label

CATALOG = [Item(index) for index in range(20)]
SENTINELS = [object() for _ in range(20)]
FUNCTIONS = [lambda: None for _ in range(20)]
CLASSES = [type(f"Class{index}", (), {}) for index in range(50)]
Colour = enum.Enum("Colour", "RED GREEN BLUE CYAN MAGENTA YELLOW")

@agent(snapshot="disabled")
class Sets:
    def __init__(self, name: str) -> None: ...

    def list_members(self) -> str:
        items = {*CATALOG, *(Item(-index) for index in range(20))}
        indexes = [values.index(value) for values in (SENTINELS, FUNCTIONS) for value in set(values)]
        return repr([*{f"name-{index}" for index in range(20)}, *(item.label for item in items), *indexes, *{*Colour}])

@agent(snapshot="every(1)")
class Classes:
    def __init__(self, name: str) -> None: ...

    def list_names(self) -> list[str]:
        return [cls.__name__ for cls in set(CLASSES)]
"""


async def test_the_order_of_sets_survives_automatic_updates_between_a_build_and_overlays(world, tmp_path):
    built = await world.deploy(app := write_files(tmp_path, {"app/sets.py": SETS}))
    await world.agent("Sets").list_members()
    revisions = []
    for prefix in "import json, csv", "import wave":
        app.write_text(f"{prefix}\n{SETS}")
        revisions.append(await world.deploy(app, as_overlay=True))
    for revision in *revisions, built:
        # The update replays every earlier call, and fails if a result differs.
        update = await world.admin.update(world.id("Sets"), revision)
        assert update["status"] == "succeeded", update
        await world.agent("Sets").list_members()


async def test_the_order_of_a_set_of_classes_in_an_overlay_survives_a_snapshot(world, tmp_path):
    await world.deploy(write_files(tmp_path, {"app/sets.py": SETS}), as_overlay=True)
    expected = await world.agent("Classes").list_names()
    await world.wait_until_idle()
    await world.crash()
    assert await world.agent("Classes").list_names() == expected
    assert (await world.admin.get(world.id("Classes")))["recovery"]["snapshot"]
