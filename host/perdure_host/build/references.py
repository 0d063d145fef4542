"""Finds the names that one top-level statement binds and refers to, and when it evaluates each reference."""

import ast
import contextlib
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure_host.build.scan import is_never_true

Function = ast.FunctionDef | ast.AsyncFunctionDef
ImportStatement = ast.Import | ast.ImportFrom
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Phase(enum.Enum):
    """When code runs."""

    IMPORT = enum.auto()
    #: In a function's body.
    CALL = enum.auto()
    #: Only in a worker process: an activity's body, its defaults, its inner decorators and its `retry_on`.
    NATIVE = enum.auto()


class Reference(NamedTuple):
    """The value of `module.path[0].path[1]...`, for any module."""

    module: str
    path: tuple[str, ...]


class Use(NamedTuple):
    reference: Reference
    phase: Phase
    line: int
    #: Whether the value is called, or applied as a decorator.
    is_called: bool = False
    #: Whether the code looks as if it changes the value: it assigns to a part, or calls a method and drops the result.
    is_mutated: bool = False


class _Context(NamedTuple):
    phase: Phase
    local_names: frozenset[str] = frozenset()
    is_called: bool = False
    is_mutated: bool = False
    is_annotation: bool = False


def list_import_bindings(node: ImportStatement, package: str) -> Iterator[tuple[str, Reference, str]]:
    """Yields for each alias the name that it binds, the value of that name, and the module that it loads."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or module, Reference(module, ()), alias.name
        else:
            parents = package.split(".")[: max(0, package.count(".") + 2 - node.level)] if node.level else []
            module = ".".join(filter(None, [*parents, node.module]))
            path = () if alias.name == "*" else (alias.name,)
            yield alias.asname or alias.name, Reference(module, path), ".".join([module, *path])


def list_children(node: ast.AST) -> list[ast.AST]:
    """Returns the children of `node` that can run when its module is imported by name."""
    return [*node.orelse] if isinstance(node, ast.If) and is_never_true(node.test) else [*ast.iter_child_nodes(node)]


def walk_scope(*roots: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes of one scope, including nested definitions but not their contents."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, Function | ast.ClassDef | ast.Lambda | _Comprehension):
            pending += list_children(node)


def list_bound_names(*roots: ast.AST) -> set[str]:
    names = set()
    for node in walk_scope(*roots):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                names.add(name)
            case ast.ClassDef(name=name) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                names.add(name)
            case ast.Import() | ast.ImportFrom():
                names.update(name for name, _, _ in list_import_bindings(node, ""))
    return names - {"*"}


def get_dotted_path(node: ast.AST) -> tuple[str, ...]:
    """Returns the names of an expression such as `a.b.c`, or none for any other expression."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    return (node.id, *reversed(attributes)) if isinstance(node, ast.Name) else ()


