"""What protects a store: read-only mode, the lock, loss detection, backups, erasure and the index limit."""

import asyncio
import contextlib
import io
import multiprocessing
import os
import shutil
import signal
import sqlite3
import stat
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure_conformance.server_process import SERVED, ServerProcess
from perdure_conformance.waiting import wait_until_async
from perdure_host import Host
from perdure_host.api.operations import Operation, Operations, Route
from perdure_host.errors import AgentFailed, Conflict, Damaged, InvocationError, ReadOnly, StorageError
from perdure_host.oplog import entries
from perdure_host.storage import journal
from perdure_host.storage.store import MAX_INDEX, AgentMetadata, Row, Write

LEDGER = 'Ledger("a")'
WAL_HEADER_BYTES, WAL_FRAME_BYTES = 32, 24 + 4096


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, data, perdure):
    database = request.getfixturevalue("database") if request.param == "postgresql" else {}
    perdure.env |= {f"PERDURE_{name.upper()}": value for name, value in database.items()}
    return {"data": data} | database


def run_sql(settings, statement):
    if "database" in settings:
        from perdure_conformance.postgres import query

        return query(f"{settings['database']}?options=-csearch_path%3D{settings['database_schema']}", statement)
    with contextlib.closing(sqlite3.connect(settings["data"] / "perdure.db")) as connection, connection:
        return connection.execute(statement).fetchall()


def find_files_containing(directory, text):
    return [path.name for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


async def test_a_read_only_host_rejects_every_write_operation(settings):
    async with Host(**settings) as writer:
        await writer.deploy(SERVED)
        await writer.agent("Ledger", "a").add()
        async with Host(**settings, read_only=True) as reader:
            ledger = reader.agent("Ledger", "a")
            for write in ledger.add(), ledger.add.send(), reader.admin.delete(LEDGER), reader.deploy(SERVED):
                with pytest.raises(ReadOnly, match="read_only=True"):
                    await write
            for name in "set_config", "revert", "fork", "update", "interrupt", "create_token", "complete_promise":
                with pytest.raises(ReadOnly, match=name):
                    await getattr(reader.admin, name)(LEDGER)
            assert (await reader.admin.state(LEDGER))["value"] == 1
            assert await reader.admin.tokens() == await reader.admin.secrets() == await reader.admin.verify(LEDGER)
        assert await writer.agent("Ledger", "a").add() == 2


async def test_a_new_operation_counts_as_writing(data, monkeypatch):
    async def run_new_operation(runtime):
        raise AssertionError("the operation ran")

    operation = Operation(run_new_operation, Route.LOCAL)
    operation.__set_name__(Operations, "run_new_operation")
    monkeypatch.setattr(Operations, "run_new_operation", operation, raising=False)
    async with Host(data), Host(data, read_only=True) as reader:
        with pytest.raises(ReadOnly):
            await reader.admin.run_new_operation()


async def test_a_read_only_connection_rejects_every_write(settings):
    async with Host(**settings), Host(**settings, read_only=True) as reader:
        store = reader.runtime.services.store
        for write in (
            lambda: store.commit([Write("A()", None, Row(1, 1, b"", 0), AgentMetadata("idle", 1, None, b""))]),
            lambda: store.delete_agent(1),
            lambda: store.set_value("config", "name", "value"),
            lambda: store.add_revision(b"record"),
            lambda: store.put_content("ab", b"content"),
        ):
            with pytest.raises(ReadOnly):
                write()


async def test_the_locks_survive_copying_the_data_directory(perdure, data, tmp_path):
    async with Host(data) as host:
        await host.deploy(SERVED)
        await host.agent("Ledger", "a").add()
        shutil.copytree(data, tmp_path / "copy")
        refused = perdure("call", f"{LEDGER}.add()", status=1, PERDURE_LOCK_SECONDS="0")
        assert "another host is using" in refused.stderr
        # Without SQLite's own locks, this reader would take itself for the last connection and delete the WAL.
        perdure("agent", "list")
        assert (data / "perdure.db-wal").exists()
        assert await host.agent("Ledger", "a").add() == 2
        assert perdure.json("agent", "get", LEDGER, "--json")[0]["invocations"] == 2
        (data / "lock").unlink()
        perdure("call", f"{LEDGER}.add()", status=1, PERDURE_LOCK_SECONDS="0")
    assert not (data / "perdure.db-wal").exists()


def test_a_command_on_a_copy_does_not_go_to_the_original_server(perdure, data, tmp_path):
    serving = ServerProcess(perdure, SERVED)
    serving.post("/call/Ledger/a/add")
    shutil.copytree(data, tmp_path / "copy")
    assert perdure.json("call", f"{LEDGER}.add(10)", "--data", tmp_path / "copy") == [11]
    assert serving.post("/call/Ledger/a/add").json == 2


def test_creating_a_token_closes_every_server_to_anonymous_calls(perdure, settings):
    serving = ServerProcess(perdure, SERVED)
    assert serving.post("/call/Ledger/a/add").json == 1
    perdure("token", "create", "shop")
    assert serving.post("/call/Ledger/a/add").error == (401, "unauthorized")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_forked_child_does_not_keep_the_lock(data):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: (started.set(), time.sleep(600)))
    async with Host(data):
        child.start()
        started.wait()
    try:
        async with Host(data, lock_seconds=0) as host:
            assert await host.admin.agents() == []
    finally:
        child.kill()
        child.join()


