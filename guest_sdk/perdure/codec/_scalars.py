"""Codecs for scalars. No conversion is lossy: 3.0 and True are rejected as an int, and 2**53 + 1 as a float."""

import binascii
import math
from collections.abc import Callable, Iterable
from enum import Enum, Flag
from functools import cache
from types import NoneType
from typing import Any

from . import _times
from ._core import Codec, Rank, Schema, Traversal
from ._errors import CodecError, format_value

_JSON_TYPES = {NoneType: "null", bool: "boolean", int: "integer", str: "string"}
_NOT_FINITE = ("Infinity", "-Infinity", "NaN", "inf", "-inf", "nan")


class Primitive(Codec):
    rank = Rank.PLAIN

    def __init__(self, cls: type) -> None:
        self.name = self.tag = "None" if cls is NoneType else cls.__name__
        self.classes = (cls,)
        self.kinds = self.plain = frozenset(self.classes)
        self.textual = cls is str

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if type(value) in self.plain:
            return value
        self.check_subclass(value, traversal)
        return str.__str__(value) if self.textual else int.__int__(value)

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        if type(data) not in self.plain and type(data := self.strip_tag(data)) not in self.plain:
            raise self.create_mismatch_error(data)
        return data

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": _JSON_TYPES[self.classes[0]]}


class Float(Codec):
    """Accepts an int too, as a type checker does. In state it stays an int; elsewhere it is converted to a float."""

    name = tag = "float"
    classes = (float, int)
    kinds = frozenset({float, int, str})
    rank = Rank.FLOAT

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if type(value) is not float:
            if type(value) is not int:
                self.check_subclass(value, traversal)
            if isinstance(value, int):
                return self._from_int(value, traversal)
            value = float(value)
        if math.isfinite(value):
            return value
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        if type(data) is not float:
            data = self.strip_tag(data)
            if type(data) is int:
                return self._from_int(data, traversal)
            if data in _NOT_FINITE:
                return float(data)
            if type(data) is not float:
                raise self.create_mismatch_error(data)
        if not math.isfinite(data):
            raise CodecError('the number is out of range for a float; infinity is written "Infinity"')
        return data

    @staticmethod
    def _from_int(value: int, traversal: Traversal) -> float:
        if traversal.state:
            return value
        try:
            if float(value) == value:
                return float(value)
        except OverflowError:
            pass
        raise CodecError(f"expected float, got int {format_value(value)}, which no float holds exactly")

    def accepts_json_kind(self, data: Any) -> bool:
        return data in _NOT_FINITE if type(data) is str else super().accepts_json_kind(data)

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"anyOf": [{"type": "number"}, {"enum": list(_NOT_FINITE[:3])}]}


class _Leaf(Codec):
    """A type that is cheap to read, so `accepts_json_kind` tries reading it."""

    def accepts_json_kind(self, data: Any) -> bool:
        try:
            self.read(data, 0, Traversal(state=False))
        except CodecError:
            return False
        return True


class Text(_Leaf):
    """A type that is written as a string."""

    kinds = frozenset({str})
    textual = True

    def __init__(
        self,
        cls: type,
        to_text: Callable[[Any], str],
        parse: Callable[[str], Any],
        example: str,
        **hints: str,
    ) -> None:
        self.name = self.tag = cls.__name__
        self.classes = (cls,)
        self._to_text, self._parse, self._example, self._hints = to_text, parse, example, hints
        self._has_zone = hasattr(cls, "tzinfo")

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if type(value) is not self.classes[0]:
            # A subclass may hold more than the text does, as a datetime holds more than a date.
            raise (
                self.create_subclass_error(value)
                if isinstance(value, self.classes)
                else self.create_mismatch_error(value)
            )
        if self._has_zone and (traversal.state or traversal.exact):
            return self._to_text(value) + _times.get_state_suffix(value)
        return self._to_text(value)

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        if type(data) is not str and type(data := self.strip_tag(data)) is not str:
            raise self._create_format_error(data)
        try:
            return self._parse(data)
        except _times.OffsetConflict as conflict:
            # A zone's rules can change after a save. A datetime is defined by its wall time, so that is kept.
            if traversal.state:
                return conflict.wall_time
            raise
        except CodecError:
            raise
        except ValueError, ArithmeticError:
            raise self._create_format_error(data) from None

    def _create_format_error(self, data: Any) -> CodecError:
        return CodecError(f"{self.create_mismatch_error(data)}; write it as {self._example}")

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": "string", **self._hints}


class _Binary(Text):
    def __init__(self, cls: type) -> None:
        super().__init__(
            cls,
            lambda value: binascii.b2a_base64(value, newline=False).decode(),
            lambda text: cls(binascii.a2b_base64(text, strict_mode=True)),
            'a base64 string such as "aGk="',
            contentEncoding="base64",
        )

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if traversal.state and type(value) is bytearray:
            traversal.register_mutable(value)
        elif not traversal.state and isinstance(value, bytes | bytearray):
            return self._to_text(value)
        return super().write(value, depth, traversal)

    def accepts_tag(self, tag: str) -> bool:
        return tag in ("bytes", "bytearray")


