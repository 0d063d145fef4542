"""The `@agent` decorator.

It runs the checks that are possible while the module is being imported. Annotations may contain forward references, so
`resolve_definitions` evaluates them later.
"""

import copy
import dataclasses
import enum
import inspect
import sys
from collections.abc import Callable
from typing import Any, overload

from perdure._runtime.durations import Duration, parse_duration
from perdure.definitions.annotations import collect_declared_attributes, get_signature
from perdure.definitions.policy import Policy, parse_policy
from perdure.errors import DefinitionError

_IMMUTABLE = (type(None), bool, int, float, str, bytes, enum.Enum)


class Mode(enum.Enum):
    """How an agent is saved."""

    TYPED = "typed"
    BYTES = "bytes"
    MULTIPART = "multipart"


_HOOK_PAIRS = {
    Mode.BYTES: ("save_snapshot", "load_snapshot"),
    Mode.MULTIPART: ("save_snapshot_parts", "load_snapshot_parts"),
}

# The arguments that follow `self` or `cls`, and whether the hook is called on the class.
HOOKS = {
    "save_snapshot": ((), False),
    "load_snapshot": (("data", "context"), True),
    "save_snapshot_parts": ((), False),
    "load_snapshot_parts": (("snapshot", "context"), True),
    "migrate_snapshot": (("state", "from_version"), True),
    "convert_snapshot": (("snapshot", "context"), True),
    "on_restore": (("context",), False),
}


@dataclasses.dataclass(frozen=True)
class Declaration:
    cls: type[Any]
    policy: Policy
    version: int
    ephemeral: bool
    mode: Mode
    file: str
    line: int
    #: In seconds, or None.
    retention: float | None = None
    history_retention: float | None = None


declarations: list[Declaration] = []


def copy_default(default: object) -> object:
    """Return a deep copy of `default` for one instance. A bare `object()` is a sentinel, and is not copied."""
    return default if type(default) is object else copy.deepcopy(default)


class CopiedDefault:
    """A descriptor that replaces a mutable class default, and gives each instance a copy on first access.

    Unlike a wrapped constructor, this also serves instances that a loader makes with `object.__new__`.
    """

    def __init__(self, name: str, value: object) -> None:
        self.name = name
        self.value = value

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None:
            return self.value
        value = vars(instance)[self.name] = copy_default(self.value)
        return value


@overload
def agent[Class: type](cls: Class, /) -> Class: ...
@overload
def agent[Class: type](
    *,
    snapshot: str = "disabled",
    version: int = 1,
    ephemeral: bool = False,
    retention: Duration | None = None,
    history_retention: Duration | None = None,
) -> Callable[[Class], Class]: ...
def agent(
    cls: type | None = None,
    /,
    *,
    snapshot: str = "disabled",
    version: int = 1,
    ephemeral: bool = False,
    retention: Duration | None = None,
    history_retention: Duration | None = None,
) -> object:
    """Declare a class as an agent type, and return the same class.

    Its constructor's arguments are an agent's identity, its annotations the state, and its public
    methods the interface.

    Args:
        snapshot: When the host saves the state: "disabled", "default", "every(10)" or "periodic(5s)".
        version: The version of the state. `migrate_snapshot` runs when a snapshot has another.
        ephemeral: Each invocation gets a new instance, and nothing is saved.
        retention: Deletes an agent that has had no call and no pending work for this long, such as "7d".
        history_retention: Drops history that is older than this and precedes a snapshot.
    """
    # Imported here because that module needs `Declaration`.
    from perdure._messaging.remote import get_reference_class

    caller = sys._getframe(1)
    file, line = caller.f_code.co_filename, caller.f_lineno

    def declare_agent(cls: type) -> type:
        if not isinstance(cls, type):
            message = '@agent decorates a class, and takes options by name: @agent(snapshot="every(10)")'
            raise DefinitionError(message, file, line)
        try:
            policy = parse_policy(snapshot)
            _check_options(policy, version, ephemeral)
            mode = _detect_mode(cls)
            periods = _parse_retention("retention", retention), _parse_retention("history_retention", history_retention)
            if periods[1] and policy.kind == "disabled" and not ephemeral:
                raise ValueError('history_retention needs snapshots; add a policy such as snapshot="every(100)"')
        except ValueError as error:
            raise DefinitionError(f"agent {cls.__name__}: {error}", file, line) from None
        _copy_defaults(cls)
        get_reference_class(cls)
        declarations.append(Declaration(cls, policy, version, ephemeral, mode, file, line, *periods))
        return cls

    return declare_agent if cls is None else declare_agent(cls)


def query[Function: Callable[..., Any]](method: Function, /) -> Function:
    """Mark a method as read-only. It runs even while an invocation is waiting, and its changes are discarded."""
    vars(method)["__perdure_query__"] = True
    return method


def _check_options(policy: Policy, version: object, ephemeral: object) -> None:
    if type(version) is not int or version < 0:
        raise ValueError(f"version must be a whole number, not {version!r}")
    if not isinstance(ephemeral, bool):
        raise ValueError(f"ephemeral must be True or False, not {ephemeral!r}")
    if ephemeral and policy.kind != "disabled":
        raise ValueError("an ephemeral agent takes no snapshots; remove the snapshot policy or ephemeral=True")


def _parse_retention(name: str, period: Duration | None) -> float | None:
    if period is None:
        return None
    try:
        seconds = parse_duration(period)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if seconds < 1:
        raise ValueError(f"{name} must be at least 1 s, not {period!r}")
    return seconds


def _detect_mode(cls: type) -> Mode:
    modes = []
    for mode, (save, load) in _HOOK_PAIRS.items():
        if hasattr(cls, save) != hasattr(cls, load):
            present, missing = (save, load) if hasattr(cls, save) else (load, save)
            raise ValueError(f"it has {present} but no {missing}; define both or neither")
        if hasattr(cls, save):
            modes.append(mode)
    if len(modes) > 1:
        raise ValueError("it has both save_snapshot and save_snapshot_parts; keep one pair of hooks")
    for name in HOOKS:
        if hasattr(cls, name):
            _check_hook(cls, name)
    return modes[0] if modes else Mode.TYPED


def _check_hook(cls: type, name: str) -> None:
    parameters, on_class = HOOKS[name]
    expected = ("cls" if on_class else "self", *parameters)
    hint = f"write {'@classmethod ' if on_class else ''}def {name}({', '.join(expected)})"
    if on_class != isinstance(inspect.getattr_static(cls, name), classmethod | staticmethod):
        raise ValueError(f"{name} is the wrong kind of method; {hint}")
    try:
        get_signature(getattr(cls, name)).bind(*(parameters if on_class else expected))
    except TypeError:
        raise ValueError(f"{name} has the wrong parameters; {hint}") from None


def _copy_defaults(cls: type) -> None:
    for name in collect_declared_attributes(cls):
        value = inspect.getattr_static(cls, name, None)
        if not isinstance(value, (*_IMMUTABLE, dataclasses.Field)) and not hasattr(type(value), "__get__"):
            setattr(cls, name, CopiedDefault(name, value))
