"""Collects the files of an app's dependencies.

An installed distribution is included whole, with its requirements and without its native files. Code with no RECORD,
such as an editable install, is included by top-level package, with its imports.
"""

from collections.abc import Iterator
from pathlib import Path

from perdure_host.build import stdlib
from perdure_host.build.environment import Distribution, Environment
from perdure_host.build.extensions import LINKED_DISTRIBUTIONS
from perdure_host.build.file_tracker import FileAccessTracker
from perdure_host.build.import_cache import ImportCache
from perdure_host.build.layout import NATIVE_SUFFIXES, Module, is_test, list_files
from perdure_host.build.scan import Import

# The SDK has a substitute for each of these packages.
_SUBSTITUTED_PACKAGES = frozenset({"truststore", "uuid_utils"})
# These always need native code, but load it in a way that `Scan` takes for optional.
_NATIVE_PACKAGES = frozenset({"grpc", "numpy", "pandas", "polars", "psycopg", "pyarrow", "scipy", "torch", "zstandard"})


def list_loaded_modules(statement: Import) -> list[str]:
    """Return each module that `statement` may load, parents first. The names after `import` need not be modules."""
    parts = statement.module.split(".")
    parents = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    return [*parents, *(f"{statement.module}.{name}" for name in statement.names)]


def describe_native_dependency(module: str, import_chain: str) -> str:
    return (
        f"'{module}' needs native code ({import_chain}), which cannot run in WebAssembly. "
        "Use it only in an @activity, which runs on native Python"
    )


class Dependencies:
    def __init__(self, environment: Environment, tracker: FileAccessTracker, import_cache: ImportCache) -> None:
        self._import_cache = import_cache
        self.files: dict[str, Path] = {}
        self.environment = environment
        self._tracker = tracker
        self.linked_versions: dict[str, str] = {}
        """By name, the version of each distribution whose extension modules the build links into the guest."""
        self._native_chains: dict[tuple[str, tuple[str, ...]], str | None] = {}
        self._loaded_by_package: dict[str, set[str]] = {}
        self._added: set[Module | tuple[Path, str]] = set()

    def add_import(self, statement: Import) -> str | None:
        """Add the files that `statement` needs. If it needs native code that cannot be linked, add nothing and return
        the chain of imports that leads to that code.
        """
        key = statement.module, statement.names
        if key not in self._native_chains:
            # Libraries may import each other.
            self._native_chains[key] = None
            self._native_chains[key] = self._add_required_modules(statement)
        return self._native_chains[key]

    def is_loaded_by_package(self, name: str) -> bool:
        """Return whether importing the top-level package of the submodule `name` always imports it too."""
        package, dot, _ = name.partition(".")
        if dot and package not in self._loaded_by_package:
            self._loaded_by_package[package] = {chain[-1] for chain in self._list_import_chains(Import(package, (), 0))}
        return bool(dot) and name in self._loaded_by_package[package]

    def _add_required_modules(self, statement: Import) -> str | None:
        required_modules = []
        for chain in self._list_import_chains(statement):
            module = self.environment.find_module(chain[-1])
            if module is None or self._needs_native_code(module):
                return " -> ".join(chain)
            required_modules.append(module)
        for module in required_modules:
            if module not in self._added:
                self._added.add(module)
                if owner := self.environment.find_owner(module):
                    self.add_distribution(owner)
                else:
                    self._add_unrecorded(module)
        return None

    def _needs_native_code(self, module: Module) -> bool:
        if not module.path.name.endswith(NATIVE_SUFFIXES):
            return module.name in _NATIVE_PACKAGES
        owner = self.environment.find_owner(module)
        return owner is None or owner.name not in LINKED_DISTRIBUTIONS

    def add_distribution(self, distribution: Distribution, extra: str = "") -> None:
        # Perdure's own requirements are the host's.
        if distribution.name == "perdure" or (distribution.info, extra) in self._added:
            return
        self._added.add((distribution.info, extra))
        self.files.update(distribution.list_files())
        if distribution.name in LINKED_DISTRIBUTIONS:
            self.linked_versions[distribution.name] = distribution.version
        for requirement in distribution.list_requirements(extra):
            if required := self.environment.find_distribution(requirement.name):
                for each in ("", *requirement.extras):
                    self.add_distribution(required, each)

    def add_metadata(self, package: str) -> None:
        """Add the METADATA of `package`, so that an installed app can read its version with `importlib.metadata`."""
        if distribution := self.environment.find_distribution(package):
            self.files[f"{distribution.info.name}/METADATA"] = distribution.info / "METADATA"

    def _add_unrecorded(self, module: Module) -> None:
        relative_path = module.name.replace(".", "/")
        if module.is_package:
            directory = module.path.parent
            for path in list_files(directory, self._tracker):
                if not is_test(path, directory.parent):
                    self.files[f"{relative_path}/{path.relative_to(directory).as_posix()}"] = path
        else:
            self.files[f"{relative_path}.py"] = module.path
        if distribution := self.environment.find_distribution(module.name):
            self.add_distribution(distribution)
        for statement in self._scan_imports(module):
            self.add_import(statement)

    def _list_import_chains(self, statement: Import) -> Iterator[tuple[str, ...]]:
        """Yield a shortest chain of module names to each module that `statement` imports unconditionally, and to each
        such module that the guest's standard library lacks. Optional accelerators are under an `if` or a `try`.
        """
        pending: list[tuple[str, ...]] = [(name,) for name in list_loaded_modules(statement)]
        seen = set()
        for chain in pending:
            name = chain[-1]
            top = name.partition(".")[0]
            if name in seen or not top or top == "perdure_host" or top in _SUBSTITUTED_PACKAGES:
                continue
            seen.add(name)
            if stdlib.is_reserved_name(top):
                if stdlib.explain_unavailable_module(name):
                    yield chain
                continue
            module = self.environment.find_module(name)
            if module is None or self._tracker.is_directory(module.path):
                continue
            yield chain
            for each in self._scan_imports(module):
                if not each.late and not each.conditional:
                    pending += [(*chain, loaded) for loaded in list_loaded_modules(each)]

    def _scan_imports(self, module: Module) -> list[Import]:
        if module.path.suffix != ".py":
            return []
        return self._import_cache.get_imports(module, self._tracker.read_file(module.path))
