"""Reads annotations the same way, whether they are lazy, quoted or postponed."""

import dataclasses
import inspect
import re
import sys
import types
import typing
from annotationlib import Format, get_annotations
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Final, TypeAlias, TypeVar

from perdure.codec._annotations import UNRESOLVED_NAME_ADVICE

_T = TypeVar("_T")

_TRANSIENT = "perdure.Transient"

Transient: TypeAlias = Annotated[_T, _TRANSIENT]  # noqa: UP040 - `type` would hide the marker from get_origin.
"""Marks a field, class attribute or global that snapshots omit."""


def read_annotations(owner: Any) -> dict[str, Any]:
    """Return the annotations of one class, function or module. Some may be unevaluated strings."""
    try:
        values = get_annotations(owner)
    except Exception:
        return get_annotations(owner, format=Format.STRING)
    # These are evaluated in the finished class, where a method named `list` hides the type.
    if any(isinstance(value, types.FunctionType) for value in values.values()):
        return get_annotations(owner, format=Format.STRING)
    return values


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `function` without evaluating its annotations."""
    return inspect.signature(function, annotation_format=Format.STRING)


def evaluate_annotation(annotation: object, module: str, owner: type | None) -> Any:
    """Resolve the names in an annotation that was written in `module`, inside the class `owner`."""
    scope: dict[str, object] = {}
    if owner is not None:
        scope = {name: value for name, value in vars(owner).items() if _is_type(value)}
        scope |= {parameter.__name__: parameter for parameter in owner.__type_params__}
        scope[owner.__name__] = owner
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    names = getattr(sys.modules.get(module), "__dict__", {})
    try:
        return typing.get_type_hints(holder, names, scope, include_extras=True)["value"]
    except NameError as error:
        raise NameError(f"{error}; {UNRESOLVED_NAME_ADVICE}", name=error.name) from None


def _is_type(value: object) -> bool:
    return isinstance(value, type | types.GenericAlias | types.UnionType) or (type(value).__module__ == "typing")


def list_union_members(annotation: object) -> tuple[object, ...]:
    """Return the members of a union, or a tuple of `annotation` alone."""
    return typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)


def is_transient(annotation: object) -> bool:
    """Return whether `annotation` is `Transient`. A string is not evaluated, since its names may be undefined."""
    if isinstance(annotation, str):
        return re.match(r"['\"]?((\w+\.)?(ClassVar|Final|Optional)\[)?(\w+\.)?Transient\b", annotation) is not None
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _TRANSIENT in arguments
    if origin in (ClassVar, Final, typing.Union):
        return any(map(is_transient, arguments))
    return False


def _has_form(annotation: object, form: object, name: str) -> bool:
    if isinstance(annotation, str):
        return re.match(rf"['\"]?(\w+\.)?{name}\b", annotation) is not None
    return form in (annotation, type(annotation), typing.get_origin(annotation))


def collect_declared_attributes(cls: type) -> dict[str, tuple[type, object]]:
    """Return the instance attributes that `cls` and its bases annotate, each with its class and annotation."""
    found: dict[str, tuple[type, object]] = {}
    for owner in reversed(cls.__mro__[:-1]):
        for name, annotation in read_annotations(owner).items():
            constant = _has_form(annotation, Final, "Final") and not dataclasses.is_dataclass(owner)
            if (
                (constant and name in vars(owner))
                or _has_form(annotation, ClassVar, "ClassVar")
                or _has_form(annotation, dataclasses.InitVar, "InitVar")
                or _has_form(annotation, dataclasses.KW_ONLY, "KW_ONLY")
            ):
                found.pop(name, None)
            else:
                found[name] = (owner, annotation)
    return found


def unwrap_qualifier(annotation: object) -> object:
    """Return the type inside `Final[...]` or `InitVar[...]`."""
    if isinstance(annotation, dataclasses.InitVar):
        return annotation.type
    if annotation is Final:
        return Any
    return typing.get_args(annotation)[0] if typing.get_origin(annotation) is Final else annotation
