"""The file tree alone: contents, inode numbers, the quota and paths."""

import errno
import random
import tempfile
import tracemalloc

import pytest

from perdure_host.errors import Damaged, StorageError
from perdure_host.files import (
    QuotaExceeded,
    Tree,
    chunks,
)
from perdure_host.files.chunks import CHUNK_BYTES
from perdure_host.files.volume import ENTRY_BYTES
from support.trees import MIB, Store, get_error_code, open_file, random_size, random_write, read, state, write

NOW_NS = 1_900_000_000 * 10**9


@pytest.fixture
def store():
    return Store()


@pytest.mark.parametrize("seed", range(8))
def test_a_file_holds_what_a_bytearray_does_through_spills_and_captures(store, monkeypatch, seed):
    monkeypatch.setattr(chunks, "RESIDENT_CHUNKS", 2)
    rng = random.Random(seed)
    model = bytearray(rng.randbytes(2 * CHUNK_BYTES + 500))
    tree = store.tree(store.ship("/f", bytes(model), writable=True))
    file = open_file(tree, "f")
    unsettled = tree.capture_manifest(store.put)
    for _ in range(300):
        action = rng.randrange(8)
        if action < 3:
            offset, data = random_write(rng)
            file.write(offset, data)
            model += bytes(max(0, offset - len(model)))
            model[offset : offset + len(data)] = data
        elif action == 3:
            size = random_size(rng)
            file.resize(size)
            model = model[:size].ljust(size, b"\0")
        elif action == 4:
            unsettled = tree.capture_manifest(store.put)
        elif action == 5:
            tree.mark_capture_stored(unsettled)
        elif action == 6:
            tree = store.restore(store.save(tree))
            file = open_file(tree, "f")
        else:
            store.save(tree)
        offset, length = random_size(rng), random_size(rng)
        assert file.read(offset, length) == model[offset : offset + length]
    assert read(tree, "f") == model


def test_a_file_that_only_one_run_makes_and_deletes_shifts_no_inode_number(store):
    plain, probed = store.tree(), store.tree()
    write(probed, "tmp/probe", b"x")
    probed.open_root().unlink("tmp/probe")
    store.now = NOW_NS
    for tree in (plain, probed):
        write(tree, "tmp/a", b"a")
    assert state(plain) == state(probed)


def get_times(tree):
    return {path: node.times for path, node in tree.walk()}


@pytest.mark.parametrize("now_ns", [NOW_NS, NOW_NS - 10**9])
def test_each_change_gets_a_later_time_even_if_the_clock_is_frozen_or_moves_backwards(store, now_ns):
    tree, modified_times = store.tree(), []
    store.now = NOW_NS
    for path in ("a", "b", "a", "a"):
        write(tree, path, b"x")
        modified_times.append(get_times(tree)[f"/{path}"][1] / 1e9)
        store.now = now_ns
    assert modified_times == sorted(set(modified_times))


def test_change_times_continue_alike_after_a_restore_and_after_a_change_set(store):
    store.now = NOW_NS
    live, skipping = store.tree(), store.tree()
    for tree in (live, skipping):
        write(tree, "first", b"x")
    mark = live.create_mark()
    for path in ("kept", "deleted"):
        write(live, path, b"x")
    deleted = open_file(live, "deleted")
    live.open_root().unlink("deleted")
    deleted.write(0, b"still open")
    skipping.apply_changes(live.encode_changes(mark))
    restored = store.restore(store.save(live))
    for tree in (live, skipping, restored):
        write(tree, "next", b"x")
    assert get_times(live) == get_times(skipping) == get_times(restored)


def test_semantics_version_1_gives_changes_the_time_of_the_clock(store):
    store.now, tree = NOW_NS, store.tree()
    tree.semantics_version = 1
    for path in ("a", "b"):
        write(tree, path, b"x")
    assert get_times(tree)["/a"] == get_times(tree)["/b"] == (NOW_NS,) * 3


def test_files_made_under_one_name_get_different_inode_numbers(store):
    tree = store.tree()
    root = tree.open_root()
    for number in range(3000):
        write(tree, "part", b"")
        root.rename("part", root, f"tmp/{number}")
    assert len({node.ino for _, node in tree.walk()}) == 3002


def test_the_quota_is_exact_and_counts_names_holes_and_open_deleted_files(store):
    tree = store.tree(quota=2 * ENTRY_BYTES + 1000)
    root = tree.open_root()
    file = open_file(tree, "f", "create")
    file.write(999, b"x")
    with pytest.raises(QuotaExceeded) as caught:
        file.write(999, b"yy")
    assert (caught.value.needed_bytes, caught.value.first) == (2025, True)
    assert file.read(999, 5) == b"x"
    assert get_error_code(file.resize, 2**62) == "insufficient-space"
    assert get_error_code(root.make_directory, "d") == "insufficient-space"
    assert get_error_code(root.link, "f", root, "g") == "insufficient-space"
    root.unlink("f")
    assert tree.used_bytes == ENTRY_BYTES + 1000
    file.drop()
    assert tree.used_bytes == ENTRY_BYTES


def test_a_read_only_tree_refuses_every_change_and_still_reads(store):
    tree = store.tree()
    write(tree, "f", b"data")
    root, before = tree.open_root(), state(tree)
    tree.read_only = True
    file = open_file(tree, "f", "create")
    assert file.read(0, 9) == b"data"
    assert {
        get_error_code(file.write, 0, b"x"),
        get_error_code(file.resize, 0),
        get_error_code(file.set_times, file.node, max, max),
        get_error_code(open_file, tree, "f", "truncate"),
        get_error_code(open_file, tree, "g", "create"),
        get_error_code(root.make_directory, "d"),
        get_error_code(root.make_symlink, "f", "l"),
        get_error_code(root.link, "f", root, "g"),
        get_error_code(root.rename, "f", root, "g"),
        get_error_code(root.unlink, "f"),
        get_error_code(root.remove_directory, "tmp"),
    } == {"read-only"}
    assert state(tree) == before


def test_no_path_leaves_its_directory(store):
    root = store.tree().open_root()
    root.make_symlink("../..", "tmp/up")
    root.make_symlink("loop", "loop")
    assert get_error_code(root.find_node, "..", True) == "not-permitted"
    assert get_error_code(root.find_node, "/tmp", True) == "not-permitted"
    assert get_error_code(root.find_node, "tmp/up/etc", True) == "not-permitted"
    assert get_error_code(root.make_symlink, "/etc", "etc") == "not-permitted"
    assert get_error_code(root.open("tmp", True, (), True, False).find_node, "../tmp", True) == "not-permitted"
    assert get_error_code(root.find_node, "loop", True) == "loop"


def test_written_data_does_not_stay_in_memory(store):
    tree = store.tree()
    file, block = open_file(tree, "f", "create"), bytes(MIB)
    tracemalloc.start()
    for number in range(40):
        file.write(number * MIB, block)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tree.close()
    assert peak < 4 * MIB


def test_failures_of_the_host_are_not_errors_for_the_guest(store, monkeypatch):
    def full_disk(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def damaged(_):
        raise Damaged("a blob fails its checksum")

    tree = store.tree()
    write(tree, "f", b"data")
    broken = Tree(2**30, lambda: 0, damaged)
    broken.restore(store.save(tree), damaged)
    with pytest.raises(Damaged):
        read(broken, "f")
    monkeypatch.setattr(tempfile, "TemporaryFile", full_disk)
    with pytest.raises(StorageError, match=r"No space.*TMPDIR"):
        write(tree, "big", bytes(4 * MIB))
