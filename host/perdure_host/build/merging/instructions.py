"""Finds the indexes in a function body that refer to the rest of its module."""

import enum
import re
from typing import NamedTuple

from perdure_host.build.extensions.binary import Reader


class Operand(enum.Enum):
    FUNCTION = enum.auto()
    #: The operand of `ref.func`, which the module must declare.
    FUNCTION_REFERENCE = enum.auto()
    TYPE = enum.auto()
    #: A type index in a signed encoding.
    BLOCK_TYPE = enum.auto()
    TABLE = enum.auto()
    TAG = enum.auto()
    #: These two stand for the whole instruction, with its opcode.
    GLOBAL_GET = enum.auto()
    GLOBAL_SET = enum.auto()


class Reference(NamedTuple):
    #: The code between the previous reference and this one.
    preceding_code: bytes
    operand: Operand
    target: int


class SplitBody(NamedTuple):
    references: list[Reference]
    final_code: bytes


#: A value type that has no type index.
VALUE_TYPE = rb"[\x69-\x7f]"
_INTEGER = rb"[\x80-\xff]*+[\x00-\x7f]"
_MEMORY_ARGUMENT = rb"[\x00-\x3f]" + _INTEGER
_PLAIN_BLOCK_TYPE = rb"[\x40\x69-\x7f]"
# The instructions that have no such index, from the binary format of WebAssembly 3.0. The most frequent come first.
_PLAIN_INSTRUCTIONS = (
    rb"[\x09\x0c\x0d\x18\x20-\x22\x3f-\x42]" + _INTEGER,
    rb"[\x00\x01\x05\x0a\x0b\x0f\x19-\x1b\x45-\xc4\xd1]",
    rb"[\x28-\x3e]" + _MEMORY_ARGUMENT,
    rb"[\x02-\x04\x06]" + _PLAIN_BLOCK_TYPE,
    rb"\x43.{4}|\x44.{8}",
    rb"(?:\x1c\x01|\xd0)" + VALUE_TYPE,
    rb"\xfc(?:[\x00-\x07\x13-\x16]|\x0a\x00\x00|\x0b\x00)",
    rb"\xfd(?:[\x0c\x0d].{16}|[\x15-\x22].|[\x0e-\x14\x23-\x53\x5e-\x7f]|[\x80-\xff][\x01\x02])",
    rb"\xfd(?:[\x00-\x0b\x5c\x5d]" + _MEMORY_ARGUMENT + rb"|[\x54-\x5b]" + _MEMORY_ARGUMENT + rb".)",
)
_PLAIN_CODE = re.compile(rb"(?:" + b"|".join(_PLAIN_INSTRUCTIONS) + rb")*+", re.DOTALL)
_BRANCH_TABLE, _TRY_TABLE, _TABLE_PREFIX = 0x0E, 0x1F, 0xFC
_OPERANDS = {
    **dict.fromkeys((0x10, 0x12), (Operand.FUNCTION,)),
    **dict.fromkeys((0x11, 0x13), (Operand.TYPE, Operand.TABLE)),
    **dict.fromkeys((0x02, 0x03, 0x04, 0x06), (Operand.BLOCK_TYPE,)),
    **dict.fromkeys((0x25, 0x26), (Operand.TABLE,)),
    **dict.fromkeys((0x07, 0x08), (Operand.TAG,)),
    0xD2: (Operand.FUNCTION_REFERENCE,),
}
_GLOBAL_OPERANDS = {0x23: Operand.GLOBAL_GET, 0x24: Operand.GLOBAL_SET}
# `table.grow`, `table.size` and `table.fill`.
_TABLE_OPCODES = 15, 16, 17
# `catch` and `catch_ref`. The other clauses have only a label.
_TAGGED_CLAUSES = 0, 1


def read_value_type(reader: Reader) -> int:
    if not re.match(VALUE_TYPE, bytes([value_type := reader.read_byte()])):
        raise ValueError(f"the value type {value_type:#x} is not supported")
    return value_type


def split_body(body: bytes) -> SplitBody:
    """Raises ValueError for an instruction that is not supported."""
    reader, references, copied_end = Reader(body), list[Reference](), 0

    def read_operand(operand: Operand, opcode_size: int = 0) -> None:
        nonlocal copied_end
        code = body[copied_end : reader.offset - opcode_size]
        target = reader.read_signed() if operand is Operand.BLOCK_TYPE else reader.read_unsigned()
        if target < 0:
            raise ValueError(f"the block type {target} is not supported")
        references.append(Reference(code, operand, target))
        copied_end = reader.offset

    reader.read_vector(lambda _: (reader.read_unsigned(), read_value_type(reader)))
    while (plain := _PLAIN_CODE.match(body, reader.offset)) and plain.end() < len(body):
        opcode, reader.offset = body[plain.end()], plain.end() + 1
        if opcode in _GLOBAL_OPERANDS:
            read_operand(_GLOBAL_OPERANDS[opcode], opcode_size=1)
        elif opcode in _OPERANDS:
            for operand in _OPERANDS[opcode]:
                read_operand(operand)
        elif opcode == _BRANCH_TABLE:
            reader.read_vector(Reader.read_unsigned)
            reader.read_unsigned()
        elif opcode == _TRY_TABLE:
            if re.match(_PLAIN_BLOCK_TYPE, body[reader.offset : reader.offset + 1]):
                reader.read_byte()
            else:
                read_operand(Operand.BLOCK_TYPE)
            for _ in range(reader.read_unsigned()):
                if reader.read_byte() in _TAGGED_CLAUSES:
                    read_operand(Operand.TAG)
                reader.read_unsigned()
        elif opcode == _TABLE_PREFIX and reader.read_unsigned() in _TABLE_OPCODES:
            read_operand(Operand.TABLE)
        else:
            raise ValueError(f"the instruction {body[plain.end() : plain.end() + 2].hex()} is not supported")
    return SplitBody(references, body[copied_end:])
