"""The typed request and result of a custom operation, read from its function's annotations.

A request names only the arguments that were given, so a later revision can add a parameter with a default.
"""

import dataclasses
import inspect
import typing
from collections.abc import Callable
from json.encoder import encode_basestring
from typing import Annotated, Any, TypeAlias, TypeVar

from perdure._runtime.stored_names import pin_module_name
from perdure.codec import Codec, CodecError, UnsupportedType, dumps, get_codec
from perdure.codec._annotations import UNRESOLVED_NAME_ADVICE
from perdure.errors import DefinitionError

T = TypeVar("T")
_INT_LIMIT = 2**63
# Occurs in the exact JSON of a model that holds a SecretStr or the like, which makes all arguments private.
_SECRET_CLASS_PREFIX = '"pydantic.types:Secret'


@pin_module_name("perdure._operation_types")
class _Unstored:
    """The marker that `Private` adds to an annotation."""


Private: TypeAlias = Annotated[T, _Unstored]  # noqa: UP040 - `type` would hide the marker from get_origin.
"""Marks an argument of a custom operation that is stored only as a salted hash, as in `token: Private[str]`."""


def create_definition_error(function: Callable[..., Any], reason: str, decorator: str = "@durable") -> DefinitionError:
    """Return the error for an invalid operation, with the location of `function`."""
    code = inspect.unwrap(function).__code__
    return DefinitionError(f"{decorator} {function.__qualname__}: {reason}", code.co_filename, code.co_firstlineno)


class Signature:
    """Encodes one function's arguments. A method's `self` or `cls` is not part of the request."""

    def __init__(self, function: Callable[..., Any], decorator: str = "@durable") -> None:
        self._function, self._decorator = function, decorator
        try:
            self._hints = typing.get_type_hints(function, include_extras=True)
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise self._create_error(f"an annotation cannot be resolved: {error}; {UNRESOLVED_NAME_ADVICE}") from None
        self._signature = inspect.signature(function)
        parameters = list(self._signature.parameters.values())
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.is_method = decorator == "@durable" and self._positional[:1] in (["self"], ["cls"])
        self._parameters = [self._resolve_parameter(each) for each in parameters[self.is_method :]]
        self._variadic = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)
        required = [each for each in parameters if each.default is each.empty]
        #: The numbers of positional arguments that make a complete call.
        self.positional_counts = range(len(required), len(self._positional) + 1)
        if any(each.kind is each.KEYWORD_ONLY for each in required):
            self.positional_counts = range(0)
        self._json_keys = [
            (f"{encode_basestring(name)}:", frozenset() if is_private else codec.plain)
            for name, codec, is_private in self._parameters[: len(self._positional) - self.is_method]
        ]
        self.result = self._get_codec("the result", self._get_hint("return", "the result"))
        #: The classes of the recorded results that need no decoding.
        self.plain_result_types = self.result.plain | ({float} if self._hints["return"] is float else set())
        if _contains_private(self._hints["return"], set()):
            raise self._create_error("the result cannot be Private, since replay reads it from the oplog")

    def _create_error(self, reason: str) -> DefinitionError:
        return create_definition_error(self._function, reason, self._decorator)

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the passed arguments by name. If they do not match the signature, calling the function raises the
        error.
        """
        if self._variadic:
            return self._signature.bind(*args, **kwargs).arguments
        return dict(zip(self._positional, args), **kwargs)  # noqa: B905

    def encode_plain(self, args: tuple[Any, ...]) -> str | None:
        """Return the stored JSON of `encode_arguments` several times faster, or None unless all are small ints or
        ASCII.
        """
        if self.is_method:
            args = args[1:]
        if not args:
            return "{}"
        if len(args) > len(self._json_keys):
            return None
        members = []
        for value, (json_key, plain) in zip(args, self._json_keys):  # noqa: B905
            kind = type(value)
            if kind is int and kind in plain and -_INT_LIMIT < value < _INT_LIMIT:
                members.append(f"{json_key}{value}")
            elif kind is str and kind in plain and value.isascii():
                members.append(json_key + encode_basestring(value))
            else:
                return None
        return f"{{{','.join(members)}}}"

    def encode_arguments(self, arguments: dict[str, Any], *, exact: bool = False) -> tuple[str, str]:
        """Return the JSON of the stored arguments, and that of the private ones or an empty string.

        With `exact`, it is for `decode_arguments`.
        """
        stored: dict[str, Any] = {}
        private: dict[str, Any] = {}
        for name, codec, is_private in self._parameters:
            if name in arguments:
                try:
                    (private if is_private else stored)[name] = (codec.encode_exact if exact else codec.encode)(
                        arguments[name]
                    )
                except CodecError as error:
                    reason = f"{name}: it does not match its annotation" if is_private else error.prepend_name(name)
                    raise TypeError(f"bad argument to {self._function.__qualname__}: {reason}") from None
        text = dumps(stored)
        if exact and _SECRET_CLASS_PREFIX in text:
            return "{}", dumps(stored | private)
        return text, dumps(private) if private else ""

    def decode_arguments(self, encoded: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and keyword arguments of a call from their JSON by name."""
        arguments = {
            name: encoded[name] if type(encoded[name]) in codec.plain else codec.decode_state(encoded[name])
            for name, codec, _ in self._parameters
            if name in encoded
        }
        if list(arguments) == self._positional[: len(arguments)]:
            return tuple(arguments.values()), {}
        bound = inspect.BoundArguments(self._signature, arguments)
        return bound.args, bound.kwargs

    def _resolve_parameter(self, parameter: inspect.Parameter) -> tuple[str, Codec, bool]:
        description = f"parameter {parameter.name}"
        hint = self._get_hint(parameter.name, description)
        is_private = _contains_private(hint, set())
        if parameter.kind is parameter.VAR_POSITIONAL:
            hint = tuple[hint, ...]  # type: ignore[valid-type]
        elif parameter.kind is parameter.VAR_KEYWORD:
            hint = dict[str, hint]  # type: ignore[valid-type]
        return parameter.name, self._get_codec(description, hint), is_private

    def _get_hint(self, name: str, description: str) -> Any:
        if name not in self._hints:
            raise self._create_error(f"{description} needs a type annotation")
        return self._hints[name]

    def _get_codec(self, description: str, hint: Any) -> Codec:
        try:
            return get_codec(hint)
        except UnsupportedType as error:
            raise self._create_error(f"{description} cannot be recorded: {error}") from None


def _contains_private(hint: Any, seen: set[int]) -> bool:
    """Return whether the `Private` marker occurs anywhere in `hint`, including the fields of a record."""
    if hint is _Unstored:
        return True
    inner = [*typing.get_args(hint), *filter(None, [typing.get_origin(hint)])]
    if id(hint) not in seen:
        if type(hint).__name__ == "TypeAliasType":
            seen.add(id(hint))
            inner.append(hint.__value__)
        elif isinstance(hint, type) and (dataclasses.is_dataclass(hint) or issubclass(hint, tuple | dict)):
            seen.add(id(hint))
            inner += typing.get_type_hints(hint, include_extras=True).values()
    return any(_contains_private(each, seen) for each in inner)
