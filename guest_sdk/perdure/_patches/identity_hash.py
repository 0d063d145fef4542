"""Gives objects that hash by identity a hash that does not depend on their address.

Addresses differ between a live instance and one that skipped an operation's body or loaded a snapshot, and the
order of a set follows its members' hashes. So an object gets a serial number when it is first hashed. Each class
has its own counter, so that what a library hashes on a cold path does not shift the numbers of the app's objects.
Operation outcomes and snapshots carry the counters.
"""

import contextlib
import functools
import gc
import io
import itertools
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from types import AsyncGeneratorType, CoroutineType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from perdure._introspection import memory
from perdure._introspection.code import is_app_code

_hash_address: Callable[[object], int] = object.__hash__
# Specialised bytecode may still hold borrowed references to the methods that `install` replaces.
_REPLACED_METHODS = (object.__repr__, MethodType.__hash__)
_NUMBER_MASK = (1 << 30) - 1
_FIRST_RUNTIME_NUMBER = 1 << 20
_MIN_SWEEP_SIZE = 256
_NUMBERED_BUILTINS = (object, FunctionType, GeneratorType, CoroutineType, AsyncGeneratorType)
_APP_VALUE_CLASSES = (object, GeneratorType, functools.partial, io.BytesIO, io.StringIO)
_CODE = (type, ModuleType, FunctionType, FrameType)

#: For each numbered object by id: its number, and a weak reference or, if it supports none, a strong one.
_numbers: dict[int, int] = {}
_weak_references: dict[int, weakref.ref[Any]] = {}
_retained: dict[int, object] = {}
_sweep_size = _MIN_SWEEP_SIZE
#: By id and oldest first, the value of `assigned_count` at which each object of the app got its number.
_app_objects: dict[int, int] = {}
_first_number = 0
counters: dict[str, int] = {}
assigned_count = 0


def get_hash(value: object) -> int:
    """Return the serial number of `value`, assigning one if necessary. This replaces `object.__hash__`."""
    try:
        return _numbers[id(value)]
    except KeyError:
        return _hash_address(value) if issubclass(type(value), type) else _assign_next_number(value)


def set_counters(values: dict[str, int]) -> None:
    global counters, assigned_count
    counters, assigned_count = dict(values), assigned_count + 1


def is_hashed_by_identity(cls: Any) -> bool:
    return cls.__hash__ is get_hash or cls.__hash__ is _hash_address


def find_number(value: object) -> int | None:
    return _numbers.get(id(value))


def _assign_next_number(value: Any) -> int:
    global assigned_count
    cls = type(value)
    code = value if cls is FunctionType else cls
    name = f"{code.__module__}:{code.__qualname__}"
    count = counters[name] = counters.get(name, 0) + 1
    assigned_count += 1
    if cls in _APP_VALUE_CLASSES or issubclass(cls, BaseException) or is_app_code(code):
        _app_objects[id(value)] = assigned_count
    # Most functions are the only one of their name, so their counts alone would collide.
    number = (_first_number + count + (zlib.crc32(name.encode()) if code is value else 0)) & _NUMBER_MASK
    set_number(value, number)
    return number


def set_number(value: object, number: int) -> None:
    """Set the hash of `value`. The caller must rehash any container in which `value` is a key."""
    key = id(value)
    if key not in _numbers:
        if type(value).__weakrefoffset__:
            _weak_references[key] = weakref.ref(value, functools.partial(_remove_number, key))
        else:
            if len(_retained) >= _sweep_size:
                _sweep_retained()
            _retained[key] = value
    _numbers[key] = number


def try_set_number(value: object, number: int) -> bool:
    """Call `set_number` and return True, unless a module holds `value`, where it may be a key."""
    if id(value) in _numbers and id(value) not in _app_objects:
        return False
    set_number(value, number)
    return True


def _remove_number(key: int, _reference: object = None) -> None:
    for table in (_numbers, _app_objects, _weak_references, _retained):
        table.pop(key, None)


def _is_garbage(key: int) -> bool:
    # One reference is the table's, and one is the argument.
    return key in _retained and sys.getrefcount(_retained[key]) <= 2


def _sweep_retained() -> None:
    global _sweep_size
    for key in list(_retained):
        if _is_garbage(key):
            _remove_number(key)
    _sweep_size = max(_MIN_SWEEP_SIZE, 2 * len(_retained))


def list_numbered_since(earlier_count: int) -> list[int]:
    """Return the ids of the app's live objects that were numbered after `assigned_count` was `earlier_count`."""
    if assigned_count == earlier_count:
        return []
    was_enabled = gc.isenabled()
    gc.disable()  # A collection would remove entries during the iteration.
    keys = list(itertools.takewhile(lambda key: _app_objects[key] > earlier_count, reversed(_app_objects)))
    if was_enabled:
        gc.enable()
    return [key for key in keys if not _is_garbage(key)]


