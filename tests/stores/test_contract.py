"""What every store must do."""

import asyncio
import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure_host.errors import NotFound, StorageError
from perdure_host.settings import load_settings
from perdure_host.storage import open_store
from perdure_host.storage.store import AgentMetadata, AgentSummary, Row, Write

IDLE = AgentMetadata("idle", 1, None, b"checkpoint")


@pytest.fixture(params=["sqlite", "postgres"])
def settings(request, tmp_path):
    return {"data": tmp_path / "data"} if request.param == "sqlite" else request.getfixturevalue("database")


def open_test_store(settings, writable=True):
    if writable and "database" in settings:
        from support.stores import open_leased_store

        return contextlib.closing(open_leased_store(**settings))
    return contextlib.closing(
        asyncio.run(open_store(load_settings(**settings), writable=writable, report_progress=print))
    )


@pytest.fixture
def store(settings):
    with open_test_store(settings) as store:
        yield store


def create(store, agent_id, head=IDLE, **more):
    write = Write(agent_id, None, Row(1, 2, b"first", 2**32 - 1), head, **more)
    store.commit([write])
    return write.number


def test_a_commit_is_read_back_by_another_process(settings):
    with open_test_store(settings) as store:
        number = create(store, 'A("é")', blobs={b"\0k": b"\0blob"}, keys={"\x1fk?%": (2, 0)})
        head = AgentMetadata("sleeping", 2, 2**60, b"\0later")
        store.commit([Write('A("é")', number, Row(3, 7, b"\0second", 5), head, keys={"\x1fk?%": (2, 7)})])
    with open_test_store(settings, writable=False) as store:
        assert store.find_agent('A("é")') == (number, head)
        assert store.last_index(number) == 7
        assert store.read_rows(number, 2, 10) == [Row(1, 2, b"first", 2**32 - 1), Row(3, 7, b"\0second", 5)]
        assert store.read_rows(number, 3, 10) == store.read_rows(number, 7, 1) == [Row(3, 7, b"\0second", 5)]
        assert store.read_rows(number, 8, 10) == []
        assert (store.read_blob(number, b"\0k"), store.find_key(number, "\x1fk?%")) == (b"\0blob", (2, 7))
        assert store.find_agent('A("É")') is store.read_blob(number, b"k") is store.find_key(number, "k\0") is None


def test_reading_creates_nothing(settings):
    for _ in range(2):
        with pytest.raises(NotFound, match="there is no data"):
            open_test_store(settings, writable=False)


def test_a_commit_is_whole_or_absent(store):
    number = create(store, "A()")
    for clash in Write("A()", number, Row(1, 2, b"again", 0)), Write("A()", None, head=IDLE):
        with pytest.raises(StorageError):
            store.commit([Write("B()", None, Row(1, 1, b"b", 0), IDLE), clash])
        assert store.find_agent("B()") is None
    assert store.read_rows(number, 1, 9)[0].data == b"first"
    assert store.last_index(create(store, "B()")) == 2


def test_a_group_isolates_its_agents(store):
    writes = [Write(f"A({n})", None, Row(1, n, b"%d" % n, n), IDLE, {b"k": b"%d" % n}) for n in range(1, 200)]
    store.commit(writes)
    for n, write in enumerate(writes, 1):
        assert store.read_rows(write.number, 1, 9) == [write.row]
        assert (store.last_index(write.number), store.read_blob(write.number, b"k")) == (n, b"%d" % n)


def test_a_blob_that_is_collected_and_stored_again_stays(store):
    number = create(store, "A()", blobs={b"a": b"1", b"b": b"2", b"c": b"3"})
    store.commit([Write("A()", number, blobs={b"b": b"2", b"c": b"3"}, collected=[b"a", b"b", b"never"])])
    assert [store.read_blob(number, key) for key in (b"a", b"b", b"c")] == [None, b"2", b"3"]


def test_rows_come_in_pages_of_about_a_megabyte(store):
    number = create(store, "A()")
    for index in range(3, 9):
        store.commit([Write("A()", number, Row(index, index, bytes(2 << 20 if index == 7 else 400_000), 0))])
    assert [[row.last for row in store.read_rows(number, first, 500)] for first in (3, 7)] == [[3, 4, 5], [7]]
    assert len(store.read_rows(number, 1, 2)) == 2


def test_deleting_leaves_nothing_and_never_frees_the_number(settings):
    with open_test_store(settings) as store:
        kept, gone = (create(store, name, blobs={b"k": b"v"}, keys={"k": (1, 2)}) for name in ("A()", "B()"))
        store.delete_agent(gone)
        assert store.find_agent("B()") is store.read_blob(gone, b"k") is store.find_key(gone, "k") is None
        assert (store.last_index(gone), store.last_index(kept), store.read_blob(kept, b"k")) == (0, 2, b"v")
    with open_test_store(settings) as store:
        assert create(store, "B()") > gone


def test_a_copy_takes_the_blobs_and_the_rows_before_its_own(store):
    source = create(store, "A()", blobs={b"old": b"1", b"both": b"2"}, keys={"k": (1, 2)})
    store.commit([Write("A()", source, Row(3, 3, b"later", 0))])
    write = Write("B()", None, Row(3, 4, b"own", 0), IDLE, {b"both": b"2"})
    store.copy_agent(source, write)
    store.delete_agent(source)
    assert [row.data for row in store.read_rows(write.number, 1, 9)] == [b"first", b"own"]
    assert [store.read_blob(write.number, key) for key in (b"old", b"both")] == [b"1", b"2"]
    assert store.find_key(write.number, "k") is None


