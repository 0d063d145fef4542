"""Finds field declarations and attribute assignments in an agent's source code.

A class without source yields nothing here. The check at each save still covers it.
"""

import ast
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import NamedTuple

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Location(NamedTuple):
    file: str
    line: int


def strip_mount_prefix(file: str) -> str:
    """Return `file` without the numbered directory under which the build mounts the app."""
    return re.sub(r"^/\d+/", "", file)


@functools.cache
def _parse_definitions(file: str) -> list[ast.ClassDef | _Function]:
    tree = ast.parse("".join(linecache.getlines(file)))
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef | _Function)]


def clear_source_cache() -> None:
    """Free the parsed files, which would otherwise be built into the component."""
    _parse_definitions.cache_clear()
    linecache.clearcache()


def locate_function(function: object, default: Location) -> Location:
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    if code is None or code.co_filename.startswith("<"):
        return default
    return Location(code.co_filename, code.co_firstlineno)


def locate_field(owner: type, name: str, default: Location) -> Location:
    file = getattr(sys.modules.get(owner.__module__), "__file__", None) or ""
    lines = [
        statement.lineno
        for node in _parse_definitions(file)
        if isinstance(node, ast.ClassDef) and node.name == owner.__name__
        for statement in node.body
        if isinstance(statement, ast.AnnAssign) and ast.unparse(statement.target) == name
    ]
    return Location(file, lines[0]) if len(lines) == 1 else default


def find_assignments(cls: type) -> Iterator[tuple[str, Location]]:
    """Yield the name and location of each assignment to `self.name` in the methods of `cls` and its bases."""
    for owner in cls.__mro__[:-1]:
        for member in vars(owner).values():
            is_property = isinstance(member, property)
            for function in (member.fget, member.fset) if is_property else (member,):
                if isinstance(function, FunctionType):
                    yield from _find_function_assignments(function, owner)


def _find_function_assignments(function: FunctionType, owner: type) -> Iterator[tuple[str, Location]]:
    file, line = locate_function(function, Location("", 0))
    for node in _parse_definitions(file):
        if isinstance(node, _Function) and [*node.decorator_list, node][0].lineno == line:
            for receiver in _list_parameters(node)[:1]:
                for target in _find_attribute_stores(node, receiver):
                    private = target.attr.startswith("__") and not target.attr.endswith("__")
                    prefix = f"_{owner.__name__.lstrip('_')}" if private else ""
                    yield prefix + target.attr, Location(file, target.lineno)


def _list_parameters(function: _Function) -> list[str]:
    return [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]


def _find_attribute_stores(parent: ast.AST, receiver: str) -> Iterator[ast.Attribute]:
    for node in ast.iter_child_nodes(parent):
        match node:
            case ast.Attribute(value=ast.Name(id=name), ctx=ast.Store()) if name == receiver:
                yield node
            case ast.FunctionDef() | ast.AsyncFunctionDef() if receiver in _list_parameters(node):
                pass  # Its `self` is another object.
            case _:
                yield from _find_attribute_stores(node, receiver)
