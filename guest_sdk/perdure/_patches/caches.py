"""Detects which of the app's `functools` caches hold values that a recomputation would not reproduce.

Snapshots omit caches, and replay skips the operation bodies that filled them. That is unobservable while each value is
a pure function of its arguments. A cache is stateful once a value came from a clock, randomness or a host call, or once
a cached value or argument has been mutated. It then counts as state, like any other global.
"""

import functools
import gc
import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any

from perdure._introspection import object_graph
from perdure._introspection.code import is_app_code
from perdure._operations import mutation_guard
from perdure._patches import entropy
from perdure._runtime import bindings, current

_MIN_PRUNE_SIZE = 64
_create_cache: Any = vars(functools)["_lru_cache_wrapper"]
_initialize_log_record = logging.LogRecord.__init__
_get_property = functools.cached_property.__get__


#: The number of running cached functions, and the number of host calls that `logging` has made inside them.
_depth = _logging_step_count = 0


def _count_steps() -> int:
    return int(bindings.context.step_count()) - _logging_step_count


def _call_and_detect_input[T](function: Callable[[], T]) -> tuple[T, bool]:
    """Return the result of `function`, and whether it took input from the host or from a random generator."""
    global _depth
    if not current.is_sealed or entropy.import_depth:
        return function(), False
    step_count, checkpoint = _count_steps(), entropy.Checkpoint()
    _depth += 1
    try:
        result = function()
    finally:
        _depth -= 1
    return result, step_count != _count_steps() or bool(checkpoint.get_changes().keys() - {"identities"})


def _create_log_record(record: logging.LogRecord, /, *args: Any, **kwargs: Any) -> None:
    """Initialize `record` without counting its clock read as an input of the cached function that logs."""
    global _logging_step_count
    step_count = _count_steps() if _depth else 0
    _initialize_log_record(record, *args, **kwargs)
    if _depth:
        _logging_step_count += _count_steps() - step_count


class _CacheTracker:
    """Wraps the function of an `lru_cache`, to observe each cache miss."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._is_stateful = False
        #: Each mutable result and argument by id, with a function that returns whether it has changed.
        self._watched: dict[int, tuple[object, Callable[[], bool]]] = {}
        self._prune_size = _MIN_PRUNE_SIZE
        self.cache: Any = None

    def compute_value(self, /, *args: Any, **kwargs: Any) -> Any:
        # A recursive function must reach the same depth as without these two frames.
        sys.setrecursionlimit(sys.getrecursionlimit() + 2)
        try:
            result, had_input = _call_and_detect_input(functools.partial(self._function, *args, **kwargs))
        finally:
            sys.setrecursionlimit(sys.getrecursionlimit() - 2)
        self._is_stateful |= had_input
        if not self._is_stateful:
            for value in (result, *args, *kwargs.values()):
                if type(value) not in object_graph.SCALARS and id(value) not in self._watched:
                    self._watch_value(value)
        return result

    def _watch_value(self, value: object) -> None:
        if len(self._watched) >= self._prune_size:
            cached = set(map(id, self._list_contents()))
            self._watched = {key: watched for key, watched in self._watched.items() if key in cached}
            self._prune_size = max(_MIN_PRUNE_SIZE, 2 * len(self._watched))
        if value is current.instance:
            self._watched[id(value)] = value, mutation_guard.watch_named_attributes(inspect.unwrap(self._function))
        else:
            snapshot = object_graph.ObjectGraphSnapshot({"cache": {"value": value}})
            self._watched[id(value)] = value, lambda: any(snapshot.iterate_changes())

    def _list_contents(self) -> list[object]:
        """Return the cached results and arguments. A bounded cache references them directly, an unbounded one in a
        dict.
        """
        referents = [value for value in gc.get_referents(self.cache) if value is not vars(self.cache)]
        tables = [value for value in referents if type(value) is dict]
        referents += [value for table in tables for item in table.items() for value in item]
        return referents + [argument for key in referents if type(key) is tuple for argument in key]

    def read_state(self) -> tuple[object, ...]:
        self._is_stateful = self._is_stateful or any(has_changed() for _, has_changed in self._watched.values())
        if not self._is_stateful:
            return (self._function,)
        self._watched.clear()
        return self._function, *self.cache.cache_info(), *self._list_contents()


def _create_tracked_cache(function: Callable[..., Any], *options: object) -> Any:
    if not is_app_code(inspect.unwrap(function)):
        return _create_cache(function, *options)
    tracker = _CacheTracker(function)
    cache = tracker.cache = _create_cache(tracker.compute_value, *options)
    vars(cache)[object_graph.STATE_READER] = tracker.read_state
    return cache


def _get_tracked_property(descriptor: Any, instance: object, owner: type | None = None) -> Any:
    if instance is None or not is_app_code(descriptor.func):
        return _get_property(descriptor, instance, owner)
    value, had_input = _call_and_detect_input(lambda: _get_property(descriptor, instance, owner))
    if had_input:
        vars(descriptor)[object_graph.STATEFUL_FLAG] = True
    return value


def install_patches() -> None:
    logging.LogRecord.__init__ = _create_log_record  # type: ignore[method-assign, assignment]
    vars(functools)["_lru_cache_wrapper"] = _create_tracked_cache
    functools.cached_property.__get__ = _get_tracked_property  # type: ignore[method-assign, assignment]
