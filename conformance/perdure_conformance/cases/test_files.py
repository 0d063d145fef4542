"""An agent's private files: ordinary libraries work on them, and recovery rebuilds them exactly."""

import hashlib
import random

import pytest

from perdure_conformance.server import Reply
from perdure_host import PerdureError
from perdure_host.errors import InvocationError

APP = "files/app.py"
KINDS = ["Replayed", "Snapshotted", "Occasional"]
TEXT = "\ufeffcafé\r\nline two\n"


async def assert_recovers(world, kind):
    """The tree is the same after a crash, and no snapshot was skipped or rejected on the way."""
    before = await world.agent(kind).list_tree()
    await world.wait_until_idle()
    await world.crash()
    assert await world.agent(kind).list_tree() == before
    await world.wait_until_idle()
    kinds = {entry["kind"] for entry in await world.oplog(world.id(kind))}
    assert not kinds & {"snapshot-skipped", "snapshot-rejected"}
    assert ((await world.admin.get(world.id(kind)))["recovery"]["snapshot"] is None) == (kind == "Replayed")
    assert await world.admin.verify(world.id(kind)) == []


@pytest.mark.rule("F1", "F3", "S8")
@pytest.mark.parametrize("kind", KINDS)
async def test_ordinary_libraries_work_and_the_tree_survives_a_crash(world, kind):
    await world.deploy(APP)
    desk = world.agent(kind)
    for name in ["zebra.txt", "my notes/é.txt", "apple.txt"]:
        await desk.write(f"/in/{name}", TEXT)
    await desk.remove("/in/zebra.txt")
    assert await desk.archive("/in") == {"apple.txt": TEXT, "my notes/é.txt": TEXT}
    assert await desk.scratch("unnamed") == ["unnamed", []]
    await desk.sql("create table t (x)")
    await desk.sql("insert into t values (1), (hex(randomblob(8)))")
    linked = ["os.link('/in/apple.txt', '/hard')", "os.symlink('in', '/soft')", "os.listdir('/soft')"]
    assert await desk.run(linked) == ["None", "None", "['apple.txt', 'my notes']"]
    digest = await desk.fill("/big", 3)
    await assert_recovers(world, kind)
    assert await world.agent(kind).digest("/big") == digest
    assert await world.agent(kind).sql("select count(*) from t") == [[2]]


@pytest.mark.rule("F1")
async def test_an_agent_sees_nothing_of_the_host_or_of_another_agent(world, tmp_path, monkeypatch):
    monkeypatch.setenv("ONLY_ON_THE_HOST", "1")
    (private := tmp_path / "private.txt").write_text("the host's")
    await world.deploy(APP)
    await world.agent("Replayed").write("/mine", "mine")
    seen = {
        "os.listdir('/'), os.listdir('/tmp'), os.getcwd()": "(['tmp'], [], '/')",
        f"open({str(private)!r})": "ENOENT",
        "open('/mine')": "ENOENT",
        "os.listdir('/..')": "EPERM",
        "os.environ.get('ONLY_ON_THE_HOST')": "None",
        "open(__file__, 'a')": "EPERM",
    }
    assert await world.agent("Replayed", f"{world.name}-other").run(list(seen)) == list(seen.values())


@pytest.mark.rule("F1")
async def test_starting_a_process_fails_with_an_error_that_names_activities(world):
    await world.deploy(APP)
    with pytest.raises(PerdureError, match="start it in an @activity"):
        await world.agent("Replayed").list_processes()


@pytest.mark.rule("F1")
async def test_a_file_has_the_time_at_which_it_was_written(world):
    await world.deploy(APP)
    age = "time.sleep(0.05) or 0.04 < time.time() - os.stat('/a').st_mtime < 60"
    later = "os.stat('/b').st_mtime - os.stat('/a').st_mtime > 0.04"
    steps = ["Path('/a').touch()", age, "Path('/b').touch()", later]
    assert await world.agent("Replayed").run(steps) == ["None", "True", "None", "True"]


@pytest.mark.rule("F1")
async def test_large_unbuffered_reads_and_writes_are_whole(world):
    await world.deploy(APP)
    seen = {
        "os.write(fd := os.open('/a', os.O_RDWR | os.O_CREAT), data := random.randbytes(2**18))": "262144",
        "os.pwrite(fd, data * 20, 2**18)": "5242880",
        "os.lseek(fd, 0, 0), os.read(fd, 2**18) == data, os.pread(fd, 2**30, 20 << 18) == data": "(0, True, True)",
        "print('x' * 200_000)": "None",
    }
    assert await world.agent("Replayed").run(list(seen)) == list(seen.values())
    assert str((await world.admin.logs(world.id("Replayed")))["output"]).count("x" * 64) == 200_000 // 64


@pytest.mark.rule("F1")
async def test_the_null_device_takes_everything_and_keeps_nothing(world):
    await world.deploy(APP)
    seen = {
        "print('x' * 100_000, file=open(os.devnull, 'w'), flush=True)": "None",
        "print('x', file=open(os.devnull, 'a'), flush=True)": "None",
        "open(os.devnull).read(), os.listdir('/dev'), os.listdir('/')": "('', ['null'], ['tmp'])",
        "open('/dev/other', 'w')": "EPERM",
        "os.remove(os.devnull)": "EPERM",
    }
    assert await world.agent("Replayed").run(list(seen)) == list(seen.values())


