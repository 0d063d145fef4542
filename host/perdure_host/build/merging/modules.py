"""Combines instances of core modules into one module that has no imports.

It calls each host function through a table of its own, which a second module fills. Functions that nothing reaches are
left out, and a global that no remaining function sets is replaced by its value.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from perdure_host.build.extensions.binary import (
    HEADER,
    ImportEntry,
    Reader,
    SectionId,
    SymbolKind,
    WasmModule,
    encode_sections,
    encode_sized,
    encode_unsigned,
    encode_vector,
)

from .instructions import Operand, SplitBody, read_value_type, split_body

#: The name of the table of host functions, in the merged module's exports and in the second module's imports.
HOST_TABLE_NAME = "host"
_FUNCTION_TYPE, _FUNCTION_REFERENCE, _END = b"\x60", b"\x70", b"\x0b"
_I32_CONST, _GLOBAL_GET, _GLOBAL_SET, _LOCAL_GET, _CALL_INDIRECT = b"\x41", b"\x23", b"\x24", b"\x20", b"\x11"
_I32_ADD = b"\x6a"
_CONSTANT = re.compile(rb"[\x41\x42][\x80-\xff]*[\x00-\x7f]|\x43.{4}|\x44.{8}", re.DOTALL)
# The flags of element segments that list function indexes.
_ACTIVE_IN_TABLE_0, _ACTIVE, _DECLARATIVE = 0, 2, 3


class Symbol(NamedTuple):
    kind: SymbolKind
    #: Numbers the symbols of one kind across all instances.
    number: int


class HostFunction(NamedTuple):
    #: Its index among the component's core functions.
    core_index: int


class _Scope(NamedTuple):
    """The index spaces of one instance, with the number for each index."""

    types: list[int]
    symbols: dict[SymbolKind, list[int]]


class _Function(NamedTuple):
    type_index: int
    body: bytes
    scope: _Scope


class _Global(NamedTuple):
    encoded_type: bytes
    constant: bytes


def _encode_signed(value: int) -> bytes:
    """Raises ValueError if `value` is negative."""
    encoded = encode_unsigned(value)
    return encoded[:-1] + bytes([encoded[-1] | 0x80, 0]) if encoded[-1] & 0x40 else encoded


def _read_function_type(reader: Reader) -> bytes:
    start = reader.offset
    reader.skip_expected(_FUNCTION_TYPE)
    for _parameters_and_results in range(2):
        reader.read_vector(read_value_type)
    return reader.data[start : reader.offset]


def _read_limits(reader: Reader) -> bytes:
    start, has_maximum = reader.offset, reader.read_byte()
    if has_maximum > 1:
        raise ValueError(f"limits with the flags {has_maximum} are not supported")
    for _ in range(1 + has_maximum):
        reader.read_unsigned()
    return reader.data[start : reader.offset]


def _encode_segment(table: int, offset: int, functions: Iterable[int]) -> bytes:
    location = encode_unsigned(table) + _I32_CONST + _encode_signed(offset) + _END
    return bytes([_ACTIVE]) + location + b"\0" + encode_vector(list(map(encode_unsigned, functions)))


def _encode_module(vectors: Mapping[SectionId, Sequence[bytes] | bytes]) -> bytes:
    return HEADER + encode_sections(
        (section, items if isinstance(items, bytes) else encode_vector(items))
        for section, items in vectors.items()
        if items
    )


class ModuleMerger:
    """Its methods raise ValueError or IndexError for a module that it does not support."""

    def __init__(self) -> None:
        self._types: dict[bytes, int] = {}
        self._functions: list[_Function] = []
        self._globals: list[_Global] = []
        self._memories: list[bytes] = []
        self._tags: list[bytes] = []
        # Table 0 is that of the host functions, whose size is known only at the end.
        self._tables: list[bytes] = [b""]
        self._elements: dict[tuple[int, int], int] = {}
        self._start_functions: list[int] = []
        #: The number of the function that calls each host function, in the order of their table.
        self.host_stubs: dict[HostFunction, int] = {}

    def add_instance(
        self, module: WasmModule, resolve_import: Callable[[ImportEntry], Symbol | HostFunction]
    ) -> dict[str, Symbol]:
        """Returns the instance's exports."""
        if module.read_items(SectionId.DATA, Reader.read_byte):
            raise ValueError("a module has data segments")
        encoded_types = module.read_items(SectionId.TYPE, _read_function_type)
        types = [self._types.setdefault(encoded, len(self._types)) for encoded in encoded_types]
        scope = _Scope(types, {kind: [] for kind in SymbolKind})
        for entry in module.imports:
            if isinstance(symbol := resolve_import(entry), HostFunction):
                symbol = self._add_host_stub(symbol, encoded_types[Reader(entry.encoded_type).read_unsigned()])
            if symbol.kind is not entry.kind:
                raise ValueError(f"the import {entry.name} has another kind than its definition")
            scope.symbols[entry.kind].append(symbol.number)
        self._add_definitions(module, scope)
        module.read_items(SectionId.ELEMENT, lambda reader: self._apply_segment(reader, scope))
        if start := module.get_section(SectionId.START):
            self._start_functions.append(scope.symbols[SymbolKind.FUNCTION][Reader(start).read_unsigned()])
        return {each.name: Symbol(each.kind, scope.symbols[each.kind][each.index]) for each in module.exports}

    def _add_definitions(self, module: WasmModule, scope: _Scope) -> None:
        def add_items[T](kind: SymbolKind, definitions: list[T], items: list[T]) -> None:
            scope.symbols[kind] += range(len(definitions), len(definitions) + len(items))
            definitions += items

        def read_table(reader: Reader) -> bytes:
            return bytes([read_value_type(reader)]) + _read_limits(reader)

        def read_global(reader: Reader) -> _Global:
            return _Global(bytes([read_value_type(reader), reader.read_byte()]), self._evaluate_constant(reader, scope))

        def read_tag(reader: Reader) -> bytes:
            return bytes([reader.read_byte()]) + encode_unsigned(scope.types[reader.read_unsigned()])

        signatures = zip(module.read_items(SectionId.FUNCTION, Reader.read_unsigned), module.bodies, strict=True)
        functions = [_Function(scope.types[index], body, scope) for index, body in signatures]
        add_items(SymbolKind.FUNCTION, self._functions, functions)
        add_items(SymbolKind.TABLE, self._tables, module.read_items(SectionId.TABLE, read_table))
        add_items(SymbolKind.MEMORY, self._memories, module.read_items(SectionId.MEMORY, _read_limits))
        add_items(SymbolKind.GLOBAL, self._globals, module.read_items(SectionId.GLOBAL, read_global))
        add_items(SymbolKind.TAG, self._tags, module.read_items(SectionId.TAG, read_tag))
        if len(self._memories) > 1:
            raise ValueError("there are several memories")

    def _evaluate_constant(self, reader: Reader, scope: _Scope) -> bytes:
        """Reads an initializer, and returns one instruction that has its value."""
        stack: list[bytes] = []
        while (opcode := bytes([reader.read_byte()])) != _END:
            if opcode == _GLOBAL_GET:
                stack.append(self._globals[scope.symbols[SymbolKind.GLOBAL][reader.read_unsigned()]].constant)
            elif opcode == _I32_ADD:
                total = sum(Reader(stack.pop(), 1).read_signed() for _ in range(2))
                stack.append(_I32_CONST + _encode_signed(total))
            elif constant := _CONSTANT.match(reader.data, reader.offset - 1):
                stack.append(constant[0])
                reader.offset = constant.end()
            else:
                raise ValueError(f"an initializer has the opcode {opcode.hex()}")
        return stack.pop()

    def _add_host_stub(self, function: HostFunction, encoded_type: bytes) -> Symbol:
        if function not in self.host_stubs:
            parameter_count, type_index = Reader(encoded_type, 1).read_unsigned(), self._types[encoded_type]
            arguments = b"".join(_LOCAL_GET + encode_unsigned(index) for index in range(parameter_count))
            call = _I32_CONST + _encode_signed(len(self.host_stubs)) + _CALL_INDIRECT + b"\0\0"
            self.host_stubs[function] = len(self._functions)
            scope = _Scope([type_index], {SymbolKind.TABLE: [0]})
            self._functions.append(_Function(type_index, b"\0" + arguments + call + _END, scope))
        return Symbol(SymbolKind.FUNCTION, self.host_stubs[function])

    def _apply_segment(self, reader: Reader, scope: _Scope) -> None:
        if (flags := reader.read_unsigned()) == _DECLARATIVE:
            reader.skip_expected(b"\0")
            reader.read_vector(Reader.read_unsigned)
            return
        if flags not in (_ACTIVE_IN_TABLE_0, _ACTIVE):
            raise ValueError(f"an element segment with the flags {flags} is not supported")
        table = scope.symbols[SymbolKind.TABLE][reader.read_unsigned() if flags == _ACTIVE else 0]
        constant = self._evaluate_constant(reader, scope)
        reader.skip_expected(b"\0" if flags == _ACTIVE else b"")
        for offset, index in enumerate(reader.read_vector(Reader.read_unsigned), Reader(constant, 1).read_signed()):
            self._elements[table, offset] = scope.symbols[SymbolKind.FUNCTION][index]

    def _split_reachable(self, roots: Iterable[int]) -> dict[int, SplitBody]:
        """Returns the bodies that `roots` lead to, by function number and in that order."""
        bodies, pending = dict[int, SplitBody](), list(roots)
        while pending:
            if (number := pending.pop()) not in bodies:
                _, body, scope = self._functions[number]
                bodies[number] = split_body(body)
                pending += (
                    scope.symbols[SymbolKind.FUNCTION][target]
                    for _, operand, target in bodies[number].references
                    if operand is Operand.FUNCTION or operand is Operand.FUNCTION_REFERENCE
                )
        return dict(sorted(bodies.items()))

    def _collect_targets(self, bodies: Mapping[int, SplitBody], operand: Operand, kind: SymbolKind) -> list[int]:
        numbers = {
            self._functions[number].scope.symbols[kind][reference.target]
            for number, body in bodies.items()
            for reference in body.references
            if reference.operand is operand
        }
        return sorted(numbers)

    def _encode_body(
        self, body: SplitBody, scope: _Scope, function_indexes: Mapping[int, int], global_indexes: Mapping[int, int]
    ) -> bytes:
        parts: list[bytes] = []
        for code, operand, target in body.references:
            match operand:
                case Operand.FUNCTION | Operand.FUNCTION_REFERENCE:
                    encoded = encode_unsigned(function_indexes[scope.symbols[SymbolKind.FUNCTION][target]])
                case Operand.GLOBAL_GET | Operand.GLOBAL_SET:
                    opcode = _GLOBAL_GET if operand is Operand.GLOBAL_GET else _GLOBAL_SET
                    index = global_indexes.get(number := scope.symbols[SymbolKind.GLOBAL][target])
                    encoded = self._globals[number].constant if index is None else opcode + encode_unsigned(index)
                case Operand.TYPE:
                    encoded = encode_unsigned(scope.types[target])
                case Operand.BLOCK_TYPE:
                    encoded = _encode_signed(scope.types[target])
                case Operand.TABLE | Operand.TAG:
                    kind = SymbolKind.TABLE if operand is Operand.TABLE else SymbolKind.TAG
                    encoded = encode_unsigned(scope.symbols[kind][target])
            parts += code, encoded
        return encode_sized(b"".join(parts) + body.final_code)

    def _encode_segments(self, function_indexes: Mapping[int, int]) -> list[bytes]:
        segments, slots = [], sorted(self._elements)
        for _, run in itertools.groupby(enumerate(slots), lambda item: (item[1][0], item[1][1] - item[0])):
            adjacent = [slot for _, slot in run]
            segments.append(_encode_segment(*adjacent[0], (function_indexes[self._elements[at]] for at in adjacent)))
        return segments

    def _encode_host_table(self) -> bytes:
        return _FUNCTION_REFERENCE + b"\1" + 2 * encode_unsigned(len(self.host_stubs))

    def encode_merged(self, exports: Mapping[str, Symbol]) -> bytes:
        """`exports` may have any global, since nothing outside the module reads its value."""
        if len(self._start_functions) > 1:
            raise ValueError("there are several start functions")
        exported_functions = (number for kind, number in exports.values() if kind is SymbolKind.FUNCTION)
        bodies = self._split_reachable([*exported_functions, *self._elements.values(), *self._start_functions])
        function_indexes = {number: index for index, number in enumerate(bodies)}
        variables = self._collect_targets(bodies, Operand.GLOBAL_SET, SymbolKind.GLOBAL) or range(len(self._globals))
        global_indexes = {number: index for index, number in enumerate(variables)}
        declared = self._collect_targets(bodies, Operand.FUNCTION_REFERENCE, SymbolKind.FUNCTION)

        def encode_function(number: int) -> bytes:
            return encode_unsigned(function_indexes[number])

        def encode_export(name: str, kind: SymbolKind, number: int) -> bytes:
            index = function_indexes[number] if kind is SymbolKind.FUNCTION else number * (kind != SymbolKind.GLOBAL)
            return encode_sized(name.encode()) + bytes([kind]) + encode_unsigned(index)

        all_exports = {**exports, HOST_TABLE_NAME: Symbol(SymbolKind.TABLE, 0)}
        declarations = bytes([_DECLARATIVE, 0]) + encode_vector(list(map(encode_function, declared)))
        return _encode_module(
            {
                SectionId.TYPE: list(self._types),
                SectionId.FUNCTION: [encode_unsigned(self._functions[number].type_index) for number in bodies],
                SectionId.TABLE: [self._encode_host_table(), *self._tables[1:]],
                SectionId.MEMORY: self._memories,
                SectionId.TAG: self._tags,
                SectionId.GLOBAL: [b"".join(self._globals[number]) + _END for number in variables],
                SectionId.EXPORT: [encode_export(name, *symbol) for name, symbol in all_exports.items()],
                SectionId.START: b"".join(map(encode_function, self._start_functions)),
                SectionId.ELEMENT: [*self._encode_segments(function_indexes), declarations],
                SectionId.CODE: [
                    self._encode_body(body, self._functions[number].scope, function_indexes, global_indexes)
                    for number, body in bodies.items()
                ],
            }
        )

    def encode_table_filler(self) -> bytes:
        """Returns the module that imports each host function, named by its position, and stores it in the table."""

        def encode_import(name: str, kind: SymbolKind, encoded_type: bytes) -> bytes:
            return encode_sized(b"") + encode_sized(name.encode()) + bytes([kind]) + encoded_type

        imports = [
            encode_import(str(position), SymbolKind.FUNCTION, encode_unsigned(self._functions[number].type_index))
            for position, number in enumerate(self.host_stubs.values())
        ]
        return _encode_module(
            {
                SectionId.TYPE: list(self._types),
                SectionId.IMPORT: [
                    *imports,
                    encode_import(HOST_TABLE_NAME, SymbolKind.TABLE, self._encode_host_table()),
                ],
                SectionId.ELEMENT: [_encode_segment(0, 0, range(len(imports)))],
            }
        )