def flip_wal_bit(data, offset):
    with (data / "perdure.db-wal").open("r+b") as wal:
        original = os.pread(wal.fileno(), 1, offset)
        os.pwrite(wal.fileno(), bytes([original[0] ^ 1]), offset)


#: The last request before the kill, and what the report of its loss says.
LAST_WRITES = {
    "call": (lambda serving: serving.post("/call/Ledger/a/add"), f"of {LEDGER} are missing"),
    "new agent": (lambda serving: serving.post("/call/Ledger/b/add"), "agent number 2 is missing"),
    "configuration": (lambda serving: serving.admin("set_config", name="a", value="b"), "1 changes to revisions"),
}


@pytest.mark.rule("O14")
@pytest.mark.parametrize("last_write", LAST_WRITES)
def test_commits_lost_from_the_wal_are_reported_until_accepted(perdure, data, tmp_path, last_write):
    write, report = LAST_WRITES[last_write]
    serving = ServerProcess(perdure, SERVED)
    assert serving.post("/call/Ledger/a/add").json == 1
    offset = (data / "perdure.db-wal").stat().st_size + WAL_FRAME_BYTES // 2
    write(serving)
    serving.stop(signal.SIGKILL)
    flip_wal_bit(data, offset)

    for command in ["serve", "--port", 0], ["agent", "list"], ["call", f"{LEDGER}.add()"], ["backup", tmp_path / "b"]:
        stderr = perdure(*command, status=1).stderr
        assert report in stderr
        assert "perdure accept-loss" in stderr
    assert (data / "perdure.db-wal").stat().st_size > offset
    assert report in perdure("accept-loss").stdout
    assert perdure.json("call", f"{LEDGER}.add()", 'Ledger("c").add()') == [2, 1]
    assert "No acknowledged commit is missing" in perdure("accept-loss").stdout


def test_losing_the_whole_wal_of_a_new_store_is_reported(perdure, data):
    serving = ServerProcess(perdure, SERVED)
    serving.post("/call/Ledger/a/add")
    serving.stop(signal.SIGKILL)
    flip_wal_bit(data, WAL_HEADER_BYTES + 100)
    assert "the database is empty" in perdure("serve", "--port", 0, status=1).stderr
    perdure("accept-loss")
    assert perdure.json("run", SERVED, f"{LEDGER}.add()") == [1]


@pytest.mark.rule("O14")
async def test_a_deleted_newest_row_blocks_that_agent_until_accepted(perdure, settings):
    async with Host(**settings) as host:
        await host.deploy(SERVED)
        for key in "abc":
            await host.agent("Ledger", "a").add.with_key(key)()
        await host.agent("Ledger", "b").add()
    newest = f"SELECT max(position) FROM oplog WHERE position < {2 << 32}"
    run_sql(settings, f"DELETE FROM oplog WHERE position = ({newest})")

    async with Host(**settings) as host:
        assert [agent["status"] for agent in await host.admin.agents()] == ["blocked", "idle"]
        for operation in host.agent("Ledger", "a").add(), host.admin.get(LEDGER), host.admin.fork(LEDGER):
            with pytest.raises(Damaged, match=r"entries \d+ to \d+ are missing.*accept-loss"):
                await operation
        assert await host.agent("Ledger", "b").add() == 2
    assert f"of {LEDGER} are missing" in perdure("accept-loss", LEDGER).stdout
    async with Host(**settings) as host:
        assert [agent["status"] for agent in await host.admin.agents()] == ["idle", "idle"]
        assert [await host.agent("Ledger", "a").add.with_key(key)() for key in "bcd"] == [2, 3, 4]
        assert await host.admin.accept_loss(LEDGER) == []


