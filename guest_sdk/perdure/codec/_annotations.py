"""Builds the codec for an annotation.

Equal types share one codec, which terminates the recursion of a recursive type. A failed build removes its cache
entries, so an incomplete codec is never returned.
"""

import dataclasses
import inspect
import sys
import typing
from _thread import RLock
from collections import Counter, abc, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple, get_args, get_origin

from . import _records
from ._core import Codec
from ._errors import UnsupportedType
from ._handles import Handle, find_registration
from ._mappings import MAPPING_CLASSES, create_mapping_codec
from ._scalars import Literals, find_scalar_codec, get_enum_codec, get_scalar_codec
from ._sequences import SEQUENCE_CLASSES, FixedTuple, create_sequence_codec
from ._unions import Union
from ._untyped import UNTYPED, is_model_class

_IMPLEMENTATIONS: dict[Any, tuple[type, ...]] = {
    **{cls: (cls,) for cls in (*SEQUENCE_CLASSES, *MAPPING_CLASSES)},
    abc.Iterable: SEQUENCE_CLASSES,
    abc.Collection: SEQUENCE_CLASSES,
    abc.Sequence: (list, tuple, deque),
    abc.MutableSequence: (list, deque),
    abc.Set: (set, frozenset),
    abc.MutableSet: (set,),
    abc.Mapping: MAPPING_CLASSES,
    abc.MutableMapping: MAPPING_CLASSES,
}
# By name, since `typing_extensions` may have its own objects for these.
_QUALIFIERS = ("Annotated", "Final", "Required", "NotRequired", "ReadOnly")

_codecs: dict[Hashable, Codec] = {}
_lock = RLock()


class _Scope(NamedTuple):
    """The bindings of the names and type variables in an annotation."""

    module: dict[str, Any]
    names: dict[str, Any]
    variables: dict[Any, Codec]

    def evaluate(self, annotation: Any) -> Any:
        module = self.module
        if isinstance(annotation, typing.ForwardRef):
            module = _get_module_namespace(annotation.__forward_module__) or module
            annotation = annotation.__forward_arg__
        if not isinstance(annotation, str):
            return annotation
        return _evaluate_or_raise(lambda: eval(annotation, module, self.names), repr(annotation))


def get_codec(annotation: Any, namespace: dict[str, Any] | None = None) -> Codec:
    """Return the codec of `annotation`. `namespace` holds the globals that its quoted names refer to."""
    key = ("annotation", annotation, id(namespace))
    with _lock:
        with suppress(KeyError, TypeError):
            return _codecs[key]
        count = len(_codecs)
        try:
            codec = _build_codec(annotation, _Scope(namespace or {}, {}, {}))
            for new_codec in list(_codecs.values())[count:]:
                if isinstance(new_codec, Union):
                    new_codec.finalize_members()
        except BaseException as error:
            while len(_codecs) > count:
                _codecs.popitem()
            if isinstance(error, RecursionError):
                raise UnsupportedType("the type grows without end as it refers to itself") from None
            raise
        # A namespace can change, and the metadata of `Annotated` need not be hashable.
        if namespace is None:
            with suppress(TypeError):
                _codecs[key] = codec
        return codec


def _intern_codec(key: Hashable, create_codec: Callable[[], Codec]) -> Codec:
    if key not in _codecs:
        _codecs[key] = create_codec()
    return _codecs[key]


def _build_codec(annotation: Any, scope: _Scope) -> Codec:
    if isinstance(annotation, Codec):
        return annotation
    if annotation is None or annotation is typing.NoReturn or annotation is typing.Never:
        return get_scalar_codec("NoneType")
    if any(annotation is untyped for untyped in (Any, object, inspect.Parameter.empty, typing.Final)):
        return UNTYPED
    if annotation is typing.LiteralString:
        return get_scalar_codec("str")
    if isinstance(annotation, str | typing.ForwardRef):
        target = scope.evaluate(annotation)
        name = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        key = (
            name,
            repr(target),
            id(scope.module),
            *map(id, scope.names.values()),
            *scope.variables.values(),
        )
        return _build_alias_codec(key, name, target, scope)
    if annotation is typing.Self and annotation in scope.variables:
        return scope.variables[annotation]
    if isinstance(annotation, typing.TypeVar):
        return scope.variables.get(annotation) or _build_type_variable_codec(annotation, scope)
    if isinstance(annotation, typing.NewType):
        return _build_codec(annotation.__supertype__, scope)
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if arguments and _get_special_form_name(origin) in _QUALIFIERS:
        return _build_codec(arguments[0], scope)
    if arguments and origin is typing.Union:
        return _build_union_codec([_build_codec(argument, scope) for argument in arguments])
    if origin is typing.Literal:
        return _build_literal_codec(arguments)
    if type(origin).__name__ == "TypeAliasType":
        parts = [_build_codec(argument, scope) for argument in arguments]
        target = _evaluate_or_raise(lambda: origin.__value__, origin.__name__)
        return _build_alias_codec((origin, *parts), origin.__name__, target, _create_scope(origin, parts))
    if origin is tuple and annotation not in (tuple, typing.Tuple) and ... not in arguments:  # noqa: UP006
        parts = [_build_codec(argument, scope) for argument in arguments]
        return _intern_codec(("fixed", *parts), lambda: FixedTuple(parts))
    if isinstance(origin, type) and (codec := _build_class_codec(origin, arguments, scope)):
        return codec
    name = origin.__name__ if isinstance(origin, type) else repr(annotation)
    raise UnsupportedType(f"{name} has no JSON form; use built-in types, a dataclass or an enum")