@pytest.mark.rule("F1", "F3")
async def test_files_and_snapshots_survive_a_crash_at_each_commit(world):
    await world.deploy(APP)
    async for _ in world.each_crash():

        def step(key, method, *arguments):
            return world.retry_across_crashes(
                lambda: getattr(world.agent("Occasional"), method).with_key(key)(*arguments)
            )

        append = "(file := open('/log', 'a')).write(str(random.random())[-1] * 70_000), file.close()"
        await step("1", "run", [append])
        await step("2", "sql", "create table t as select 1 as x")
        first = await step("3", "list_tree")
        await step("4", "run", [append, "os.rename('/log', '/tmp/log')"])
        await step("5", "sql", "update t set x = x + 1")
        assert await step("6", "sql", "select x from t") == [[2]]
        last = await step("7", "list_tree")
        (log,) = [line.split() for line in first if line.startswith("/log ")]
        assert [line.split()[1:4] for line in last if line.startswith("/tmp/log ")] == [[log[1], "1", "140000"]]
        assert await world.retry_across_crashes(lambda: world.admin.verify(world.id("Occasional"))) == []


@pytest.mark.rule("D4")
@pytest.mark.parametrize("kind", KINDS)
async def test_an_operation_downloads_to_a_file_once(world, server, kind):
    body = random.Random(0).randbytes(200_000)
    server.routes["/report"] = lambda _: Reply(body)
    await world.deploy(APP)
    for _ in range(3):
        await world.agent(kind).write("/other", "x")
    assert await world.agent(kind).download(f"{server.url}/report", "/got/it") == [len(body), "/got/it\n"]
    await world.admin.crash(world.id(kind))
    assert await world.agent(kind).digest("/got/it") == hashlib.sha1(body).hexdigest()
    await assert_recovers(world, kind)
    assert len(server.requests) == 1


@pytest.mark.rule("D4", "D5")
async def test_the_file_changes_of_an_operation_apply_once_whatever_commit_fails(world, server):
    server.routes["/report"] = lambda _: Reply(b"report")
    await world.deploy(APP)
    async for _ in world.each_crash():
        got = await world.retry_across_crashes(
            lambda: world.agent("Replayed").download.with_key("1")(f"{server.url}/report", "/it")
        )
        await world.retry_across_crashes(lambda: world.admin.crash(world.id("Replayed")))
        look = ["Path('/downloads.log').read_text(), Path('/it').read_text(), os.listdir('/tmp')"]
        seen = await world.retry_across_crashes(lambda: world.agent("Replayed").run.with_key("2")(look))  # noqa: B023
        assert (got, seen) == ([6, "/it\n"], [repr(("/it\n", "report", []))])


@pytest.mark.rule("D4")
async def test_an_operation_may_change_a_database_that_it_opens(world):
    await world.deploy(APP)
    await world.agent("Replayed").run(["insert_random('/data.db')"] * 2)
    await world.agent("Replayed").sql("insert into t values ('outside')")
    await assert_recovers(world, "Replayed")
    assert await world.agent("Replayed").sql("select count(distinct x) from t") == [[3]]


@pytest.mark.rule("D4", "G1")
async def test_an_operation_that_leaves_too_much_in_files_fails_and_is_not_repeated(world, server):
    server.routes["/report"] = lambda _: Reply(bytes(200_000))
    await world.start(max_snapshot_bytes=100_000)
    await world.deploy(APP)
    with pytest.raises(InvocationError, match=r"200,0\d\d bytes.*max_snapshot_bytes"):
        await world.agent("Replayed").download(f"{server.url}/report", "/it")
    await assert_recovers(world, "Replayed")
    assert len(server.requests) == 1


@pytest.mark.rule("G1")
async def test_a_write_past_the_quota_is_refused_and_the_quota_can_be_changed(world):
    await world.start(max_files_bytes=3 << 20)
    await world.deploy(APP)
    await world.agent("Replayed").fill("/a", 2)
    with pytest.raises(InvocationError, match="OSError"):
        await world.agent("Replayed").fill("/b", 2)
    assert await world.agent("Replayed").run(["os.truncate('/a', 2**40)"]) == ["ENOSPC"]
    log = str((await world.admin.logs(world.id("Replayed")))["output"])
    assert "3,145,728" in log and "max_files_bytes" in log

    await world.start(max_files_bytes=8 << 20)
    digest = await world.agent("Replayed").fill("/b", 2)
    await world.start(max_files_bytes=1 << 20)
    assert await world.agent("Replayed").digest("/b") == digest
    steps = ["os.mkdir('/d')", "os.remove('/a')", "os.remove('/b')", "os.mkdir('/d')"]
    assert await world.agent("Replayed").run(steps) == ["ENOSPC", "None", "None", "None"]


