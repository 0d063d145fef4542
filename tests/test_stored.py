"""Data directories that earlier versions wrote, in fixtures/stored, still open."""

import hashlib
import json
import random
import shutil

import pytest

from perdure_conformance.components import write_raw
from perdure_conformance.world import GUESTS
from perdure_host.errors import HistoryDropped, InvocationError
from perdure_host.net import vault
from perdure_host.storage.store import FORMAT_VERSION
from support.stored import FORK, LARGE, SECRET_KEY, STORED, VERDICT, all_entries


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, world, data_directory, tmp_path, monkeypatch):
    directory = STORED / str(request.param)
    assert directory.exists(), "write this version's directory: cd tests && python -m support.stored"
    shutil.copytree(directory / "data", data_directory)
    component = write_raw(tmp_path, (directory / "raw.wat").read_text(encoding="utf-8"))
    component.rename(data_directory / "content" / hashlib.sha256(component.read_bytes()).hexdigest())
    monkeypatch.setenv("PERDURE_SECRET_KEY", SECRET_KEY)
    world.name = "a"
    return directory


async def start(world):
    # No agent may reach the ports of the servers that it once called.
    await world.start(resume=False, allow_net=[])


async def update_agents(world, guest, *agents):
    """The directory lacks their component, so today's build takes over their snapshots and replays their tails."""
    revision = await world.deploy(guest)
    for agent in agents:
        result = await world.admin.update(agent, revision)
        assert result["status"] != "failed", result


async def test_every_entry_and_named_value_reads_as_it_did(world, stored):
    await start(world)
    expected = [json.loads(line) for line in (stored / "entries.jsonl").read_text().splitlines()]
    # An entry may have gained members since.
    found = zip(await all_entries(world), expected, strict=True)
    assert [{name: entry[name] for name in before} for entry, before in found] == expected
    idle_count = 11 if int(stored.name) < 3 else 14
    assert await world.admin.counts() == {"idle": idle_count, "sleeping": 1, "interrupted": 1, "failed": 1}
    store = world.host.runtime.services.store
    assert store.get_value("config", "greeting") == "héllo"
    assert vault.decrypt_secret("payments", store.get_value("secret", "payments")) == b"not-a-real-secret"
    assert [rule["when"] for rule in await world.admin.retry_rules()] == ["status_in(503)"]
    assert [token["name"] for token in await world.admin.tokens()] == ["reader"]


async def test_a_stored_component_runs_from_its_snapshot(world, stored):
    await start(world)
    assert await world.agent("Raw").loaded() == [1, 1, 1]
    assert (await world.admin.get(world.id("Raw")))["revision"] == 1


async def test_histories_keys_and_unfinished_calls_continue(world, stored):
    await start(world)
    await update_agents(world, "core", *map(world.id, ["Payer", "Counter", "Ledger"]), f"{world.id('Ledger')}[{FORK}]")
    assert (await world.agent("Payer").history())[1] == LARGE
    await world.admin.resume(world.id("Counter"))
    assert await world.agent("Counter").increment.with_key("queued")(10) == 16
    assert await world.agent("Counter").increment.with_key("first")(5) == 5
    assert await world.agent("Ledger").read() == [1, 2, 3, 4]
    assert await world.agent("Ledger")[FORK].read() == [1, 2, 3, 4, 5]
    with pytest.raises(InvocationError, match=r"has failed.*exit"):
        await world.agent("Glutton").produced()


async def test_each_kind_of_snapshot_loads(world, stored):
    await start(world)
    await update_agents(world, "state", *map(world.id, ["Values", "Blob", "Index"]), 'Notes("a", "/notes.db")')
    kept, original = await world.agent("Values").shown()
    assert kept == original
    assert await world.agent("Blob").size() == 2000
    assert (await world.admin.snapshot(world.id("Blob")))[1].endswith(random.Random(2000).randbytes(2000))
    assert await world.agent("Index").add("two") == [2, "one\r\ntwo\r\n", 2]
    assert (await world.agent("Notes", "a", "/notes.db").add("new"))[0] == ["saved", "uncommitted", "new"]


async def test_timers_and_promises_continue(world, stored):
    await start(world)
    await update_agents(world, "teamwork", world.id("Alarm"), world.id("Approval"))
    assert await world.agent("Alarm").rung() == ["soon"]
    assert [await world.agent("Alarm").cancel(label) for label in ("soon", "late")] == [False, True]
    promises = await world.agent("Approval").ids()
    assert [await world.admin.complete_promise(promise, VERDICT) for promise in promises] == [False, True]
    assert "approved=True" in await world.agent("Approval").wait.with_key("waiting")()


async def test_files_are_restored_from_a_snapshot_an_operation_and_a_revision(world, stored):
    await start(world)
    revision = await world.host.deploy(GUESTS / "files/app.py")
    for kind, path, text in [("Snapshotted", "/folder/written", "written"), ("Replayed", "/got/it", "report")]:
        assert (await world.admin.update(world.id(kind), revision))["status"] == "succeeded"
        assert [await world.agent(kind).read(name) for name in (path, "/shipped")] == [text, "shipped\n"]


@pytest.mark.parametrize("stored", range(3, FORMAT_VERSION + 1), indirect=True)
async def test_a_compacted_agent_keeps_its_state_and_keys(world, stored):
    await start(world)
    await update_agents(world, "teamwork", world.id("Archive"))
    archive = world.agent("Archive")
    assert await archive.generate.with_key("items")(3) == [0, 1, 2]
    assert await archive.append("x") == [7, 0, 1]
    with pytest.raises(HistoryDropped):
        await world.admin.state(world.id("Archive"), 3)