def create_large(store, agent_id):
    """The agent has 300 rows, 300 keys and 4 MB of blobs."""
    blobs = {b"e%d" % n: bytes([n]) * 400_000 for n in range(10)} | {b"s-old": b"1"}
    number = create(store, agent_id, blobs=blobs, keys={f"k{n}": (1, 2) for n in range(300)})
    store.commit([Write(agent_id, number, replaced_rows={n: Row(n, n, b"%d" % n, 0) for n in range(3, 302)})])
    return number


def read_data(store, number):
    blobs = {key: store.read_blob(number, key) for key, _ in store.list_blob_sizes(number, b"", 99)}
    return store.read_rows(number, 1, 999), blobs


def count_batches(write_batch, argument):
    return sum(1 for _ in iter(lambda: write_batch(argument), False))


def test_a_large_copy_is_staged_in_batches_and_catches_up_with_its_source(store):
    assert store.begin_copy(create(store, "Small()")) is None
    source = create_large(store, "A()")
    staged = store.begin_copy(source)
    assert count_batches(store.copy_batch, staged) >= 7
    assert (store.count_agents(), list(store.list_orphans())) == ({"idle": 2}, [staged.number])
    store.commit([Write("A()", source, Row(302, 302, b"later", 0), blobs={b"s-new": b"2"}, collected=[b"s-old"])])
    rows, blobs = read_data(store, source)
    store.copy_agent(source, Write("B()", None, own_row := Row(303, 303, b"own", 0), IDLE), staged)
    assert read_data(store, store.find_agent("B()")[0]) == ([*rows, own_row], blobs)
    assert store.list_orphans() == {}


def test_a_large_agent_disappears_at_once_and_is_deleted_in_batches(store):
    before, gone, after = (create_large(store, name) for name in ("A()", "B()", "C()"))
    expected = read_data(store, before)
    assert store.delete_agent(gone)
    assert store.find_agent("B()") is None
    assert count_batches(store.delete_orphan_batch, gone) >= 9
    assert (read_data(store, gone), store.list_keys(gone, "", 9), store.list_orphans()) == (([], {}), [], {})
    assert read_data(store, before) == read_data(store, after) == expected


def test_an_unfinished_copy_is_reclaimed_and_its_number_is_not_used_again(settings):
    with open_test_store(settings) as store:
        staged = store.begin_copy(create_large(store, "A()"))
        count_batches(store.copy_batch, staged)
        if "database" in settings:
            with open_test_store(settings) as other:
                assert not other.claim_orphan(staged.number, other.list_orphans()[staged.number])
    with open_test_store(settings) as store:
        for number, owner_id in store.list_orphans().items():
            assert store.claim_orphan(number, owner_id)
            count_batches(store.delete_orphan_batch, number)
        assert (read_data(store, staged.number), store.list_orphans()) == (([], {}), {})
        assert create(store, "B()") > staged.number


def test_agents_are_listed_in_order_of_code_points(store):
    long = "".join(chr(code) for code in random.Random(1).choices(range(0x20000, 0x2A000), k=1990))
    ids = sorted(["a()", "B()", "Z()", 'B("é")', 'B("5%_!")', 'B("5xy!")', *(f'L("{long}{n}")' for n in (3, 1, 2))])
    for agent_id in reversed(ids):
        create(store, agent_id, AgentMetadata("failed", 3, None, b"") if agent_id == "Z()" else IDLE)
    listed = []
    while page := store.list_agents(listed[-1] if listed else "", 2):
        listed += [agent.id for agent in page]
    assert listed == ids
    assert all(store.find_agent(agent_id) for agent_id in ids)
    assert store.list_agents("", 9, "failed") == store.list_agents("Z\0", 1) == [AgentSummary("Z()", "failed", 3, None)]
    assert store.count_agents() == {"idle": 8, "failed": 1}
    for text, found in {"%_!": ['B("5%_!")'], 'b("é': ['B("é")'], "É": ['B("é")'], "A(": ["a()"], "\0": []}.items():
        assert [agent.id for agent in store.list_agents("", 9, contains=text)] == found


def test_waking_goes_by_time_then_number(store):
    due = [(at, create(store, f"A({n})", IDLE._replace(wake_at=at)), f"A({n})") for n, at in enumerate([9, 0, 5, 5])]
    create(store, "Idle()")
    due.sort()
    assert store.list_due_agents((-1, 0), 9, 10) == due
    assert store.list_due_agents((-1, 0), 9, 2) == due[:2]
    assert store.list_due_agents(due[1][:2], 8, 10) == [due[2]]
    store.commit([Write(due[0][2], due[0][1], head=IDLE)])
    assert store.list_due_agents((-1, 0), 9, 10) == due[1:]


def test_revisions_count_from_one_and_content_comes_from_any_thread(store):
    assert [store.add_revision(record) for record in (b"one", b"two", b"two")] == [1, 2, 3]
    assert store.read_revisions(1) == [(2, b"two"), (3, b"two")]
    with ThreadPoolExecutor() as pool:
        for data in b"damaged", memoryview(b"\0component"):
            pool.submit(store.put_content, "ab", data).result()
    assert (store.read_content("ab"), store.read_content("cd")) == (b"\0component", None)


def test_named_values_are_any_text(store):
    for name, value in [("b", "old"), ("b", "é\0'?%s"), ("a\0", ""), ("gone", "x"), ("gone", None)]:
        store.set_value("config", name, value)
    store.set_value("secret", "b", "other")
    assert list(store.list_values("config").items()) == [("a\0", ""), ("b", "é\0'?%s")]
    assert [store.get_value("config", name) for name in ("a\0", "a", "gone")] == ["", None, None]


def test_without_standbys_there_is_one_copy(store):
    assert [asyncio.run(store.wait_for_replicas(copies)) for copies in (0, 1, 5)] == [0, 1, 1]
