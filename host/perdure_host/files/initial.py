"""Installs a revision's initial files, into a new tree or over those of another revision.

Installing sets no timestamp, so a tree that holds only initial files does not depend on the order of installations.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from .devices import DEVICES
from .errors import FileConflict
from .formats import InitialFile
from .nodes import SHIPPED_TIMES, Directory, File, Node
from .paths import is_name
from .volume import Volume

TMP = "/tmp"


def install_files(
    volume: Volume, old: Mapping[str, InitialFile], files: Sequence[InitialFile]
) -> dict[str, InitialFile]:
    """Replaces the initial files `old` with `files`, and returns the value to pass as `old` next time."""
    new = _by_path(files)
    kept = {path for path, file in old.items() if path in new and _is_retained(file, new[path])}
    leaving = _list_removed_paths(volume, [file for path, file in old.items() if path not in kept], new)
    arriving = [file for path, file in new.items() if path not in kept]
    for file in arriving:
        _check_path_free(volume, file.path, leaving)

    for path in sorted(leaving, reverse=True):
        directory, _, name = path.rpartition("/")
        parent = find_node_at(volume, directory)
        assert isinstance(parent, Directory)
        node = parent.entries[name]
        volume.set_entry(parent, name, None)
        volume.collect(node)
    for file in arriving:
        _create_file(volume, file)
    # A writable file that a revision drops is kept, and does not conflict if a later revision provides it again.
    dropped = {path: file for path, file in old.items() if file.writable and find_node_at(volume, path)}
    return dropped | new


def refuse_hidden(files: Sequence[InitialFile], mounts: Sequence[str]) -> None:
    """Rejects initial files below a mount, which a guest would resolve in the mount and never find."""
    for path in _by_path(files):
        if hidden_paths := {path, *_iterate_parents(path)} & {DEVICES, *mounts}:
            raise FileConflict(
                f"An initial file cannot be put at {path}: {min(hidden_paths)} is taken. Use another path."
            )


def find_pinned_nodes(volume: Volume, installed: Mapping[str, InitialFile]) -> set[Directory]:
    directories = {
        directory for file in installed.values() if not file.writable for directory in _iterate_parents(file.path)
    }
    return {node for directory in directories if isinstance(node := find_node_at(volume, directory), Directory)}


def find_node_at(volume: Volume, path: str) -> Node | None:
    """Returns the node at an absolute path, without following symbolic links."""
    node: Node | None = volume.root
    for name in path.split("/")[1:]:
        node = node.entries.get(name) if isinstance(node, Directory) else None
    return node


def _iterate_parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _list_required_directories(paths: Iterable[str]) -> set[str]:
    return {TMP, *(directory for path in paths for directory in _iterate_parents(path))}


def _by_path(files: Sequence[InitialFile]) -> dict[str, InitialFile]:
    by_path: dict[str, InitialFile] = {}
    for file in files:
        names = [name for name in file.path.split("/") if name not in ("", ".")]
        if not names or not all(map(is_name, names)):
            raise FileConflict(f"An initial file cannot be put at {file.path!r}. Use a path like /data/a.txt.")
        path = "/" + "/".join(names)
        if path in by_path:
            raise FileConflict(f"Two initial files have the path {path}. Give one of them another path.")
        by_path[path] = replace(file, path=path)
    if conflicts := by_path.keys() & _list_required_directories(by_path):
        raise FileConflict(f"The initial file {min(conflicts)} has the path of a directory. Give it another path.")
    return by_path


def _is_retained(old: InitialFile, new: InitialFile) -> bool:
    return old == new or (old.writable and new.writable)


def _list_removed_paths(volume: Volume, outgoing: list[InitialFile], new: Mapping[str, InitialFile]) -> set[str]:
    """Returns the paths to remove: unmodified initial files, and directories that were created only for them."""
    leaving = set()
    for file in outgoing:
        node = find_node_at(volume, file.path)
        untouched = isinstance(node, File) and node.times == SHIPPED_TIMES and node.base == file.digest
        if not file.writable or (untouched and file.path in new):
            leaving.add(file.path)
    for directory in sorted(_list_required_directories(leaving) - _list_required_directories(new), reverse=True):
        node = find_node_at(volume, directory)
        assert isinstance(node, Directory)
        if node.times == SHIPPED_TIMES and all(f"{directory}/{name}" in leaving for name in node.entries):
            leaving.add(directory)
    return leaving


def _check_path_free(volume: Volume, path: str, leaving: set[str]) -> None:
    for part in (path, *_iterate_parents(path)):
        node = None if part in leaving else find_node_at(volume, part)
        if node is not None and (part == path or not isinstance(node, Directory)):
            raise FileConflict(
                f"The initial file {path} would overwrite the agent's own {part}. "
                "Ship it under another path, or have the agent remove its own first."
            )


def _create_file(volume: Volume, file: InitialFile) -> None:
    *directories, name = file.path.split("/")[1:]
    parent = volume.root
    for directory in directories:
        if directory not in parent.entries:
            volume.create(parent, directory, Directory())
        child = parent.entries[directory]
        assert isinstance(child, Directory)
        parent = child
    node = File(volume.store, file.digest, file.size)
    node.writable = file.writable
    volume.create(parent, name, node)