@contextlib.contextmanager
def isolate_import() -> Iterator[None]:
    """Use separate counters within the block, since each instance runs a late import at a different time."""
    global counters, assigned_count
    outer_counters, outer_count, counters = counters, assigned_count, {}
    try:
        yield
    finally:
        for key in list_numbered_since(outer_count):
            _app_objects.pop(key, None)
        counters, assigned_count = outer_counters, outer_count


@contextlib.contextmanager
def discard_new_numbers() -> Iterator[None]:
    """Undo all numbering within the block. This is for code that replay does not run, such as a save."""
    outer_counters, outer_count = dict(counters), assigned_count
    try:
        yield
    finally:
        for key in list_numbered_since(outer_count):
            _remove_number(key)
        set_counters(outer_counters)


def walk_objects(roots: Iterable[object], order_members: Callable[[Any], Iterable[object]] = iter) -> Iterator[Any]:
    """Yield the non-scalar objects that are reachable from `roots`, breadth first.

    Modules, classes and functions are yielded but not traversed. `order_members` orders the members of a set.
    """
    visited: dict[int, object] = {}
    pending = list(roots)
    for value in pending:
        if id(value) in visited or not (gc.is_tracked(value) or type(value) is object):
            continue
        visited[id(value)] = value
        yield value
        if not issubclass(type(value), _CODE):
            if type(value).__dictoffset__:
                # The collector reports the attributes either directly or, once this has run, as a dict.
                with contextlib.suppress(AttributeError):
                    object.__getattribute__(value, "__dict__")
            referents = list(order_members(value)) if isinstance(value, set | frozenset) else gc.get_referents(value)
            pending += referents if object in set(map(type, referents)) else filter(gc.is_tracked, referents)


def number_module_objects(module: ModuleType) -> None:
    """Number the objects that `module` holds. Every instance has them, but first hashes them at different times."""
    namespaces: list[Any] = [module]
    for namespace in namespaces:
        for value in walk_objects(vars(namespace).values()):
            if issubclass(type(value), type):
                if value.__module__ == module.__name__ and not any(value is known for known in namespaces):
                    namespaces.append(value)
            elif is_hashed_by_identity(type(value)):
                get_hash(value)


def finish_build() -> None:
    """Number the objects of the app's modules, and reset the counters for run time."""
    global _first_number
    for module in list(sys.modules.values()):
        if is_app_code(module):
            number_module_objects(module)
    counters.clear()
    _app_objects.clear()
    _first_number = _FIRST_RUNTIME_NUMBER


def _hash_method(method: MethodType) -> int:
    return hash((get_hash(method.__self__), method.__func__))


def _format_object(value: object) -> str:
    cls = type(value)
    return f"<{cls.__module__}.{cls.__qualname__} object at {get_hash(value):#x}>"


def _should_keep_address_hash(cls: type) -> bool:
    """Return whether instances of `cls` keep the default hash.

    Code and annotations are keys on hot paths. Nearly all come from the build, so their addresses are fixed.
    """
    if issubclass(cls, type | ModuleType) or cls.__module__.partition(".")[0] in ("perdure", "typing"):
        return True
    return cls.__module__ == "builtins" and not issubclass(cls, BaseException) and cls not in _NUMBERED_BUILTINS


def _pin_existing_keys(classes: set[type]) -> None:
    """Preserve the hash of each instance of `classes` that is already a key of a dict or set."""
    keys = [key for found in gc.get_objects() if isinstance(found, dict | set | frozenset) for key in found]
    for key in keys:
        if type(key) in classes:
            set_number(key, _hash_address(key))
        elif isinstance(key, tuple):
            keys += key
        elif isinstance(key, weakref.ref):
            keys.append(key())


def install_patches() -> None:
    """Replace the identity hash of all classes defined from now on and, if `memory.IS_AVAILABLE`, of existing ones."""
    classes: list[Any] = [object]
    for cls in classes:
        classes += type.__subclasses__(cls)
    built_in = [
        cls for cls in dict.fromkeys(classes) if is_hashed_by_identity(cls) and not _should_keep_address_hash(cls)
    ]
    if memory.IS_AVAILABLE:
        memory.verify_layout()
        _pin_existing_keys(set(built_in))
    # A class takes its slots from these dicts when it is created. Existing classes keep theirs.
    gc.get_referents(vars(object))[0].update(__hash__=get_hash, __repr__=_format_object)
    if memory.IS_AVAILABLE:
        gc.get_referents(vars(MethodType))[0].update(__hash__=_hash_method)
    sys._clear_internal_caches()
    if memory.IS_AVAILABLE:
        memory.redirect_hash_slots([*built_in, MethodType])
