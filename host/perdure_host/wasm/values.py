"""Component values as Python values, read and written in the C API's memory layout.

| WIT              | Python                                                            |
| ---------------- | ----------------------------------------------------------------- |
| list<u8>         | bytes; an empty list of any type arrives as b""                   |
| record, tuple    | a tuple of the fields in order; extra trailing fields are ignored |
| variant, result  | (case, payload), where a result's case is "ok" or "err"           |
| enum, flags      | a name, a collection of names                                     |
| option           | None or the value                                                 |
| own, borrow      | any object; see `resources`                                       |

A value is 32 bytes: its kind at 0 and its payload at 8. Values are built in memory that Python owns
and that a `keep` list holds alive; wasmtime either borrows them or gets one deep copy.
"""

from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any

from .capi import BYTES_OFFSET, MEMORY, val_clone
from .resources import Resources
from .signature import (
    ENUM,
    FLAGS,
    LIST,
    OPTION,
    RECORD,
    RESOURCE,
    RESULT,
    STRING,
    TUPLE,
    U8,
    U32,
    U64,
    VARIANT,
    ValueType,
)

SIZE = 32
_TEXTS = frozenset((STRING, ENUM))
# In the order of their kinds.
_SCALARS = [Struct(f"=B7x{code}{24 - Struct(code).size}x") for code in "?bBhHiIqQfd"]
_UNSIGNED_MASKS = {U32: 2**32 - 1, U64: 2**64 - 1}
_WORDS = Struct("=B7xQQQ")
_NAME = Struct("=QQ")
_RESULT = Struct("=B7x?7xQ8x")
_FIELD_SIZE = _NAME.size + SIZE

Lift = Callable[[int, Resources], Sequence[Any]]
Lower = Callable[[Any, list[object], Resources], bytes]
Write = Callable[[Any, int, Resources], None]


def _read_text(size: int, address: int) -> str:
    return str(MEMORY[address : address + size], "utf-8")


def lift_value(address: int, resources: Resources) -> Any:
    """Reads the value at `address`. Values carry their own kind, so no type is needed."""
    kind, first, second, third = _WORDS.unpack_from(MEMORY, address)
    if kind in _TEXTS:
        return str(MEMORY[second : second + first], "utf-8")
    if kind < len(_SCALARS):
        return _SCALARS[kind].unpack_from(MEMORY, address)[1]
    if kind == RESULT:
        return "ok" if MEMORY[address + 8] else "err", lift_value(second, resources) if second else None
    if kind == RESOURCE:
        return resources.borrow_handle(first)
    if kind == OPTION:
        return lift_value(first, resources) if first else None
    if kind == LIST:
        if not first:
            return b""
        if MEMORY[second] == U8:
            return bytes(MEMORY[second : second + first * SIZE])[8::SIZE]
        return lift_all(second, first, resources)
    if kind == TUPLE:
        return tuple(lift_all(second, first, resources))
    if kind == RECORD:
        return tuple([lift_value(second + i * _FIELD_SIZE + _NAME.size, resources) for i in range(first)])
    if kind == VARIANT:
        return _read_text(first, second), lift_value(third, resources) if third else None
    if kind == FLAGS:
        return frozenset(_read_text(*_NAME.unpack_from(MEMORY, second + i * _NAME.size)) for i in range(first))
    raise TypeError(f"component values of kind {kind} are not supported")


def lift_all(address: int, count: int, resources: Resources) -> list[Any]:
    lifted: list[Any] = []
    for kind, first, second, _ in _WORDS.iter_unpack(MEMORY[address : address + count * SIZE]):
        # A call of `lift_value` would double the cost of the most frequent kinds.
        if kind in _TEXTS:
            lifted.append(str(MEMORY[second : second + first], "utf-8"))
        elif kind in _UNSIGNED_MASKS:
            lifted.append(first & _UNSIGNED_MASKS[kind])
        elif kind == RESOURCE:
            lifted.append(resources.borrow_handle(first))
        else:
            lifted.append(lift_value(address, resources))
        address += SIZE
    return lifted


def build_lifter(types: list[ValueType]) -> Lift:
    """Builds the function that reads consecutive values of `types`. Scalars alone take a single step."""
    count = len(types)
    if any(ty.kind not in range(len(_SCALARS)) for ty in types):
        return lambda address, resources: lift_all(address, count, resources)
    unpack_from = Struct("=" + "".join(_SCALARS[ty.kind].format.replace("=B7x", "8x") for ty in types)).unpack_from
    return lambda address, _: unpack_from(MEMORY, address)


def _pin_bytes(data: bytes, keep: list[object]) -> int:
    keep.append(data)
    return id(data) + BYTES_OFFSET


class _Name:
    """A field or case name, as the `wasm_name_t` in `.packed`."""

    def __init__(self, name: str) -> None:
        self._data = name.encode()
        self.size, self.address = len(self._data), id(self._data) + BYTES_OFFSET
        self.packed = _NAME.pack(self.size, self.address)


