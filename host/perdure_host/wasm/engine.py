"""Engines, and loading compiled components from disk."""

import functools
import os
import weakref
from ctypes import byref, c_void_p
from pathlib import Path
from typing import Literal

import msgspec

from ..disk import open_checksummed
from . import capi, fiber_stacks, linear_memory
from .signature import Signature
from .trap_handlers import save_trap_handlers

Compiler = Literal["cranelift", "winch"]

_STRATEGIES = {"cranelift": 1, "winch": 2}


class Component:
    """Owns the `wasmtime_component_t` at `address`, which the engine at `engine` has loaded."""

    def __init__(self, engine: int, address: int, signature: Signature) -> None:
        self.engine = engine
        self.address = address
        self.signature = signature
        weakref.finalize(self, capi.component_delete, address).atexit = False


def configure_engine(config: object, compiler: Compiler, canonical_nans: bool) -> None:
    """`config` points to a `wasm_config_t`. With `canonical_nans`, a NaN has the same bits on every processor."""
    # Despite its name, both compilers honour it.
    capi.config_cranelift_nan_canonicalization_set(config, canonical_nans)
    capi.config_epoch_interruption_set(config, True)
    capi.config_wasm_relaxed_simd_deterministic_set(config, True)
    capi.config_native_unwind_info_set(config, False)
    capi.config_concurrency_support_set(config, False)
    capi.config_max_wasm_stack_set(config, fiber_stacks.WASM_STACK_BYTES)
    capi.config_async_stack_size_set(config, fiber_stacks.STACK_BYTES)
    capi.config_strategy_set(config, _STRATEGIES[compiler])
    capi.config_host_stack_creator_set(config, fiber_stacks.CREATOR)
    capi.config_host_memory_creator_set(config, linear_memory.CREATOR)


@functools.cache
def _get_engine(compiler: Compiler, canonical_nans: bool) -> int:
    config = capi.config_new()
    configure_engine(config, compiler, canonical_nans)
    engine: int = capi.engine_new(config)
    save_trap_handlers()
    return engine


def format_target(compiler: Compiler, canonical_nans: bool = False) -> str:
    """Returns a file name suffix that distinguishes code which other engines cannot load."""
    return f"{compiler}{'-nan' if canonical_nans else ''}-{capi.LIBRARY_PATH.stat().st_size:x}"


def load_compiled(path: Path, compiler: Compiler, canonical_nans: bool = False) -> Component | None:
    """Maps compiled code into memory. Returns None if it is missing, corrupt, or compiled for another processor."""
    # Wasmtime runs these bytes unchecked.
    if (verified := open_checksummed(path)) is None:
        return None
    verified.file.close()
    verified.data.release()
    engine, address = _get_engine(compiler, canonical_nans), c_void_p()
    try:
        capi.check_error(capi.component_deserialize_file(engine, os.fsencode(path), byref(address)))
    except capi.WasmError:
        return None
    assert address.value
    return Component(engine, address.value, msgspec.msgpack.decode(verified.metadata, type=Signature))
