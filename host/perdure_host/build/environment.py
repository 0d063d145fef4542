"""The Python environment that Perdure runs in, as a source of dependencies."""

import importlib.metadata
import os
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from perdure_host.build.file_tracker import FileAccessTracker
from perdure_host.build.layout import NATIVE_SUFFIXES, Module, find_extension, find_module

_GUEST_MARKERS = {
    "python_version": "3.14",
    "python_full_version": "3.14.0",
    "sys_platform": "wasi",
    "platform_system": "wasi",
    "platform_machine": "wasm32",
}
# These files record how and where a distribution was installed, which would give equal code unequal keys.
_INSTALLER_FILES = {"RECORD", "INSTALLER", "REQUESTED", "WHEEL", "direct_url.json", "uv_cache.json"}
_EXCLUDED_SUFFIXES = (*NATIVE_SUFFIXES, ".pyc", ".pyi", ".pth", ".c", ".h", ".pyx", ".pxd", "componentize-py.toml")


class _UncheckedPath(Path):
    """Keeps `importlib.metadata` from checking that each recorded file exists, which would bypass the tracker."""

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return True


class _TrackedMetadata(importlib.metadata.Distribution):
    """Reads a `.dist-info` directory through the tracker, so that a reinstall invalidates the plan."""

    def __init__(self, info: Path, tracker: FileAccessTracker) -> None:
        self._info, self._tracker = info, tracker

    def read_text(self, filename: str | os.PathLike[str]) -> str | None:
        path = self._info / filename
        # METADATA is mandatory, so its absence is reported as a read error.
        if filename != "METADATA" and not self._tracker.is_file(path):
            return None
        text = self._tracker.read_file(path).decode(errors="replace")
        # `files` fails on an empty row.
        return "\n".join(filter(None, text.splitlines())) if filename == "RECORD" else text or "\n"

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return _UncheckedPath(self._info.parent, path)


class Distribution:
    def __init__(self, info: Path, tracker: FileAccessTracker) -> None:
        self.info = info
        self.name = canonicalize_name(info.name.partition("-")[0])
        self.version = info.stem.partition("-")[2]
        self._tracker = tracker
        self._metadata = _TrackedMetadata(info, tracker)

    def read_installer(self) -> str:
        """Return the name of the tool that installed the distribution, such as `pip` or `uv`."""
        return (self._metadata.read_text("INSTALLER") or "").strip()

    @cached_property
    def _recorded_files(self) -> set[str]:
        return set(map(str, self._metadata.files or ()))

    def contains_file(self, path: Path) -> bool:
        return path.relative_to(self.info.parent).as_posix() in self._recorded_files

    def list_files(self) -> Iterator[tuple[str, Path]]:
        """Yield the files that the guest can use, each with its path relative to the search path."""
        for name in sorted(self._recorded_files):
            path = PurePosixPath(name)
            if path.is_absolute() or path.parts[0] == ".." or name.endswith(_EXCLUDED_SUFFIXES) or ".so." in path.name:
                continue
            if path.parts[0] == self.info.name and path.name in _INSTALLER_FILES:
                continue
            if not name.startswith("__editable__") and self._tracker.is_file(self.info.parent / name):
                yield name, self.info.parent / name

    def list_requirements(self, extra: str) -> Iterator[Requirement]:
        for line in self._metadata.requires or ():
            try:
                requirement = Requirement(line)
            except InvalidRequirement:
                continue
            if requirement.marker is None or requirement.marker.evaluate({**_GUEST_MARKERS, "extra": extra}):
                yield requirement


class Environment:
    def __init__(self, search_path: list[Path], tracker: FileAccessTracker) -> None:
        stdlib_directory = Path(importlib.__file__).parent.parent
        self._roots = [root for root in search_path if root not in (stdlib_directory, stdlib_directory / "lib-dynload")]
        self._tracker = tracker
        self._found: dict[str, Module | None] = {}
        self._distributions_by_root = {
            root: [
                Distribution(root / name, tracker) for name in tracker.list_names(root) if name.endswith(".dist-info")
            ]
            for root in self._roots
        }
        self._distributions = [each for group in self._distributions_by_root.values() for each in group]

    def find_module(self, name: str) -> Module | None:
        if name not in self._found:
            self._found[name] = self._search_path_entries(name)
        return self._found[name]

    def _search_path_entries(self, name: str) -> Module | None:
        top = name.partition(".")[0]
        package = find_module(top, self._roots, self._tracker)
        if package is None or package.path.suffix != ".py":
            package = self._query_import_hooks(top) or package
        if package is not None and package.path.suffix == ".py":
            if name == top:
                return package
            if not package.is_package:
                return None
            # An import hook may map a package to a directory of another name.
            relative_name, roots = name.partition(".")[2], [package.path.parent]
        else:
            relative_name, roots = name, self._roots
        found = find_module(relative_name, roots, self._tracker)
        if found is None or found.path.suffix != ".py":
            found = find_extension(relative_name, roots, self._tracker) or found
        return found and Module(name, found.path)

    def _query_import_hooks(self, top: str) -> Module | None:
        """Find `top` through the import hooks with which some build tools implement editable installs."""
        for finder in sys.meta_path:
            if "editable" in finder.__module__.lower():
                spec = finder.find_spec(top, None)
                if spec is not None and spec.origin and self._tracker.is_file(Path(spec.origin)):
                    return Module(top, Path(spec.origin))
        return None

    def find_distribution(self, name: str) -> Distribution | None:
        expected = canonicalize_name(name)
        return next((each for each in self._distributions if each.name == expected), None)

    def find_owner(self, module: Module) -> Distribution | None:
        """Return the distribution whose RECORD lists `module`. An editable install lists no modules."""
        top_level_name = canonicalize_name(module.name.partition(".")[0])
        candidates = list(self._distributions_by_root.get(module.root, ()))
        candidates.sort(key=lambda each: top_level_name not in each.name)
        return next((each for each in candidates if each.contains_file(module.path)), None)
