"""Detects the changes that an operation's body makes to state outside itself.

A change to the agent's fields, or to the attributes of the body's `self`, is an error. A change to any other reachable
state means that replay must run the body. The check follows the names in the body's code through the app's functions
and classes, so its cost is proportional to the reachable state, not to all of the app's state.
"""

import contextvars
import dataclasses
import opcode
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from perdure._introspection.code import is_app_code
from perdure._introspection.object_graph import ObjectGraphSnapshot, get_attributes, list_differences
from perdure._runtime import current
from perdure.snapshots import process
from perdure.snapshots.modules import is_interpreter_managed, list_function_members

IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_CODE = (ModuleType, FunctionType, type)
_NAMES_OF_ALL_GLOBALS = frozenset({"globals", "eval", "exec"})
_NAMES_OF_ALL_ATTRIBUTES = frozenset({"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "eval", "exec"})
_SETTINGS_NAMES = frozenset({"getcontext", "setcontext", "setrecursionlimit"})
# `decimal` sets this context variable on first use.
_DECIMAL_CONTEXT = "current_context"

_STORE_OPCODES = frozenset(
    opcode.opmap[f"{action}_{target}"] for action in ("STORE", "DELETE") for target in ("GLOBAL", "ATTR")
)

#: The snapshot of each module-level function and class that a body has reached, by id and `is_agent_method`.
_code_snapshots: dict[tuple[int, bool], _CodeSnapshot] = {}


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _has_stores(code: CodeType) -> bool:
    """Return whether `code` can assign or delete a global or an attribute."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return not _STORE_OPCODES.isdisjoint(code.co_code[::2]) or any(map(_has_stores, nested))


class _CodeSnapshot(ObjectGraphSnapshot):
    """The state of everything that a function or class of the app names, directly or through other code.

    A library may call any method of an object that it is given, so a class is watched whole. The agent's class is the
    exception: only the members that the code names count.
    """

    def __init__(self, code: Any, *, is_agent_method: bool) -> None:
        #: By the id of each function: the names in its code, and the app's modules that those may import.
        self._names: dict[int, tuple[tuple[str, ...], dict[str, object]]] = {}
        #: The names in all code that was reached.
        self.all_names: set[str] = set()
        self._agent_classes = type(current.instance).__mro__
        super().__init__({}, self._list_members, follows_objects=True)
        self.add_root(code.__name__, code)
        if is_agent_method:
            for cls in self._agent_classes:
                self.add_root(cls.__name__, cls)
        name_count = -1
        while name_count != len(self.all_names):
            name_count = len(self.all_names)
            for cls in self._agent_classes:
                if id(cls) in self.paths:
                    self._add_named_members(cls)
        #: If the code can change nothing: for each function, its globals, the names that it uses, and their values.
        self.stateless_bindings = self._list_stateless_bindings()

    def _list_stateless_bindings(self) -> list[tuple[dict[str, object], tuple[str, ...], tuple[object, ...]]] | None:
        if self._objects or not self.all_names.isdisjoint(_NAMES_OF_ALL_GLOBALS | _SETTINGS_NAMES | {"setattr"}):
            return None
        bindings = []
        for code, _, _ in self._namespaces:
            if type(code) is not FunctionType:
                return None
            if id(code) in self._names:
                if code.__closure__ or _has_stores(code.__code__):
                    return None
                names = self._names[id(code)][0]
                bindings.append((code.__globals__, names, tuple(map(code.__globals__.get, names))))
        return bindings

    def _add_named_members(self, cls: type) -> None:
        for name, member in (self._list_members(cls) or {}).items():
            if self.may_use(name) or (name.startswith("__") and name != "__init__"):
                self.add_root(f"{cls.__name__}.{name}", member)

    def may_use(self, attribute: str) -> bool:
        return attribute in self.all_names or not _NAMES_OF_ALL_ATTRIBUTES.isdisjoint(self.all_names)

    def _should_descend(self, code: object) -> bool:
        return not any(code is cls for cls in self._agent_classes)

    def _get_names(self, function: FunctionType) -> tuple[tuple[str, ...], dict[str, object]]:
        if id(function) not in self._names:
            names = tuple(dict.fromkeys(_iterate_names(function.__code__)))
            own_name, package = function.__globals__.get("__name__"), function.__globals__.get("__package__") or ""
            parents = [package.rsplit(".", level)[0] + "." for level in range(package.count(".") + 1)]
            candidates = [prefix + name for name in names for prefix in ("", *parents)]
            if not _NAMES_OF_ALL_GLOBALS.isdisjoint(names):
                candidates.append(own_name or "")
            modules = {name: sys.modules[name] for name in candidates if is_app_code(sys.modules.get(name))}
            self._names[id(function)] = names, {f"<module {name}>": module for name, module in modules.items()}
            self.all_names.update(names)
        return self._names[id(function)]

    def _list_members(self, code: Any) -> Mapping[str, object] | None:
        if not is_app_code(code):
            return _list_wrapper_members(code) or None
        if type(code) is FunctionType:
            names, modules = self._get_names(code)
            named = {name: code.__globals__[name] for name in names if name in code.__globals__}
            return named | modules | list_function_members(code)
        members = {name: value for name, value in vars(code).items() if not is_interpreter_managed(code, name, value)}
        if isinstance(code, type):
            return members | {"__bases__": code.__bases__}
        return members | {name: value for name, value in vars(code).items() if isinstance(value, ModuleType)}

    def _read_shallow_state(self, code: Any) -> tuple[object, ...]:
        outline = super()._read_shallow_state(code)
        if id(code) in self._names:
            return *outline, *map(code.__globals__.get, self._names[id(code)][0])
        return outline


def _get_code_snapshot(code: Any, *, is_agent_method: bool = False) -> _CodeSnapshot:
    key = id(code), is_agent_method
    snapshot = _code_snapshots.pop(key, None)
    if snapshot is None or next(snapshot.iterate_changes(), None):
        snapshot = _CodeSnapshot(code, is_agent_method=is_agent_method)
    # A snapshot holds strong references to all objects that it has reached.
    if not snapshot.is_volatile and "<locals>" not in getattr(code, "__qualname__", ""):
        _code_snapshots[key] = snapshot
    return snapshot


def watch_named_attributes(method: Any) -> Callable[[], bool]:
    """Return a function that reports whether an attribute of the agent that `method` can read has changed since."""
    may_use = _CodeSnapshot(method, is_agent_method=True).may_use

    def list_attributes() -> dict[str, object]:
        return {name: value for name, value in get_attributes(current.instance).items() if may_use(name)}

    before = list_attributes()
    snapshot = ObjectGraphSnapshot({"self": before})
    return lambda: any(list_differences(before, list_attributes())) or any(snapshot.iterate_changes())


class _ContextGuard:
    """Detects changes to context variables, which any body can set."""

    __slots__ = ("_context",)

    def __init__(self) -> None:
        self._context = contextvars.copy_context()

    def find_forbidden_change(self) -> str | None:
        return None

    def find_side_effect(self) -> str | None:
        before, context = self._context, contextvars.copy_context()
        for variable in (*context, *before) if context or before else ():
            if context.get(variable, self) is not before.get(variable, self) and variable.name != _DECIMAL_CONTEXT:
                return f"the context variable {variable.name}"
        return None


def create_guard(function: Callable[..., Any], receiver: object, arguments: dict[str, object] | None) -> _ContextGuard:
    """Return a `MutationGuard`, or a cheaper guard for a function whose code and arguments reach no state."""
    snapshot = _code_snapshots.get((id(function), False))
    if snapshot and snapshot.stateless_bindings is not None and receiver is None and not _is_output_redirected():
        for namespace, names, values in snapshot.stateless_bindings:
            if not all(map(operator.is_, values, map(namespace.get, names), strict=True)):
                break
        else:
            if not arguments or IMMUTABLE_TYPES.issuperset(map(type, arguments.values())):
                return _ContextGuard()
    return MutationGuard(function, receiver, arguments.values() if arguments else ())


def _is_output_redirected() -> bool:
    return sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__


class MutationGuard(_ContextGuard):
    """Captures the state that the body of `function` can reach. `receiver` is its `self`, if it is a method.

    If `captures_fields` is false, `arguments` must reach every part of the agent's attributes that the body can change.
    """

    __slots__ = ("_attributes", "_code", "_fields", "_objects", "_receiver", "_settings", "_transient")

    def __init__(
        self,
        function: Callable[..., Any],
        receiver: object,
        arguments: Iterable[object],
        *,
        captures_fields: bool = True,
    ) -> None:
        reaches_fields = captures_fields and (receiver is not None or _references_agent(function))
        self._fields = current.capture_fields() if reaches_fields else None
        self._receiver = None if receiver is current.instance or isinstance(receiver, type) else receiver
        self._attributes = None if self._receiver is None else _copy_plain_data(get_attributes(self._receiver), set())
        super().__init__()
        objects = [value for value in arguments if type(value) not in IMMUTABLE_TYPES and value is not receiver]
        is_agent_method = receiver is not None and receiver is current.instance
        body_snapshot = _get_code_snapshot(function, is_agent_method=is_agent_method)
        self._code = [body_snapshot]
        self._transient = _list_transient_attributes() if is_agent_method and captures_fields else None
        self._settings = None if _SETTINGS_NAMES.isdisjoint(body_snapshot.all_names) else process.read_settings()

        roots = {
            f"self.{name}": value for name, value in (self._transient or {}).items() if body_snapshot.may_use(name)
        }
        if self._receiver is not None or isinstance(receiver, type):
            roots["self"] = receiver
        if objects:
            roots["an argument"] = objects
        if _is_output_redirected():
            roots |= {"sys.stdout": sys.stdout, "sys.stderr": sys.stderr}
        self._objects = None
        # The methods of the objects that the body gets can reach further state.
        reached = dict(self._fields.reached_code) if is_agent_method and self._fields else {}
        if roots:
            self._objects = ObjectGraphSnapshot({}, follows_objects=True)
            for name, value in roots.items():
                self._objects.add_root(name, value)
            reached |= self._objects.reached_code
        self._code += [
            _get_code_snapshot(code) for code in reached.values() if is_app_code(code) or _list_wrapper_members(code)
        ]

    def find_forbidden_change(self) -> str | None:
        """Describe a change that a body must not make, or return None if there is none."""
        if self._fields is not None and (name := self._fields.find_difference(current.capture_fields())):
            return f"the agent's field or database {name}"
        if self._receiver is not None and self._attributes != _copy_plain_data(get_attributes(self._receiver), set()):
            return f"the attributes of its {type(self._receiver).__name__}"
        return None

    def find_side_effect(self) -> str | None:
        """Return the name of other state that has changed or may have changed, or None."""
        for snapshot in (*self._code, self._objects):
            if snapshot is not None and (name := next(snapshot.iterate_changes(), None)):
                return name
        if self._transient is not None:
            for name in list_differences(self._transient, _list_transient_attributes()):
                return f"self.{name}"
        if self._settings is not None and self._settings != process.read_settings():
            return "the decimal context or the recursion limit"
        return super().find_side_effect()


def _list_wrapper_members(code: object) -> dict[str, object]:
    """Return the parts of the app that a library's function may call.

    These are its attributes, such as `__wrapped__` or the `registry` of `singledispatch`, and the app's code in its
    closure.
    """
    if type(code) is not FunctionType:
        return {}
    members = list_function_members(code)
    return {name: value for name, value in members.items() if name in vars(code) or is_app_code(value)}


def _list_transient_attributes() -> dict[str, object]:
    agent, definition = current.instance, current.definition
    if agent is None or definition is None:
        return {}
    persistent = definition.get_persistent_attributes(agent)
    return {name: value for name, value in get_attributes(agent).items() if name not in persistent}


def _references_agent(function: Callable[..., Any]) -> bool:
    if not isinstance(function, FunctionType) or function.__closure__:
        return True
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if type(value) not in IMMUTABLE_TYPES and not isinstance(value, _CODE):
            agent = current.instance
            if value is agent or any(value is field for field in get_attributes(agent).values()):
                return True
    return False


def _copy_plain_data(value: Any, seen: set[int]) -> object:
    """Copy plain data deeply, and reference anything else, so that a client object may use its own HTTP session."""
    if type(value) in IMMUTABLE_TYPES:
        return (value,)  # In a tuple, nan equals itself.
    if id(value) in seen:
        return None
    seen.add(id(value))
    if isinstance(value, dict):
        return [(key, _copy_plain_data(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | bytearray | deque):
        return [_copy_plain_data(item, seen) for item in value]
    if dataclasses.is_dataclass(value):
        return [_copy_plain_data(getattr(value, each.name, None), seen) for each in dataclasses.fields(value)]
    return (value,)
