"""Parses agent ids and calls as users type them: `Counter("a").increment(by=2)`. No code is evaluated."""

import ast
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from perdure import codec

from ..agents.references import Arguments, Target
from ..errors import InvalidRequest

# Matches a string literal, which is kept, or a phantom id, which must be quoted to be valid Python.
_PHANTOM = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\)\[([0-9a-fA-F-]{36})\]""")
_CONSTANTS = {"inf": float("inf"), "nan": float("nan"), "true": True, "false": False, "null": None}
_SYNTAX_HINT = """write it as in Python and quote it for the shell: 'Counter("a").increment(by=2)'"""


def encode_arguments(positional: Sequence[Any], named: Mapping[str, Any]) -> Arguments:
    try:
        return Arguments([codec.to_json(v) for v in positional], {n: codec.to_json(v) for n, v in named.items()})
    except codec.CodecError as error:
        raise InvalidRequest(f"an argument cannot be sent: {error}") from None


def require_text(*values: str | None) -> None:
    """Rejects NUL and lone surrogates, which the store cannot hold. A non-UTF-8 argument decodes to surrogates."""
    for value in values:
        if value and re.search("[\0\ud800-\udfff]", value):
            raise InvalidRequest(f"{value[:200]!a} is not UTF-8 text, or has a NUL")


def parse_id(text: str) -> Target:
    return _parse_target(_parse_expression(text), text)


def parse_value(text: str) -> Any:
    """Parses a Python or JSON literal into a JSON value."""
    try:
        value = _evaluate_literal(_parse_expression(text))
    except InvalidRequest:
        raise InvalidRequest(f"""{text[:200]!r} is not a literal; write a value such as true, 5 or '"yes"'""") from None
    return encode_arguments([value], {}).positional[0]


def parse_call(text: str) -> tuple[Target, str, Arguments]:
    match _parse_expression(text):
        case ast.Call(func=ast.Attribute(value=agent, attr=method)) as call:
            return _parse_target(agent, text), method, _parse_arguments(call)
    raise InvalidRequest(f"{text!r} is not a call of an agent's method; {_SYNTAX_HINT}")


def _parse_expression(text: str) -> ast.expr:
    quoted = _PHANTOM.sub(lambda match: f')["{match[1]}"]' if match[1] else match[0], text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(quoted, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "it is nested too deeply or is not text"
        raise InvalidRequest(f"cannot read {text[:200]!r}: {reason}; {_SYNTAX_HINT}") from None


def _parse_target(node: ast.expr, text: str) -> Target:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return Target(name, _parse_arguments(node))
        case ast.Subscript(value=ast.Call(func=ast.Name(id=name)) as call, slice=ast.Constant(value=str() as phantom)):
            return Target(name, _parse_arguments(call), phantom.lower())
    raise InvalidRequest(f"""{text!r} names no agent; write its type and arguments, as in 'Counter("a")'""")


def _parse_arguments(call: ast.Call) -> Arguments:
    named = {keyword.arg: _evaluate_literal(keyword.value) for keyword in call.keywords if keyword.arg}
    if len(named) != len(call.keywords):
        raise InvalidRequest("give each named argument once, as name=value")
    return encode_arguments([_evaluate_literal(node) for node in call.args], named)


class _ConstantTransformer(ast.NodeTransformer):
    """Replaces `inf`, `nan`, JSON's keywords, `float("...")` and `Decimal("...")` with constants."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node:
            case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str() as text)], keywords=[]):
                return ast.Constant(float(text))
            case ast.Call(func=ast.Name(id="Decimal"), args=[ast.Constant(value=str() as text)], keywords=[]):
                import decimal

                return ast.Constant(decimal.Decimal(text))  # type: ignore[arg-type]
        return node


def _evaluate_literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_ConstantTransformer().visit(node))
    except ValueError, TypeError, ArithmeticError, RecursionError:
        name = f" (if {node.id} is text, put it in quotes)" if isinstance(node, ast.Name) else ""
        raise InvalidRequest(f"an argument must be a literal{name}; {_SYNTAX_HINT}") from None
