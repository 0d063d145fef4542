"""Keeps the standard library's random generators identical in a live instance and in one that replays.

Replay skips the body of a finished operation, and a restored instance has not run the code before its snapshot. So
state that determines later draws is either stored in outcomes and snapshots (the `random` module, generators that
modules hold, the counters of `uuid` and of identity hashes) or eliminated (the generators that `tempfile` and SQLite
would seed on first use).
"""

import base64
import contextlib
import functools
import json
import operator
import os
import random
import sqlite3
import struct
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from perdure._introspection import memory
from perdure._patches import identity_hash
from perdure._runtime import bindings, current, query_databases

_generator: Any = vars(random)["_inst"]
_draw_bits: Callable[[int], int] = _generator.getrandbits
_WORDS = struct.Struct("<624I")
_UUID_STATE = [
    name
    for name in ("_node", "_last_timestamp", "_last_timestamp_v6", "_last_timestamp_v7", "_last_counter_v7")
    if hasattr(uuid, name)
]
_read_uuid_state = functools.partial(operator.itemgetter(*_UUID_STATE), vars(uuid))

# Reading the generator costs more than a whole small operation, so its 32-bit words are counted as they are drawn.
_drawn_word_count = 0
# Above this many words it is faster to record the generator's state. Seeding always exceeds it.
_MAX_REDRAWN_WORDS = 4096
# Unless the app has seeded the generator, an invocation's first draw seeds it again. Otherwise a fork, a revert or a
# restore would repeat earlier numbers.
_is_seeded = _is_reseed_due = False

# An unseeded generator that module-level code creates would be copied into every agent. So it draws from this one,
# which each invocation seeds on first use.
_shared_generator: random.Random | None = None
_shared_draw_count = 0
_SHARED_METHODS = ("random", "getrandbits", "getstate", "setstate")
#: The nesting depth of the imports that are in progress after the build.
import_depth = 0


class Checkpoint:
    """The state of the generators at one point in time."""

    __slots__ = ("assigned_count", "drawn", "gauss", "shared_draw_count", "uuid")

    def __init__(self) -> None:
        self.drawn = _drawn_word_count
        self.gauss = _generator.gauss_next
        self.uuid = _read_uuid_state()
        self.shared_draw_count = _shared_draw_count
        self.assigned_count = identity_hash.assigned_count

    def get_changes(self) -> dict[str, Any]:
        """Return the changes since this checkpoint, as JSON for `apply_changes`."""
        changes: dict[str, Any] = {}
        if (drawn := _drawn_word_count - self.drawn) > _MAX_REDRAWN_WORDS:
            changes = _capture_generator()
        elif drawn:
            changes["drawn"] = drawn
        if self.gauss != _generator.gauss_next:
            changes["gauss"] = _generator.gauss_next
        if self.uuid != _read_uuid_state():
            changes["uuid"] = _read_uuid_state()
        if self.shared_draw_count != _shared_draw_count:
            changes["shared"] = _capture_shared_generator()
        if self.assigned_count != identity_hash.assigned_count:
            changes["identities"] = dict(identity_hash.counters)
        return changes


def apply_changes(changes: dict[str, Any]) -> None:
    """Apply the result of `Checkpoint.get_changes`."""
    global _drawn_word_count, _is_seeded, _shared_generator, _shared_draw_count
    if "shared" in changes:
        _shared_generator, _shared_draw_count = None, _shared_draw_count + 1
        if changes["shared"]:
            packed, position = changes["shared"]
            _shared_generator = random.Random(0)
            _shared_generator.setstate((random.Random.VERSION, (*_decode_words(packed), position), None))
    if "identities" in changes:
        identity_hash.set_counters(changes["identities"])
    if "drawn" in changes:
        _draw_counted_bits(32 * changes["drawn"])
    elif "words" in changes:
        words = _decode_words(changes["words"])
        _generator.setstate((_generator.VERSION, (*words, changes["position"]), _generator.gauss_next))
        _is_seeded = changes.get("seeded", True)
    if "gauss" in changes:
        _generator.gauss_next = changes["gauss"]
    if "uuid" in changes:
        vars(uuid).update(zip(_UUID_STATE, changes["uuid"], strict=False))


