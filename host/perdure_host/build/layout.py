"""Finds an app's modules on disk, and decides which files beside them belong to it."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from perdure_host.build.errors import BuildError
from perdure_host.build.file_tracker import FileAccessTracker

NATIVE_SUFFIXES = (".so", ".pyd", ".dylib", ".dll")
_EXCLUDED_PATTERNS = (
    *("*.pyc", "*.wasm", "*.cwasm", "*.egg-info", "componentize-py.toml", "node_modules"),
    *("*.log", "*.out", "*.err", "*.pid", "*.tmp", "*.bak", "*.swp", "*~", "#*#"),
    *("*.env", "*.key", "*.pem", "*.p12", "*.pfx", "id_rsa", "id_ecdsa", "id_ed25519"),
    *(f"{stem}.{form}" for stem in ("secrets", "credentials") for form in ("json", "toml", "y*ml")),
)
# A directory with one of these is a virtual environment, a cache or a host's data, whatever its name.
_EXTERNAL_DIRECTORY_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "perdure.db")
_HOST_FILES = {"perdure.db", "perdure.db-wal", "perdure.db-shm", "content", "lock", "server.json", "watermarks"}
_TESTS = re.compile(r"tests?|conftest\.py|test_.*\.py|.*_test\.py")
_DEFINES_AGENT = re.compile(
    rb"^\s*@(\w+\.)*agent\s*(\(|#|$)|^[\s\xef\xbb\xbf]*from\s+perdure\s+import\s+(\([^)]*|.*)\bagent\b|\bperdure\.agent\b",
    re.M,
)


class Module(NamedTuple):
    name: str
    path: Path
    """Its source, its extension module, or the directory of a namespace package."""

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    @property
    def package(self) -> str:
        return self.name if self.is_package else self.name.rpartition(".")[0]

    @property
    def root(self) -> Path:
        """Return the directory on the search path that contains the module."""
        return self.path.parents[self.name.count(".") + self.is_package]


def find_module(name: str, roots: Sequence[Path], tracker: FileAccessTracker) -> Module | None:
    """Find a module as Python does, except that source takes precedence over an extension module of the same name."""
    candidates = [root.joinpath(*name.split(".")) for root in roots]
    for candidate in candidates:
        for path in (candidate / "__init__.py", candidate.with_name(f"{candidate.name}.py")):
            if tracker.is_file(path):
                return Module(name, path)
    return next((Module(name, candidate) for candidate in candidates if tracker.is_directory(candidate)), None)


def find_extension(name: str, roots: Sequence[Path], tracker: FileAccessTracker) -> Module | None:
    *parents, last = name.split(".")
    for directory in (root.joinpath(*parents) for root in roots):
        for found in tracker.list_names(directory):
            if found.partition(".")[0] == last and found.endswith(NATIVE_SUFFIXES):
                return Module(name, directory / found)
    return None


def create_module(path: Path, root: Path) -> Module:
    parts = path.relative_to(root).with_suffix("").parts
    return Module(".".join(parts[:-1] if parts[-1] == "__init__" else parts), path)


def is_excluded_name(name: str) -> bool:
    return (
        name.startswith(".") or name.endswith(NATIVE_SUFFIXES) or any(fnmatchcase(name, p) for p in _EXCLUDED_PATTERNS)
    )


def is_external_directory(directory: Path, tracker: FileAccessTracker) -> bool:
    return any(
        tracker.is_file(directory / marker) or tracker.is_directory(directory / marker)
        for marker in _EXTERNAL_DIRECTORY_MARKERS
    )


def is_private(path: Path, tracker: FileAccessTracker) -> bool:
    """Return whether a path whose name is not excluded is a link to a secret, or part of a host's data directory."""
    if path.name in _HOST_FILES and is_external_directory(path.parent, tracker):
        return True
    # With a database server, the token is all that marks a data directory.
    if path.name == "token" and tracker.is_file(path):
        return True
    target = tracker.get_link_target(path)
    return target is not None and (is_excluded_name(target.name) or is_private(target, tracker))


def list_files(directory: Path, tracker: FileAccessTracker, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield every file of a package or data directory that may be bundled. Links are followed, except cyclic ones."""
    resolved = directory.resolve()
    if any(visited.is_relative_to(resolved) for visited in ancestors) or is_external_directory(directory, tracker):
        return
    for name in tracker.list_names(directory):
        path = directory / name
        if is_excluded_name(name) or is_private(path, tracker):
            continue
        if tracker.is_file(path):
            yield path
        elif tracker.is_directory(path):
            yield from list_files(path, tracker, (*ancestors, resolved))


def is_test(path: Path, root: Path) -> bool:
    return any(_TESTS.fullmatch(part) for part in path.relative_to(root).parts[1:])


def find_package_root(directory: Path, tracker: FileAccessTracker) -> Path:
    """Return the nearest directory, from `directory` upwards, that is not a package."""
    while tracker.is_file(directory / "__init__.py") and directory != directory.parent:
        directory = directory.parent
    return directory


def find_entry_modules(directory: Path, tracker: FileAccessTracker) -> list[Module]:
    """Return the modules of a package or project directory that define agents."""
    if tracker.is_file(directory / "__init__.py") and not tracker.is_file(directory / "pyproject.toml"):
        root = find_package_root(directory, tracker)
        top = root / directory.relative_to(root).parts[0]
        if "." in top.name:
            raise BuildError(f"{top}: a package's name cannot have a dot in it. Rename the directory")
        found = _find_agent_modules(list(list_files(directory, tracker)), root, tracker)
        return found or [create_module(directory / "__init__.py", root)]

    for root in (directory / "src", directory):
        paths = [root / name for name in tracker.list_names(root) if not _TESTS.fullmatch(name)]
        files = [path for path in paths if path.suffix == ".py" and tracker.is_file(path)]
        directories = [path for path in paths if path.name.isidentifier() and tracker.is_directory(path)]
        for package in (path for path in directories if tracker.is_file(path / "__init__.py")):
            files += list_files(package, tracker)
        if found := _find_agent_modules(files, root, tracker):
            return found
        # Next, search the directories without an __init__.py, which usually hold scripts and examples.
        files = [path / name for path in directories for name in tracker.list_names(path)]
        if root == directory and (found := _find_agent_modules(list(filter(tracker.is_file, files)), root, tracker)):
            return found
        # A namespace package may be of any depth.
        if found := _find_agent_modules(
            [file for path in directories for file in list_files(path, tracker)], root, tracker
        ):
            return found
    raise BuildError(f"{directory}: no module here defines an @agent class. Name the app's .py file or package")


def _find_agent_modules(files: list[Path], root: Path, tracker: FileAccessTracker) -> list[Module]:
    return [
        create_module(path, root)
        for path in files
        if path.suffix == ".py"
        and "." not in str(path.relative_to(root).with_suffix(""))
        and not is_test(path, root)
        and _DEFINES_AGENT.search(tracker.read_file(path))
    ]