@dataclass
class StatementScan:
    """Scans statements of `module`. `is_activity_decorator` says whether an expression yields `@activity`."""

    module: str
    package: str
    is_activity_decorator: Callable[[ast.expr], bool]
    uses: list[Use] = field(default_factory=list)
    #: The imports inside functions.
    late_imports: list[tuple[ImportStatement, Phase]] = field(default_factory=list)
    activities: list[Function] = field(default_factory=list)
    #: The parts of activities, other than their bodies, that only a worker evaluates.
    native_decorators: list[ast.expr] = field(default_factory=list)
    native_values: list[ast.expr] = field(default_factory=list)

    def scan_statement(self, statement: ast.stmt) -> None:
        # Iterative, since a chain of operators can be longer than Python's stack is deep.
        pending: list[tuple[ast.AST, _Context]] = [(statement, _Context(Phase.IMPORT))]
        while pending:
            pending += self._visit_node(*pending.pop())

    def _visit_node(self, node: ast.AST, context: _Context) -> Iterator[tuple[ast.AST, _Context]]:
        """Records the uses in `node` itself, and yields the children to visit."""
        plain = _Context(context.phase, context.local_names, is_annotation=context.is_annotation)
        if isinstance(node, ast.expr) and (path := get_dotted_path(node)):
            is_binding = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and not context.is_mutated
            if path[0] not in context.local_names and not is_binding:
                is_mutated = context.is_mutated or not isinstance(getattr(node, "ctx", None), ast.Load)
                self.uses.append(
                    Use(Reference(self.module, path), context.phase, node.lineno, context.is_called, is_mutated)
                )
            return
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                yield from self._visit_function(node, plain)
            case ast.ClassDef():
                for child in ast.iter_child_nodes(node):
                    is_decorator = child in node.decorator_list
                    yield child, plain._replace(is_called=is_decorator, is_mutated=is_decorator)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                targets = list_bound_names(*(generator.target for generator in node.generators))
                inner = plain._replace(local_names=context.local_names | targets)
                yield node.generators[0].iter, plain
                yield from ((child, inner) for child in ast.iter_child_nodes(node))
            case ast.Import() | ast.ImportFrom() if context.phase is not Phase.IMPORT:
                self.late_imports.append((node, context.phase))
                for _, reference, _ in list_import_bindings(node, self.package):
                    self.uses.append(Use(reference, context.phase, node.lineno))
            case ast.Global():
                for name in node.names:
                    self.uses.append(Use(Reference(self.module, (name,)), context.phase, node.lineno, is_mutated=True))
            case ast.Expr():
                yield node.value, plain._replace(is_mutated=isinstance(node.value, ast.Call))
            case ast.AugAssign():
                yield from ((node.target, plain._replace(is_mutated=True)), (node.value, plain))
            case ast.AnnAssign():
                yield node.annotation, plain._replace(is_annotation=True)
                yield from ((child, plain) for child in (node.target, node.value) if child)
            case ast.Call():
                yield from self._visit_call(node, context, plain)
            case ast.Attribute() | ast.Subscript():
                is_mutated = context.is_mutated or not isinstance(node.ctx, ast.Load)
                for child in ast.iter_child_nodes(node):
                    yield child, context._replace(is_mutated=is_mutated) if child is node.value else plain
            case ast.Constant(value=str(text)) if context.is_annotation:
                with contextlib.suppress(SyntaxError, ValueError):
                    yield ast.increment_lineno(ast.parse(text, mode="eval"), node.lineno - 1), plain
            case _:
                yield from ((child, plain) for child in list_children(node))

    def _visit_call(self, node: ast.Call, context: _Context, plain: _Context) -> Iterator[tuple[ast.AST, _Context]]:
        yield node.func, context._replace(is_called=True)
        for argument in (*node.args, *node.keywords):
            is_retry_on = isinstance(argument, ast.keyword) and argument.arg == "retry_on"
            if isinstance(argument, ast.keyword) and is_retry_on and self.is_activity_decorator(node):
                self.native_values.append(argument.value)
                yield argument, plain._replace(phase=Phase.NATIVE)
            else:
                yield argument, plain._replace(is_annotation=False)

    def _visit_function(self, node: Function | ast.Lambda, context: _Context) -> Iterator[tuple[ast.AST, _Context]]:
        signature = node.args
        parameters = [child for child in ast.iter_child_nodes(signature) if isinstance(child, ast.arg)]
        defaults = [*signature.defaults, *filter(None, signature.kw_defaults)]
        body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else [*node.body]
        inner = context
        if not isinstance(node, ast.Lambda):
            for annotation in filter(
                None, [*(each.annotation for each in parameters), node.returns, *node.type_params]
            ):
                yield annotation, context._replace(is_annotation=True)
            for decorator in node.decorator_list:
                yield decorator, inner._replace(is_called=True, is_mutated=True)
                if inner is not context:
                    self.native_decorators.append(decorator)
                elif context.phase is Phase.IMPORT and self.is_activity_decorator(decorator):
                    inner = context._replace(phase=Phase.NATIVE)
                    self.activities.append(node)
                    self.native_values += defaults
        yield from ((default, inner) for default in defaults)
        global_names = {name for each in walk_scope(*body) if isinstance(each, ast.Global) for name in each.names}
        local_names = context.local_names | list_bound_names(*body) | {parameter.arg for parameter in parameters}
        body_context = _Context(Phase.NATIVE if inner.phase is Phase.NATIVE else Phase.CALL, local_names - global_names)
        yield from ((child, body_context) for child in body)
