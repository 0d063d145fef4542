"""What a snapshot stores of a file tree, and the stored forms."""

import random

import cbor2
import pytest

from perdure_host.errors import Damaged, StorageError
from perdure_host.files import list_blob_keys
from perdure_host.files.chunks import CHUNK_BYTES
from support.trees import MIB, Store, open_file, read, state, write


@pytest.fixture
def store():
    return Store()


def measure_growth(store, tree):
    """Saves the tree, and returns how many bytes of that the store did not have."""
    before = set(store.blobs)
    manifest = store.save(tree)
    assert set(list_blob_keys(manifest, store.read)) == store.blobs.keys()
    return len(manifest) + sum(len(data) for key, data in store.blobs.items() if key not in before)


def test_one_change_in_a_gibibyte_stores_little_more_than_its_chunks(store):
    # Sparse chunks let the test avoid allocating a gibibyte.
    tree = store.tree()
    file = open_file(tree, "db", "create")
    for offset in range(0, 2**30, CHUNK_BYTES):
        file.write(offset, b"%d" % offset)
    store.save(tree)
    for offset in (0, 2**29):
        file.write(offset + 20, bytes(CHUNK_BYTES - 20))
    assert 2 * CHUNK_BYTES < measure_growth(store, tree) < 3 * CHUNK_BYTES


def test_one_more_file_among_many_stores_a_small_part_of_their_list(store):
    tree = store.tree()
    for number in range(10_000):
        write(tree, f"tmp/{number}", b"%d" % number)
    whole = measure_growth(store, tree)
    write(tree, "tmp/5000 and a half", b"new")
    assert measure_growth(store, tree) < CHUNK_BYTES < whole / 10
    assert state(store.restore(store.save(tree))) == state(tree)


def test_restoring_reads_nothing_and_an_unchanged_tree_stores_nothing(store):
    tree = store.tree()
    write(tree, "f", random.Random(0).randbytes(MIB))
    manifest = store.save(tree)
    restored = store.restore(manifest)
    assert store.save(tree) is manifest and store.save(restored) is manifest
    assert (store.put_bytes, store.read_bytes) == (MIB, 0)
    open_file(restored, "f").read(MIB // 2, 10)
    assert store.read_bytes == CHUNK_BYTES


def test_a_capture_that_never_reached_the_disk_is_not_relied_on(store):
    tree = store.tree()
    write(tree, "f", b"data")
    tree.capture_manifest(store.put)
    store.blobs.clear()
    assert read(store.restore(store.save(tree)), "f") == b"data"


def test_an_open_deleted_file_outlives_its_blobs(store):
    data = random.Random(0).randbytes(4 * MIB)
    tree = store.tree()
    write(tree, "f", data)
    tree = store.restore(store.save(tree))
    file = open_file(tree, "f")
    tree.open_root().unlink("f")
    store.save(tree)
    assert not store.blobs
    assert file.read(0, len(data)) == data


TIMES = [0, 0, 0]


def encode_manifest(nodes):
    return cbor2.dumps([1, [[], cbor2.dumps([1, [nodes, []]])]])


@pytest.mark.parametrize(
    "nodes",
    [
        [],
        [["d", 1, TIMES, {"a": 2}]],
        [["d", 1, TIMES, {"a": 1}]],
        [["d", 1, TIMES, {"..": 2}], ["d", 2, TIMES, {}]],
        [["d", 1, TIMES, {}], ["d", 2, TIMES, {}]],
        [["d", 1, TIMES, {"a": 2}], ["f", 2, TIMES, -1, True, b"", 0, []]],
        [["d", 1, TIMES, {"a": 2}], ["f", 2, TIMES, 1, True, b"", 0, [b"k", b"k"]]],
        [["x", 1, TIMES]],
    ],
)
def test_a_malformed_manifest_is_corruption(store, nodes):
    with pytest.raises(Damaged):
        store.restore(encode_manifest(nodes))


def test_truncated_records_are_corrupt_and_a_newer_format_requires_an_upgrade(store):
    tree = store.tree()
    mark = tree.create_mark()
    write(tree, "f", b"data")
    for load, data in [(store.restore, store.save(tree)), (store.tree().apply_changes, tree.encode_changes(mark))]:
        for length in range(len(data)):
            with pytest.raises(Damaged):
                load(data[:length])
        with pytest.raises(StorageError, match="Upgrade"):
            load(cbor2.dumps([2, "anything"]))


def test_version_1_records_stay_readable(store):
    """The numbers and layouts here are in users' stores."""
    tmp, made = 0x30C5CD231414B3BA, 0x34BDB4265BCDE9CA
    store.blobs[b"key"] = b"hello"
    nodes = [
        ["d", 1, TIMES, {"f": 7, "tmp": tmp}],
        ["f", 7, [1, 2, 3], 6, True, b"", 0, [b"key"]],
        ["d", tmp, TIMES, {}],
    ]
    tree = store.restore(encode_manifest(nodes))
    changes = [
        ["f", 7, [4, 5, 6], False, True, 6, 4, 7, [[6, b"!"]]],
        ["d", tmp, TIMES, False, True, {"l": [None, 8]}],
        ["l", 8, TIMES, True, True, "../f"],
    ]
    tree.apply_changes(cbor2.dumps([1, [changes]]))
    write(tree, "a", b"")
    assert read(tree, "tmp/l") == b"hell\0\0!"
    assert tree.open_root().find_node("a", True).ino == made
    assert store.tree().open_root().find_node("tmp", True).ino == tmp
