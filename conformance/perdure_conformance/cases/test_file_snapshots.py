"""Files in snapshots: file-backed databases, unflushed data, and a host that keeps files out of them."""

import json

import pytest

from perdure_host import PerdureError

APP = "files/app.py"


async def skip_reasons(world, kind):
    await world.wait_until_idle()
    return [entry["reason"] for entry in await world.oplog(world.id(kind), "snapshot-skipped")]


async def call_after_crash(world, kind, call):
    """What `call` returns after a crash, and how many invocations the start replayed."""
    await world.wait_until_idle()
    await world.crash()
    result = await call(world.agent(kind))
    return result, (await world.admin.get(world.id(kind)))["recovery"]["replayed"]


@pytest.mark.rule("S16", "F3")
@pytest.mark.parametrize(
    "pragmas",
    [[], ["journal_mode = truncate"], ["locking_mode = exclusive"], ["journal_mode = wal"]],
    ids=str,
)
async def test_a_file_backed_database_is_listed_and_its_content_is_in_the_files(world, pragmas):
    await world.deploy(APP)
    for pragma in pragmas:
        await world.agent("Ledger").sql(f"pragma {pragma}")
    await world.agent("Ledger").sql("create table t (x)")
    await world.agent("Ledger").sql("insert into t values (zeroblob(300000)), ('last')")
    assert await skip_reasons(world, "Ledger") == []
    _, payload = await world.admin.snapshot(world.id("Ledger"))
    envelope, _ = json.JSONDecoder().raw_decode(payload.decode(), payload.index(b"{"))
    assert "/ledger.db" in json.dumps(envelope["fileDatabases"])
    assert b"db:db" not in payload and len(payload) < 2000
    insert = "insert into t values (1) returning rowid"
    assert await call_after_crash(world, "Ledger", lambda ledger: ledger.sql(insert)) == ([[3]], 0)
    assert await world.agent("Ledger").sql("pragma integrity_check") == [["ok"]]
    await world.wait_until_idle()
    assert await world.admin.verify(world.id("Ledger")) == []


@pytest.mark.rule("S16")
async def test_an_open_transaction_or_a_missing_file_fails_the_save(world):
    await world.deploy(APP)
    for statement in ["create table t (x)", "begin", "insert into t values (7)"]:
        await world.agent("Ledger").sql(statement)
    assert ["transaction" in reason for reason in await skip_reasons(world, "Ledger")] == [True, True]
    assert await call_after_crash(world, "Ledger", lambda ledger: ledger.sql("commit")) == ([], 2)
    assert await world.agent("Ledger").sql("select x from t") == [[7]]
    await world.agent("Ledger").lose_file()
    assert "/ledger.db" in (await skip_reasons(world, "Ledger"))[-1]


@pytest.mark.rule("F1", "S8")
async def test_a_database_that_sorts_on_disk_and_is_vacuumed_recovers(world):
    await world.deploy(APP)
    rows = "with recursive n(i) as (select 1 union all select i + 1 from n where i < 3000) select i from n"
    for statement in [
        "pragma cache_size = 10",
        f"create table t as select i, printf('%0500d', i * 7919 % 3000) as x from ({rows})",
        "create index by_x on t (x)",
        "delete from t where i % 2",
        "vacuum",
    ]:
        await world.agent("Ledger").sql(statement)
    counted = await call_after_crash(world, "Ledger", lambda ledger: ledger.sql("select count(*) from t"))
    assert counted == ([[1500]], 0)
    await world.wait_until_idle()
    assert await world.admin.verify(world.id("Ledger")) == []


@pytest.mark.rule("F1", "S8")
async def test_reading_a_database_changes_no_file(world):
    await world.deploy(APP)
    await world.agent("Snapshotted").sql("create table t (x)")
    expressions = ["os.stat('/').st_mtime_ns, list_tree()"]
    before = await world.agent("Snapshotted").run(expressions)
    assert await world.agent("Snapshotted").sql("select * from t") == []
    assert await world.agent("Snapshotted").run(expressions) == before


@pytest.mark.rule("F3", "S7")
async def test_unflushed_data_skips_the_snapshot_and_is_not_lost(world):
    await world.deploy(APP)
    assert await world.agent("Scribe").note("one ", True) == "one "
    assert await world.agent("Scribe").note("two ", False) == "one "
    (reason,) = await skip_reasons(world, "Scribe")
    assert "/log" in reason and "unflushed" in reason
    assert await call_after_crash(world, "Scribe", lambda scribe: scribe.note("three", True)) == (
        "one two three",
        1,
    )


