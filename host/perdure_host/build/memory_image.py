"""Splits a component into its code and the initial contents of its memory.

Two builds with the same native libraries differ only in those contents, so they share one compilation. The host then
provides the memory, and can recycle it (`wasm/linear_memory.py`).
"""

import struct
from typing import NamedTuple

from perdure_host.build.extensions.binary import (
    Reader,
    SectionId,
    SymbolKind,
    WasmModule,
    encode_sections,
    encode_unsigned,
    encode_vector,
    read_sections,
)
from perdure_host.build.merging.component import CORE_MODULE_SECTION

_COMPONENT_SECTION = 4
_PAGE_BYTES = 1 << 16
_MAX_PAGE_COUNT = 1 << 14
# An active segment for memory 0 with an `i32.const` offset, and a mutable i32 global with a constant value.
_SEGMENT_PREFIX, _GLOBAL_PREFIX, _END = b"\x00\x41", b"\x7f\x01\x41", b"\x0b"
_ADAPTER_EXPORT = "reset_adapter_state"


class SplitComponent(NamedTuple):
    code: bytes
    #: The whole initial memory. If it is empty, `code` is the unchanged component.
    image: bytearray


def split_memory_image(component: bytes) -> SplitComponent:
    """Split `component` if it has the structure of a componentize-py build: one memory, with constant contents."""
    try:
        return _split_component(component)
    except ValueError, IndexError:
        # Wasmtime runs such a component as it is, or reports why it is invalid.
        return SplitComponent(component, bytearray())


def _split_component(component: bytes) -> SplitComponent:
    sections = [section for section in read_sections(component) if section[0] != SectionId.CUSTOM]
    if any(kind == _COMPONENT_SECTION and _has_modules(content) for kind, content in sections):
        raise ValueError("a nested component may define a memory")
    modules = {
        index: WasmModule(content) for index, (kind, content) in enumerate(sections) if kind == CORE_MODULE_SECTION
    }
    (owner,) = [module for module in modules.values() if module.get_section(SectionId.MEMORY)]
    for module in modules.values():
        # Only a module with a data count can name a segment in an instruction. That of an extension module is 0.
        has_data_count = any(module.get_section(SectionId.DATA_COUNT))
        has_data = module is not owner and module.get_section(SectionId.DATA)
        if has_data_count or has_data or module.get_section(SectionId.START):
            raise ValueError("a module uses the memory during instantiation")
    if _list_imported_page_counts(owner):
        raise ValueError("the module that defines the memory also imports one")
    image = _read_image(owner)
    # The declared minimum only has to satisfy the importers. The size of `image` is the actual one.
    page_count = max((count for module in modules.values() for count in _list_imported_page_counts(module)), default=0)
    if page_count * _PAGE_BYTES > len(image):
        raise ValueError("a module imports a larger memory")
    owner.set_section(SectionId.MEMORY, encode_vector([b"\0" + encode_unsigned(page_count)]))
    owner.set_section(SectionId.DATA, encode_vector([]))
    adapters = [module for module in modules.values() if _ADAPTER_EXPORT in (each.name for each in module.exports)]
    if len(adapters) == 1 and _list_imported_page_counts(adapters[0]):
        _move_globals_to_image(adapters[0], image)
    for index, module in modules.items():
        sections[index] = CORE_MODULE_SECTION, module.encode()
    return SplitComponent(component[:8] + encode_sections(sections), image)


def _has_modules(component: bytes) -> bool:
    return any(kind in (CORE_MODULE_SECTION, _COMPONENT_SECTION) for kind, _ in read_sections(component))


def _list_imported_page_counts(module: WasmModule) -> list[int]:
    return [Reader(each.encoded_type, 1).read_unsigned() for each in module.imports if each.kind == SymbolKind.MEMORY]


def _read_constant(reader: Reader, prefix: bytes) -> int:
    """Read `prefix`, which ends with the opcode of `i32.const`, and the rest of that expression."""
    reader.skip_expected(prefix)
    value = reader.read_signed() & 0xFFFFFFFF
    reader.skip_expected(_END)
    return value


def _read_image(owner: WasmModule) -> bytearray:
    memories = Reader(owner.get_section(SectionId.MEMORY))
    # One 32-bit memory, with no maximum.
    memories.skip_expected(b"\x01\x00")
    if not 0 < (page_count := memories.read_unsigned()) <= _MAX_PAGE_COUNT:
        raise ValueError(f"the memory has {page_count} pages")
    image, segments = bytearray(page_count * _PAGE_BYTES), Reader(owner.get_section(SectionId.DATA))
    for _ in range(segments.read_unsigned()):
        offset, content = _read_constant(segments, _SEGMENT_PREFIX), segments.read_sized()
        memoryview(image)[offset : offset + len(content)] = content
    return image


def _move_globals_to_image(adapter: WasmModule, image: bytearray) -> None:
    """Make the WASI adapter load its globals at instantiation, since they hold addresses that differ between builds.

    The values are stored at address 0, and the new start function restores the zeros there.
    """
    reader = Reader(adapter.get_section(SectionId.GLOBAL))
    values = [_read_constant(reader, _GLOBAL_PREFIX) for _ in range(reader.read_unsigned())]
    if any(image[: 4 * len(values)]):
        return
    struct.pack_into(f"<{len(values)}I", image, 0, *values)
    adapter.set_section(SectionId.GLOBAL, encode_vector([_GLOBAL_PREFIX + b"\0" + _END] * len(values)))
    imported_count = sum(each.kind == SymbolKind.GLOBAL for each in adapter.imports)
    body = b"\0"  # No locals.
    for index in range(len(values)):
        operand = b"\x02" + encode_unsigned(4 * index)  # The alignment and the offset.
        # global.set (i32.load (i32.const 0)), and then i32.store (i32.const 0) (i32.const 0).
        body += b"\x41\0\x28" + operand + b"\x24" + encode_unsigned(imported_count + index)
        body += b"\x41\0\x41\0\x36" + operand
    adapter.add_start_function(body + _END)
