"""Collects the app's own files by following its imports, and reports the imports that cannot work in the guest.

An imported module is included, and a package is included whole. Any other file or directory is included only if the
code names it, so unrelated files beside the app have no effect on the build.
"""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path

from perdure_host.build import layout, stdlib
from perdure_host.build.dependencies import Dependencies, describe_native_dependency, list_loaded_modules
from perdure_host.build.errors import BuildError
from perdure_host.build.file_tracker import FileAccessTracker
from perdure_host.build.layout import Module
from perdure_host.build.scan import Import, Scan


def describe_missing_module(module: str) -> str:
    return (
        f"no module named '{module}'. Put it beside the app, "
        "or install it in the Python environment that perdure runs in"
    )


class RootTooDeepError(Exception):
    """An import shows that the app's modules are named from `root`, which is above the directory that was assumed."""

    def __init__(self, root: Path) -> None:
        self.root = root


class App:
    """The app's modules and files. `root` is its import root, by default the nearest non-package directory.

    The modules in `sources` are read from there, and not from disk.
    """

    def __init__(
        self,
        path: Path,
        dependencies: Dependencies,
        tracker: FileAccessTracker,
        root: Path | None = None,
        sources: Mapping[Path, bytes] | None = None,
    ) -> None:
        self._sources = sources or {}
        self._dependencies = dependencies
        self._tracker = tracker
        self._scans: dict[Module, Scan] = {}
        self._pending_imports: deque[tuple[Import, Module]] = deque()
        self._packages: set[Path] = set()
        self._libraries: set[str] = set()
        self.files: set[Path] = set()
        self.tolerated_errors: dict[tuple[Path, int], str] = {}
        """By file and line, the error of each import that cannot work but that the code treats as optional."""
        found = [layout.create_module(module.path, root) if root else module for module in self._find_entries(path)]
        self.entries = [self._assign_module_name(module) for module in found]
        """The modules that the build imports."""
        self.root = self.entries[0].root
        for entry in self.entries:
            if entry.package:
                self._follow_import(Import(entry.package, (), 1), entry)
            self._add_module(entry)
        self._follow_pending_imports()
        if any(scan.imports_any for scan in self._scans.values()):
            self._add_possible_plugins()
            self._follow_pending_imports()
        if any(scan.finds_files for scan in self._scans.values()):
            self._add_named_files()
        self.modules = list(self._scans)
        self.late_imports = {
            module: [statement for statement in scan.imports if statement.late] for module, scan in self._scans.items()
        }
        """By module, the imports inside its functions."""
        self.libraries = sorted(name for name in self._libraries if not dependencies.is_loaded_by_package(name))
        """The modules of its dependencies that the app names, except those that their package imports."""

    def _find_entries(self, path: Path) -> list[Module]:
        if self._tracker.is_directory(path):
            return layout.find_entry_modules(path, self._tracker)
        if not self._tracker.is_file(path):
            raise BuildError(f"{path}: no such file or directory")
        if path.name in ("__init__.py", "pyproject.toml"):
            return layout.find_entry_modules(path.parent, self._tracker)
        if path.suffix != ".py":
            raise BuildError(f"{path}: an app is a .py file, a package or project directory, or a built .wasm")
        path = path.resolve() if path.is_symlink() else path
        script = Module(path.stem.replace(".", "_"), path)
        member = layout.create_module(path, layout.find_package_root(path.parent, self._tracker))
        # A file in a package's directory is a script, with its siblings on the path, unless it uses the package.
        top_level_names = {
            statement.module.partition(".")[0] for statement in self._scan_module(script, is_original=True).imports
        }
        in_package = member.package and "." not in path.stem and top_level_names & {"", member.name.partition(".")[0]}
        return [member if in_package else script]

    def _assign_module_name(self, entry: Module) -> Module:
        top = entry.name.partition(".")[0]
        if not stdlib.is_reserved_name(top) and top != "__main__":
            return entry
        if entry.package:
            raise BuildError(f"{entry.root / top}: agents already have a module named '{top}'. Rename the directory")
        return Module(f"{top}_app", entry.path)

    def _scan_module(self, module: Module, *, is_original: bool = False) -> Scan:
        try:
            source = None if is_original else self._sources.get(module.path)
            return Scan(source or self._tracker.read_file(module.path), str(module.path), module.package)
        except (SyntaxError, ValueError) as error:
            line, message = getattr(error, "lineno", None) or 1, getattr(error, "msg", str(error))
            if isinstance(error, ValueError) or "utf-8" in message.lower() or "null bytes" in message:
                message += ". Save the file as UTF-8"
            raise BuildError(f"{module.path}:{line}: {type(error).__name__}: {message}") from None

    def _add_module(self, module: Module, *, optional: bool = False) -> None:
        if module in self._scans or module.path.suffix != ".py":
            return
        self.files.add(module.path)
        directory = module.path.parent
        if module.is_package and self._packages.isdisjoint(directory.parents):
            self._packages.add(directory)
            self._dependencies.add_metadata(module.name)
            found = layout.list_files(directory, self._tracker)
            self.files.update(path for path in found if not layout.is_test(path, self.root))
        scan = self._scans[module] = self._scan_module(module)
        for statement in (*scan.imports, *scan.dynamic):
            self._pending_imports.append((statement._replace(optional=True) if optional else statement, module))

    def _follow_pending_imports(self) -> None:
        # A chain of imports can be longer than Python's stack is deep.
        while self._pending_imports:
            self._follow_import(*self._pending_imports.popleft())

    def _follow_import(self, statement: Import, importer: Module) -> None:
        top = statement.module.partition(".")[0]
        shadowing = layout.find_module(top, [self.root], self._tracker) if top in stdlib.NAMES else None
        if shadowing and shadowing.path.suffix == ".py" and all(shadowing.path != each.path for each in self.entries):
            raise BuildError(
                f"{importer.path}:{statement.line}: {shadowing.path} has the name of a module "
                "in the standard library. Rename it"
            )
        error_message = self._add_import(statement)
        if error_message is None:
            return
        if not statement.optional:
            if root := self._find_higher_root(statement, importer):
                raise RootTooDeepError(root)
            raise BuildError(f"{importer.path}:{statement.line}: {error_message}")
        self.tolerated_errors[importer.path, statement.line] = error_message

    def _find_higher_root(self, statement: Import, importer: Module) -> Path | None:
        """Return the directory above the root from which `statement` imports a module of the app's own package.

        Nothing on disk marks the top of a namespace package, or says whether `src` is a package.
        """
        name = statement.module.lstrip(".")
        level = len(statement.module) - len(name)
        for package in (self.root, *self.root.parents):
            if not package.name.isidentifier() or stdlib.is_reserved_name(package.name):
                break
            if level and package in importer.path.parents[level - 1 : level]:
                absolute = f"{package.name}.{name}".rstrip(".")
            elif not level and name.partition(".")[0] == package.name:
                absolute = name
            else:
                continue
            # A directory that merely has the name of a missing library does not count.
            candidates = (
                [absolute] if "." in absolute else [f"{absolute}.{each}" for each in ("__init__", *statement.names)]
            )
            if any(layout.find_module(each, [package.parent], self._tracker) for each in candidates):
                return None if any("." in entry.path.stem for entry in self.entries) else package.parent
        return None

    def _add_import(self, statement: Import) -> str | None:
        """Add the modules that `statement` imports. Return an error message if the import cannot work."""
        name, environment = statement.module, self._dependencies.environment
        top = name.partition(".")[0]
        if not top:
            return "this relative import reaches outside any package. Import the module by its name"
        if top == "perdure_host":
            return "perdure_host cannot run inside an agent. Import it under `if __name__ == '__main__':`"
        if stdlib.is_reserved_name(top):
            return next(filter(None, map(stdlib.explain_unavailable_module, list_loaded_modules(statement))), None)
        if self._is_own_module(name):
            return self._add_own_module(statement)
        if environment.find_module(top) is None:
            extension = layout.find_extension(top, [self.root], self._tracker) if not statement.optional else None
            if extension is not None:
                return describe_native_dependency(name, extension.path.name)
            return stdlib.explain_unavailable_module(name) or describe_missing_module(top)
        if import_chain := self._dependencies.add_import(statement):
            return describe_native_dependency(name, import_chain)
        self._libraries.update(filter(environment.find_module, list_loaded_modules(statement)))
        return None

    def _is_own_module(self, name: str) -> bool:
        module = layout.find_module(name.partition(".")[0], [self.root], self._tracker)
        return bool(
            module and (module.path.suffix == ".py" or self._dependencies.environment.find_module(name) is None)
        )

    def _add_own_module(self, statement: Import) -> str | None:
        for name in list_loaded_modules(statement):
            if module := layout.find_module(name, [self.root], self._tracker):
                self._add_module(module, optional=statement.optional)
            elif len(name) <= len(statement.module):
                return f"no module named '{name}' in {self.root}"
        return None

    def _add_possible_plugins(self) -> None:
        """Add the modules that a computed import may name: any in the app's packages, or a named sibling."""
        strings = {text.rstrip(".") for scan in self._scans.values() for text in scan.strings}
        for text in sorted(filter(re.compile(r"\w{1,100}(\.\w{1,100})*").fullmatch, strings)):
            if module := layout.find_module(text, [self.root], self._tracker):
                if module.path.suffix == ".py":
                    self._add_import(Import(text, (), 0, optional=True))
                else:
                    self.files.update(p for p in layout.list_files(module.path, self._tracker) if p.suffix == ".py")
        self._follow_pending_imports()
        for path in sorted(self.files - {module.path for module in self._scans}):
            if path.suffix == ".py":
                self._add_module(layout.create_module(path, self.root), optional=True)

    def _add_named_files(self) -> None:
        directories_by_name = defaultdict(list)
        for directory in {self.root, *(module.path.parent for module in self._scans)}:
            for name in self._tracker.list_names(directory):
                directories_by_name[name].append(directory)
        parts = {text for scan in self._scans.values() for text in scan.path_parts}
        for text in {text for scan in self._scans.values() for text in scan.strings}:
            names = [name for name in text.split("/") if name not in ("", ".")]
            if (
                not names
                or names[0] not in directories_by_name
                or len(text) > 255
                or any(map(layout.is_excluded_name, names))
            ):
                continue
            for directory in directories_by_name[names[0]]:
                *parents, path = [directory.joinpath(*names[:count]) for count in range(1, len(names) + 1)]
                if any(layout.is_external_directory(step, self._tracker) for step in parents):
                    continue
                if any(layout.is_private(step, self._tracker) for step in (*parents, path)):
                    continue
                # A bare word such as "data" is too common to mean the file or directory of that name.
                if (text in parts or "." in text or "/" in text) and self._tracker.is_file(path):
                    self.files.add(path)
                elif (text in parts or text.endswith("/")) and self._tracker.is_directory(path):
                    self.files.update(layout.list_files(path, self._tracker))
