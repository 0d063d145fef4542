"""The wire format of operations and errors. Both sides derive it from the handlers' annotations.

The arguments are a JSON object and the result is a JSON value. Bytes are base64.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from perdure import codec

from ..errors import InvalidRequest, InvocationError, PerdureError, TooLarge

#: Lists an error's class and then its bases, since several classes may share a code.
ERROR_HEADER = "perdure-error"
#: Parsing an int takes quadratic time in its length, and blocks the event loop.
MAX_DIGITS = 100_000
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")


class Signature:
    """Encodes and decodes the arguments and the result of `function`, whose first parameter is not transmitted.

    `parameter_names` are the names on the wire, if they differ from the function's.
    """

    def __init__(self, name: str, function: Callable[..., Any], parameter_names: Sequence[str] | None = None) -> None:
        self._name = name
        self._function = function
        self._parameter_names = parameter_names

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        signature = inspect.signature(self._function)
        _, *parameters = signature.parameters.values()
        if self._parameter_names:
            parameters = [p.replace(name=name) for p, name in zip(parameters, self._parameter_names, strict=True)]
        return signature.replace(parameters=parameters)

    @functools.cached_property
    def _arguments_type(self) -> type[msgspec.Struct]:
        fields: list[Any] = [
            (p.name, p.annotation) if p.default is p.empty else (p.name, p.annotation, p.default)
            for p in self._signature.parameters.values()
        ]
        return msgspec.defstruct(self._name, fields, kw_only=True, forbid_unknown_fields=True)

    def bind_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the given arguments by name, in the order of the parameters."""
        return self._signature.bind(*args, **kwargs).arguments

    def encode_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        arguments = self.bind_arguments(args, kwargs)
        try:
            return encode_json(arguments)
        except (codec.CodecError, RecursionError) as error:
            raise InvalidRequest(f"the arguments of {self._name} cannot be sent: {error}") from None

    def decode_arguments(self, body: bytes) -> dict[str, Any]:
        """Returns every argument by name, defaults included, in the order of the parameters."""
        try:
            return msgspec.structs.asdict(msgspec.convert(decode_object(body), self._arguments_type))
        except (msgspec.ValidationError, UnicodeError) as error:
            raise InvalidRequest(f"bad arguments for {self._name}: {error}") from None

    def decode_result(self, body: bytes) -> Any:
        return msgspec.convert(codec.loads(body), self._signature.return_annotation)


def encode_json(value: Any) -> bytes:
    return codec.dumps(msgspec.to_builtins(value)).encode()


def decode_json(body: bytes) -> Any:
    """Parses a request body. Raises TooLarge for a number of more than `MAX_DIGITS` digits."""
    if len(body) > MAX_DIGITS:
        _reject_long_numbers(body)
    try:
        return codec.loads(body)
    except codec.CodecError as error:
        raise InvalidRequest(f"the body cannot be read: {error}") from None


def decode_object(body: bytes) -> dict[str, Any]:
    value = decode_json(body) if body and not body.isspace() else {}
    if not isinstance(value, dict):
        raise InvalidRequest('the body must be a JSON object of named arguments, such as {"by": 2}, or empty')
    return value


def _reject_long_numbers(body: bytes) -> None:
    digit_run, zeros = b"0" * (MAX_DIGITS + 1), body.translate(_DIGITS_AS_ZEROS)
    if digit_run in zeros and digit_run in b" ".join(zeros.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2]):
        raise TooLarge(f"a number in the body has more than {MAX_DIGITS:,} digits; send it as a string")


def encode_error(error: PerdureError) -> tuple[bytes, str]:
    """Returns the response body and the value of `ERROR_HEADER`."""
    details = {"code": error.code, "message": str(error)}
    if isinstance(error, InvocationError):
        details["message"] = error.message
        if error.type:
            details |= {"type": error.type, "traceback": error.traceback}
    class_names = " ".join(cls.__name__ for cls in type(error).__mro__ if issubclass(cls, PerdureError))
    return msgspec.json.encode({"error": {k: _escape_surrogates(text) for k, text in details.items()}}), class_names


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def decode_error(body: bytes, class_names: str) -> PerdureError:
    details = codec.loads(body)["error"]
    classes_by_name = {cls.__name__: cls for cls in _iterate_subclasses(PerdureError)}
    cls = next(classes_by_name[name] for name in class_names.split() if name in classes_by_name)
    if issubclass(cls, InvocationError):
        return InvocationError(
            details["code"], details.get("type", ""), details["message"], details.get("traceback", "")
        )
    # Bypasses `__init__`, whose parameters differ between classes.
    error = cls.__new__(cls, details["message"])
    error.code = details["code"]
    return error


def _iterate_subclasses(cls: type[PerdureError]) -> Iterator[type[PerdureError]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _iterate_subclasses(subclass)
