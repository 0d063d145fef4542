"""Finds, from a method's bytecode, the parts of an object's attributes that the method can change.

`len(self.items)` exposes nothing of `items`, and `self.items[-1]` only one element. Any use of an attribute that is not
recognized exposes all of it, and any use of `self` that is not recognized exposes every attribute.
"""

import dis
import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any, Literal, NamedTuple

# These reach `self` without loading it.
_REFLECTIVE_NAMES = frozenset(
    {"locals", "vars", "eval", "exec", "super", "__self__", "_getframe", "currentframe", "f_locals", "gc"}
)
_SEQUENCES = frozenset({list, tuple, deque})
_HASH_TABLES = frozenset({dict, set, frozenset, OrderedDict, defaultdict, Counter})
#: By kind of access, the types that it neither changes nor returns any part of.
_READ_ONLY_TYPES = {"size": _SEQUENCES | _HASH_TABLES | {bytearray}, "membership": _HASH_TABLES}


class _Operation(NamedTuple):
    name: str
    value: Any
    is_jump_target: bool


class _Access(NamedTuple):
    attribute: str
    #: "size" reads only the length, "membership" tests for an element, and "item" reads one or a slice.
    kind: Literal["whole", "size", "membership", "item"] = "whole"
    #: The operations that compute the key, or the bounds of the slice.
    key: tuple[_Operation, ...] = ()


def _list_operations(code: CodeType) -> list[_Operation]:
    """Return the instructions of `code`, with one name for each variant and with combined instructions split."""
    operations = []
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname.replace("_BORROW", ""), instruction.argval
        if name in ("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST"):
            first, _, second = name.partition("_FAST_")
            operations += [
                _Operation(f"{first}_FAST", value[0], instruction.is_jump_target),
                _Operation(second, value[1], False),
            ]
            continue
        if name == "LOAD_SMALL_INT":
            name = "LOAD_CONST"
        elif name == "BINARY_OP":
            value = instruction.argrepr
        elif name == "LOAD_GLOBAL" and (instruction.arg or 0) & 1:
            name = "LOAD_CALLEE"
        elif name == "LOAD_ATTR" and (instruction.arg or 0) & 1:
            name = "LOAD_METHOD"
        operations.append(_Operation(name, value, instruction.is_jump_target))
    return operations


@functools.cache
def _list_accesses(code: CodeType) -> list[_Access] | None:
    """Return each use of an attribute of the first parameter, or None if that parameter may be used otherwise."""
    if not code.co_argcount or code.co_varnames[0] in code.co_cellvars or _REFLECTIVE_NAMES & {*code.co_names}:
        return None
    operations, accesses = _list_operations(code), []
    reassigned = {each.value for each in operations if "FAST" in each.name and each.name != "LOAD_FAST"}
    parameters = set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]) - reassigned
    for index, operation in enumerate(operations):
        if "FAST" in operation.name and operation.value == code.co_varnames[0]:
            if operation.name != "LOAD_FAST" or operations[index + 1].name not in ("LOAD_ATTR", "LOAD_METHOD"):
                return None
            accesses.append(_classify_access(operations, index, parameters))
    return accesses


def _classify_access(operations: list[_Operation], index: int, parameters: set[str]) -> _Access:
    """Classify the use of the attribute whose owner `operations[index]` loads."""
    attribute, rest = operations[index + 1].value, []
    if operations[index + 1].name == "LOAD_METHOD":
        return _Access(attribute)
    for operation in operations[index + 2 : index + 10]:
        if operation.is_jump_target:
            break
        rest.append(operation)
    following = [operation[:2] for operation in rest]
    is_len_argument = operations[index - 1][:2] == ("LOAD_CALLEE", "len") and not (
        operations[index].is_jump_target or operations[index + 1].is_jump_target
    )
    if (is_len_argument and following[:1] == [("CALL", 1)]) or (rest and rest[0].name == "TO_BOOL"):
        return _Access(attribute, "size")
    if rest and rest[0].name == "CONTAINS_OP":
        return _Access(attribute, "membership")
    is_get = following[:1] == [("LOAD_METHOD", "get")]
    key: list[_Operation] = []
    for operation in rest[is_get:]:
        name, value, _ = operation
        if name == "LOAD_CONST" or (name == "LOAD_FAST" and value in parameters) or (name == "UNARY_NEGATIVE" and key):
            key.append(operation)
            continue
        operand_count = sum(each.name != "UNARY_NEGATIVE" for each in key)
        if is_get and name == "CALL" and value == operand_count > 0:
            return _Access(attribute, "item", tuple(key[:1])) if len(key) == value else _Access(attribute)
        is_subscript = (name, value, operand_count) == ("BINARY_OP", "[]", 1)
        if not is_get and (is_subscript or (name == "BINARY_SLICE" and operand_count == 2)):
            return _Access(attribute, "item", tuple(key))
        break
    return _Access(attribute)


def _read_item(
    container: Any, key: tuple[_Operation, ...], get_arguments: Callable[[], Mapping[str, object]]
) -> object:
    """Return what subscripting `container` exposes, or `container` if that cannot be known without running code."""
    operands: list[Any] = []
    for name, value, _ in key:
        if name != "UNARY_NEGATIVE":
            operands.append(value if name == "LOAD_CONST" else get_arguments().get(value, container))
        elif type(operands[-1]) is int:
            operands[-1] = -operands[-1]
        else:
            return container
    if not {int, str, slice, type(None)}.issuperset(map(type, operands)):
        return container
    subscript = operands[0] if len(operands) == 1 else slice(*operands)
    try:
        return container[subscript]
    except LookupError, TypeError, ValueError:
        return None


def list_exposed_values(
    owner: object,
    attributes: Mapping[str, object],
    method_name: str,
    get_arguments: Callable[[], Mapping[str, object]],
) -> list[object] | None:
    """Return the values in `attributes` from which all that the method can change there is reachable.

    Return None if the method may use `owner` in any other way than to read its attributes and call its methods.
    """
    cls = type(owner)
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    if members["__getattribute__"] is not vars(object)["__getattribute__"] or method_name in attributes:
        return None
    values: list[object] = []
    pending, seen_names = [(members.get(method_name), get_arguments)], set()
    while pending:
        function, get_known_arguments = pending.pop()
        if type(function) is not FunctionType or (accesses := _list_accesses(function.__code__)) is None:
            return None
        for attribute, kind, key in accesses:
            member = members.get(attribute)
            is_data_descriptor = hasattr(type(member), "__set__") and type(member) is not MemberDescriptorType
            if attribute in attributes and not is_data_descriptor:
                value = attributes[attribute]
                if kind == "item" and (type(value) is dict or type(value) in _SEQUENCES):
                    values.append(_read_item(value, key, get_known_arguments))
                elif type(value) not in _READ_ONLY_TYPES.get(kind, ()) or "len" in function.__globals__:
                    values.append(value)
            elif attribute in members and not hasattr(type(member), "__get__"):
                values.append(member)
            elif attribute not in seen_names:
                seen_names.add(attribute)
                pending.append((member.fget if type(member) is property else member, dict))
    return values