def capture_state() -> str:
    """Return the state of all generators as JSON, for a snapshot."""
    state = _capture_generator() | {"gauss": _generator.gauss_next, "uuid": _read_uuid_state()}
    state |= {"shared": _capture_shared_generator(), "identities": identity_hash.counters}
    return json.dumps(state, separators=(",", ":"))


def restore_state(captured: str) -> None:
    """Restore the state that `capture_state` returned."""
    apply_changes(json.loads(captured))


@contextlib.contextmanager
def isolate_import() -> Iterator[None]:
    """Seed the generators from `os.urandom` within the block, and restore the agent's own generators afterwards."""
    global _drawn_word_count, _is_seeded, _is_reseed_due, _shared_generator, _shared_draw_count, import_depth
    state = random.Random.getstate(_generator)
    before = _drawn_word_count, _is_seeded, _is_reseed_due, _shared_generator, _shared_draw_count
    _shared_generator, import_depth = None, import_depth + 1
    try:
        random.seed(os.urandom(16))
        yield
    finally:
        random.setstate(state)
        _drawn_word_count, _is_seeded, _is_reseed_due, _shared_generator, _shared_draw_count = before
        import_depth -= 1


def begin_invocation() -> None:
    global _is_reseed_due, _shared_generator
    _is_reseed_due, _shared_generator = not _is_seeded, None


def finish_build() -> None:
    """Discard the shared generator, so that each agent seeds its own."""
    global _shared_generator
    _shared_generator = None


def install_patches() -> None:
    """Count the draws of the `random` module, and replace the generators that are seeded on first use."""
    random.Random.seed = _wrap_with_single_read(random.Random.seed)  # type: ignore[method-assign]
    counted = {"random": _draw_float, "getrandbits": _draw_counted_bits, "getstate": _get_state}
    for name, method in (
        counted | {name: _wrap_seed_method(getattr(_generator, name)) for name in ("seed", "setstate")}
    ).items():
        setattr(_generator, name, method)
        setattr(random, name, method)

    vars(uuid)["_GETTERS"] = []  # There is no hardware address to look for.
    vars(tempfile)["_RandomNameSequence"].__next__ = _generate_temporary_name
    tempfile.tempdir = "/tmp"

    # SQLite seeds its generator from the clock on first use. That happens here, once for all agents, and
    # SQL's `random` and `randomblob` are replaced with deterministic functions.
    connection = sqlite3.connect(":memory:")
    connection.execute("select random()")
    connection.close()
    if memory.IS_AVAILABLE:
        memory.set_class_attribute(
            sqlite3.Connection, "__init__", _wrap_with_durable_random(sqlite3.Connection.__init__)
        )
    else:
        vars(sqlite3)["connect"] = vars(sqlite3.dbapi2)["connect"] = _wrap_with_durable_random(sqlite3.connect)


def _encode_words(generator_state: tuple[int, ...]) -> str:
    return base64.b64encode(_WORDS.pack(*generator_state[:-1])).decode()


def _decode_words(packed: str) -> tuple[int, ...]:
    return _WORDS.unpack(base64.b64decode(packed))


def _capture_generator() -> dict[str, Any]:
    generator_state = random.Random.getstate(_generator)[1]
    return {"words": _encode_words(generator_state), "position": generator_state[-1], "seeded": _is_seeded}


def _reseed_generator() -> None:
    global _is_reseed_due
    _is_reseed_due = False
    if seed := bindings.context.invocation_seed():
        super(random.Random, _generator).seed(int(seed, 16))


def _get_state() -> Any:
    if _is_reseed_due:
        _reseed_generator()
    return random.Random.getstate(_generator)


def _capture_shared_generator() -> tuple[str, int] | None:
    if _shared_generator is None:
        return None
    generator_state = _shared_generator.getstate()[1]
    return _encode_words(generator_state), generator_state[-1]


