"""The context of the running agent. Outside a component, the functions return defaults for unit tests."""

import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, overload

from perdure._activities.attempt import get_attempt
from perdure._runtime import bindings, current
from perdure._runtime.stored_names import pin_module_name

_MAX_PATCH_NAME_LENGTH = 200


@pin_module_name("perdure._context")
@dataclass(frozen=True)
class Principal:
    """The identity of a caller. Every `tag` except "anonymous" has details in `val`."""

    tag: str = "anonymous"
    val: Mapping[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the principal as a JSON object."""
        return {"tag": self.tag} if self.val is None else {"tag": self.tag, "val": dict(self.val)}


def _check_host_available(function: str) -> bool:
    """Return whether a host is available. Raise RuntimeError at build time, naming `function`."""
    if bindings.IS_WASM_GUEST and not current.is_sealed:
        raise RuntimeError(
            f"{function}() was called by module-level code, which runs once, at build time; "
            "call it in a constructor or a method"
        )
    return bindings.IS_WASM_GUEST


def agent_id() -> str:
    """Return the running agent's id, such as `Counter("a")`. Outside a component, return `Local()`."""
    if _check_host_available("agent_id"):
        return bindings.context.agent_id()
    return attempt.agent_id if (attempt := get_attempt()) else "Local()"


def principal() -> Principal:
    """Return the caller of the running invocation. Outside a component, return the anonymous principal."""
    if _check_host_available("principal"):
        return Principal(**json.loads(bindings.context.principal()))
    return Principal(**json.loads(attempt.principal)) if (attempt := get_attempt()) else Principal()


def idempotency_key() -> str:
    """Return a new UUID that is the same on replay, and when the code runs again after a crash.

    In an activity, return the key of the activity's call, which is the same each time and in every attempt.
    """
    if _check_host_available("idempotency_key"):
        return bindings.context.idempotency_key()
    return attempt.idempotency_key if (attempt := get_attempt()) else str(uuid.uuid4())


def is_patched(name: str) -> bool:
    """Return False where replay finds history that code without this call wrote, and otherwise True.

    Keep the old behaviour under False, so that the new code can replay an invocation that is still running.
    """
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MAX_PATCH_NAME_LENGTH):
        raise ValueError(f"the name of a patch must be 1 to {_MAX_PATCH_NAME_LENGTH} printable characters: {name!r}")
    return bindings.updates.is_patched(name) if _check_host_available("is_patched") else True


@overload
def config(name: str) -> str | None: ...
@overload
def config[T](name: str, default: T) -> str | T: ...
def config(name: str, default: object = None) -> object:
    """Return the current value of the configuration key `name`, or `default` if it is not set.

    Outside an agent or an activity it is the environment variable `PERDURE_CONFIG_<NAME>`.
    """
    if _check_host_available("config"):
        value = bindings.context.config(name)
    elif attempt := get_attempt():
        value = attempt.get_config(name)
    else:
        value = os.environ.get(f"PERDURE_CONFIG_{name.upper()}")
    return default if value is None else value


@pin_module_name("perdure._context")
@dataclass(frozen=True)
class RestoreContext:
    """Describes the agent that is being restored, for load hooks and `on_restore`."""

    identity: tuple[Any, ...] = ()
    """The constructor's arguments, in order."""
    agent_id: str = "Local()"
    principal: Principal = Principal()
    """The caller of the invocation that created the agent."""
    version: int = 1
    """The `version` of the class that saved the snapshot."""

    @property
    def phantom_id(self) -> uuid.UUID | None:
        """Return the agent's phantom UUID, or None if it is not a phantom."""
        if not self.agent_id.endswith("]"):
            return None
        return uuid.UUID(self.agent_id[:-1].rpartition("[")[2])

    @overload
    def config(self, name: str) -> str | None: ...
    @overload
    def config[T](self, name: str, default: T) -> str | T: ...
    def config(self, name: str, default: object = None) -> object:
        """Return the current value of the configuration key `name`, not its value when the snapshot was saved."""
        return config(name, default)
