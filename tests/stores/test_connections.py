"""The PostgreSQL store when its connection, its server or its lease fails."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure_host.errors import InvalidRequest, StorageError, Unavailable
from perdure_host.storage.store import AgentMetadata, Row, Write

HEAD = AgentMetadata("running", 1, 0, b"")


@pytest.fixture
def leased(database):
    from support.stores import open_leased_store

    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(contextlib.closing(open_leased_store(**database | settings)))


@pytest.fixture
def relay(postgres):
    from support.stores import Relay

    with contextlib.closing(Relay(postgres.port)) as relay:
        yield relay


def append(store, data, **more):
    found = store.find_agent("A()")
    index = store.last_index(found[0]) + 1 if found else 1
    store.commit([Write("A()", found and found[0], Row(index, index, data, 0), HEAD, **more)])


def stored(store):
    return [row.data for row in store.read_rows(store.find_agent("A()")[0], 1, 99)]


def test_a_commit_is_one_round_trip(leased, relay):
    store = leased(database=relay.url)
    writes = [Write(f"A({n})", None, head=HEAD) for n in range(9)]
    store.commit(writes)
    for index in range(1, 10):
        before = relay.requests
        row = Row(index, index, b"x", 0)
        store.commit([Write(w.agent_id, w.number, row, HEAD, {b"b": b"x"}, [b"a"], {"k": (1, index)}) for w in writes])
    assert relay.requests - before == 1


@pytest.mark.parametrize("fault", ["request", "reply", "hang up"])
def test_a_commit_whose_outcome_is_unknown_happens_once(leased, relay, fault):
    store = leased(database=relay.url)
    epoch = store.lease.epoch
    for data in b"one", b"two", b"three":
        relay.mark, relay.fault = data, fault
        append(store, data)
        assert relay.fault is None
    assert (stored(store), store.lease.epoch) == ([b"one", b"two", b"three"], epoch)


def test_a_large_commit_is_several_statements_and_still_whole(leased, relay, monkeypatch):
    monkeypatch.setattr("perdure_host.storage.postgres.statements.STATEMENT_BYTES", 10)
    store = leased(database=relay.url)
    blobs = {b"%d" % n: b"blob number %d" % n for n in range(4)}
    for relay.mark, relay.fault in (blobs[b"2"], "hang up"), (b"COMMIT", "reply"):
        append(store, b"row", blobs=blobs)
        assert relay.fault is None
    number = store.find_agent("A()")[0]
    assert (stored(store), {key: store.read_blob(number, key) for key in blobs}) == ([b"row", b"row"], blobs)
    with pytest.raises(StorageError, match="duplicate"):
        store.commit([Write("B()", None, None, HEAD, blobs), Write("A()", number, Row(1, 1, b"clash", 0))])
    assert store.find_agent("B()") is None


def test_a_server_that_never_answers_costs_the_lease_and_no_data(leased, relay):
    store = leased(database=relay.url)
    store.link.timeout_seconds = 1
    relay.mark, relay.fault = b"unanswered", "stall"
    for _ in range(2):
        with pytest.raises(Unavailable):
            append(store, b"unanswered")
    assert (store.lease.epoch, store.lease.shards) == (None, frozenset())
    assert stored(leased()) == [b"unanswered"]


def test_a_restart_only_delays(leased, postgres):
    store = leased(database_seconds=100)
    append(store, b"before")
    postgres.stop(signal.SIGQUIT)
    with ThreadPoolExecutor() as pool:
        appending = pool.submit(append, store, b"during")
        postgres.start()
        appending.result()
    assert stored(store) == [b"before", b"during"]


def test_waiting_for_the_database_ends_at_sigterm(leased, relay):
    store, heard = leased(database=relay.url, database_seconds=3600), []

    def handler(number, frame):
        heard.append(number)

    def send_sigterm():
        while signal.getsignal(signal.SIGTERM) is handler:
            threading.Event().wait(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    relay.close()
    before = signal.signal(signal.SIGTERM, handler)
    threading.Thread(target=send_sigterm, daemon=True).start()
    with pytest.raises(Unavailable):
        append(store, b"never")
    assert (heard, signal.signal(signal.SIGTERM, before)) == ([signal.SIGTERM], handler)


def test_a_host_that_was_replaced_can_change_nothing(leased):
    changes = [
        lambda store, number: append(store, b"stale"),
        lambda store, number: store.delete_agent(number),
        lambda store, number: store.copy_agent(number, Write("B()", None, Row(2, 2, b"", 0), HEAD)),
        lambda store, number: store.lease.release([1]),
    ]
    old = leased()
    append(old, b"kept")
    for change in changes:
        old.link.fetch_rows("DELETE FROM hosts")
        new = leased()
        with pytest.raises(Unavailable, match="lease is over"):
            change(old, new.find_agent("A()")[0])
        assert (stored(new), new.count_agents(), old.lease.epoch) == ([b"kept"], {"running": 1}, None)
        old = new


def test_a_host_writes_and_wakes_only_its_own_agents(leased):
    from perdure_host.storage.postgres.schema import get_shard

    first, second = leased(), leased()
    ids = [f'A("é\\\\{n}")' for n in range(20)]
    first.commit([Write(agent_id, None, head=HEAD) for agent_id in ids])
    assert not second.lease.shards
    first.lease.release(range(128))
    second.lease.claim_shards(range(256))
    assert second.lease.shards == set(range(128))
    for store in first, second:
        own = [agent_id for agent_id in ids if get_shard(agent_id) in store.lease.shards]
        assert [agent_id for _, _, agent_id in store.list_due_agents((-1, 0), 0, 99)] == own
        other = min(set(ids) - set(own))
        with pytest.raises(Unavailable, match="no lease"):
            store.commit([Write(other, store.find_agent(other)[0], head=HEAD)])


def test_hosts_that_start_together_share_one_schema_and_number_revisions_uniquely(leased):
    def start(n):
        store = leased(database_seconds=100)
        return store.add_revision(b"%d" % n), store.lease.shards

    with ThreadPoolExecutor(4) as pool:
        numbers, shards = zip(*pool.map(start, range(4)), strict=True)
    assert sorted(numbers) == [1, 2, 3, 4]
    assert sorted(shard for held in shards for shard in held) == list(range(256))


def test_a_bad_database_is_refused_without_showing_its_password(leased, postgres):
    postgres.query("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    base = f"postgresql://perdure:hunter2@127.0.0.1:{postgres.port}"
    for url, kind, words in [
        ("mysql://perdure:hunter2@127.0.0.1/x", InvalidRequest, "takes a URL"),
        (f"{base}/absent", StorageError, '"absent" does not exist'),
        (f"{base}/latin", StorageError, "encoding LATIN1"),
    ]:
        with pytest.raises(kind, match=words) as refusal:
            leased(database=url)
        assert "hunter2" not in str(refusal.value)


def test_a_newer_format_is_refused(leased):
    leased().link.fetch_rows("UPDATE format SET version = 99")
    with pytest.raises(StorageError, match="format version 99"):
        leased()
