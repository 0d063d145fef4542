"""Reads and writes the parts of the WebAssembly binary format that the build changes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

HEADER = b"\0asm\1\0\0\0"
_HAS_MAXIMUM_FLAG = 1


class SectionId(IntEnum):
    CUSTOM = 0
    TYPE = 1
    IMPORT = 2
    FUNCTION = 3
    TABLE = 4
    MEMORY = 5
    GLOBAL = 6
    EXPORT = 7
    START = 8
    ELEMENT = 9
    CODE = 10
    DATA = 11
    DATA_COUNT = 12
    TAG = 13


class SymbolKind(IntEnum):
    FUNCTION = 0
    TABLE = 1
    MEMORY = 2
    GLOBAL = 3
    TAG = 4


@dataclass
class ImportEntry:
    module: str
    name: str
    kind: SymbolKind
    encoded_type: bytes


@dataclass
class ExportEntry:
    name: str
    kind: SymbolKind
    index: int


class Reader:
    """A cursor over `data`. Reading past the end raises IndexError."""

    def __init__(self, data: bytes, offset: int = 0) -> None:
        self.data, self.offset = data, offset

    def read_byte(self) -> int:
        self.offset += 1
        return self.data[self.offset - 1]

    def read_unsigned(self) -> int:
        """Read an unsigned LEB128 integer."""
        value = shift = 0
        while (byte := self.read_byte()) & 0x80:
            value |= (byte & 0x7F) << shift
            shift += 7
        return value | byte << shift

    def read_signed(self) -> int:
        """Read a signed LEB128 integer."""
        start = self.offset
        value, bit_count = self.read_unsigned(), 7 * (self.offset - start)
        return value - (value >> bit_count - 1 << bit_count)

    def skip_expected(self, expected: bytes) -> None:
        if not self.data.startswith(expected, self.offset):
            raise ValueError(f"expected {expected!r} at offset {self.offset}")
        self.offset += len(expected)

    def read_vector[T](self, read_item: Callable[[Reader], T]) -> list[T]:
        return [read_item(self) for _ in range(self.read_unsigned())]

    def read_sized(self) -> bytes:
        """Read a length, and then that many bytes."""
        length = self.read_unsigned()
        self.offset += length
        if self.offset > len(self.data):
            raise IndexError(f"{length} bytes at offset {self.offset - length} extend past the end")
        return self.data[self.offset - length : self.offset]


def encode_unsigned(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def encode_sized(data: bytes) -> bytes:
    return encode_unsigned(len(data)) + data


def encode_vector(items: Sequence[bytes]) -> bytes:
    return encode_unsigned(len(items)) + b"".join(items)


def read_sections(binary: bytes) -> list[tuple[int, bytes]]:
    """Return the id and the content of each section of a module or component."""
    reader, sections = Reader(binary, len(HEADER)), []
    while reader.offset < len(binary):
        sections.append((reader.read_byte(), reader.read_sized()))
    return sections


def encode_sections(sections: Iterable[tuple[int, bytes]]) -> bytes:
    return b"".join(bytes([section_id]) + encode_sized(content) for section_id, content in sections)


def append_custom_section(binary: bytes, name: str, content: bytes) -> bytes:
    return binary + bytes([SectionId.CUSTOM]) + encode_sized(encode_sized(name.encode()) + content)


def find_custom_section(binary: bytes, name: str) -> bytes | None:
    """Return the content of a top-level custom section of a valid module or component."""
    reader, prefix = Reader(binary, len(HEADER)), encode_sized(name.encode())
    while reader.offset < len(binary):
        section_id, length = reader.read_byte(), reader.read_unsigned()
        if section_id == SectionId.CUSTOM and binary.startswith(prefix, reader.offset):
            return binary[reader.offset + len(prefix) : reader.offset + length]
        reader.offset += length
    return None


def _read_import(reader: Reader) -> ImportEntry:
    module, name, kind = reader.read_sized().decode(), reader.read_sized().decode(), SymbolKind(reader.read_byte())
    start = reader.offset
    if kind in (SymbolKind.TABLE, SymbolKind.GLOBAL, SymbolKind.TAG):
        reader.read_byte()  # The value type, or a tag's attribute.
    # A type index, a global's mutability, or the flags of the limits that follow.
    flags = reader.read_unsigned()
    if kind in (SymbolKind.TABLE, SymbolKind.MEMORY):
        for _ in range(2 if flags & _HAS_MAXIMUM_FLAG else 1):
            reader.read_unsigned()
    return ImportEntry(module, name, kind, reader.data[start : reader.offset])


def _read_export(reader: Reader) -> ExportEntry:
    return ExportEntry(reader.read_sized().decode(), SymbolKind(reader.read_byte()), reader.read_unsigned())


class WasmModule:
    """A core module with editable imports, exports and function bodies. Its other sections stay encoded."""

    def __init__(self, data: bytes) -> None:
        if not data.startswith(HEADER):
            raise ValueError("it is not a WebAssembly module")
        self.sections = read_sections(data)
        self.imports = self.read_items(SectionId.IMPORT, _read_import)
        self.exports = self.read_items(SectionId.EXPORT, _read_export)
        self.bodies = self.read_items(SectionId.CODE, Reader.read_sized)

    def read_items[T](self, section_id: SectionId, read_item: Callable[[Reader], T]) -> list[T]:
        return Reader(self.get_section(section_id) or b"\0").read_vector(read_item)

    def get_section(self, section_id: SectionId) -> bytes:
        """Return the content of a section, which is empty if the module has none."""
        return dict(self.sections).get(section_id, b"")

    def set_section(self, section_id: SectionId, content: bytes) -> None:
        self.sections = [(each, content if each == section_id else old) for each, old in self.sections]

    def _append_item(self, section_id: SectionId, item: bytes) -> int:
        """Append `item` to the vector that a section holds, and return its index."""
        reader = Reader(self.get_section(section_id))
        count = reader.read_unsigned()
        self.set_section(section_id, encode_unsigned(count + 1) + reader.data[reader.offset :] + item)
        return count

    def add_start_function(self, body: bytes) -> None:
        """The module must have functions and exports, no recursive types, and no start function."""
        type_index = self._append_item(SectionId.TYPE, b"\x60\0\0")
        index = self._append_item(SectionId.FUNCTION, encode_unsigned(type_index))
        index += sum(each.kind == SymbolKind.FUNCTION for each in self.imports)
        self.bodies.append(body)
        position = [section_id for section_id, _ in self.sections].index(SectionId.EXPORT) + 1
        self.sections.insert(position, (SectionId.START, encode_unsigned(index)))

    def encode(self) -> bytes:
        imports = [
            encode_sized(each.module.encode())
            + encode_sized(each.name.encode())
            + bytes([each.kind])
            + each.encoded_type
            for each in self.imports
        ]
        exports = [
            encode_sized(each.name.encode()) + bytes([each.kind]) + encode_unsigned(each.index) for each in self.exports
        ]
        edited: dict[int, bytes] = {
            SectionId.IMPORT: encode_vector(imports),
            SectionId.EXPORT: encode_vector(exports),
            SectionId.CODE: encode_vector(list(map(encode_sized, self.bodies))),
        }
        return HEADER + encode_sections((each, edited.get(each, content)) for each, content in self.sections)