def _lower_text(kind: int) -> Lower:
    def lower_value(value: str, keep: list[object], _: Resources) -> bytes:
        data = value.encode()
        keep.append(data)
        return _WORDS.pack(kind, len(data), id(data) + BYTES_OFFSET, 0)

    return lower_value


def _lower_bytes(value: bytes, keep: list[object], _: Resources) -> bytes:
    items = bytearray(_SCALARS[U8].pack(U8, 0)) * len(value)
    items[8::SIZE] = value
    return _WORDS.pack(LIST, len(value), _pin_bytes(bytes(items), keep), 0)


def _lower_resource(value: object, keep: list[object], resources: Resources) -> bytes:
    handle = resources.create_handle(value)
    keep.append(handle)
    return _WORDS.pack(RESOURCE, handle.address, 0, 0)


def _build_payload_lowerer(ty: ValueType | None) -> Callable[[Any, list[object], Resources], int]:
    """Lowers a payload and returns its address, or null where the type has no payload."""
    if ty is None:
        return lambda value, keep, resources: 0
    lower_value = build_lowerer(ty)

    def lower_payload(value: Any, keep: list[object], resources: Resources) -> int:
        keep.append(data := lower_value(value, keep, resources))
        return id(data) + BYTES_OFFSET

    return lower_payload


def _lower_sequence(kind: int, parts: list[tuple[_Name | None, Lower]]) -> Lower:
    def lower_value(value: Any, keep: list[object], resources: Resources) -> bytes:
        items = b"".join(
            [
                (name.packed if name else b"") + lower_part(value[i], keep, resources)
                for i, (name, lower_part) in enumerate(parts)
            ]
        )
        return _WORDS.pack(kind, len(parts), _pin_bytes(items, keep), 0)

    return lower_value


def build_lowerer(ty: ValueType) -> Lower:
    """Builds the function that turns a Python value into the 32 bytes of a `ty`."""
    kind = ty.kind
    if kind in _TEXTS:
        return _lower_text(kind)
    if kind == RESOURCE:
        return _lower_resource
    if kind == LIST:
        return _build_list_lowerer(ty.get_member("element"))
    if kind in (RECORD, TUPLE):
        parts = [(_Name(name) if kind == RECORD else None, build_lowerer(ty.get_member(name))) for name in ty.members]
        return _lower_sequence(kind, parts)
    names = {name: _Name(name) for name in ty.members}
    payloads = {name: _build_payload_lowerer(payload) for name, payload in ty.members.items()}
    if kind == OPTION:
        some = payloads["some"]
        return lambda value, keep, resources: _WORDS.pack(
            OPTION, 0 if value is None else some(value, keep, resources), 0, 0
        )
    if kind == RESULT:
        return lambda value, keep, resources: _RESULT.pack(
            RESULT, value[0] == "ok", payloads[value[0]](value[1], keep, resources)
        )
    if kind == VARIANT:
        return lambda value, keep, resources: _WORDS.pack(
            VARIANT, names[value[0]].size, names[value[0]].address, payloads[value[0]](value[1], keep, resources)
        )
    if kind == FLAGS:
        return lambda value, keep, _: _WORDS.pack(
            FLAGS, len(value), _pin_bytes(b"".join([names[name].packed for name in value]), keep), 0
        )
    if kind not in range(len(_SCALARS)):
        raise TypeError(f"component values of kind {kind} are not supported")
    pack = _SCALARS[kind].pack
    return lambda value, keep, resources: pack(kind, value)


def _build_list_lowerer(element: ValueType) -> Lower:
    if element.kind == U8:
        return _lower_bytes
    lower_item = build_lowerer(element)
    return lambda value, keep, resources: _WORDS.pack(
        LIST, len(value), _pin_bytes(b"".join([lower_item(item, keep, resources) for item in value]), keep), 0
    )


def build_writer(ty: ValueType | None) -> Write:
    """Builds the function that stores a host call's result where wasmtime will take ownership of it."""
    if ty is None:
        return lambda value, address, resources: None
    if (kind := ty.kind) in range(len(_SCALARS)):
        pack_into = _SCALARS[kind].pack_into
        return lambda value, address, resources: pack_into(MEMORY, address, kind, value)
    if kind == RECORD and list(ty.members.values()) == [ValueType(U64), ValueType(U32)]:
        return _build_datetime_writer(list(map(_Name, ty.members)))
    lower_value = build_lowerer(ty)

    def write(value: Any, address: int, resources: Resources) -> None:
        keep: list[object] = []
        val_clone(lower_value(value, keep, resources), address)

    return write


def _build_datetime_writer(names: list[_Name]) -> Write:
    """A fast path for `time.time()`, the most frequent host call, to which the general path would add a third."""
    pack = Struct("=16sB7xQ16x16sB7xI20x").pack
    seconds, nanoseconds = names

    def write(value: tuple[int, int], address: int, _: Resources) -> None:
        fields = pack(seconds.packed, U64, value[0], nanoseconds.packed, U32, value[1])
        val_clone(_WORDS.pack(RECORD, 2, id(fields) + BYTES_OFFSET, 0), address)

    return write
