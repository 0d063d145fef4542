"""The data directory under faults: corruption, a lock, a full disk. These cases access its SQLite database directly."""

import asyncio
import contextlib
import resource
import sqlite3
import threading

import pytest

from perdure_conformance.server import Reply
from perdure_conformance.waiting import wait_until_async
from perdure_host.errors import Damaged, PerdureError, StorageError

KIB = 1 << 10


@pytest.fixture
def sql(data_directory):
    def run(statement, *parameters):
        with contextlib.closing(sqlite3.connect(data_directory / "perdure.db")) as database, database:
            database.create_function("flipped", 1, lambda data: data[:-1] + bytes([data[-1] ^ 1]))
            return database.execute(statement, parameters).fetchall()

    return run


@pytest.mark.rule("O1")
async def test_the_status_is_rebuilt_from_the_oplog(world, server, sql):
    await world.deploy("core")
    agent_id = world.id("Ledger")
    for number in range(5):
        await world.agent("Ledger").add(number, server.url)
    await world.admin.update(agent_id, 99)
    await world.admin.update(agent_id, await world.deploy("core", env={"UNUSED": "1"}), "manual")
    for number in range(5, 8):
        await world.agent("Ledger").add(number, server.url)
    await world.admin.revert(agent_id)
    await world.wait_until_idle()
    before = await world.admin.get(agent_id)
    await world.stop()
    sql("UPDATE agents SET checkpoint = x''")

    await world.start()
    assert await world.admin.get(agent_id) | {"recovery": None} == before | {"recovery": None}
    assert await world.agent("Ledger").read() == list(range(7))


@pytest.mark.rule("O13")
async def test_a_payload_above_64_kib_is_a_blob(world, server, sql):
    await world.deploy("core")
    server.routes["/small"] = lambda request: Reply(b"s" * (64 * KIB - 2))
    server.routes["/large"] = lambda request: Reply(b"l" * (64 * KIB + 1))
    await world.agent("Payer").request("GET", f"{server.url}/small")
    assert sql("SELECT count(*) FROM blobs") == [(0,)]
    await world.agent("Payer").request("GET", f"{server.url}/large")
    # The response, and the result with its quotes.
    assert sql("SELECT length(data) FROM blobs ORDER BY 1") == [(64 * KIB + 1,), (64 * KIB + 3,)]
    await world.crash()
    assert await world.agent("Payer").history() == ["s" * (64 * KIB - 2), "l" * (64 * KIB + 1)]


_SECOND_ROW = "position = (SELECT position FROM oplog ORDER BY position LIMIT 1 OFFSET 1)"
DAMAGE = {
    "a flipped entry": "UPDATE oplog SET data = CAST(replace(data, 'paying', 'saying') AS BLOB)",
    "a truncated entry": f"UPDATE oplog SET data = substr(data, 1, length(data) - 1) WHERE {_SECOND_ROW}",
    "a missing entry": f"DELETE FROM oplog WHERE {_SECOND_ROW}",
    "a flipped blob": "UPDATE blobs SET data = flipped(data)",
    "a truncated blob": "UPDATE blobs SET data = substr(data, 2)",
    "a missing blob": "DELETE FROM blobs",
}


@pytest.mark.rule("O14")
@pytest.mark.parametrize("damage", DAMAGE)
async def test_corruption_stops_that_agent_alone(world, server, sql, damage):
    await world.deploy("core")
    server.routes["/large"] = lambda request: Reply(b"l" * 100 * KIB)
    await world.agent("Payer").pay(server.url, 2)
    await world.agent("Payer").request("GET", f"{server.url}/large")
    await world.agent("Counter").increment()
    await world.stop()
    sql(DAMAGE[damage])

    await world.start()
    for _ in range(2):
        with pytest.raises(PerdureError, match=rf'Payer\("{world.name}"\) is damaged.*backup') as raised:
            await world.agent("Payer").pay(server.url)
        assert raised.value.code == Damaged.code
    assert await world.agent("Counter").increment() == 2
    assert len(server.requests) == 3

    await world.admin.delete(world.id("Payer"))
    assert await world.agent("Payer").history() == []


@pytest.mark.rule("O14")
async def test_a_corrupt_agent_is_reported_and_is_not_tried_repeatedly(world, server, sql):
    await world.deploy("core")
    await world.agent("Payer").pay(server.url, 2)
    await world.agent("Payer").read_clock_between(server.url, 1000)
    await world.admin.interrupt(world.id("Payer"))
    await world.agent("Payer").draw.send()
    await world.stop()
    sql(DAMAGE["a flipped entry"])

    await world.start()
    await world.admin.resume(world.id("Payer"))
    await world.wait_until_idle()
    found = await world.admin.get(world.id("Payer"))
    assert (found["status"], "damaged" in (found["problem"] or "")) == ("blocked", True)


@pytest.mark.rule("O14")
async def test_a_corrupt_snapshot_is_not_passed_over(world, sql):
    await world.deploy("core")
    await world.agent("Hoarder").resize(100 * KIB)
    await world.wait_until_idle()
    await world.stop()
    sql("UPDATE blobs SET data = flipped(data) WHERE length(data) > 100000")
    await world.start()
    with pytest.raises(PerdureError, match="fails its checksum"):
        await world.agent("Hoarder").resize(0)


@pytest.mark.rule("O14")
async def test_a_full_disk_fails_calls_and_acknowledges_nothing(world, server, data_directory):
    await world.deploy("core")
    await world.agent("Payer").pay(server.url)
    await world.wait_until_idle()
    # The kernel then refuses to let the write-ahead log grow.
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((data_directory / "perdure.db-wal").stat().st_size, before[1]))
    try:
        payer = world.agent("Payer")
        for call in (payer.pay(server.url), payer.draw(), payer.draw.send(), world.agent("Counter").increment()):
            with pytest.raises(StorageError, match="cannot be used"):
                await call
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert len(server.requests) == 1
    assert await world.agent("Payer").pay(server.url) == 2
    await world.crash()
    assert len(await world.agent("Payer").history()) == 2
    assert await world.agent("Counter").increment() == 1


@pytest.mark.rule("O14", "G2")
async def test_the_host_becomes_idle_after_a_failed_commit(world):
    await world.deploy("core")
    await world.agent("Counter").increment()
    await world.admin.interrupt(world.id("Counter"))
    with world.fail_commits(), pytest.raises(StorageError):
        await world.agent("Counter").increment.send()
    for _ in range(100):
        await asyncio.sleep(0)
    assert not world.host.runtime.committer.due


@pytest.mark.rule("O12")
@pytest.mark.parametrize("locking_mode", ["NORMAL", "EXCLUSIVE"])
async def test_recovery_waits_for_a_database_that_is_locked_at_start_up(world, server, data_directory, locking_mode):
    await world.deploy("core")
    names = [f"{world.name}-{number}" for number in range(5)]
    for name in names:
        server.hold(f"/{name}/0")
        await world.agent("Payer", name).pay.send(f"{server.url}/{name}", 2)
    await wait_until_async(lambda: len(server.requests) == len(names))
    await world.kill()

    other = sqlite3.connect(data_directory / "perdure.db", isolation_level=None, check_same_thread=False)
    other.execute(f"PRAGMA locking_mode = {locking_mode}")
    other.execute("BEGIN EXCLUSIVE")
    release = threading.Timer(2, other.close)
    release.start()
    await world.start()
    await wait_until_async(lambda: all(server.seen(f"/{name}/1") for name in names))
    await asyncio.to_thread(release.join)
    assert [len(await world.agent("Payer", name).history()) for name in names] == [2] * len(names)
