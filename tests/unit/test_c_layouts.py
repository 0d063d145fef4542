"""The sizes and constants that the host assumes of wasmtime's C API, compared with its Python wrapper's."""

import ctypes
import re

from wasmtime import _ffi

from perdure_host.wasm import capi, signature, values


def test_the_library_and_its_structures_are_those_of_the_wrapper():
    assert _ffi.filename == capi.LIBRARY_PATH
    assert ctypes.sizeof(_ffi.wasmtime_component_val_t) == values.SIZE
    assert ctypes.sizeof(_ffi.wasmtime_component_instance_t) == ctypes.sizeof(capi.InstanceHandle)
    assert ctypes.sizeof(_ffi.wasmtime_component_func_t) == ctypes.sizeof(capi.FuncHandle)


def test_the_value_kinds_are_those_of_the_wrapper():
    kinds = {name: value for name, value in vars(signature).items() if re.fullmatch("[A-Z0-9]+", name) and value >= 0}
    assert len(kinds) == 22
    assert kinds == {name: getattr(_ffi, f"WASMTIME_COMPONENT_{name}").value for name in kinds}
