"""Deployments and updates that must lose neither state nor settings."""

import pytest

from perdure_conformance.world import GUESTS
from perdure_host import PerdureError


async def deploy_both(world):
    """Returns the number of the next revision. New agents start on the first."""
    new = await world.deploy("managed_next.py", as_overlay=True)
    await world.deploy("managed.py")
    return new


@pytest.mark.rule("S6", "U3", "U4", "U7")
@pytest.mark.parametrize("mode", ["auto", "manual"])
@pytest.mark.parametrize(("agent_type", "path"), [("Savings", "dollars"), ("NestedSavings", "wallet.dollars")])
async def test_an_update_that_would_drop_a_saved_field_fails_and_names_it(world, mode, agent_type, path):
    new = await deploy_both(world)
    await world.agent(agent_type).deposit(500)
    await world.wait_until_idle()
    before = await world.admin.state(world.id(agent_type))
    for update in (world.admin.try_update, world.admin.update):
        result = await update(world.id(agent_type), new, mode)
        assert result["code"] == "UPDATE_SNAPSHOT_INCOMPATIBLE"
        assert f" {path}: the saved value would be dropped" in result["details"]
    assert await world.admin.state(world.id(agent_type)) == before


@pytest.mark.rule("S6", "U2")
async def test_a_baseline_of_an_older_version_does_not_let_a_later_rename_drop_a_field(world, tmp_path):
    source = (GUESTS / "managed_next.py").read_text().replace('snapshot="every(1)"', "version=2")
    migration = "    @classmethod\n    def migrate_snapshot(cls, state, from_version):\n        return {'balance': 5}\n"
    source = source.replace("    balance: int = 0\n\n    def", f"    balance: int = 0\n\n{migration}\n    def")
    await world.deploy("managed.py")
    await world.agent("Savings").deposit(500)
    results = []
    for name, text in [("second", source), ("third", source.replace("    balance: int", "    total: int"))]:
        (app := tmp_path / f"{name}.py").write_text(text)
        results.append(await world.admin.update(world.id("Savings"), await world.deploy(app, as_overlay=True)))
    assert [result["status"] for result in results] == ["succeeded", "failed"]
    assert " balance: the saved value would be dropped" in results[1]["details"]


@pytest.mark.rule("S11", "S10")
@pytest.mark.parametrize("mode", ["auto", "manual"])
async def test_convert_snapshot_moves_a_typed_baseline_to_hooks(world, mode):
    new = await deploy_both(world)
    await world.agent("Converted").deposit(500)
    await world.admin.update(world.id("Converted"), await world.deploy("managed.py", env={"A": world.name}), "manual")
    await world.agent("Converted").deposit(20)
    assert (await world.admin.update(world.id("Converted"), new, mode))["status"] == "succeeded"
    assert (await world.admin.snapshot(world.id("Converted")))[0] == "application/octet-stream"
    await world.crash()
    assert await world.agent("Converted").deposit(3) == 523


@pytest.mark.rule("U1", "S6")
async def test_an_agent_keeps_its_id_when_its_constructor_gains_a_parameter(world):
    await world.deploy("managed.py")
    await world.agent("Extended").add()
    new = await world.deploy("managed_next.py", as_overlay=True)
    assert await world.admin.resolve(f'Extended(name="{world.name}")') == world.id("Extended")
    assert await world.agent("Extended", world.name, "eu").add() == 2
    await world.admin.update(world.id("Extended"), new, "manual")
    assert await world.admin.state(world.id("Extended")) == {"count": 2, "label": None}
    assert await world.agent("Extended", world.name, "us").add() == 1


SHARDS = """
from dataclasses import dataclass
from perdure import agent

@dataclass
class Key:
    name: str
    region: str = "eu"

@agent
class Defaulted:
    def __init__(self, name: str, size: int = 8) -> None: ...
    def ping(self) -> None: ...

@agent
class Nested:
    def __init__(self, key: Key) -> None: ...
    def ping(self) -> None: ...

@agent
class Reordered:
    def __init__(self, first: str, second: str) -> None: ...
    def ping(self) -> None: ...

@agent
class Shortened:
    def __init__(self, name: str, zone: int = 1) -> None: ...
    def ping(self) -> None: ...
"""


@pytest.mark.rule("U1")
async def test_a_deployment_is_refused_while_it_would_change_what_names_an_existing_agent(
    world, data_directory, tmp_path
):
    old, new = tmp_path / "old" / "shards.py", tmp_path / "new" / "shards.py"
    changed = SHARDS.replace("= 8", "= 16").replace('"eu"', '"us"').replace(", zone: int = 1", "")
    for app, text in [(old, SHARDS), (new, changed.replace("first: str, second", "second: str, first"))]:
        app.parent.mkdir()
        app.write_text(text)
    first = await world.deploy(old, as_overlay=True)
    for index in range(20):
        await world.agent("Defaulted", f"explicit-{index}", 4).ping()
    for identity, agent_id, cause in [
        (("Defaulted", "z"), 'Defaulted("z", 8)', "the default of size"),
        (("Nested", {"name": "a"}), 'Nested({"name": "a", "region": "eu"})', "the default of key.region"),
        (("Reordered", "a", "b"), 'Reordered("a", "b")', "the order"),
        (("Shortened", "a"), 'Shortened("a", 1)', "the default of zone"),
    ]:
        await world.agent(*identity).ping()
        with pytest.raises(PerdureError, match=cause) as refused:
            await world.deploy(new, as_overlay=True)
        assert agent_id in str(refused.value)
        await world.admin.delete(agent_id)
    assert await world.deploy(new, as_overlay=True) == first + 1


@pytest.mark.rule("U1", "F2")
def test_deploy_keeps_the_environment_and_files_until_an_option_clears_them(perdure, tmp_path):
    (tmp_path / "note").write_text("shipped")

    def deploy_and_read(name, *options):
        perdure("deploy", GUESTS / "managed.py", *options)
        return perdure.json("call", f'Recorder("{name}").read_variable()', f'Recorder("{name}").read_file("/note")')

    assert deploy_and_read("a", "--env", "A=1", "--files", "note:/note") == ["1", "shipped"]
    assert deploy_and_read("b") == ["1", "shipped"]
    assert deploy_and_read("c", "--clear-env") == [None, "shipped"]
    assert deploy_and_read("d", "--clear-files", "--env", "A=2") == ["2", None]