def _use_shared_generator() -> random.Random:
    global _shared_generator, _shared_draw_count
    if _shared_generator is None:
        _shared_generator = random.Random(os.urandom(32))
    _shared_draw_count += 1
    return _shared_generator


def _share_generator(generator: random.Random) -> None:
    """Make `generator` draw from the shared generator, until its own state is read or set."""

    def get_state() -> Any:
        generator.seed(_use_shared_generator().getrandbits(256))
        return generator.getstate()

    def set_state(state: Any) -> None:
        generator.seed(0)
        generator.setstate(state)

    vars(generator).update(
        random=lambda: _use_shared_generator().random(),
        getrandbits=lambda count, /: _use_shared_generator().getrandbits(count),
        getstate=get_state,
        setstate=set_state,
        __deepcopy__=lambda _memo: _create_shared_copy(generator),
    )


def _create_shared_copy(generator: random.Random) -> random.Random:
    """Return a copy that also draws from the shared generator, since a field's default is copied for each agent."""
    duplicate = type(generator).__new__(type(generator))
    vars(duplicate).update(vars(generator))
    _share_generator(duplicate)
    return duplicate


def _seed_on_first_use(generator: random.Random) -> None:
    """Seed `generator` lazily. This is for a subclass with its own algorithm, which cannot use the shared generator."""

    def call_seeded(name: str, *args: Any) -> Any:
        if current.is_sealed and not import_depth:
            generator.seed()
        return getattr(type(generator), name)(generator, *args)

    vars(generator).update({name: functools.partial(call_seeded, name) for name in ("random", "getrandbits")})


def _has_own_algorithm(generator: random.Random) -> bool:
    return any(getattr(type(generator), name) is not getattr(random.Random, name) for name in _SHARED_METHODS)


def _wrap_with_single_read(seed: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Random.seed` to read entropy once. By default it reads a full state, which takes ten oplog entries."""

    @functools.wraps(seed)
    def seed_from_single_read(self: random.Random, a: object = None, version: int = 2) -> None:
        seed(self, int.from_bytes(os.urandom(32)) if a is None else a, version)
        if self is _generator:
            return
        for name in (*_SHARED_METHODS, "__deepcopy__"):
            vars(self).pop(name, None)
        if a is None and (import_depth or not current.is_sealed):
            (_seed_on_first_use if _has_own_algorithm(self) else _share_generator)(self)

    return seed_from_single_read


def _draw_float() -> float:
    global _drawn_word_count
    if _is_reseed_due:
        _reseed_generator()
    _drawn_word_count += 2
    return random.Random.random(_generator)


def _draw_counted_bits(count: int, /) -> int:
    global _drawn_word_count
    if _is_reseed_due:
        _reseed_generator()
    bits = _draw_bits(count)
    _drawn_word_count += (operator.index(count) + 31) // 32
    return bits


def _wrap_seed_method(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def reseed(*args: Any, **kwargs: Any) -> None:
        global _drawn_word_count, _is_seeded, _is_reseed_due
        _drawn_word_count += _MAX_REDRAWN_WORDS + 1
        _is_seeded, _is_reseed_due = next(iter((*args, *kwargs.values())), None) is not None, False
        method(*args, **kwargs)

    return reseed


def _generate_temporary_name(_sequence: object) -> str:
    return base64.b32encode(os.urandom(5)).decode().lower()


def _wrap_with_durable_random(connect: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `sqlite3.connect` or `Connection.__init__` to register deterministic random functions."""

    @functools.wraps(connect)
    def connect_durably(*args: Any, **kwargs: Any) -> Any:
        result = connect(*args, **kwargs)
        connection = args[0] if result is None else result
        query_databases.prepare_new_connection(connection)
        create_function = functools.partial(sqlite3.Connection.create_function, connection)
        create_function("random", 0, lambda: random.randrange(1 - 2**63, 2**63))
        create_function("randomblob", 1, lambda size: os.urandom(max(1, int(size or 0))))
        return result

    return connect_durably