@pytest.mark.rule("F3", "S17")
async def test_a_snapshot_stores_only_what_has_changed(world, monkeypatch):
    await world.deploy(APP)
    fill = "[Path(f'/f{n}').write_bytes(random.randbytes(2**20)) for n in range(3)]"
    await world.agent("Snapshotted").run([fill])
    untouched = await world.agent("Snapshotted").digest("/f1")
    await world.wait_until_idle()
    await world.crash()
    store, stored = world.host.runtime.services.store, []
    commit = store.commit
    monkeypatch.setattr(
        store, "commit", lambda writes: stored.extend(write.blobs for write in writes) or commit(writes)
    )
    for offset in range(4):
        change = f"(file := open('/f0', 'r+b')).seek({offset} << 18), file.write(b'changed'), file.close()"
        await world.agent("Snapshotted").run([change])
        await world.wait_until_idle()
    assert 4 * 2**16 <= sum(len(data) for blobs in stored for data in blobs.values()) < 5 * 2**16
    assert await call_after_crash(world, "Snapshotted", lambda desk: desk.digest("/f1")) == (untouched, 0)


@pytest.mark.rule("F3", "S17", "U4")
async def test_many_files_outlive_the_snapshots_that_first_stored_them(world):
    await world.deploy(APP, env={"ROUND": "1"})
    await world.agent("Snapshotted").run(["len([Path(f'/tmp/{n}').write_text(str(n)) for n in range(600)])"])
    await world.deploy(APP, env={"ROUND": "2"})
    assert (await world.admin.update(world.id("Snapshotted"), mode="manual"))["status"] == "succeeded"
    for number in range(4):
        await world.agent("Snapshotted").remove(f"/tmp/{number}")
        await world.wait_until_idle()
        await world.crash()
    total = ["sum(int(path.read_text()) for path in Path('/tmp').iterdir())"]
    counted = await call_after_crash(world, "Snapshotted", lambda desk: desk.run(total))
    assert counted == ([str(sum(range(4, 600)))], 0)
    assert await world.admin.verify(world.id("Snapshotted")) == []


@pytest.mark.rule("F4")
async def test_without_file_snapshots_only_an_agent_with_no_files_of_its_own_is_saved(world, tmp_path):
    (shipped := tmp_path / "shipped").write_text("shipped")
    await world.start(file_snapshots=False)
    await world.deploy(APP, files=[f"{shipped}:/etc/shipped"])
    assert await world.agent("Snapshotted").read("/etc/shipped") == "shipped"
    assert await skip_reasons(world, "Snapshotted") == []
    await world.agent("Snapshotted").write("/mine", "mine")
    (reason,) = await skip_reasons(world, "Snapshotted")
    assert "--no-file-snapshots" in reason
    assert await call_after_crash(world, "Snapshotted", lambda desk: desk.read("/mine")) == ("mine", 1)

    await world.deploy(APP, files=[])
    update = await world.admin.update(world.id("Snapshotted"), mode="manual")
    assert (update["status"], update["code"]) == ("failed", "UPDATE_NEEDS_FILESYSTEM_SNAPSHOTS")
    assert (await world.admin.update(world.id("Snapshotted")))["status"] == "succeeded"
    assert await world.agent("Snapshotted").run(["os.listdir('/')"]) == ["['mine', 'tmp']"]


@pytest.mark.rule("F4")
async def test_an_agent_whose_baseline_holds_files_does_not_start_without_them(world):
    await world.deploy(APP, env={"ROUND": "1"})
    for kind in ["Replayed", "Snapshotted"]:
        await world.agent(kind).write("/mine", "mine")
    await world.deploy(APP, env={"ROUND": "2"})
    assert (await world.admin.update(world.id("Replayed"), mode="manual"))["status"] == "succeeded"
    await world.start(file_snapshots=False)
    assert await world.agent("Snapshotted").read("/mine") == "mine"
    with pytest.raises(PerdureError, match="--no-file-snapshots"):
        await world.agent("Replayed").read("/mine")
    await world.start(file_snapshots=True)
    assert await world.agent("Replayed").read("/mine") == "mine"
