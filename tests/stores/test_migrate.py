import asyncio
import sqlite3

from perdure_conformance.waiting import wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import Host
from perdure_host.testing.clock import ControllableClock


def migrate(perdure, database, *more, status=0):
    schema = database["database_schema"]
    return perdure("migrate", "--database", database["database"], *more, status=status, PERDURE_DATABASE_SCHEMA=schema)


async def test_everything_continues_in_the_database(perdure, data, database, server, tmp_path):
    (tmp_path / "notes.txt").write_text("initial")
    large = "x" * 200_000
    async with Host(data) as host:
        await host.deploy(GUESTS / "teamwork", files=[f"{tmp_path / 'notes.txt'}:/notes.txt"])
        await host.admin.set_config("colour", "grün")
        for n in range(9):
            await host.agent("Account", "a").change.with_key(f"k{n}")(large if n == 3 else f"t{n}", 1)
        promise = await host.agent("Approval", "a").make()
        await host.agent("Approval", "a").wait.with_key("waiting").send()
        await host.agent("Alarm", "a").set({"due": 3600}, server.url)
        await host.admin.create_token("shop", {"role": "checkout"})
        refusal = await asyncio.to_thread(
            perdure, "migrate", "--database", database["database"], status=1, PERDURE_LOCK_SECONDS="0"
        )
        assert "another host is using" in refusal.stderr
    async with Host(data, read_only=True) as host:
        agents = await host.admin.agents()
        oplogs = [await host.admin.oplog(agent["id"]) for agent in agents]

    assert "agents 3, revisions 1" in migrate(perdure, database).stdout
    assert "already holds data" in migrate(perdure, database, status=1).stderr
    for command in ["serve", "--port", 0], ["call", 'Account("a").statement()'], ["accept-loss"]:
        assert "was migrated to the schema" in perdure(*command, status=1).stderr
    assert "was migrated" in migrate(perdure, database | {"database_schema": "another"}, status=1).stderr
    assert len(perdure.json("agent", "list", "--json")) == 3
    clock = ControllableClock()
    async with Host(**database, allow_net=["127.0.0.1"], clock=clock) as host:
        store = host.runtime.services.store
        for path in (data / "content").iterdir():
            assert store.read_content(path.name) == path.read_bytes()
        assert store.get_value("config", "colour") == "grün"
        assert await host.admin.tokens() == [{"name": "shop", "role": "checkout"}]
        assert await host.admin.agents() == agents
        assert [await host.admin.oplog(agent["id"]) for agent in agents] == oplogs
        assert await host.admin.read_file('Account("a")', "/notes.txt") == b"initial"
        assert await host.agent("Account", "a").change.with_key("k0")("t0", 1) == 1001
        assert (await host.agent("Account", "a").statement())[1][3] == [large, 1]
        assert await host.agent("Account", "new").change("t", 1) == 1001
        await host.admin.complete_promise(promise, '{"approved":true,"day":"2030-01-02"}')
        assert "approved=True" in await host.agent("Approval", "a").wait.with_key("waiting")()
        assert not server.requests
        clock.jump_to(clock.now() + 3600 * 10**6)
        await wait_until_async(lambda: server.seen("/due"))


async def test_a_migration_that_fails_copies_nothing(perdure, data, database, postgres):
    assert "there is no data" in migrate(perdure, database, status=2).stderr
    assert not data.exists()
    async with Host(data) as host:
        await host.admin.set_config("a", "b")
    with sqlite3.connect(data / "perdure.db") as damaging:
        damaging.execute("INSERT INTO agents VALUES (1, 'A()', 'idle', 1, NULL, x'', NULL)")
        damaging.execute("INSERT INTO oplog VALUES (7, 'damaged', 0, x'', NULL, NULL)")
    damaging.close()
    assert "the row 7 of oplog is damaged" in migrate(perdure, database, status=1).stderr
    assert postgres.query(f"SELECT FROM {database['database_schema']}.agents") == []
    async with Host(data, resume=False) as host:
        await host.admin.set_config("a", "c")
