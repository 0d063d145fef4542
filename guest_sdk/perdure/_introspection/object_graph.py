"""Detects changes to any graph of Python objects, without copying or modifying it.

An `ObjectGraphSnapshot` lists each mutable object that is reachable from its roots, with the objects that it
references. The graph is unchanged while each still references the same ones, so a check is one linear pass.
"""

import asyncio
import collections
import contextlib
import contextvars
import decimal
import enum
import functools
import gc
import io
import itertools
import logging
import operator
import os
import queue
import random
import sqlite3
import sys
import threading
import types
import weakref
import zlib
from array import array
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any

from perdure._introspection.library_caches import is_stateless, list_cache_attributes

MemberLister = Callable[[Any], Mapping[str, object] | None]
"""Maps a module, class or function to its members by name, or to None to exclude it."""

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CODE = (types.ModuleType, type, types.FunctionType)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
#: Attributes that `_patches.caches` sets. On an `lru_cache`, a function that reads its state; on a `cached_property`,
#: whether its values count as state.
STATE_READER, STATEFUL_FLAG = "_perdure_read_state", "_perdure_is_stateful"
# Instances of these modules' classes keep their state in C, where nothing can read it.
_OPAQUE_MODULES = frozenset({"_bz2", "_csv", "_lzma", "_pickle", "_random", "_zstd", "pyexpat", "zlib"})
_HASH_MODULES = frozenset({"_blake2", "_hashlib", "_hmac", "_md5", "_sha1", "_sha2", "_sha3"})

# Apart from those in `_READERS`, objects of these packages cache or log, and no result depends on them.
_IGNORED_PACKAGES = frozenset(
    {
        "_thread",
        "annotationlib",
        "asyncio",
        "logging",
        "perdure",
        "threading",
        "typing",
        "typing_extensions",
        "weakref",
    }
)


# An app may import these by name. The interpreter maintains them, or snapshots carry them already.
_INTERPRETER_OBJECT_IDS = frozenset(map(id, (vars(random)["_inst"], os.environ, sys.argv, sys.modules, sys.path)))


class _Unreadable:
    """A sentinel for state that cannot be read, which always compares as changed."""


_VOLATILE = (_Unreadable, weakref.ref, weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)


def get_attributes(value: object) -> dict[str, Any]:
    """Return an object's own attributes, from its `__dict__` and its slots."""
    cls: type = type(value)
    found = dict(vars(value)) if cls.__dictoffset__ else {}
    for slot in _list_slots(cls):
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    return found


