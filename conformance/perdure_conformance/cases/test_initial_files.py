"""The files that a revision ships, and what an update does to them."""

import contextlib
import sqlite3

import pytest

from perdure_conformance.world import GUESTS
from perdure_host import PerdureError

APP = "files/app.py"
# Updated by replay, with the help of a snapshot, and manually.
UPDATES = [("Replayed", "auto"), ("Snapshotted", "auto"), ("Replayed", "manual")]


@pytest.fixture
def ship(world, tmp_path):
    """Deploys with a text for each `DEST[:rw]`."""

    async def deploy(texts):
        for number, text in enumerate(texts.values()):
            (tmp_path / str(number)).write_text(text)
        return await world.deploy(
            APP, files=[f"{tmp_path / str(n)}:{destination}" for n, destination in enumerate(texts)]
        )

    return deploy


async def read_files(world, kind):
    files = [file["path"] for file in await world.admin.files(world.id(kind)) if file["type"] == "regular-file"]
    return {path: await world.agent(kind).read(path) for path in files}


@pytest.mark.rule("F2", "U1")
async def test_initial_files_are_read_only_unless_marked_and_each_agent_has_its_own(world, ship):
    texts = {"/etc/rates": "fixed", "/notes:rw": "start"}
    first = await ship(texts)
    assert await ship(texts) == first
    changes = ["open('/etc/rates', 'w')", "os.remove('/etc/rates')", "os.rename('/etc', '/old')"]
    assert await world.agent("Replayed").run(changes) == ["EPERM"] * 3
    copy = "Path(shutil.copy2('/etc/rates', '/copy')).write_text('changed')"
    assert await world.agent("Replayed").run([copy]) == ["7"]
    await world.agent("Replayed").write("/notes", "mine")
    assert await world.agent("Snapshotted").read("/notes") == "start"

    assert await ship(texts | {"/etc/rates": "new"}) > first
    await world.crash()
    assert await read_files(world, "Replayed") == {"/copy": "changed", "/etc/rates": "fixed", "/notes": "mine"}
    assert await world.agent("Occasional").read("/etc/rates") == "new"


@pytest.mark.rule("F2", "U2", "U3", "U4")
@pytest.mark.parametrize(("kind", "mode"), UPDATES)
async def test_an_update_replaces_read_only_files_and_keeps_read_write_ones(world, ship, kind, mode):
    await ship({"/rates": "r1", "/gone": "g1", "/notes:rw": "n1", "/unread:rw": "u1"})
    assert await world.agent(kind).read("/rates") == "r1"
    await world.agent(kind).write("/notes", "mine")
    await world.wait_until_idle()
    await ship({"/rates": "r2", "/new": "a2", "/notes:rw": "n2", "/unread:rw": "u2"})
    assert (await world.admin.update(world.id(kind), mode=mode))["status"] == "succeeded"
    expected = {"/new": "a2", "/notes": "mine", "/rates": "r2", "/unread": "u1"}
    assert await read_files(world, kind) == expected
    before = await world.agent(kind).list_tree()
    await world.crash()
    assert await world.agent(kind).list_tree() == before
    assert await world.admin.verify(world.id(kind)) == []

    await ship({"/rates": "r3"})
    assert (await world.admin.update(world.id(kind), mode=mode))["status"] == "succeeded"
    await world.crash()
    assert await read_files(world, kind) == {"/notes": "mine", "/rates": "r3", "/unread": "u1"}


@pytest.mark.rule("F2", "U5")
@pytest.mark.parametrize(("kind", "mode"), UPDATES)
async def test_an_update_that_would_overwrite_an_agents_file_fails(world, ship, kind, mode):
    first = await ship({"/rates": "r1"})
    await world.agent(kind).write("/mine", "mine")
    await ship({"/rates": "r2", "/mine": "theirs"})
    for attempt in (world.admin.try_update, world.admin.update):
        update = await attempt(world.id(kind), mode=mode)
        assert (update["status"], update["code"]) == ("failed", "UPDATE_FILE_CONFLICT")
        assert "/mine" in update["details"]
    assert await read_files(world, kind) == {"/mine": "mine", "/rates": "r1"}
    assert (await world.admin.get(world.id(kind)))["revision"] == first
    await world.agent(kind).remove("/mine")
    assert (await world.admin.update(world.id(kind), mode=mode))["status"] == "succeeded"
    assert await read_files(world, kind) == {"/mine": "theirs", "/rates": "r2"}


@pytest.mark.rule("F2", "U2")
async def test_files_change_at_the_update_point_inside_an_invocation(world, ship):
    await ship({"/rates": "r1"})
    await world.agent("Replayed").read_around_sleep.with_key("k").send("/rates", 2)
    await world.wait_until_idle()
    await ship({"/rates": "r2"})
    assert (await world.admin.update(world.id("Replayed")))["status"] == "succeeded"
    assert await world.agent("Replayed").read_around_sleep.with_key("k")("/rates", 2) == ["r1", "r2"]
    await world.crash()
    assert await world.agent("Replayed").read("/rates") == "r2"


@pytest.mark.rule("F2", "S16")
async def test_a_shipped_database_can_be_read_and_if_marked_changed(world, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as made:
        made.executescript("create table t (x); insert into t values ('shipped')")
    await world.deploy(APP, files=[f"{tmp_path / 'db'}:/data.db", f"{tmp_path / 'db'}:/ledger.db:rw"])
    assert await world.agent("Snapshotted").sql("select x from t") == [["shipped"]]
    with pytest.raises(PerdureError, match="readonly"):
        await world.agent("Snapshotted").sql("delete from t")
    await world.agent("Ledger").sql("insert into t values ('mine')")
    await world.wait_until_idle()
    await world.crash()
    assert await world.agent("Ledger").sql("select x from t") == [["shipped"], ["mine"]]


@pytest.mark.rule("F2", "G1")
async def test_initial_files_that_cannot_be_installed_are_refused_at_deployment(world, ship):
    await world.start(max_files_bytes=10_000)
    for texts, message in [
        ({"/big": "x" * 10_000}, "max_files_bytes"),
        ({"/a": "", "/a/b": ""}, "/a"),
        ({"/dev/a": ""}, "/dev is taken"),
        ({"/../a": ""}, "cannot be put"),
    ]:
        with pytest.raises(PerdureError, match=message):
            await ship(texts)


@pytest.mark.rule("F2")
def test_the_command_line_ships_a_directory(perdure):
    (directory := perdure.directory / "my data" / "deep").mkdir(parents=True)
    (directory / "é.txt").write_bytes("\ufeffcafé\r\n".encode())
    perdure("deploy", GUESTS / APP, "--files", "my data:/data")
    assert perdure.json("call", 'Replayed("a").read("/data/deep/é.txt")') == ["\ufeffcafé\r\n"]
    assert "missing" in perdure("deploy", GUESTS / APP, "--files", "missing:/data", status=2).stderr