@pytest.mark.rule("F1", "G1")
async def test_a_refused_transfer_sets_errno_and_leaves_the_position(world):
    await world.start(max_files_bytes=50_000)
    await world.deploy(APP)
    seen = {
        "os.write(fd := os.open('/a', os.O_RDWR | os.O_CREAT), b'a' * 30_000)": "30000",
        "os.write(fd, b'x' * 30_000)": "EIO",
        "os.write(fd, b'b' * 15_000)": "15000",
        # This would fit at the position of the first refusal.
        "os.write(fd, b'x' * 10_000)": "EIO",
        "os.lseek(fd, 0, os.SEEK_CUR), Path('/a').read_bytes() == b'a' * 30_000 + b'b' * 15_000": "(45000, True)",
        "os.read(os.open('/a', os.O_WRONLY), 1)": "EIO",
        "os.write(os.open('/a', os.O_RDONLY), b'x')": "EIO",
        "os.read(os.open('/tmp', os.O_RDONLY), 1)": "EISDIR",
        "os.write(os.open('/tmp', os.O_RDONLY), b'x')": "EBADF",
        # The new file gets the closed file's handle.
        "os.close(fd), os.write(fd := os.open('/b', os.O_RDWR | os.O_CREAT), b'c')": "(None, 1)",
        "os.stat('/a').st_size, os.stat('/b').st_size": "(45000, 1)",
        "os.write(0, b'x')": "ENOTSUP",
        "os.read(0, 1), os.write(2, b'stderr')": "(b'', 6)",
        "__import__('select').select([fd], [fd, 1], []) == ([fd], [fd, 1], [])": "True",
    }
    assert await world.agent("Replayed").run(list(seen)) == list(seen.values())
    await assert_recovers(world, "Replayed")


@pytest.mark.rule("F1")
async def test_a_transfer_reaches_memory_that_has_grown_during_a_computation(world):
    await world.deploy(APP)
    seen = {
        "len(buffer := memoryview(bytearray(32 << 20))), sum(range(500_000)) > 0": "(33554432, True)",
        "Path('/a').write_bytes(b'end'), open('/a', 'rb', 0).readinto(buffer[-3:])": "(3, 3)",
        "open('/a', 'ab', 0).write(buffer[-4:]), Path('/a').read_bytes()": repr((4, b"end\0end")),
    }
    assert await world.agent("Replayed").run(list(seen)) == list(seen.values())


@pytest.mark.rule("F1")
async def test_a_file_in_append_mode_is_read_from_any_position(world):
    await world.deploy(APP)
    seen = {
        "Path('/log').write_text('one two'), (log := open('/log', 'a+')).tell()": "(7, 7)",
        "log.seek(0), log.read()": "(0, 'one two')",
        "log.seek(3), log.truncate(), log.seek(0), log.write('!'), log.flush(), log.tell()": "(3, 3, 0, 1, None, 4)",
        "(raw := open('/log', 'a+b', 0)).seek(1), raw.read(2), raw.tell()": "(1, b'ne', 3)",
        "raw.seek(0), raw.write(b'?'), raw.read(), Path('/log').read_text()": "(0, 1, b'', 'one!?')",
    }
    assert await world.agent("Replayed").run(list(seen)) == list(seen.values())


@pytest.mark.rule("F1", "O19")
async def test_a_query_sorts_more_rows_than_sqlite_caches(world):
    await world.deploy(APP)
    ledger = world.agent("Ledger")
    numbers = "with recursive n(x) as (select 1 union all select x + 1 from n where x < 3000)"
    await ledger.sql(f"create table wide as {numbers} select -x as x, zeroblob(2000) from n")
    path = (await ledger.sql("pragma database_list"))[0][2]
    assert [await ledger.count_sorted_rows(), await ledger.count_sorted_rows(path)] == [3000, 3000]
    assert await ledger.sql("pragma temp_store") == [[0]]


@pytest.mark.rule("F1", "U8")
async def test_revert_and_fork_take_the_files_along(world):
    await world.deploy(APP)
    for text in ["one", "two", "three", "four"]:
        await world.agent("Snapshotted").write("/text", text * 30_000)
    await world.wait_until_idle()
    copy = (await world.admin.fork(world.id("Snapshotted")))["id"]
    await world.admin.revert(world.id("Snapshotted"), invocations=3)
    assert await world.agent("Snapshotted").read("/text") == "one" * 30_000
    await world.admin.delete(world.id("Snapshotted"))
    assert await world.admin.read_file(copy, "/text") == b"four" * 30_000


@pytest.mark.rule("F1", "O12")
async def test_the_command_line_shows_files(world, perdure):
    await world.deploy(APP)
    await world.agent("Snapshotted").write("/my notes/é.txt", "café\n")
    await world.stop()
    agent = world.id("Snapshotted")
    assert perdure.json("agent", "files", agent, "--json") == [
        {"path": "/my notes", "type": "directory", "size": 0},
        {"path": "/my notes/é.txt", "type": "regular-file", "size": 6},
        {"path": "/tmp", "type": "directory", "size": 0},
    ]
    assert perdure("agent", "files", agent, "/my notes/é.txt").stdout == "café\n"
    assert "/nothing" in perdure("agent", "files", agent, "/nothing", status=2).stderr
