"""Compiles a component and reads its signature. Only this module imports wasmtime's Python wrapper, which is slow."""

from pathlib import Path

import msgspec
import wasmtime
from wasmtime import component as types

from ..disk import write_checksummed
from ..errors import InvalidComponent
from . import signature as kinds
from .engine import Compiler, configure_engine
from .signature import FunctionType, InterfaceType, Signature, ValueType
from .trap_handlers import save_trap_handlers

_KINDS: dict[type, int] = {
    types.Bool: kinds.BOOL,
    types.S8: kinds.S8,
    types.U8: kinds.U8,
    types.S16: kinds.S16,
    types.U16: kinds.U16,
    types.S32: kinds.S32,
    types.U32: kinds.U32,
    types.S64: kinds.S64,
    types.U64: kinds.U64,
    types.F32: kinds.F32,
    types.F64: kinds.F64,
    types.String: kinds.STRING,
    types.ListType: kinds.LIST,
    types.RecordType: kinds.RECORD,
    types.TupleType: kinds.TUPLE,
    types.VariantType: kinds.VARIANT,
    types.EnumType: kinds.ENUM,
    types.OptionType: kinds.OPTION,
    types.ResultType: kinds.RESULT,
    types.FlagsType: kinds.FLAGS,
    types.OwnType: kinds.RESOURCE,
}


def compile_to(path: Path, wasm: bytes, compiler: Compiler, canonical_nans: bool = False) -> None:
    """Compiles a component to machine code at `path`, for `load_compiled`. Takes seconds, without the GIL."""
    if not wasm.startswith(b"\0asm"):
        raise InvalidComponent("the file is not WebAssembly")
    config = wasmtime.Config()
    configure_engine(config.ptr(), compiler, canonical_nans)
    engine = wasmtime.Engine(config)
    save_trap_handlers()
    try:
        with engine, types.Component(engine, wasm) as component:
            code, component_type = component.serialize(), component.type
            signature = Signature(
                {name: _describe_item(item.ty, engine) for name, item in component_type.imports(engine).items()},
                {name: _describe_item(item.ty, engine) for name, item in component_type.exports(engine).items()},
            )
    except wasmtime.WasmtimeError as error:
        raise InvalidComponent(f"the file is not a WebAssembly component: {error}") from None
    write_checksummed(path, code, msgspec.msgpack.encode(signature))


def _describe_item(item: object, engine: wasmtime.Engine) -> InterfaceType | None:
    if not isinstance(item, types.ComponentInstanceType):
        return None
    members = {name: member.ty for name, member in item.exports(engine).items()}
    return InterfaceType(
        {name: _describe_function(ty) for name, ty in members.items() if isinstance(ty, types.FuncType)},
        [name for name, ty in members.items() if isinstance(ty, types.ResourceType)],
    )


def _describe_function(function: types.FuncType) -> FunctionType:
    result = _describe_value(function.result) if function.result else None
    return FunctionType([_describe_value(ty) for _, ty in function.params], result)


def _describe_value(ty: types.ValType) -> ValueType:
    members = {name: _describe_value(member) if member else None for name, member in _list_members(ty)}
    return ValueType(_KINDS.get(type(ty), kinds.UNSUPPORTED), members)


def _list_members(ty: types.ValType) -> list[tuple[str, types.ValType | None]]:
    match ty:
        case types.ListType():
            return [("element", ty.element)]
        case types.OptionType():
            return [("some", ty.payload)]
        case types.ResultType():
            return [("ok", ty.ok), ("err", ty.err)]
        case types.RecordType():
            return list(ty.fields)
        case types.VariantType():
            return ty.cases
        case types.TupleType():
            return [(str(index), element) for index, element in enumerate(ty.elements)]
        case types.FlagsType():
            return [(name, None) for name in ty.names]
    return []