def test_a_backup_with_a_changed_or_missing_member_is_refused(perdure, tmp_path):
    perdure("run", SERVED, f"{LEDGER}.add()")
    perdure("config", "set", "payee", "account-12345")
    perdure("backup", backup := tmp_path / "backup.tar")
    (tmp_path / "changed.tar").write_bytes(backup.read_bytes().replace(b"account-12345", b"account-12346"))
    refusals = {"changed": "checksums", "content": "checksums", "SHA256SUMS": "no SHA256SUMS"}
    for prefix in "content", "SHA256SUMS":
        with tarfile.open(backup) as source, tarfile.open(tmp_path / f"{prefix}.tar", "w") as target:
            for member in source:
                if not member.name.startswith(prefix):
                    target.addfile(member, io.BytesIO(source.extractfile(member).read()))
    restored = tmp_path / "restored"
    for name, reason in refusals.items():
        assert reason in perdure("restore", tmp_path / f"{name}.tar", "--data", restored, status=2).stderr
        assert list(restored.iterdir()) == []
    perdure("restore", backup, "--data", restored)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in restored.rglob("*")} == {0}
    assert perdure.json("call", f"{LEDGER}.add()", "--data", restored) == [2]


async def test_data_is_private_in_a_directory_that_is_not(data):
    data.mkdir(mode=0o755)
    for _ in range(2):
        async with Host(data) as host:
            await host.deploy(SERVED)
            assert [path.name for path in data.rglob("*") if path.stat().st_mode & 0o77] == []
        # As an earlier release left them.
        (data / "perdure.db").chmod(0o644)
        (data / "content").chmod(0o755)


@pytest.mark.parametrize("size", [100, 100_000])
async def test_deleting_an_agent_erases_its_data(data, size):
    names = [f"name{number}" for number in range(6)]
    async with Host(data) as host:
        await host.deploy(SERVED)
        # Interleaved appends split pages, which leaves copies of rows in other agents' pages.
        for round_number in range(60 if size == 100 else 2):
            for name in names:
                await host.agent("Ledger", name).note.with_key(f"{name}-{round_number}")(f"{name}." * (size // 6))
        await host.admin.delete('Ledger("name1")')
        assert find_files_containing(data, "name1.") == []
        await host.admin.delete('Ledger("name3")')
        await wait_until_async(lambda: not find_files_containing(data, "name3."))
        await host.admin.delete('Ledger("name4")')
        assert await host.agent("Ledger", "name2").add() == 1
    assert find_files_containing(data, "name4.") == []
    assert find_files_containing(data, "name2.") == ["perdure.db"]


async def test_an_agent_fails_at_the_entry_limit_and_others_continue(settings, server, monkeypatch):
    async with Host(**settings, allow_net=["127.0.0.1"]) as host:
        await host.deploy(SERVED)
        courier = host.agent("Courier", "a")
        await courier.post(server.url)
        # The next call is queued and invoked, and its request would pass the limit.
        monkeypatch.setattr(journal, "_MAX_WORK_INDEX", len(await host.admin.oplog('Courier("a")')) + 2)
        with pytest.raises(InvocationError, match="reached the limit"):
            await courier.post(server.url)
        assert (await host.admin.get('Courier("a")'))["status"] == "failed"
        await host.admin.revert('Courier("a")')
        with pytest.raises(AgentFailed, match="reached the limit"):
            await courier.post(server.url)
        assert len(server.requests) == 1
        assert await host.agent("Ledger", "a").add() == 1


async def test_no_row_is_stored_beyond_the_maximum_index(settings):
    async with Host(**settings) as host:
        await host.deploy(SERVED)
        for name in "ab":
            await host.agent("Ledger", name).add()
        store, full = host.runtime.services.store, host.runtime.inspector.open_journal(LEDGER)
        with pytest.raises(StorageError, match="exceeds the maximum"):
            store.commit([Write(LEDGER, full.history.number, Row(MAX_INDEX, MAX_INDEX + 9, b"", 0))])
        full._stored = MAX_INDEX
        full.append(entries.Output(0, "stdout", b"text"))
        results = await asyncio.gather(full.sync(), host.agent("Ledger", "b").add(), return_exceptions=True)
        assert (type(results[0]), results[1]) == (AgentFailed, 2)


def test_a_token_name_is_unique_among_concurrent_hosts(database):
    async def create_tokens(barrier):
        async with Host(**database) as host:
            created = []
            for name in map(str, range(8)):
                await asyncio.to_thread(barrier.wait)
                with contextlib.suppress(Conflict):
                    await host.admin.create_token(name)
                    created.append(name)
            return created

    barrier = multiprocessing.Barrier(2, timeout=120)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(asyncio.run, [create_tokens(barrier), create_tokens(barrier)])
    assert sorted(first + second, key=int) == list(map(str, range(8)))


async def test_revoking_a_name_removes_the_duplicates_that_format_1_allowed(data):
    async with Host(data) as host:
        for digest in "ab":
            host.runtime.services.store.set_value("token", digest, '{"tag":"token","val":{"name":"shop"}}')
        with pytest.raises(Conflict):
            await host.admin.create_token("shop")
        await host.admin.revoke_token("shop")
        assert await host.admin.tokens() == []
        await host.admin.create_token("shop")
        assert await host.admin.tokens() == [{"name": "shop"}]