@functools.cache
def _list_slots(cls: type) -> list[types.MemberDescriptorType]:
    members = (member for owner in cls.__mro__ if "__slots__" in vars(owner) for member in vars(owner).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _read_database(connection: sqlite3.Connection) -> tuple[object, ...]:
    try:
        cursor = sqlite3.Cursor(connection)
        versions = [cursor.execute(f"PRAGMA {name}_version").fetchall()[0][0] for name in ("schema", "user")]
        return (connection.total_changes, connection.in_transaction, *versions)
    except sqlite3.Error as error:
        return (str(error),)


def _read_instance_dict(value: object) -> tuple[object, ...]:
    named = vars(value)
    return (*named, *named.values())


def _read_direct_members(code: Any) -> tuple[object, ...]:
    """Return all that a module, class or function references directly. This is much faster than listing its members."""
    if not isinstance(code, types.FunctionType):
        return _read_instance_dict(code)
    cells = gc.get_referents(*code.__closure__ or ())
    return (*_read_instance_dict(code), *cells, code.__defaults__, *(code.__kwdefaults__ or {}).values())


def _read_buffer(buffer: Any) -> tuple[object, ...]:
    return len(buffer), zlib.crc32(buffer)


def _read_memory_file(file: Any) -> tuple[object, ...]:
    return () if file.closed else (file.tell(), file.getvalue())


def _read_dict(value: dict[object, object]) -> tuple[object, ...]:
    return *value, *value.values()


def _read_digest(hasher: Any) -> tuple[object, ...]:
    return (hasher.digest() if hasher.digest_size else hasher.digest(32),)


def _read_cache(cache: Any) -> tuple[object, ...]:
    read: Callable[[], tuple[object, ...]] = vars(cache).get(STATE_READER, tuple)
    return read()


def _read_opaque(_value: object) -> tuple[object, ...]:
    return (_Unreadable(),)


def _read_file(file: Any) -> tuple[object, ...]:
    """Report an open file as unreadable, since neither its position nor its buffer can be read without a flush."""
    with contextlib.suppress(ValueError):  # It is detached.
        if not (file.closed or file is sys.__stdout__ or file is sys.__stderr__):
            return (_Unreadable(),)
    return ()


def _read_enum_member(member: enum.Enum) -> tuple[object, ...]:
    """Read a member's value and attributes, except `enum`'s own `_sunder_` names, which include its caches."""
    caches = list_cached_properties(type(member))
    named = {
        name: contents for name, contents in vars(member).items() if not (name[0] == name[-1] == "_" or name in caches)
    }
    return member._value_, *named, *named.values()


def _read_log_buffers(handlers: Iterable[logging.Handler]) -> tuple[object, ...]:
    """Return the text that `handlers` keep in memory, which the app can read back."""
    streams = (getattr(handler, "stream", None) for handler in handlers)
    return tuple(
        filter(None, (each.getvalue() for each in streams if isinstance(each, io.StringIO) and not each.closed))
    )


def _read_attributes(*names: str) -> Callable[[Any], tuple[object, ...]]:
    return lambda value: tuple(getattr(value, name) for name in names)


# The first matching reader returns an object's contents other than its attributes.
_READERS: list[tuple[Any, Callable[[Any], tuple[object, ...]]]] = [
    (collections.defaultdict, lambda value: (*value, *value.values(), value.default_factory)),
    (dict, _read_dict),
    (_COLLECTIONS, tuple),
    ((bytearray, array), _read_buffer),
    (sqlite3.Connection, _read_database),
    (random.SystemRandom, lambda _: ()),
    (random.Random, lambda value: random.Random.getstate(value)[1]),
    ((io.BytesIO, io.StringIO), _read_memory_file),
    (itertools.count, lambda value: (repr(value),)),
    (contextvars.ContextVar, lambda value: (value.get(None),)),
    (types.MethodType, lambda value: (value.__self__, value.__func__)),
    ((types.BuiltinMethodType, types.MethodWrapperType), lambda value: (value.__self__,)),
    ((classmethod, staticmethod), lambda value: (value.__func__,)),
    (functools.partial, lambda value: (value.func, value.args, value.keywords)),
]
# For these, the attributes do not count.
_COMPLETE_READERS: list[tuple[Any, Callable[[Any], tuple[object, ...]]]] = [
    (type(functools.cache(len)), _read_cache),
    (property, _read_attributes("fget", "fset", "fdel")),
    (functools.cached_property, _read_attributes("func")),
    (decimal.Context, _read_attributes("prec", "rounding", "Emin", "Emax", "capitals", "clamp")),
    (asyncio.Queue, _read_attributes("_queue", "_is_shutdown")),
    ((asyncio.Event, asyncio.Semaphore), _read_attributes("_value")),
    ((asyncio.Lock, asyncio.Condition, threading.Lock), lambda lock: (lock.locked(),)),
    (asyncio.Future, lambda future: (future.done(),)),
    (logging.Logger, lambda logger: _read_log_buffers(logger.handlers)),
    (logging.StreamHandler, lambda handler: _read_log_buffers([handler])),
    (threading.Event, lambda event: (event.is_set(),)),
    (threading.local, _read_instance_dict),
    (types.MappingProxyType, lambda proxy: tuple(gc.get_referents(proxy))),
    ((weakref.WeakKeyDictionary, weakref.WeakValueDictionary), lambda table: (*table, *table.values())),
    (weakref.WeakSet, tuple),
    (weakref.ref, lambda reference: (reference(),)),
    (queue.SimpleQueue, lambda items: () if items.empty() else (_Unreadable(),)),
]


@functools.cache
def _find_reader(
    cls: Any, is_own: Callable[[str], bool], reads_files: bool
) -> Callable[[Any], tuple[object, ...]] | None:
    """Return the function that reads the state of an instance of `cls`, or None if its instances are ignored."""
    if cls in (dict, *_COLLECTIONS):
        return _read_dict if cls is dict else tuple
    if is_stateless(cls) and not issubclass(cls, io.IOBase):
        return None
    if issubclass(cls, enum.Enum):
        return _read_enum_member if is_own(cls.__module__) else None
    read = next((read for kinds, read in (*_READERS, *_COMPLETE_READERS) if issubclass(cls, kinds)), None)
    if not is_own(cls.__module__) and any(read is complete for _, complete in _COMPLETE_READERS):
        return read
    if read is None:
        if cls.__module__ in _HASH_MODULES:
            return _read_digest
        if cls.__module__ in _OPAQUE_MODULES or issubclass(cls, AsyncIterator | Coroutine):
            return _read_opaque
        if cls.__module__ == "xml.etree.ElementTree" and cls.__name__ == "Element":
            return lambda element: (element.tag, element.text, element.tail, *element.items(), *element)
        if reads_files and issubclass(cls, io.IOBase):
            return _read_file
    # A WebSocket is the one object of the SDK's whose state changes as it is used.
    if read is None and not is_own(cls.__module__) and cls.__module__ != "perdure.websocket":
        package = cls.__module__.partition(".")[0]
        # What hashes by value, such as a path or a UUID, is immutable apart from its caches.
        is_hashed_by_value = cls.__hash__ not in (None, object.__hash__) and not hasattr(cls, "__dataclass_fields__")
        if is_hashed_by_value or package in _IGNORED_PACKAGES or issubclass(cls, io.IOBase):
            return None
        if issubclass(cls, Iterator):
            return _read_opaque
    caches, cache_attributes = list_cached_properties(cls), list_cache_attributes(cls)
    if not (read or caches or cache_attributes or _list_slots(cls)) and cls.__dictoffset__:
        return _read_instance_dict
    if not (read or cls.__dictoffset__) and _list_slots(cls):
        return lambda value: tuple(gc.get_referents(value))  # The slots' values, in one call.

    def read_all(value: object) -> tuple[object, ...]:
        named = get_attributes(value)
        for name, descriptor in caches.items():
            if STATEFUL_FLAG not in vars(descriptor):
                named.pop(name, None)
        for name in cache_attributes:
            named.pop(name, None)
        return (*named, *named.values(), *(read(value) if read else ()))

    return read_all


def list_cached_properties(cls: type) -> dict[str, object]:
    members = (item for owner in reversed(cls.__mro__) for item in vars(owner).items())
    return {name: member for name, member in members if isinstance(member, functools.cached_property)}


def _are_items_equal(old: tuple[object, ...], new: tuple[object, ...]) -> bool:
    return len(old) == len(new) and (
        all(map(operator.is_, old, new, strict=True)) or all(map(_are_values_equal, old, new, strict=True))
    )


def _are_values_equal(old: object, new: object) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple) and isinstance(new, tuple):
        return _are_items_equal(old, new)
    if isinstance(old, float | complex):
        return repr(old) == repr(new)  # Distinguishes 0.0 from -0.0, and makes nan equal to itself.
    return type(old) in SCALARS and old == new


