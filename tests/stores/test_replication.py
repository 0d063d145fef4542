"""No setting of the database user, and no cancellation, acknowledges a commit without its replication."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure_conformance.postgres import Postgres
from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import Host
from perdure_host.errors import PerdureError
from perdure_host.storage.store import AgentMetadata, Row, Write

WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def cluster(needs_postgres):
    """A primary, its standby without a slot, and the URL of a user without privileges on the server."""
    with Postgres() as primary:
        primary.query("CREATE ROLE ordinary LOGIN; GRANT CREATE ON DATABASE postgres TO ordinary")
        with Postgres(primary) as standby:
            wait_until(lambda: primary.query("SELECT FROM pg_stat_replication WHERE state = 'streaming'"))
            yield primary, standby, primary.url.replace("perdure@", "ordinary@")


@pytest.mark.rule("D12")
async def test_the_barrier_names_the_missing_grant_and_resumes_with_it(cluster):
    primary, _, url = cluster
    async with Host(database=url) as host:
        await host.deploy(GUESTS / "teamwork")
        barrier = host.agent("Caller", "a").barrier
        assert await barrier(1) == 1
        with pytest.raises(PerdureError, match="GRANT pg_read_all_stats TO ordinary"):
            await barrier.with_key("key")(2)
        primary.query("GRANT pg_read_all_stats TO ordinary")
        await host.admin.resume('Caller("a")')
        assert await barrier.with_key("key")(2) == 2


WRITES = {
    "commit": lambda store: store.commit([Write("A()", None, Row(1, 1, b"a", 0), AgentMetadata("idle", 1, None, b""))]),
    "value": lambda store: store.add_value("config", "name", "value"),
    "content": lambda store: store.put_content("ab", b"content"),
}


@pytest.mark.parametrize("write", WRITES)
async def test_a_write_waits_for_the_synchronous_standby(cluster, write):
    from support.stores import open_leased_store

    primary, standby, url = cluster
    for setting in "synchronous_commit = local", "statement_timeout = 100", "client_min_messages = error":
        primary.query(f"ALTER ROLE ordinary SET {setting}")
    primary.query("ALTER SYSTEM SET synchronous_standby_names = '*'")
    primary.query("SELECT pg_reload_conf()")
    await wait_until_async(lambda: primary.query("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"))
    with (
        contextlib.closing(open_leased_store(database=url, database_seconds=100)) as store,
        ThreadPoolExecutor() as pool,
    ):
        assert store.link.fetch_rows("SELECT pg_sleep(0.2) IS NULL") == [(False,)]
        # A commit would otherwise begin by taking agent numbers, which is a write of its own.
        store.commit([Write("B()", None, head=AgentMetadata("idle", 1, None, b""))])
        standby.stop()
        writing = pool.submit(WRITES[write], store)
        cancelled = set()
        try:
            for _ in range(3):
                await wait_until_async(lambda: writing.done() or set(primary.query(WAITING)) - cancelled)
                assert not writing.done()
                cancelled.update(primary.query(WAITING))
                primary.query(f"SELECT pg_cancel_backend(pid) FROM ({WAITING}) AS waiting")
        finally:
            standby.start()
        await asyncio.wrap_future(writing)
        if write == "commit":
            assert store.last_index(store.find_agent("A()")[0]) == 1
