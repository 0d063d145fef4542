"""Converts an Emscripten side module into a shared library that componentize-py can link.

1. Exception handling is removed, because componentize-py rejects it. A Rust panic therefore traps.
2. Imports that wasi-libc lacks, or has with another ABI, are redirected to `shim.wat`. Unknown imports are rejected.
3. Exports get a prefix, because the linker has one namespace for all libraries.
"""

import re
from enum import IntEnum

from perdure_host.build.extensions.binary import Reader, SectionId, SymbolKind, WasmModule

_SHIM_PREFIX = "emscripten:"
_LINKER_EXPORT_PREFIXES = ("PyInit_", "PyModExport_", "__wasm_")
_PYTHON_API_PREFIXES = ("Py", "_Py")
# The imports that need no shim. Rust passes the pthread functions zeroed storage, and never contends for a lock.
_COMPATIBLE_IMPORTS = frozenset(
    {
        *("memory", "__indirect_function_table", "__memory_base", "__stack_pointer", "__table_base"),
        *("malloc", "calloc", "realloc", "posix_memalign", "free", "abort", "__errno_location", "strerror_r"),
        *("memchr", "memcmp", "memcpy", "memmove", "memset", "strlen", "fmod", "lround", "nextafter"),
        *("getcwd", "getenv", "sysconf", "write", "writev"),
        *(f"pthread_mutex_{name}" for name in ("init", "destroy", "lock", "trylock", "unlock")),
        *(f"pthread_mutexattr_{name}" for name in ("init", "destroy", "settype")),
        *(f"pthread_cond_{name}" for name in ("init", "destroy", "signal", "wait")),
        *(f"pthread_condattr_{name}" for name in ("init", "destroy")),
    }
)

_LEB = rb"[\x80-\xff]*+[\x00-\x7f]"
_MEMORY_ARGUMENT = rb"[\x00-\x3f]" + _LEB
# The instructions that neither nest nor throw, grouped by their immediates. Matching a run of them with one regular
# expression is much faster than decoding each in Python.
_PLAIN_INSTRUCTIONS = (
    rb"[\x0c\x0d\x10\x12\x20-\x26\x3f-\x42\xd0\xd2]" + _LEB,  # Branches, calls, variables and integer constants.
    rb"[\x00\x01\x05\x0f\x1a\x1b\x45-\xc4\xd1]",  # No immediate.
    rb"[\x28-\x3e]" + _MEMORY_ARGUMENT,  # Loads and stores.
    rb"[\x11\x13]" + _LEB * 2,  # Indirect calls.
    rb"\x43.{4}|\x44.{8}|\x1c\x01.",  # Float constants, and select with a type.
    rb"\xfc(?:[\x00-\x07]|[\x09\x0b\x0d\x0f-\x11]%b|[\x08\x0a\x0c\x0e]%b)" % (_LEB, _LEB * 2),  # Bulk memory.
    rb"\xfd(?:[\x00-\x0b\x5c\x5d]%b|[\x0c\x0d].{16}|[\x15-\x22].|[\x54-\x5b]%b.|%b)"  # SIMD.
    % (_MEMORY_ARGUMENT, _MEMORY_ARGUMENT, _LEB),
)
_PLAIN_RUN = re.compile(rb"(?:%b)*+" % b"|".join(_PLAIN_INSTRUCTIONS), re.DOTALL)


class _Opcode(IntEnum):
    UNREACHABLE = 0x00
    BLOCK = 0x02
    LOOP = 0x03
    IF = 0x04
    TRY = 0x06
    CATCH = 0x07
    THROW = 0x08
    RETHROW = 0x09
    END = 0x0B
    BR_TABLE = 0x0E
    DELEGATE = 0x18
    CATCH_ALL = 0x19


_REPLACEMENTS: dict[int, int] = {
    _Opcode.TRY: _Opcode.BLOCK,
    _Opcode.DELEGATE: _Opcode.END,
    _Opcode.THROW: _Opcode.UNREACHABLE,
    _Opcode.RETHROW: _Opcode.UNREACHABLE,
}


def remove_exception_handling(body: bytes) -> bytes:
    """Return the function `body` with each `try` as a `block` without handlers, and each `throw` as a trap."""
    reader = Reader(body)
    for _ in range(reader.read_unsigned()):  # The declarations of locals.
        reader.read_unsigned()
        reader.read_byte()
    output = bytearray(body[: reader.offset])
    # `handler_depth` is the depth of the `try` whose handlers are being skipped, or 0.
    depth, handler_depth = 1, 0
    while depth:
        plain_run = _PLAIN_RUN.match(body, reader.offset)
        assert plain_run is not None
        if not handler_depth:
            output += plain_run[0]
        start = reader.offset = plain_run.end()
        opcode = reader.read_byte()
        match opcode:
            case _Opcode.BLOCK | _Opcode.LOOP | _Opcode.IF | _Opcode.TRY:
                reader.read_unsigned()
                depth += 1
            case _Opcode.CATCH | _Opcode.CATCH_ALL:
                _skip_unsigned(reader, int(opcode == _Opcode.CATCH))
                handler_depth = handler_depth or depth
            case _Opcode.END:
                handler_depth = 0 if handler_depth == depth else handler_depth
                depth -= 1
            case _Opcode.DELEGATE | _Opcode.THROW | _Opcode.RETHROW:
                start = _skip_unsigned(reader, 1) - 1  # The replacement has no immediate.
                depth -= opcode == _Opcode.DELEGATE
            case _Opcode.BR_TABLE:
                _skip_unsigned(reader, reader.read_unsigned() + 1)
            case _:
                raise ValueError(f"it has the unsupported opcode {opcode:#04x}")
        if not handler_depth:
            output.append(_REPLACEMENTS.get(opcode, opcode))
            output += body[start + 1 : reader.offset]
    return bytes(output)


def _skip_unsigned(reader: Reader, count: int) -> int:
    """Skip `count` integers, and return the new offset."""
    for _ in range(count):
        reader.read_unsigned()
    return reader.offset


def convert_module(data: bytes, export_prefix: str, shim_text: str) -> bytes:
    """Return the converted module. Raise ValueError or IndexError if `data` is malformed or cannot be linked."""
    module = WasmModule(data)
    if SectionId.TAG in dict(module.sections) or any(each.kind == SymbolKind.TAG for each in module.imports):
        module.bodies = list(map(remove_exception_handling, module.bodies))
        module.imports = [each for each in module.imports if each.kind != SymbolKind.TAG]
        module.exports = [each for each in module.exports if each.kind != SymbolKind.TAG]
        module.sections = [section for section in module.sections if section[0] != SectionId.TAG]

    new_names = {name: _SHIM_PREFIX + name for name in re.findall(rf'\(export "{_SHIM_PREFIX}(\w+)"\)', shim_text)}
    for export in module.exports:
        if not export.name.startswith(_LINKER_EXPORT_PREFIXES):
            new_names[export.name] = export.name = f"{export_prefix}:{export.name}"
    unsupported_names = {
        each.name for each in module.imports if not each.name.startswith(_PYTHON_API_PREFIXES)
    }.difference(new_names, _COMPATIBLE_IMPORTS)
    if unsupported_names:
        raise ValueError(f"it imports {', '.join(sorted(unsupported_names))}, which agents do not provide")
    for each in module.imports:
        each.name = new_names.get(each.name, each.name)
    return module.encode()
