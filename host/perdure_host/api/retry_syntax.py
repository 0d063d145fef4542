"""Parses a retry policy and its predicate from Python syntax. Only the builders of `perdure.retry` are called."""

import ast
import inspect
import operator
import warnings
from typing import Any

from perdure import retry

from ..errors import InvalidRequest
from ..replay.retries import read_rule

_BUILDERS = {name: getattr(retry, name) for name in retry.__all__ if name.islower() and name != "policy"}
_METHODS = {name for name, member in vars(retry.Policy).items() if inspect.isfunction(member) and name[0] != "_"}
_OPERATORS = {ast.BitAnd: operator.and_, ast.BitOr: operator.or_}


def parse_rule(policy: str, when: str | None, priority: int) -> str:
    """Returns the rule as JSON."""
    try:
        text = retry.encode_rule(_evaluate_text(policy), None if when is None else _evaluate_text(when), priority)
        read_rule(text)
    except RecursionError, MemoryError:
        raise InvalidRequest("bad retry policy: it is nested too deeply") from None
    except (SyntaxError, TypeError, ValueError) as error:
        raise InvalidRequest(f"bad retry policy: {error}") from None
    return text


def _evaluate_text(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text.strip(), mode="eval")
    return _evaluate_node(tree.body)


def _evaluate_node(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.Invert(), operand):
            return ~_evaluate_node(operand)
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as operator_node, right):
            return _OPERATORS[type(operator_node)](_evaluate_node(left), _evaluate_node(right))
        case ast.Call(function, args, keywords):
            return _find_function(function)(
                *map(_evaluate_node, args), **{str(k.arg): _evaluate_node(k.value) for k in keywords}
            )
    raise ValueError(f"{ast.unparse(node)} is not a call such as exponential('100ms'), a string or a positive number")


def _find_function(node: ast.expr) -> Any:
    match node:
        case ast.Name(name) | ast.Attribute(ast.Name("retry"), name):
            if name in _BUILDERS:
                return _BUILDERS[name]
            raise ValueError(f"there is no {name}(); use {', '.join(_BUILDERS)}")
        case ast.Attribute(owner, name) if name in _METHODS and isinstance(
            policy := _evaluate_node(owner), retry.Policy
        ):
            return getattr(policy, name)
    raise ValueError(f"{ast.unparse(node)} is unknown; a policy has {', '.join(sorted(_METHODS))}")
