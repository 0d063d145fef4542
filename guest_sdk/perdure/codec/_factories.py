"""Encodes the factory of a defaultdict. Code is never stored: a factory is stored as the value that it returns."""

import builtins
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from copy import deepcopy
from dataclasses import is_dataclass
from functools import partial
from types import FunctionType
from typing import Any

from ._core import Codec

_SCALARS = (bool, int, float, str, bytes, bytearray)
_BUILT_IN = (*_SCALARS, list, tuple, set, frozenset, deque, dict, OrderedDict, defaultdict, Counter)


class _Constant:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return deepcopy(self._value)


def get_implied_factory(item: Codec) -> Callable[[], Any] | None:
    """Return the factory that is assumed, and so not stored, for values of the type `item`."""
    if not item.tag:
        return None
    cls = item.classes[0]
    return cls if cls in _BUILT_IN or is_dataclass(cls) or cls.__module__ == "decimal" else None


def is_constant(factory: Any) -> bool:
    """Return whether `factory` is guaranteed to return an equal value each time, with no side effects."""
    if factory in _BUILT_IN or type(factory) is _Constant:
        return True
    if type(factory) is partial:
        return factory.func is defaultdict and not factory.keywords and all(map(is_constant, factory.args))
    if type(factory) is not FunctionType or factory.__closure__ or factory.__code__.co_argcount:
        return False
    return not factory.__kwdefaults__ and _uses_only_builtins(factory.__code__, factory.__globals__)


def _uses_only_builtins(code: Any, namespace: dict[str, Any]) -> bool:
    found = (namespace.get(name, getattr(builtins, name, None)) for name in code.co_names)
    inner = (constant for constant in code.co_consts if type(constant) is type(code))
    return all(isinstance(cls, type) and cls in _BUILT_IN for cls in found) and all(
        _uses_only_builtins(function, namespace) for function in inner
    )


def create_constant_factory(default: Any) -> Callable[[], Any]:
    cls = type(default)
    # The repr distinguishes 0.0 from -0.0, and an empty deque from a bounded one.
    is_empty = cls in _BUILT_IN and not default and repr(default) == repr(cls())
    return cls if is_empty else _Constant(default)