def _build_class_codec(cls: type, arguments: tuple[Any, ...], scope: _Scope) -> Codec | None:
    if registration := find_registration(cls):
        resolved_arguments = tuple(_resolve_handle_argument(argument, scope) for argument in arguments)
        saved = _build_codec(registration.saved_as, scope)
        return _intern_codec((cls, *resolved_arguments), lambda: Handle(cls, resolved_arguments, registration, saved))
    if issubclass(cls, Enum):
        return get_enum_codec(cls)
    if is_model_class(cls):
        return _build_model_codec(cls)
    kind = _get_record_class(cls)
    if kind is None and cls not in _IMPLEMENTATIONS:
        return find_scalar_codec(cls)
    parts = [_build_codec(argument, scope) for argument in arguments if argument is not ...]
    if kind is not None:
        return _codecs.get((cls, *parts)) or _populate_record(kind(cls, parts), parts)
    if cls is Counter and parts:
        parts.append(
            UNTYPED if UNTYPED in parts else _build_union_codec([get_scalar_codec("int"), get_scalar_codec("float")])
        )
    return _build_union_codec([_build_collection_codec(concrete, parts) for concrete in _IMPLEMENTATIONS[cls]])


def _build_model_codec(cls: Any) -> Codec:
    from ._pydantic import Model

    if (cls,) in _codecs:
        return _codecs[cls,]
    model = _codecs[cls,] = Model(cls)
    for name, field in cls.__pydantic_fields__.items() if hasattr(cls, "__pydantic_fields__") else ():
        # pydantic has more types than the codec. A model writes the values of those by their class.
        with suppress(UnsupportedType):
            model.fields[name] = get_codec(field.annotation)
    return model


def _resolve_handle_argument(argument: Any, scope: _Scope) -> Any:
    """Return a plain class unchanged, since it may have no JSON form, and the codec of any other type argument."""
    argument = scope.evaluate(argument)
    return argument if isinstance(argument, type) else _build_codec(argument, scope)


def _build_collection_codec(cls: type, parts: Sequence[Codec]) -> Codec:
    count = 2 if cls in MAPPING_CLASSES else 1
    parts = parts or [UNTYPED] * count
    if len(parts) != count:
        raise UnsupportedType(f"{cls.__name__} has the wrong number of type arguments")
    if cls in MAPPING_CLASSES:
        return _intern_codec((cls, *parts), lambda: create_mapping_codec(cls, parts[0], parts[1], UNTYPED))
    return _intern_codec((cls, *parts), lambda: create_sequence_codec(cls, parts[0]))


def _build_union_codec(parts: Sequence[Codec]) -> Codec:
    if UNTYPED in parts:
        return UNTYPED
    if len(set(parts)) == 1:
        return parts[0]
    names = sorted({part.name for part in parts}, key=lambda name: (name == "None", name))
    return _intern_codec(frozenset(parts), lambda: Union(" | ".join(names), parts))


def _build_literal_codec(values: tuple[Any, ...]) -> Codec:
    def build_for_class(cls: type) -> Codec:
        base = get_enum_codec(cls) if issubclass(cls, Enum) else find_scalar_codec(cls)
        if base is None or cls is float:
            raise UnsupportedType(f"a Literal cannot hold a {cls.__name__}")
        class_values = [value for value in values if type(value) is cls]
        return _intern_codec((base, frozenset(class_values)), lambda: Literals(base, class_values))

    return _build_union_codec([build_for_class(cls) for cls in dict.fromkeys(map(type, values))])


