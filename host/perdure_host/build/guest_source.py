"""Rewrites a module for the guest, without what only activities use. Every other line keeps its number and its text."""

import ast
import importlib.util
import io
import itertools
import tokenize
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perdure_host.build.partition import Partition
from perdure_host.build.references import ImportStatement, Phase, list_bound_names, walk_scope
from perdure_host.build.statement_graph import Statement, replace_aliases

_INERT_CLASS = "__import__('perdure._activities.inert', fromlist=['Inert']).Inert"
#: A line number and an offset in UTF-8.
type _Position = tuple[int, int]


class _Edit(NamedTuple):
    start: _Position
    end: _Position
    #: The new text is `statements`, then `expression` in parentheses that span the replaced lines.
    expression: str
    statements: str = ""


def _get_start(node: ast.stmt | ast.expr) -> _Position:
    decorators = getattr(node, "decorator_list", None)
    return decorators[0].lineno if decorators else node.lineno, node.col_offset


def _get_end(node: ast.stmt | ast.expr) -> _Position:
    assert node.end_lineno is not None and node.end_col_offset is not None
    return node.end_lineno, node.end_col_offset


def _bind_inert(node: ast.stmt, names: Iterable[str], kept_statement: ast.stmt | None = None) -> _Edit:
    statements = [ast.unparse(kept_statement)] if kept_statement else []
    statements += [f"{name} = {_INERT_CLASS}({name!r})" for name in sorted(names)]
    return _Edit(_get_start(node), _get_end(node), "", "".join(f"{statement}; " for statement in statements))


def _list_edits(statements: list[Statement], partition: Partition) -> Iterator[_Edit]:
    for node, group in itertools.groupby(statements, lambda statement: statement.node):
        parts = list(group)
        if inert := [part for part in parts if part in partition.inert]:
            live = [part for part in parts if part not in partition.inert]
            names = {name for part in inert for name in part.names} - {name for part in live for name in part.names}
            aliases = [part.alias for part in live if part.alias]
            yield _bind_inert(
                node, names, replace_aliases(node, aliases) if isinstance(node, ImportStatement) and aliases else None
            )
            continue
        statement, scan = parts[0], parts[0].scan
        for function in scan.activities:
            # The SDK rejects a generator.
            is_generator = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in walk_scope(*function.body))
            yield _Edit(_get_start(function.body[0]), _get_end(function), "yield" if is_generator else "")
        yield from (_Edit(_get_start(each), _get_end(each), "lambda f: f") for each in scan.native_decorators)
        yield from (_Edit(_get_start(each), _get_end(each), "") for each in scan.native_values)
        if statement in partition.native and statement not in partition.needed:
            yield from (
                _bind_inert(each, list_bound_names(each)) for each, phase in scan.late_imports if phase is Phase.CALL
            )


def rewrite_source(source: bytes, statements: list[Statement], partition: Partition) -> bytes:
    """Returns the guest's form of the module that has `source` and `statements`."""
    if not (edits := sorted(_list_edits(statements, partition))):
        return source
    text = importlib.util.decode_source(source).encode()
    line_offsets = [0, 0, *itertools.accumulate(len(line) + 1 for line in text.split(b"\n"))]
    output, offset = io.BytesIO(), 0
    for edit in edits:
        start, end = (line_offsets[line] + column for line, column in (edit.start, edit.end))
        if start >= offset:
            newlines = "\n" * (edit.end[0] - edit.start[0])
            output.write(text[offset:start] + f"{edit.statements}({edit.expression}{newlines})".encode())
            offset = end
    output.write(text[offset:])
    return output.getvalue().decode().encode(tokenize.detect_encoding(io.BytesIO(source).readline)[0])