def _is_outside_stdlib(module: str) -> bool:
    return module.partition(".")[0] not in sys.stdlib_module_names


class ObjectGraphSnapshot:
    """The current state of all objects that are reachable from the named values in `groups`.

    With `follows_objects`, an object also reaches its class, and an open file always counts as changed.
    """

    def __init__(
        self,
        groups: Mapping[str, Mapping[str, object]],
        members: MemberLister = lambda _: None,
        is_own: Callable[[str], bool] = _is_outside_stdlib,
        *,
        follows_objects: bool = False,
    ) -> None:
        self._follows_objects = follows_objects
        self.is_volatile = False
        """Whether the snapshot has reached an object that it must not keep alive, or that it cannot read."""
        self.reached_code: dict[int, object] = {}
        """By id, the modules, classes and functions that were reached, and the classes of the objects."""
        self._members = members
        self._is_own = is_own
        self._roots = {
            f"{group}.{name}": value for group, contents in groups.items() for name, value in contents.items()
        }
        self._objects: list[tuple[object, Callable[[Any], tuple[object, ...]], tuple[object, ...]]] = []
        self._namespaces: list[tuple[object, tuple[object, ...], Mapping[str, object]]] = []
        self.paths: dict[int, str] = {}
        """For each watched object, the name through which it was first reached."""
        for path, value in self._roots.items():
            self.add_root(path, value)

    def add_root(self, path: str, root: object) -> None:
        pending = [(path, root)]
        while pending:
            path, value = pending.pop()
            cls: Any = type(value)
            if cls in SCALARS or id(value) in self.paths or id(value) in _INTERPRETER_OBJECT_IDS:
                continue
            if issubclass(cls, _CODE):
                self.reached_code[id(value)] = value
                if (named := self._members(value)) is not None:
                    self.paths[id(value)] = path
                    self._namespaces.append((value, self._read_shallow_state(value), named))
                    if self._should_descend(value):
                        pending.extend((f"{path}.{name}", contents) for name, contents in reversed(list(named.items())))
                continue
            if id(cls) not in self.reached_code:
                self.reached_code[id(cls)] = cls
                if self._follows_objects:
                    pending.append((path, cls))
            if issubclass(cls, _VOLATILE):
                self.is_volatile = True
            if read := _find_reader(cls, self._is_own, self._follows_objects):
                self.paths[id(value)] = path
                contents = read(value)
                self._objects.append((value, read, contents))
                if not SCALARS.issuperset(map(type, contents)):
                    pending.extend(zip(itertools.repeat(path), contents))

    def _should_descend(self, code: object) -> bool:
        """Return whether to track the state of the members of `code`, as well as their identity."""
        return True

    def _read_shallow_state(self, code: Any) -> tuple[object, ...]:
        return _read_direct_members(code)

    def list_objects(self) -> list[object]:
        return [value for value, _, _ in self._objects]

    def iterate_changes(self) -> Iterator[str]:
        """Yield the path of each object that has changed since it was added."""
        for value, shallow_state, before in self._namespaces:
            if not _are_items_equal(shallow_state, self._read_shallow_state(value)):
                for name in list_differences(before, self._members(value) or {}):
                    yield f"{self.paths[id(value)]}.{name}"
        for value, read, contents in self._objects:
            if not _are_items_equal(contents, read(value)):
                yield self.paths[id(value)]

    def find_difference(self, later: ObjectGraphSnapshot) -> str | None:
        """Return the path of an object that differs in `later`, a snapshot of the same groups, or None."""
        if name := next(list_differences(self._roots, later._roots), None):
            return name
        for (value, _, old), (_, _, new) in zip(self._objects, later._objects, strict=False):
            # An iterator in a field is assumed to be unchanged, since no snapshot depends on this result.
            if not _are_items_equal(old, new) and not (old and isinstance(old[0], _Unreadable)):
                return self.paths[id(value)]
        return None


def list_differences(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    return (
        name
        for name in {**old, **new}
        if name not in old or name not in new or not _are_values_equal(old[name], new[name])
    )