def _build_alias_codec(key: Hashable, name: str, target: Any, scope: _Scope) -> Codec:
    """Return the codec of `target`, wrapped in a `Union` only if the alias is recursive."""
    key = ("alias", key)
    if key in _codecs:
        _codecs[key, "is used"] = UNTYPED
        return _codecs[key]
    if isinstance(get_origin(target) or target, type) and _get_record_class(get_origin(target) or target):
        return _build_codec(target, scope)
    alias = _codecs[key] = Union(name, (), is_alias=True)
    alias.parts = [_build_codec(target, scope)]
    if (key, "is used") not in _codecs:
        del _codecs[key]
        return alias.parts[0]
    return alias


def _build_type_variable_codec(variable: Any, scope: _Scope) -> Codec:
    if getattr(variable, "has_default", bool)():
        return _build_codec(variable.__default__, scope)
    options = variable.__constraints__ or [variable.__bound__ or Any]
    return _build_union_codec([_build_codec(option, scope) for option in options])


def _get_record_class(cls: type) -> type[_records.Record] | None:
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return _records.TypedDict
    if issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        return _records.NamedTuple
    # An instance of a subclass of list or Exception has contents that its fields do not cover.
    if dataclasses.is_dataclass(cls) and all(base.__module__ != "builtins" for base in cls.__mro__[:-1]):
        return _records.Dataclass
    return None


def _populate_record(record: _records.Record, parts: Sequence[Codec]) -> Codec:
    cls = record.cls
    _codecs[cls, *parts] = record
    declared = _collect_annotations(cls, parts)
    is_dict = isinstance(record, _records.TypedDict)
    if isinstance(record, _records.Dataclass):
        names = [field.name for field in dataclasses.fields(cls)]
    else:
        names = list(declared if is_dict else cls._fields)
    for name in names:
        try:
            annotation, scope = declared.get(name) or (Any, _create_scope(cls, parts))
            scope = scope._replace(variables={**scope.variables, typing.Self: record})
            record.fields[name] = _build_codec(annotation, scope)
            if is_dict and _is_required(scope.evaluate(annotation), name in cls.__required_keys__):
                record.required.add(name)
        except UnsupportedType as error:
            raise error.prepend_name(name) from None
    return record


def _is_required(annotation: Any, is_required_by_default: bool) -> bool:
    """Return whether a TypedDict key is required. `__required_keys__` misses `NotRequired` in a quoted annotation."""
    while (qualifier := _get_special_form_name(get_origin(annotation))) in _QUALIFIERS:
        if qualifier in ("Required", "NotRequired"):
            return qualifier == "Required"
        annotation = get_args(annotation)[0]
    return is_required_by_default


def _collect_annotations(cls: type, parts: Sequence[Codec]) -> dict[str, tuple[Any, _Scope]]:
    """Return the annotations of a class and its bases, each with the scope of the class that declares it."""
    scope = _create_scope(cls, parts)
    declared: dict[str, tuple[Any, _Scope]] = {}
    for base in reversed(vars(cls).get("__orig_bases__", cls.__bases__)):
        origin = get_origin(base) or base
        if isinstance(origin, type) and _get_record_class(origin):
            declared |= _collect_annotations(origin, [_build_codec(argument, scope) for argument in get_args(base)])
    for name, annotation in _evaluate_or_raise(lambda: inspect.get_annotations(cls), cls.__name__).items():
        # A TypedDict repeats the annotations of its bases as its own.
        if not (issubclass(cls, dict) and name in declared and declared[name][0] == annotation):
            declared[name] = annotation, scope
    return declared


def _create_scope(owner: Any, parts: Sequence[Codec]) -> _Scope:
    nested = vars(owner).items() if isinstance(owner, type) else ()
    names = {owner.__name__: owner, **{name: member for name, member in nested if isinstance(member, type)}}
    names |= {variable.__name__: variable for variable in owner.__type_params__}
    variables = dict(zip(getattr(owner, "__parameters__", ()), parts, strict=False))
    return _Scope(_get_module_namespace(owner.__module__), names, variables)


def _get_module_namespace(module: str | None) -> dict[str, Any]:
    return vars(sys.modules[module]) if module and module in sys.modules else {}


def _get_special_form_name(origin: Any) -> str:
    is_special = getattr(origin, "__module__", "") in ("typing", "typing_extensions")
    return getattr(origin, "__name__", "") if is_special else ""


UNRESOLVED_NAME_ADVICE = (
    "annotations are evaluated at run time, so define or import their names at the top level of the module, "
    "and move any such import out of `if TYPE_CHECKING:`"
)


def _evaluate_or_raise(evaluate: Callable[[], Any], description: str) -> Any:
    try:
        return evaluate()
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise UnsupportedType(f"cannot resolve {description}: {error}; {UNRESOLVED_NAME_ADVICE}") from None
