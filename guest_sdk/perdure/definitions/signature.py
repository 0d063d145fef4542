"""The parameters of constructors and methods, and how JSON arguments are bound to them."""

import dataclasses
import inspect
import typing
from collections import abc
from collections.abc import Callable, Collection, Sequence
from typing import Any

from perdure.codec import Codec, CodecError, UnsupportedType, get_codec
from perdure.definitions.annotations import (
    collect_declared_attributes,
    evaluate_annotation,
    get_signature,
    read_annotations,
    unwrap_qualifier,
)

REQUIRED = inspect.Parameter.empty
_ASYNC_ITERATORS = (abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable)
_ITERATORS = (abc.Iterator, abc.Generator, *_ASYNC_ITERATORS)


class InvalidDefinition(Exception):
    """A definition is invalid. The caller adds the agent's name and the source location."""


class BadArguments(Exception):
    """An invocation's arguments do not match the signature."""


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    codec: Codec
    default: object
    kind: inspect._ParameterKind


class ItemType(typing.NamedTuple):
    annotation: Any
    is_async: bool


def resolve_annotation(annotation: object, module: str, owner: type, description: str) -> object:
    try:
        return unwrap_qualifier(evaluate_annotation(annotation, module, owner))
    except Exception as error:
        raise InvalidDefinition(f"the annotation of {description} cannot be evaluated: {error}") from None


def require_codec(annotation: object, description: str, hint: str = "") -> Codec:
    try:
        return get_codec(annotation)
    except UnsupportedType as error:
        raise InvalidDefinition(f"{description} has an unsupported type: {error}{hint}") from None


class Signature:
    """The parameters of a function after `self`. Unannotated parameters accept any JSON value."""

    def __init__(self, function: Callable[..., object], owner: type, skip: Collection[str] = ()) -> None:
        self._function = inspect.unwrap(function)
        self._owner = owner
        self._annotations = read_annotations(self._function)
        parameters = list(get_signature(function).parameters.values())
        if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
            raise InvalidDefinition(f"{function.__name__} has no self parameter")
        self.parameters = {p.name: self._resolve_parameter(p) for p in parameters[1:] if p.name not in skip}
        self._plain = {p.name: p.codec.plain for p in self.parameters.values()}
        self._required = {p.name for p in self.parameters.values() if p.default is REQUIRED}
        self._by_position = [p.name for p in self.parameters.values() if p.kind is not p.kind.KEYWORD_ONLY]
        self._positional = [p for p in self.parameters.values() if p.kind is p.kind.POSITIONAL_ONLY]

    def _resolve_parameter(self, parameter: inspect.Parameter) -> Parameter:
        name, function = parameter.name, self._function.__name__
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            stars, alternative = ("*", "list") if parameter.kind is parameter.VAR_POSITIONAL else ("**", "dict")
            raise InvalidDefinition(f"{function} takes {stars}{name}; name each parameter, or take a {alternative}")
        codec = self.resolve_codec(name, f"parameter {name!r} of {function}")
        return Parameter(name, codec, parameter.default, parameter.kind)

    def resolve_item_type(self) -> ItemType | None:
        """Return what the function yields, or None unless it is a generator or is annotated to return an iterator."""
        function = self._function
        annotation = self._resolve_annotation("return", f"the result of {function.__name__}")
        origin, is_async = typing.get_origin(annotation) or annotation, inspect.isasyncgenfunction(function)
        is_generator = is_async or inspect.isgeneratorfunction(function)
        if origin in _ITERATORS or (is_generator and origin in (abc.Iterable, Any)):
            return ItemType((*typing.get_args(annotation), Any)[0], is_async or origin in _ASYNC_ITERATORS)
        if is_generator:
            expected = "AsyncIterator" if is_async else "Iterator"
            raise InvalidDefinition(f"{function.__name__} is a generator, so annotate its result as {expected}[TYPE]")
        return None

    def resolve_codec(self, key: str, description: str) -> Codec:
        """Return the codec for the annotation of the parameter `key`, or of the result if `key` is "return"."""
        return require_codec(self._resolve_annotation(key, description), description)

    def _resolve_annotation(self, key: str, description: str) -> object:
        owner, module, annotation = self._owner, self._function.__module__, self._annotations.get(key, Any)
        if self._function.__code__.co_filename == "<string>" and key in collect_declared_attributes(owner):
            # A dataclass's constructor takes fields that other modules may have declared.
            owner, annotation = collect_declared_attributes(owner)[key]
            module = owner.__module__
        return resolve_annotation(annotation, module, owner, description)

    def decode(self, arguments: Any) -> dict[str, Any]:
        """Decode a JSON object of arguments into their values by name."""
        if type(arguments) is not dict:
            raise BadArguments("the arguments must be a JSON object with a member for each parameter")
        for name, value in arguments.items():
            if name not in self._plain or type(value) not in self._plain[name]:
                break
        else:
            if len(arguments) == len(self._plain):
                return arguments
        return self._convert_arguments(arguments, Codec.decode)

    def select_plain_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the defaults of the missing `arguments`, and the given ones that decode to themselves."""
        defaults = {p.name: p.default for p in self.parameters.values() if p.name not in arguments}
        return defaults | {name: value for name, value in arguments.items() if type(value) in self._plain.get(name, ())}

    def encode(self, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """Encode the arguments of a Python call as the JSON object that `decode` takes."""
        return self._convert_arguments(self._bind_arguments(positional, named), Codec.encode_argument)

    def encode_identity(self, positional: Sequence[Any], named: dict[str, Any]) -> list[Any]:
        defaults = {p.name: p.default for p in self.parameters.values() if p.default is not REQUIRED}
        canonical = self._convert_arguments(defaults | self._bind_arguments(positional, named), Codec.encode_identity)
        return [canonical[name] for name in self.parameters]

    def _bind_arguments(self, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        values = dict(zip(self._by_position, positional, strict=False)) | named
        if len(values) != len(positional) + len(named):
            raise BadArguments(f"too many arguments, or one given twice; it takes ({', '.join(self.parameters)})")
        return values

    def _convert_arguments(self, arguments: dict[str, Any], convert: Callable[[Codec, Any], Any]) -> dict[str, Any]:
        values = {}
        for name, value in arguments.items():
            parameter = self.parameters.get(name)
            if parameter is None:
                raise BadArguments(f"{name}: no such parameter; it takes ({', '.join(self.parameters)})")
            try:
                values[name] = convert(parameter.codec, value)
            except CodecError as error:
                raise BadArguments(str(error.prepend_name(name))) from None
        if not values.keys() >= self._required:
            missing = next(name for name in self.parameters if name in self._required - values.keys())
            raise BadArguments(f"{missing}: this argument is required")
        return values

    def call(self, function: Callable[..., object], values: dict[str, Any]) -> object:
        if not self._positional:
            return function(**values)
        positional = [values.pop(p.name, p.default) for p in self._positional]
        return function(*positional, **values)
