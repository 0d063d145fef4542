"""The top-level statements of an app's modules, and which of them each one refers to."""

import ast
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure_host.build.layout import Module
from perdure_host.build.references import (
    ImportStatement,
    Reference,
    StatementScan,
    Use,
    get_dotted_path,
    list_bound_names,
    list_import_bindings,
    walk_scope,
)

ACTIVITY, AGENT = "perdure.activity", "perdure.agent"


class Edge(NamedTuple):
    use: Use
    target: Statement


@dataclass(eq=False)
class Statement:
    """A top-level statement. An import has one for each of its aliases."""

    module: Module
    node: ast.stmt
    names: set[str]
    scan: StatementScan
    alias: ast.alias | None = None
    #: The modules that it loads when it runs. After `from`, a name need not be a module.
    loaded_modules: list[str] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    #: The dotted names that it refers to outside the app.
    external_names: set[str] = field(default_factory=set)


class StatementGraph:
    def __init__(self, sources: Mapping[Module, bytes]) -> None:
        self.statements: list[Statement] = []
        #: The names of the app's modules and packages, including namespace packages.
        self.module_names = {name for module in sources for name in list_parent_modules(module.name)}
        #: By module and name: each statement that binds the name, and the value if that is an import.
        self._bindings: dict[str, dict[str, list[tuple[Statement, Reference | None]]]] = defaultdict(dict)
        self.resolve_reference = functools.cache(self._resolve_reference)
        for module, source in sources.items():
            with warnings.catch_warnings(action="ignore"):
                for node in ast.parse(source).body:
                    self._add_statement(module, node)
        for statement in self.statements:
            statement.scan.scan_statement(statement.node)
            for use in statement.scan.uses:
                targets, external_names = self.resolve_reference(use.reference)
                statement.edges += [Edge(use, target) for target in targets]
                statement.external_names |= external_names

    def _add_statement(self, module: Module, node: ast.stmt) -> None:
        def create_statement(part: ast.stmt, alias: ast.alias | None) -> None:
            scan = StatementScan(
                module.name, module.package, functools.partial(self._is_activity_decorator, module.name)
            )
            self.statements.append(statement := Statement(module, node, list_bound_names(part), scan, alias))
            bindings = self._bindings[module.name]
            for name in statement.names:
                bindings.setdefault(name, []).append((statement, None))
            for child in walk_scope(part):
                if isinstance(child, ImportStatement):
                    for name, reference, loaded_module in list_import_bindings(child, module.package):
                        bindings.setdefault(name, []).append((statement, reference))
                        statement.loaded_modules += list_parent_modules(loaded_module)

        if isinstance(node, ImportStatement):
            for alias in node.names:
                create_statement(replace_aliases(node, [alias]), alias)
        else:
            create_statement(node, None)

    def _resolve_reference(self, reference: Reference) -> tuple[set[Statement], set[str]]:
        """Returns the statements that may provide the value, and its dotted names outside the app."""
        statements: set[Statement] = set()
        external_names, pending = set(), [reference]
        for module, path in pending:
            if module not in self.module_names:
                external_names.add(".".join([module, *path]))
            else:
                pending += [found for found in self._follow_reference(module, path, statements) if found not in pending]
        return statements, external_names

    def _follow_reference(self, module: str, path: tuple[str, ...], statements: set[Statement]) -> set[Reference]:
        """Adds the statements that bind the first name of `path`, and returns the references that they lead to."""
        bindings = self._bindings[module]
        if not path:
            # A module that is used as a value may give any of its names.
            submodules = [name.rpartition(".") for name in self.module_names]
            names = {*bindings, *(name for parent, _, name in submodules if parent == module)}
            return {Reference(module, (name,)) for name in names}
        references = set()
        if f"{module}.{path[0]}" in self.module_names:
            references.add(Reference(f"{module}.{path[0]}", path[1:]))
        for statement, value in bindings.get(path[0], ()):
            statements.add(statement)
            if value:
                references.add(Reference(value.module, value.path + path[1:]))
        if path[0] not in bindings:
            references.update(Reference(value.module, path) for _, value in bindings.get("*", ()) if value)
        return references

    def _is_activity_decorator(self, module: str, node: ast.expr, depth: int = 0) -> bool:
        """Returns whether `node` is `activity`, a call of it, or a top-level name that was assigned one of those."""
        if not (path := get_dotted_path(node.func if isinstance(node, ast.Call) else node)):
            return False
        statements, external_names = self.resolve_reference(Reference(module, path))
        return ACTIVITY in external_names or any(
            self._is_activity_decorator(statement.module.name, statement.node.value, depth + 1)
            for statement in statements
            if isinstance(statement.node, ast.Assign) and depth < 2
        )


def list_parent_modules(name: str) -> Iterator[str]:
    """Yields the packages above the module `name`, and then `name`."""
    parts = name.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def replace_aliases(node: ImportStatement, aliases: list[ast.alias]) -> ImportStatement:
    return ast.Import(aliases) if isinstance(node, ast.Import) else ast.ImportFrom(node.module, aliases, node.level)
