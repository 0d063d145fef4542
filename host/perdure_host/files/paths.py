"""Path resolution. A path never escapes its starting directory, by `..` or by a symbolic link."""

from typing import NamedTuple

from .errors import FsError
from .nodes import Directory, Node, Symlink

# The limits of Linux.
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 4095
MAX_SYMLINK_HOPS = 40

DOTS = (".", "..")


class PathLocation(NamedTuple):
    """The last component of a path, and its node. If that component is in DOTS, `parent` is `node`."""

    parent: Directory
    name: str
    node: Node | None
    trailing_slash: bool


def is_name(name: str) -> bool:
    """Whether a directory can hold an entry of this name."""
    return name not in DOTS and "/" not in name and "\0" not in name and 0 < len(name.encode()) <= MAX_NAME_BYTES


def split_path(path: str) -> list[str]:
    """Returns the components of a relative path, in reverse order."""
    if path.startswith("/"):
        raise FsError("not-permitted")
    if "\0" in path:
        raise FsError("invalid")
    if not path:
        raise FsError("no-entry")
    if len(path.encode()) > MAX_PATH_BYTES:
        raise FsError("name-too-long")
    return [name for name in reversed(path.split("/")) if name]


def locate_entry(start: Directory, path: str, follow: bool = False) -> PathLocation:
    """Resolves `path`. Only its last component may be missing, and `follow` applies to a symbolic link there."""
    pending = split_path(path)
    trailing_slash = path.endswith("/")
    trail = [start]
    hops = 0
    while True:
        name = pending.pop()
        if name in DOTS:
            if name == "..":
                trail.pop()
                if not trail:
                    raise FsError("not-permitted")
            if not pending:
                return PathLocation(trail[-1], name, trail[-1], trailing_slash)
            continue
        node = trail[-1].entries.get(name)
        if isinstance(node, Symlink) and (pending or follow):
            hops += 1
            if hops > MAX_SYMLINK_HOPS:
                raise FsError("loop")
            trailing_slash |= not pending and node.target.endswith("/")
            pending += split_path(node.target)
        elif not pending:
            return PathLocation(trail[-1], name, node, trailing_slash)
        elif isinstance(node, Directory):
            trail.append(node)
        elif node is None:
            raise _create_missing_error(trail[-1], name)
        else:
            raise FsError("not-directory")


def locate_leaf(start: Directory, path: str) -> PathLocation:
    """Like `locate_entry`, for a call that creates or removes no directory: a trailing slash enters the directory."""
    return locate_entry(start, path + "." if path.endswith("/") else path)


def _create_missing_error(parent: Directory, name: str) -> FsError:
    return FsError("name-too-long" if parent.links and not is_name(name) else "no-entry")


def require_creatable(location: PathLocation) -> None:
    """Rejects a name that is too long, or whose directory has been removed."""
    if location.node is None and not (location.parent.links and is_name(location.name)):
        raise _create_missing_error(location.parent, location.name)


def require_node(location: PathLocation) -> Node:
    if location.node is None:
        raise _create_missing_error(location.parent, location.name)
    if location.trailing_slash and not isinstance(location.node, Directory):
        raise FsError("not-directory")
    return location.node


def find_node(start: Directory, path: str, follow: bool) -> Node:
    """Returns the node at `path`. A trailing slash requires a directory, and so follows a symbolic link."""
    return require_node(locate_entry(start, path, follow or path.endswith("/")))
