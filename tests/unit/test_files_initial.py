"""A revision's files: initial ones, and the bundle."""

import zipfile

import pytest

from perdure_host.files import (
    Bundle,
    FileConflict,
)
from support.trees import Store, get_error_code, open_file, read, state, write


@pytest.fixture
def store():
    return Store()


def test_read_only_initial_files_cannot_be_changed_moved_or_replaced(store):
    tree = store.restore(store.save(store.tree(store.ship("etc/app/a.txt", b"fixed"))))
    root = tree.open_root()
    write(tree, "mine", b"")
    assert {
        get_error_code(open_file, tree, "etc/app/a.txt"),
        get_error_code(root.unlink, "etc/app/a.txt"),
        get_error_code(root.link, "etc/app/a.txt", root, "b"),
        get_error_code(root.rename, "etc/app/a.txt", root, "b"),
        get_error_code(root.rename, "mine", root, "etc/app/a.txt"),
        get_error_code(root.rename, "etc", root, "b"),
    } == {"not-permitted"}
    assert read(tree, "etc/app/a.txt") == b"fixed"


def test_an_update_replaces_read_only_files_and_keeps_read_write_ones(store):
    tree = store.tree(
        store.ship("/a", b"a1"),
        store.ship("/old/b", b"b1"),
        store.ship("/notes", b"n1", writable=True),
        store.ship("/deleted", b"d1", writable=True),
    )
    write(tree, "notes", b"mine")
    tree.open_root().unlink("deleted")
    held = tree.open_root().open("a", True, (), True, False)
    second = [
        store.ship("/a", b"a2"),
        store.ship("/old", b"now a file"),
        store.ship("/notes", b"n2", writable=True),
        store.ship("/deleted", b"d2", writable=True),
    ]
    store.install(tree, *second)
    after = state(tree)
    store.install(tree, *second)
    assert state(tree) == after
    assert [path for path, _ in tree.walk()] == ["/", "/a", "/notes", "/old", "/tmp"]
    assert (read(tree, "a"), read(tree, "notes"), held.read(0, 9)) == (b"a2", b"mine", b"a1")
    store.install(tree)
    store.install(tree, *second)
    assert read(tree, "notes") == b"mine"


@pytest.mark.parametrize("path", ["/mine", "/mine/x", "/link/x", "/notes", "/tmp", "/new", "/new/x", "/../x", "/"])
def test_a_conflicting_update_changes_nothing(store, path):
    tree = store.tree(store.ship("/a", b"a"), store.ship("/notes", b"n", writable=True))
    write(tree, "mine", b"m")
    write(tree, "notes", b"changed")
    tree.open_root().make_symlink("tmp", "link")
    before = state(tree)
    with pytest.raises(FileConflict):
        store.install(tree, store.ship("/new", b"new"), store.ship(path, b"x"))
    assert state(tree) == before


def test_a_pristine_tree_is_the_same_as_a_new_one(store):
    files = [store.ship("/d/e/a", b"a2"), store.ship("/z", b"z")]
    tree = store.tree(store.ship("/gone/deep/x", b"x"), store.ship("/d/e/a", b"a1"))
    store.install(tree, *files)
    assert tree.pristine and state(tree) == state(store.tree(*files))
    write(tree, "tmp/x", b"")
    assert not tree.pristine
    tree.open_root().unlink("tmp/x")
    assert tree.pristine
    assert not store.tree(store.ship("/rw", b"", writable=True)).pristine


def test_a_bundle_opens_its_zip_on_first_use_and_is_read_only(store, tmp_path):
    path, opened = tmp_path / "bundle.zip", []
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("python/json/tool.py", "print()")
        archive.writestr("python/empty/", "")
        archive.writestr("0/caf\xe9 menu.txt", "soup")
    bundle = Bundle(lambda: opened.append(path) or path, ["/python", "/0"])
    (python, first), (app, second) = bundle.open_mounts()
    assert (first, second, opened) == ("/python", "/0", [])
    assert python.list_entries() == [("empty", "directory"), ("json", "directory")]
    assert app.open("caf\xe9 menu.txt", True, (), True, False).read(1, 99) == b"oup"
    assert opened == [path]
    tree = store.tree()
    write(tree, "f", b"")
    root = tree.open_root()
    assert {
        get_error_code(python.make_directory, "__pycache__"),
        get_error_code(python.open, "json/tool.py", True, (), False, True),
        get_error_code(python.unlink, "json/tool.py"),
        get_error_code(python.rename, "json", root, "json"),
        get_error_code(python.link, "json/tool.py", root, "g"),
        get_error_code(root.rename, "f", python, "f"),
        get_error_code(root.link, "f", python, "f"),
        get_error_code(python.find_node, "../0", True),
    } == {"not-permitted"}
    bundle.close()
