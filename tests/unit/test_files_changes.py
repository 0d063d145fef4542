"""The change sets that stand in for the body of a custom operation."""

import random

import pytest

from perdure_host.errors import Divergence
from perdure_host.files import (
    FsError,
    chunks,
)
from support.trees import MIB, Store, content, open_file, random_size, random_write, read, state, write


@pytest.fixture
def store():
    return Store()


def random_step(rng, tree, held):
    """One operation that the tree may well refuse. `held` are descriptors that stay open."""

    def path():
        return "/".join(rng.choices(["a", "b", "c", "tmp"], k=rng.choice([1, 1, 1, 2, 2, 3])))

    def change_file(file):
        if rng.random() < 0.7:
            file.write(*random_write(rng))
        else:
            file.resize(random_size(rng))

    def edit_tree():
        file = open_file(tree, path(), "create")
        change_file(file)
        file.drop()

    root = tree.open_root()
    steps = [
        edit_tree,
        edit_tree,
        lambda: held and change_file(rng.choice(held)),
        lambda: root.make_directory(path()),
        lambda: root.make_symlink(path(), path()),
        lambda: root.link(path(), root, path()),
        lambda: root.rename(path(), root, path()),
        lambda: root.rename(path(), root, path()),
        lambda: root.unlink(path()),
        lambda: root.unlink(path()),
        lambda: root.remove_directory(path()),
        lambda: root.set_times(root.find_node(path(), False), lambda now, _: now - 1, lambda _, old: old),
    ]
    before = tree.used_bytes
    try:
        rng.choice(steps)()
    except FsError:
        assert tree.used_bytes == before


@pytest.mark.parametrize("seed", range(25))
def test_replay_with_skipped_bodies_and_restores_gives_the_live_tree(store, monkeypatch, seed):
    monkeypatch.setattr(chunks, "RESIDENT_CHUNKS", 3)
    shipped = store.ship("/b/a", b"seed" * 20_000, writable=True)
    live, replayed = store.tree(shipped), store.tree(shipped)
    held = {tree: [open_file(tree, "b/a"), open_file(tree, "c", "create")] for tree in (live, replayed)}
    rng = random.Random(seed)

    def steps(tree, count, steps_seed):
        source = random.Random(steps_seed)
        for tick in range(count):
            store.now = steps_seed + tick + 1
            random_step(source, tree, held[tree])

    for _ in range(12):
        outside = rng.getrandbits(40)
        steps(live, 5, outside)
        steps(replayed, 5, outside)

        # Live, the outer body runs an inner one too; only the outer one is replayed.
        outer = live.create_mark()
        steps(live, rng.randrange(15), rng.getrandbits(40))
        inner = live.create_mark()
        steps(live, rng.randrange(15), rng.getrandbits(40))
        live.encode_changes(inner)
        if (change_set := live.encode_changes(outer)) is not None:
            replayed.apply_changes(change_set)

        assert state(replayed) == state(live)
        assert replayed.used_bytes == live.used_bytes
        manifest = store.save(live)
        assert [content(file.node) for file in held[replayed]] == [content(file.node) for file in held[live]]
        assert state(store.restore(manifest)) == state(live)
    for file in held[live]:
        file.drop()
    assert store.restore(store.save(live)).used_bytes == live.used_bytes


def test_a_change_set_applied_inside_a_running_body_is_part_of_that_body(store):
    first, second, third = store.tree(), store.tree(), store.tree()
    inner = first.create_mark()
    write(first, "a", b"inner")
    outer = second.create_mark()
    second.apply_changes(first.encode_changes(inner))
    third.apply_changes(second.encode_changes(outer))
    assert state(third) == state(first)


def test_a_change_set_holds_only_the_net_change(store):
    tree = store.tree()
    write(tree, "log", bytes(MIB))
    mark = tree.create_mark()
    read(tree, "log")
    assert tree.encode_changes(mark) is None
    open_file(tree, "log").write(MIB, b"one more line")
    for number in range(100):
        write(tree, f"tmp/{number}", bytes(1000))
        tree.open_root().unlink(f"tmp/{number}")
    assert len(tree.encode_changes(mark)) < 200


@pytest.mark.parametrize("difference", ["missing", "longer", "in the way"])
def test_a_change_set_is_refused_by_a_tree_in_another_state(store, difference):
    live, other = store.tree(), store.tree()
    write(live, "log", b"one")
    mark = live.create_mark()
    write(live, "new", b"x")
    open_file(live, "log").write(3, b"two")
    if difference != "missing":
        write(other, "log", b"longer" if difference == "longer" else b"one")
    if difference == "in the way":
        write(other, "new", b"mine")
    before = state(other)
    with pytest.raises(Divergence, match="do not fit"):
        other.apply_changes(live.encode_changes(mark))
    assert state(other) == before
