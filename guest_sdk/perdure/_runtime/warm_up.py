"""Prepares the heap at the end of a build, so that an instance writes to few of its pages.

An instance copies each page that it writes to. CPython writes wherever it reads: to reference counts, and to bytecode
and caches as it specialises them. So the build's objects become immortal, and the paths that every
agent takes are run until they are specialised.
"""

import gc
import itertools
import random
import sys
import types
from typing import Any

from perdure._introspection import memory
from perdure._introspection.code import is_app_code
from perdure._patches import entropy, identity_hash
from perdure._runtime.runner import Runner
from perdure.definitions.declaration import Declaration, Mode
from perdure.definitions.definition import Definition
from perdure.definitions.policy import parse_policy

_RUN_COUNT = 100
_BATCH_SIZE = 4096


class _SampleAgent:
    count: int = 0

    def __init__(self, name: str) -> None:
        pass

    def add(self, amount: int, note: str = "") -> int:
        self.count += amount
        return self.count


def immortalize_objects() -> None:
    """Make the existing objects immortal, except the app's data, which it may drop. `gc.freeze` must follow."""
    app_values = [
        value for module in list(sys.modules.values()) if is_app_code(module) for value in vars(module).values()
    ]
    mortal_ids = {
        id(value)
        for value in identity_hash.walk_objects(app_values)
        if not issubclass(type(value), type | types.ModuleType | types.FunctionType)
    }
    pending = gc.get_objects()
    app_class_ids = {id(value) for value in app_values if issubclass(type(value), type) and is_app_code(value)}
    mortal_ids |= {id(value) for value in pending if id(type(value)) in app_class_ids}
    mortal_ids |= {id(pending), id(app_values), id(mortal_ids)}
    while pending:
        batch = pending[-_BATCH_SIZE:]
        del pending[-_BATCH_SIZE:]
        memory.make_immortal(itertools.filterfalse(mortal_ids.__contains__, map(id, batch)))
        # The collector reports neither the keys of most dicts nor the constants of code.
        referents = gc.get_referents(*batch)
        for value in batch:
            if type(value) is dict:
                referents += value
            elif type(value) is types.CodeType:
                referents += value.co_consts, value.co_names
        pending += itertools.filterfalse(sys._is_immortal, itertools.filterfalse(gc.is_tracked, referents))


def run_sample_agent(runner: Runner, guest: Any) -> None:
    """Create and invoke an agent through the exports of `guest`, and leave no trace of it in `runner`."""
    declaration = Declaration(_SampleAgent, parse_policy("disabled"), 1, False, Mode.TYPED, __file__, 1)
    name = _SampleAgent.__name__
    runner.definitions[name] = Definition(declaration, is_remote=True)
    try:
        with entropy.isolate_import(), identity_hash.isolate_import():
            for _ in range(_RUN_COUNT):
                random.seed()
                guest.create(name, '["a"]')
                guest.invoke("add", '{"amount":1}')
    finally:
        del runner.definitions[name]
        runner.discard_agent()
