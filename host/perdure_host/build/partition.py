"""Decides which top-level statements of an app are inert in the guest, because only activities need them.

A statement is *needed* if agent code or an activity's signature refers to it, directly or not, or if it changes a value
that is needed. A needed statement is never inert. So if agent code uses what cannot run in a guest, the build fails.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable

from perdure_host.build import stdlib
from perdure_host.build.references import Function, Phase, Use, get_dotted_path, list_import_bindings
from perdure_host.build.statement_graph import AGENT, Edge, Statement, StatementGraph, list_parent_modules

_Definition = Function | ast.ClassDef | ast.TypeAlias
_Assignment = ast.Assign | ast.AnnAssign
# Writing to a logger changes nothing that other code reads.
_LOGGER_FACTORIES = {"getLogger", "get_logger"}


def _is_guest_use(use: Use) -> bool:
    return use.phase is not Phase.NATIVE


def _find_reachable(roots: Iterable[Statement], should_follow: Callable[[Use], bool]) -> dict[Statement, Statement]:
    """Returns the statements that `roots` reach, each with the one that refers to it. A root refers to itself."""
    referrers = {root: root for root in roots}
    pending = list(referrers)
    for statement in pending:
        for use, target in statement.edges:
            if target not in referrers and should_follow(use):
                referrers[target] = statement
                pending.append(target)
    return referrers


def _is_variable(statement: Statement) -> bool:
    node = statement.node
    if isinstance(node, _Assignment) and isinstance(node.value, ast.Call):
        return _LOGGER_FACTORIES.isdisjoint(get_dotted_path(node.value.func)[-1:])
    return not (statement.alias or isinstance(node, _Definition))


def _is_constant(statement: Statement) -> bool:
    """Returns whether `statement` computes its value from literals and plain names."""
    nodes = ast.walk(statement.node.value) if isinstance(statement.node, _Assignment) and statement.node.value else ()
    return isinstance(statement.node, _Assignment) and not any(
        isinstance(node, ast.Call | ast.Subscript | ast.Attribute) for node in nodes
    )


class Partition:
    def __init__(self, graph: StatementGraph, entry_modules: Iterable[str]) -> None:
        self._graph = graph
        self._statements = graph.statements
        self._statements_by_module = defaultdict(list)
        self._referrers = defaultdict(list)
        for statement in graph.statements:
            self._statements_by_module[statement.module.name].append(statement)
            for use, target in statement.edges:
                if _is_guest_use(use):
                    self._referrers[target].append(statement)
        self._roots = [statement for statement in graph.statements if self._defines_agent(statement)]
        #: Each needed statement, with the one that needs it.
        self.needed = self._find_needed()
        #: The statements that activities use, including needed ones.
        self.native = self._find_native()
        self.inert = self._find_inert(list(entry_modules))

    def _find_referrers(self, targets: Iterable[Statement]) -> set[Statement]:
        """Returns `targets` and the statements whose guest code reaches them."""
        found = set(targets)
        pending = list(found)
        for statement in pending:
            new = set(self._referrers[statement]) - found
            found |= new
            pending += new
        return found

    def _defines_agent(self, statement: Statement) -> bool:
        decorators = (target for use, target in statement.edges if use.is_called and use.phase is Phase.IMPORT)
        users = (statement, *decorators) if isinstance(statement.node, ast.ClassDef) else (statement,)
        return any(AGENT in user.external_names for user in users)

    def _is_external_import(self, statement: Statement) -> bool:
        return statement.alias is not None and statement.loaded_modules[0] not in self._graph.module_names

    def _find_needed(self) -> dict[Statement, Statement]:
        signatures = [statement for statement in self._statements if statement.scan.activities]
        while True:
            needed = _find_reachable([*self._roots, *signatures], _is_guest_use)
            mutators = self._find_referrers(
                statement
                for statement in self._statements
                for use, target in statement.edges
                if use.is_mutated and use.phase is Phase.CALL and target in needed and _is_variable(target)
            )
            new_roots = [
                statement
                for statement in self._statements
                if statement not in needed
                and any(self._changes_needed_value(statement, edge, needed, mutators) for edge in statement.edges)
            ]
            if not new_roots:
                return needed
            self._roots += new_roots

    def _changes_needed_value(
        self, statement: Statement, edge: Edge, needed: dict[Statement, Statement], mutators: set[Statement]
    ) -> bool:
        use, target = edge
        if use.phase is not Phase.IMPORT:
            return False
        if use.is_called and target in mutators:
            return True
        # A library's decorator, such as `dataclass`, changes only what it decorates.
        is_library_setup = self._is_external_import(target) and not isinstance(statement.node, _Definition)
        return use.is_mutated and target in needed and (is_library_setup or _is_variable(target))

    def _find_native(self) -> set[Statement]:
        roots = {target for each in self._statements for use, target in each.edges if use.phase is Phase.NATIVE}
        while True:
            native = set(_find_reachable(roots, lambda _: True))
            # What sets up a value for activities, as `pool.open()` does, belongs to them too.
            new_roots = {
                statement
                for statement in self._statements
                for use, target in statement.edges
                if use.is_mutated and use.phase is Phase.IMPORT and target in native and target not in self.needed
                if statement not in native and not (target.alias and stdlib.is_reserved_name(target.loaded_modules[0]))
            }
            if not new_roots:
                return native
            roots |= new_roots

    def _list_packages(self, statements: Iterable[Statement]) -> set[str]:
        return {statement.loaded_modules[0] for statement in statements if self._is_external_import(statement)}

    def _find_inert(self, entry_modules: list[str]) -> set[Statement]:
        native_packages = self._list_packages(self.native) - self._list_packages(self.needed)
        inert: set[Statement] = set()
        own_imports, stdlib_imports = set[Statement](), set[Statement]()
        for statement in self._statements:
            if statement in self.needed or not statement.names or isinstance(statement.node, _Definition):
                continue
            is_native = statement in self.native
            if not self._is_external_import(statement):
                if is_native and not _is_constant(statement):
                    (own_imports if statement.alias else inert).add(statement)
            elif not stdlib.is_reserved_name(statement.loaded_modules[0]):
                if is_native or statement.loaded_modules[0] in native_packages:
                    inert.add(statement)
            elif is_native:
                is_unavailable = any(map(stdlib.explain_unavailable_module, statement.loaded_modules))
                (inert if is_unavailable else stdlib_imports).add(statement)
        # A module stays imported if nothing else would load its agents, or run its changes to needed values.
        unloaded = {root.module.name for root in self._roots} - self.find_loaded_modules(entry_modules, own_imports)
        inert |= {
            statement
            for statement in own_imports
            if not unloaded or unloaded.isdisjoint(self.find_loaded_modules(statement.loaded_modules, set()))
        }
        self._add_dependent_statements(inert)
        live = [statement for statement in self._statements if statement not in inert]
        used = {target for each in live for use, target in each.edges if use.phase is Phase.IMPORT}
        used.update(_find_reachable([each for each in live if each not in self.native], _is_guest_use))
        used.update(_find_reachable([each for each in used if each not in inert], _is_guest_use))
        return inert | (stdlib_imports - used)

    def _add_dependent_statements(self, inert: set[Statement]) -> None:
        """Adds the statements that would use an inert name while their module is imported."""
        while True:
            tainted = self._find_referrers(inert)
            dependents = {
                statement
                for statement in self._statements
                if statement not in inert and statement not in self.needed
                for use, target in statement.edges
                if use.phase is Phase.IMPORT
                and target in (tainted if use.is_called or not isinstance(statement.node, _Definition) else inert)
            }
            if not dependents:
                return
            inert |= dependents

    def find_loaded_modules(self, names: Iterable[str], skipped: set[Statement], *, native: bool = False) -> set[str]:
        """Returns the modules that importing `names` loads without the `skipped` statements, in a guest or a worker."""
        pending = [parent for name in names for parent in list_parent_modules(name)]
        loaded: set[str] = set()
        for name in pending:
            if name not in loaded:
                loaded.add(name)
                for statement in self._statements_by_module.get(name, ()):
                    if statement not in skipped:
                        pending += statement.loaded_modules
                    for node in self.list_late_imports(statement, native=native):
                        for _, _, module in list_import_bindings(node, statement.module.package):
                            pending += list_parent_modules(module)
        return loaded

    def list_late_imports(self, statement: Statement, *, native: bool) -> list[ast.Import | ast.ImportFrom]:
        """Returns the imports in the functions of `statement` that activities run, or else those that agents run."""
        return [
            node
            for node, phase in statement.scan.late_imports
            if (
                phase is Phase.NATIVE or statement in self.native
                if native
                else phase is Phase.CALL and statement in self.needed
            )
        ]

    def describe_need(self, statement: Statement) -> str:
        """Returns the chain of uses through which a needed `statement` is reached, from the outermost."""
        steps = []
        while (referrer := self.needed[statement]) is not statement:
            use = next(use for use, target in referrer.edges if target is statement and _is_guest_use(use))
            steps.append(f"{referrer.module.path.name}:{use.line} uses {'.'.join(use.reference.path)}")
            statement = referrer
        return ", and ".join(reversed(steps))