class _Decimal(Text):
    """Also reads JSON integers. It rejects other numbers, since parsing them as floats may have dropped digits."""

    kinds = frozenset({str, int})

    def __init__(self) -> None:
        from decimal import Context, Decimal, InvalidOperation

        # The user's own context might turn bad text into NaN, or change the formatting.
        context = Context(capitals=1, traps=[InvalidOperation])
        example = 'a string such as "1.10", which keeps every digit'
        super().__init__(Decimal, context.to_sci_string, lambda text: Decimal(text, context), example, format="decimal")

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        return self._parse(data) if type(data) is int else super().read(data, depth, traversal)  # type: ignore[arg-type]


def _create_uuid_codec() -> Codec:
    from uuid import UUID

    return Text(UUID, str, UUID, 'a string such as "123e4567-e89b-12d3-a456-426614174000"', format="uuid")


class Enumeration(_Leaf):
    """Encodes a member by value, or by name if some member's value is not a JSON scalar."""

    def __init__(self, cls: type[Enum]) -> None:
        self.name = self.tag = cls.__name__
        self.classes = (cls,)
        members = list(cls.__members__.values())
        by_value = all(_is_json_scalar(member.value) for member in members)
        self._written = {member.name: member.value if by_value else member.name for member in members}
        self._members = {(type(data), data): cls[name] for name, data in self._written.items()}
        self.kinds = frozenset(kind for kind, _ in self._members)
        self.textual = self.kinds == {str}

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if not isinstance(value, Enum) or type(value) not in self.classes or value._name_ not in self._written:
            raise self.create_mismatch_error(value)
        return self._written[value._name_]

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        data = self.strip_tag(data)
        if type(data) in self.kinds and (type(data), data) in self._members:
            return self._members[type(data), data]
        raise CodecError(
            f"{self.create_mismatch_error(data)}; use one of {', '.join(map(format_value, self._written.values()))}"
        )

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return self.add_definition(definitions, lambda: {"enum": list(self._written.values())})


class Flags(_Leaf):
    kinds = frozenset({int})

    def __init__(self, cls: type[Flag]) -> None:
        self.name = self.tag = cls.__name__
        self.classes = (cls,)

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if not isinstance(value, Flag) or type(value) not in self.classes:
            raise self.create_mismatch_error(value)
        return value._value_

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        data = self.strip_tag(data)
        try:
            # Some flag classes silently drop unknown bits.
            if type(data) is int and (flags := self.classes[0](data))._value_ == data:
                return flags
        except ValueError, AttributeError:
            pass
        raise self.create_mismatch_error(data)

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return self.add_definition(definitions, lambda: {"type": "integer"})


class Literals(_Leaf):
    """A subset of the values of one scalar type."""

    def __init__(self, base: Codec, values: Iterable[Any]) -> None:
        self._base = base
        self._written = {value: base.encode(value) for value in values}
        shown = (str(value) if isinstance(value, Enum) else repr(value) for value in self._written)
        self.name = f"Literal[{', '.join(sorted(shown))}]"
        self.tag, self.classes, self.kinds = base.tag, base.classes, base.kinds
        self.rank, self.textual = base.rank, base.textual

    def accepts_value(self, value: Any) -> bool:
        return type(value) is self.classes[0] and value in self._written

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if not self.accepts_value(value):
            raise self.create_mismatch_error(value)
        return self._written[value]

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        try:
            if (value := self._base.read(data, depth, traversal)) in self._written:
                return value
        except CodecError:
            pass
        raise self.create_mismatch_error(data)

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"enum": list(self._written.values())}


def _is_json_scalar(value: Any) -> bool:
    return type(value) in _JSON_TYPES or (type(value) is float and math.isfinite(value))


def _get_time_builder(name: str) -> Callable[[], Codec]:
    cls, to_text, parse, example, schema_format = _times.FORMS[name]
    return lambda: Text(cls, to_text, parse, f'an ISO 8601 string such as "{example}"', format=schema_format)


# Keyed by name, so that `decimal` and `uuid` are imported only by programs that use them.
_BUILDERS: dict[str, tuple[str, Callable[[], Codec]]] = {
    "NoneType": ("builtins", lambda: Primitive(NoneType)),
    "bool": ("builtins", lambda: Primitive(bool)),
    "int": ("builtins", lambda: Primitive(int)),
    "str": ("builtins", lambda: Primitive(str)),
    "float": ("builtins", Float),
    "bytes": ("builtins", lambda: _Binary(bytes)),
    "bytearray": ("builtins", lambda: _Binary(bytearray)),
    "Decimal": ("decimal", _Decimal),
    "UUID": ("uuid", _create_uuid_codec),
    **{name: ("datetime", _get_time_builder(name)) for name in _times.FORMS},
}
SCALAR_TAGS = frozenset(_BUILDERS)


@cache
def get_scalar_codec(tag: str) -> Codec:
    return _BUILDERS[tag][1]()


def find_scalar_codec(cls: type) -> Codec | None:
    """Return the codec of a standard scalar type, or None for any other class."""
    if cls.__name__ in _BUILDERS and _BUILDERS[cls.__name__][0] == cls.__module__:
        return get_scalar_codec(cls.__name__)
    return None


@cache
def get_enum_codec(cls: type[Enum]) -> Codec:
    return Flags(cls) if issubclass(cls, Flag) else Enumeration(cls)
