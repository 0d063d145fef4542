"""A store that the format 1 release wrote, with its real components, works with the present code."""

import contextlib
import json
import shutil
import sqlite3
import uuid
from pathlib import Path

import pytest

from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_host import Host
from perdure_host.errors import StorageError
from perdure_host.storage.store import FORMAT_VERSION
from perdure_host.testing.clock import ControllableClock
from support import FIXTURES
from support.releases import FORMAT_COMMITS, Release

# One worker builds the app with each SDK.
pytestmark = pytest.mark.xdist_group("upgrade")

APP = FIXTURES / "stored/upgrade_app.py"
FORK = str(uuid.UUID(int=1))
TIMER_SECONDS = 3600
SEQUENTIAL_METHODS = ["plain", "own_key", "delegated", "durable_sequential", "durable_nested", "durable_own_key"]
#: For each method of Payer, the paths that it POSTs to. The kill happens while each `open` request is in flight.
PAYMENTS = {method: [f"{method}/{step}" for step in ("done", "open", "later")] for method in SEQUENTIAL_METHODS} | {
    "durable_concurrent": ["durable_concurrent/1/open", "durable_concurrent/2/open"]
}
PAYMENT_PATHS = [f"/{path}" for paths in PAYMENTS.values() for path in paths]
OPEN_PATHS = [path for path in PAYMENT_PATHS if path.endswith("/open")]
HOLD_STORE = """import asyncio, perdure_host
async def main():
    async with perdure_host.Host():
        print("open", flush=True)
        await asyncio.Event().wait()
asyncio.run(main())"""
JOIN_AFTER_MIGRATION = """import time
from perdure_host.settings import load_settings
from perdure_host.storage.postgres import lease, store
opened = store.PostgresStore.open(load_settings(), writable=True)
print("open", flush=True)
while opened.link.rows("SELECT version FROM format") == [(1,)]:
    time.sleep(0.01)
opened.lease.join(lease.Address(), 0)"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(FORMAT_COMMITS[1], tmp_path_factory.mktemp("release"))


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, data):
    database = request.getfixturevalue("database") if request.param == "postgresql" else {}
    return {"data": str(data)} | database


def to_environment(settings):
    return {f"PERDURE_{name.upper()}": value for name, value in settings.items()}


@contextlib.contextmanager
def run_until_killed(process):
    """Yields the first line that the process prints, and sends SIGKILL when the block ends."""
    with process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield line
        finally:
            process.kill()


def write_agents(release, settings, server, tmp_path):
    (tmp_path / "initial.txt").write_text("initial")
    for path in OPEN_PATHS:
        server.hold(path)
    arguments = {
        "settings": settings | {"allow_net": ["127.0.0.1"]},
        "url": server.url,
        "initial_file": str(tmp_path / "initial.txt"),
        "fork": FORK,
        "timer_seconds": TIMER_SECONDS,
        "payments": PAYMENTS,
    }
    with run_until_killed(release.start_python(APP.with_name("upgrade_writer.py"), json.dumps(arguments))) as line:
        wait_until(lambda: all(map(server.seen, OPEN_PATHS)))
    report = json.loads(line)
    assert all(Path(module).is_relative_to(release.directory) for module in report["modules"])
    return report


async def check_payments_resume(host, server):
    for method, paths in PAYMENTS.items():
        assert await getattr(host.agent("Payer", method), method).with_key("payment")(server.url, paths) == paths
    keys = {path: [request.key for request in server.seen(path)] for path in PAYMENT_PATHS}
    assert {path: len(keys[path]) for path in OPEN_PATHS} == dict.fromkeys(OPEN_PATHS, 2)
    assert {path: len(set(keys[path])) for path in PAYMENT_PATHS} == dict.fromkeys(PAYMENT_PATHS, 1)
    assert len({keys[path][0] for path in PAYMENT_PATHS} - {None}) == len(PAYMENT_PATHS)
    assert [len(keys[f"/{method}/done"]) for method in ("plain", "own_key", "delegated")] == [1, 1, 1]


async def check_waits_resume(host, clock, report):
    assert await host.admin.complete_promise(report["promise"], "7")
    assert await host.agent("Reminder", "promise").await_promise.with_key("promise")() == 7
    assert await host.agent("Reminder", "timer").get_labels() == []
    clock.jump_to(clock.now() + TIMER_SECONDS * 10**6)
    assert await wait_until_async(host.agent("Reminder", "timer").get_labels) == ["due"]
    assert await host.agent("Reminder", "sleep").sleep.with_key("sleep")(TIMER_SECONDS) == "awake"


async def check_state_and_extend(host, server, report):
    """Compares the agents with `report`, then invokes them once more and updates `report`."""
    for notebook, name in (host.agent("Notebook", "a"), "lines"), (host.agent("Notebook", "a")[FORK], "fork_lines"):
        text = "".join(f"{line.split()[0]}\n" for line in report[name])
        assert await notebook.read() == [report[name], text, "initial"]
        lines = await notebook.append("new")
        assert lines[:-1] == report[name]
        report[name] = lines
    assert await host.agent("Notebook", "a").append.with_key("b")("b") == report["lines"][:2]
    request_count = len(server.requests)
    receipts = await host.agent("Archive", "a").store(server.url)
    assert (receipts[:-2], len(server.requests)) == (report["receipts"], request_count + 2)
    report["receipts"] = receipts


async def check_agents_replay(host, revision):
    for agent in await host.admin.agents():
        assert (agent["id"], agent["revision"], await host.admin.verify(agent["id"])) == (agent["id"], revision, [])


async def check_upgrade(settings, server, report):
    clock = ControllableClock()
    options = settings | {"allow_net": ["127.0.0.1"], "clock": clock}
    async with Host(**options) as host:
        await check_payments_resume(host, server)
        await check_waits_resume(host, clock, report)
        await check_state_and_extend(host, server, report)
        assert (await host.admin.get('Notebook("a")'))["recovery"]["snapshot"]
        await check_agents_replay(host, revision=1)

        request_count = len(server.requests)
        assert await host.deploy(APP, env={"RELEASE": "present"}) == 2
        for agent in await host.admin.agents():
            result = await host.admin.update(agent["id"])
            assert result["status"] == "succeeded", result
        assert len(server.requests) == request_count
        await check_state_and_extend(host, server, report)
    async with Host(**options) as host:
        await check_state_and_extend(host, server, report)
        for method in PAYMENTS:
            assert await getattr(host.agent("Payer", method), method)(server.url, ["new"]) == ["new"]
        assert [agent["id"] for agent in await host.admin.agents() if agent["revision"] != 2] == []
    paths_by_key = {}
    for request in server.requests:
        assert paths_by_key.setdefault(request.key, request.path) == request.path


async def test_format_1_agents_resume_and_update_to_the_present_sdk(release, settings, server, tmp_path):
    await check_upgrade(settings, server, write_agents(release, settings, server, tmp_path))


async def test_a_format_1_backup_restores(release, perdure, data, server, tmp_path):
    report = write_agents(release, {"data": str(tmp_path / "original")}, server, tmp_path)
    release.run_command("backup", tmp_path / "backup.tar", "--data", tmp_path / "original")
    perdure("restore", tmp_path / "backup.tar")
    await check_upgrade({"data": data}, server, report)


async def test_only_a_writable_host_migrates_the_store(release, settings):
    environment = to_environment(settings)
    release.run_command("config", "set", "colour", "green", **environment)
    async with Host(**settings, read_only=True) as host:
        assert await host.admin.agents() == []
    release.run_command("agent", "list", **environment)
    async with Host(**settings) as host:
        assert host.runtime.services.store.get_value("config", "colour") == "green"
    assert f"has format version {FORMAT_VERSION}" in release.run_command("agent", "list", status=1, **environment)


async def test_migration_is_refused_while_a_format_1_host_runs(release, settings):
    with run_until_killed(release.start_python("-c", HOLD_STORE, **to_environment(settings))):
        with pytest.raises(StorageError, match="stop"):
            await Host(**settings, lock_seconds=0).__aenter__()
        release.run_command("agent", "list", **to_environment(settings))
    async with Host(**settings) as host:
        assert await host.admin.agents() == []


async def test_the_lock_excludes_a_format_1_host_after_the_directory_is_copied(release, data, tmp_path):
    async with Host(data):
        shutil.copytree(data, tmp_path / "copy")
        stderr = release.run_command("config", "set", "a", "b", "--data", data, status=1, PERDURE_LOCK_SECONDS="0")
    assert "another host is using" in stderr


async def test_a_format_1_host_cannot_rejoin_a_migrated_database(release, database):
    process = release.start_python("-c", JOIN_AFTER_MIGRATION, **to_environment(database))
    with run_until_killed(process):
        async with Host(**database):
            assert 'null value in column "format"' in process.communicate()[1]


async def test_a_migrated_data_directory_has_the_schema_of_a_new_one(release, tmp_path):
    release.run_command("config", "set", "colour", "green", "--data", tmp_path / "migrated")
    schemas = []
    for name in "migrated", "new":
        async with Host(tmp_path / name):
            pass
        with contextlib.closing(sqlite3.connect(tmp_path / name / "perdure.db")) as connection:
            schemas.append(sorted(connection.execute("SELECT name, sql FROM sqlite_schema")))
    assert schemas[0] == schemas[1]
