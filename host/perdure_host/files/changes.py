"""The net effect of a custom operation's body on a tree, which replay applies when it skips the body.

Nodes are changed in place, so descriptors opened before the operation see the result. A change set records the state
that it was made from, and a tree in another state rejects it.
"""

from ..errors import Divergence
from . import formats
from .chunks import CHUNK_BYTES
from .formats import Change, ChangedDirectory, ChangedFile, ChangedSymlink, ChangeSet, create_corruption_error
from .journal import Mark, Touch
from .nodes import Directory, File, Node, Symlink
from .paths import is_name
from .volume import Volume


def dump(mark: Mark) -> bytes | None:
    # A guest that skips the body cannot reach a file that the body created and deleted, even if it is still open.
    changes = [_describe_change(node, touch) for node, touch in mark.touched.items() if node.links or not touch.created]
    return formats.encode(ChangeSet(changes)) if changes else None


def _describe_change(node: Node, touch: Touch) -> Change:
    head = (node.ino, node.times, touch.created, node.links > 0)
    if isinstance(node, Directory):
        before = touch.entries_before
        return ChangedDirectory(*head, {n: (_get_ino(before[n]), _get_ino(node.entries.get(n))) for n in before})
    if isinstance(node, Symlink):
        return ChangedSymlink(*head, node.target)
    ranges = [(index * CHUNK_BYTES + start, stop - start) for index, (start, stop) in touch.written.items()]
    writes = [(offset, node.read(offset, length)) for offset, length in sorted(ranges) if offset < node.size]
    return ChangedFile(*head, touch.size_before, touch.kept_bytes, node.size, writes)


def _get_ino(node: Node | None) -> int | None:
    return None if node is None else node.ino


def apply_changes(volume: Volume, data: bytes) -> None:
    """Applies a change set. The quota is not checked, since it accepted these changes in the live run."""
    changes = formats.decode(data, ChangeSet).nodes
    # An open, deleted file is in no snapshot, so a restored guest does not have it.
    changes = [c for c in changes if c.created or c.linked or c.ino in volume.nodes]
    pairs = [(change, _find_changed_node(volume, change)) for change in changes]
    created = {change.ino: node for change, node in pairs if change.created}
    removals: list[tuple[Directory, str]] = []
    additions: list[tuple[Directory, str, Node]] = []
    for change, node in pairs:
        if isinstance(change, ChangedDirectory) and isinstance(node, Directory):
            for name, (before, after) in change.entries.items():
                if before is not None:
                    removals.append((node, name))
                if after is not None:
                    child = created.get(after) or volume.nodes.get(after)
                    if child is None:
                        raise _create_divergence(f"what it moved to {name!r} is missing")
                    additions.append((node, name, child))

    # Existing nodes are changed first, because a new node may reuse the inode number of a deleted one.
    unnamed = dict.fromkeys(directory.entries[name] for directory, name in removals)
    for directory, name in removals:
        volume.set_entry(directory, name, None)
    for _, _, child in additions:
        unnamed.pop(child, None)
    for node in unnamed:
        volume.collect(node)
    for ino, node in created.items():
        volume.add(node, ino)
    for directory, name, child in additions:
        volume.set_entry(directory, name, child)
    for change, node in pairs:
        if node.links or node.opens:
            _update(volume, change, node)


def _find_changed_node(volume: Volume, change: Change) -> Node:
    """Returns the node that `change` applies to, after verifying that it is in the change's initial state."""
    node = volume.nodes.get(change.ino)
    if isinstance(change, ChangedDirectory):
        node = Directory() if change.created else node
        if not isinstance(node, Directory):
            raise _create_divergence("a directory that it changed is missing")
        for name, (before, _) in change.entries.items():
            if not is_name(name):
                raise create_corruption_error(f"the entry {name!r} is not valid")
            if _get_ino(node.entries.get(name)) != before:
                raise _create_divergence(f"{name!r} is not what it was")
        if not change.linked and node.entries.keys() - change.entries.keys():
            raise _create_divergence("a directory that it removed is not empty")
    elif isinstance(change, ChangedSymlink):
        node = Symlink(change.target) if change.created else node
        if not isinstance(node, Symlink):
            raise _create_divergence("a link that it changed is missing")
    else:
        if any(offset + len(data) > change.size for offset, data in change.writes):
            raise create_corruption_error(f"inode {change.ino} holds more than its size")
        node = File(volume.store) if change.created else node
        if not isinstance(node, File) or not node.writable:
            raise _create_divergence("a file that it changed is missing or read-only")
        # A file that the body truncated to 0 does not depend on its earlier content.
        if node.size != change.size_before and (change.kept_bytes or not change.size_before):
            raise _create_divergence(f"a file that it changed had {change.size_before} bytes and now has {node.size}")
    return node


def _update(volume: Volume, change: Change, node: Node) -> None:
    if isinstance(change, ChangedFile) and isinstance(node, File):
        volume.resize(node, change.kept_bytes)
        volume.resize(node, change.size)
        for offset, data in change.writes:
            volume.write(node, offset, data)
    volume.set_times(node, change.times)


def _create_divergence(reason: str) -> Divergence:
    return Divergence(f"The recorded file changes of a custom operation do not fit the agent's files: {reason}.")
