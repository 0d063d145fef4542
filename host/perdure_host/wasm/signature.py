"""A component's imports and exports as plain data, which is cached with its machine code.

Loading a compiled component therefore needs neither wasmtime's Python wrapper nor its slow type reflection.
"""

import msgspec

#: The kinds of `wasmtime_component_val_t`.
BOOL, S8, U8, S16, U16, S32, U32, S64, U64, F32, F64, CHAR = range(12)
STRING, LIST, RECORD, TUPLE, VARIANT, ENUM, OPTION, RESULT, FLAGS, RESOURCE = range(12, 22)
#: A type that the host never passes to a guest, such as a borrow.
UNSUPPORTED = -1


class ValueType(msgspec.Struct, array_like=True, frozen=True):
    kind: int
    #: The fields, cases, flags or elements, by name or by position. None is a case with no payload.
    members: dict[str, ValueType | None] = {}

    def get_member(self, name: str) -> ValueType:
        member = self.members[name]
        assert member is not None
        return member


class FunctionType(msgspec.Struct, array_like=True, frozen=True):
    parameters: list[ValueType]
    result: ValueType | None


class InterfaceType(msgspec.Struct, array_like=True, frozen=True):
    functions: dict[str, FunctionType]
    resources: list[str]


class Signature(msgspec.Struct, array_like=True, frozen=True):
    """The keys are exact names. None is an item that is not an interface."""

    imports: dict[str, InterfaceType | None]
    exports: dict[str, InterfaceType | None]
