"""Statically finds a module's imports and the files that it may name."""

import ast
import re
import warnings
from typing import NamedTuple

_CATCH_IMPORT_ERROR = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_PLATFORM_TEST = re.compile(r"\b(version_info|platform|os\.name|find_spec)\b")
_NEVER_TRUE = re.compile(r"(\w+\.)?TYPE_CHECKING|False|__name__ == '__main__'|'__main__' == __name__")
_JOINS_PATHS = {"join", "joinpath", "with_name", "Path"}
_FINDS_FILES = re.compile(rb"\b(__file__|__path__|__spec__|pkgutil|importlib)\b")


class Import(NamedTuple):
    module: str
    """Absolute, or with leading dots if it reaches above its package."""
    names: tuple[str, ...]
    line: int
    late: bool = False
    """Whether it is inside a function."""
    optional: bool = False
    """Whether the code handles its failure, or runs it only on some platforms."""
    conditional: bool = False
    """Whether it is under any `if` or `try`."""


class Scan:
    def __init__(self, source: bytes, filename: str, package: str) -> None:
        self.imports: list[Import] = []
        self.dynamic: list[Import] = []
        """Modules that `import_module` is given by name."""
        self.imports_any = False
        """Whether `import_module` is also given something else."""
        self.strings: set[str] = set()
        self.path_parts: set[str] = set()
        """Those strings that are joined to a path."""
        self.finds_files = bool(_FINDS_FILES.search(source))
        self._package = package
        with warnings.catch_warnings(action="ignore"):
            self._walk_tree(ast.parse(source, filename))

    def _walk_tree(self, tree: ast.AST) -> None:
        pending = [(tree, Import("", (), 0))]
        while pending:
            node, context = pending.pop()
            self._record_node(node, context)
            pending.extend(reversed(_list_children(node, context)))

    def _record_node(self, node: ast.AST, context: Import) -> None:
        match node:
            case ast.Import():
                self.imports += [context._replace(module=alias.name, line=node.lineno) for alias in node.names]
            case ast.ImportFrom():
                module = self._resolve_module("." * node.level + (node.module or ""))
                names = tuple(alias.name for alias in node.names if alias.name != "*")
                self.imports.append(context._replace(module=module, names=names, line=node.lineno))
            case ast.Constant(value=str(text)):
                self.strings.add(text)
            case ast.BinOp(op=ast.Div(), right=ast.Constant(value=str(text))):
                self.path_parts.add(text)
            case ast.Call(args=[first, *_]) if _get_last_name(node.func) in ("import_module", "__import__"):
                if isinstance(first, ast.Constant) and isinstance(first.value, str):
                    self.dynamic.append(Import(self._resolve_module(first.value), (), node.lineno, optional=True))
                else:
                    self.imports_any = True
            case ast.Call() if (name := _get_last_name(node.func)) in _JOINS_PATHS:
                parts = node.args[1:] if name in ("join", "Path") else node.args
                self.path_parts.update(str(part.value) for part in parts if isinstance(part, ast.Constant))

    def _resolve_module(self, module: str) -> str:
        name = module.lstrip(".")
        level = len(module) - len(name)
        parents = self._package.split(".") if self._package else []
        if not 0 < level <= len(parents):
            return module
        return ".".join(filter(None, [*parents[: len(parents) - level + 1], name]))


def is_never_true(test: ast.expr) -> bool:
    """Return whether the condition `test` is false whenever its module is imported by name."""
    return isinstance(test, ast.Name | ast.Attribute | ast.Constant | ast.Compare) and bool(
        _NEVER_TRUE.fullmatch(ast.unparse(test))
    )


def _list_children(node: ast.AST, context: Import) -> list[tuple[ast.AST, Import]]:
    """Return the children of `node` that can run in an agent, each with the flags that apply to its imports."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            context = context._replace(late=True)
        case ast.If():
            test = ast.unparse(node.test)
            if is_never_true(node.test):
                return [(child, context) for child in node.orelse]
            optional = context.optional or bool(_PLATFORM_TEST.search(test))
            context = context._replace(conditional=True, optional=optional)
        case ast.Try() | ast.TryStar():
            context = context._replace(conditional=True)
            if any(handler.type is None or _is_import_error_caught(handler.type) for handler in node.handlers):
                guarded = context._replace(optional=True)
                return [(child, context if child in node.finalbody else guarded) for child in children]
        case ast.With(items=[ast.withitem(context_expr=ast.Call() as call)]):
            if _get_last_name(call.func) == "suppress" and _is_import_error_caught(call):
                context = context._replace(optional=True, conditional=True)
    return [(child, context) for child in children]


def _get_last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _is_import_error_caught(exceptions: ast.AST) -> bool:
    return any(_get_last_name(node) in _CATCH_IMPORT_ERROR for node in ast.walk(exceptions))
