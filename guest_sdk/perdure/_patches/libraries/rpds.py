"""Gives the hash containers of rpds, which jsonschema uses, a deterministic iteration order.

Rust seeds each container with a counter of all earlier ones, which differs in an instance that skipped some code.
"""

from collections.abc import Callable, Iterator
from typing import Any


def _replace_iterator(cls: Any, get_key: Callable[[Any], object]) -> None:
    iterate = cls.__iter__

    def iterate_by_hash(container: Any) -> Iterator[Any]:
        return iter(sorted(iterate(container), key=lambda item: hash(get_key(item))))

    cls.__iter__ = iterate_by_hash


def patch_iteration_order(rpds: Any) -> None:
    empty_map = rpds.HashTrieMap()
    for cls in (rpds.HashTrieMap, rpds.HashTrieSet, type(empty_map.keys())):
        _replace_iterator(cls, lambda key: key)
    _replace_iterator(type(empty_map.items()), lambda item: item[0])
    rpds.HashTrieMap.values = lambda mapping: [value for _, value in mapping.items()]
