"""The functions of wasmtime's C API that run a compiled component. Its Python wrapper lacks them or makes them slow.

Every pointer is a plain int. Short functions keep the GIL, which halves their cost; those that run
guest code or free a store release it.
"""

import ctypes
import importlib.util
from ctypes import CFUNCTYPE, c_bool, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

_package = importlib.util.find_spec("wasmtime")
assert _package and _package.origin
#: Each wheel has the library of one platform.
LIBRARY_PATH = next(Path(_package.origin).parent.glob("*/_libwasmtime.*"))

P = c_void_p
_holding_gil = ctypes.PyDLL(LIBRARY_PATH)
_releasing_gil = ctypes.CDLL(LIBRARY_PATH)

#: The whole address space, so that `struct` reads and writes C values in place.
MEMORY = memoryview((ctypes.c_char * 2**62).from_address(0)).cast("B")

#: `id(b) + BYTES_OFFSET` is the address of a bytes object's data.
BYTES_OFFSET = bytes.__basicsize__ - 1

# env, context, function type, arguments, their count, results. The trailing result count is not needed.
Callback = CFUNCTYPE(c_size_t, P, P, P, P, c_size_t, P)
# The same, then the result count, where to put an error, and the continuation to fill in.
AsyncCallback = CFUNCTYPE(None, P, P, P, P, c_size_t, P, c_size_t, P, P)
Continuation = CFUNCTYPE(c_bool, P)
Destructor = CFUNCTYPE(c_size_t, P, P, c_uint32)


def _bind_function(name: str, result: Any, *parameters: Any, library: ctypes.CDLL = _holding_gil) -> Any:
    function = library[name]
    function.restype = result
    function.argtypes = parameters
    return function


config_new = _bind_function("wasm_config_new", P)
config_cranelift_nan_canonicalization_set = _bind_function(
    "wasmtime_config_cranelift_nan_canonicalization_set", None, P, c_bool
)
config_epoch_interruption_set = _bind_function("wasmtime_config_epoch_interruption_set", None, P, c_bool)
config_wasm_relaxed_simd_deterministic_set = _bind_function(
    "wasmtime_config_wasm_relaxed_simd_deterministic_set", None, P, c_bool
)
config_max_wasm_stack_set = _bind_function("wasmtime_config_max_wasm_stack_set", None, P, c_size_t)
config_strategy_set = _bind_function("wasmtime_config_strategy_set", None, P, ctypes.c_uint8)
config_async_stack_size_set = _bind_function("wasmtime_config_async_stack_size_set", None, P, c_size_t)
config_native_unwind_info_set = _bind_function("wasmtime_config_native_unwind_info_set", None, P, c_bool)
config_concurrency_support_set = _bind_function("wasmtime_config_concurrency_support_set", None, P, c_bool)
config_host_memory_creator_set = _bind_function("wasmtime_config_host_memory_creator_set", None, P, P)
config_host_stack_creator_set = _bind_function("wasmtime_config_host_stack_creator_set", None, P, P)

engine_new = _bind_function("wasm_engine_new_with_config", P, P)
increment_epoch = _bind_function("wasmtime_engine_increment_epoch", None, P)

_error_new = _bind_function("wasmtime_error_new", P, P)
_error_message = _bind_function("wasmtime_error_message", None, P, P)
_error_delete = _bind_function("wasmtime_error_delete", None, P)
_byte_vec_delete = _bind_function("wasm_byte_vec_delete", None, P)

store_new = _bind_function("wasmtime_store_new", P, P, P, P)
store_context = _bind_function("wasmtime_store_context", P, P)
store_limiter = _bind_function("wasmtime_store_limiter", None, P, *[c_int64] * 5)
store_delete = _bind_function("wasmtime_store_delete", None, P, library=_releasing_gil)
set_epoch_deadline = _bind_function("wasmtime_context_set_epoch_deadline", None, P, c_uint64)
yield_on_epoch = _bind_function("wasmtime_context_epoch_deadline_async_yield_and_update", None, P, c_uint64)

component_deserialize_file = _bind_function("wasmtime_component_deserialize_file", P, P, P, P, library=_releasing_gil)
component_delete = _bind_function("wasmtime_component_delete", None, P)
get_export_index = _bind_function("wasmtime_component_get_export_index", P, P, P, P, c_size_t)
export_index_delete = _bind_function("wasmtime_component_export_index_delete", None, P)

linker_new = _bind_function("wasmtime_component_linker_new", P, P)
linker_delete = _bind_function("wasmtime_component_linker_delete", None, P)
linker_root = _bind_function("wasmtime_component_linker_root", P, P)
scope_add_instance = _bind_function("wasmtime_component_linker_instance_add_instance", P, P, P, c_size_t, P)
scope_add_func = _bind_function("wasmtime_component_linker_instance_add_func", P, P, P, c_size_t, P, P, P)
scope_add_func_async = _bind_function("wasmtime_component_linker_instance_add_func_async", P, P, P, c_size_t, P, P, P)
scope_add_resource = _bind_function("wasmtime_component_linker_instance_add_resource", P, P, P, c_size_t, P, P, P, P)
scope_delete = _bind_function("wasmtime_component_linker_instance_delete", None, P)

instantiate_async = _bind_function("wasmtime_component_linker_instantiate_async", P, P, P, P, P, P)
instance_get_func = _bind_function("wasmtime_component_instance_get_func", c_bool, P, P, P, P)
func_call_async = _bind_function("wasmtime_component_func_call_async", P, P, P, P, c_size_t, P, c_size_t, P)
future_poll = _bind_function("wasmtime_call_future_poll", c_bool, P, library=_releasing_gil)
future_delete = _bind_function("wasmtime_call_future_delete", None, P)

val_clone = _bind_function("wasmtime_component_val_clone", None, P, P)
val_delete = _bind_function("wasmtime_component_val_delete", None, P)

resource_type_new_host = _bind_function("wasmtime_component_resource_type_new_host", P, c_uint32)
resource_host_new = _bind_function("wasmtime_component_resource_host_new", P, c_bool, c_uint32, c_uint32)
resource_host_rep = _bind_function("wasmtime_component_resource_host_rep", c_uint32, P)
resource_host_delete = _bind_function("wasmtime_component_resource_host_delete", None, P)
resource_host_to_any = _bind_function("wasmtime_component_resource_host_to_any", P, P, P, P)
resource_any_to_host = _bind_function("wasmtime_component_resource_any_to_host", P, P, P, P)
resource_any_delete = _bind_function("wasmtime_component_resource_any_delete", None, P)

#: Storage for a `wasmtime_component_instance_t` and a `wasmtime_component_func_t`.
InstanceHandle, FuncHandle = c_uint64 * 2, c_uint64 * 4


class WasmError(Exception):
    """An error that wasmtime reported."""


def create_error(message: str) -> int:
    """Returns a `wasmtime_error_t` for a callback to return."""
    error: int = _error_new(message.encode(errors="replace"))
    return error


def take_message(error: int) -> str:
    """Returns the text of a `wasmtime_error_t` and frees it."""
    vector = (c_size_t * 2)()
    _error_message(error, vector)
    text = ctypes.string_at(vector[1], vector[0]).decode(errors="replace")
    _byte_vec_delete(vector)
    _error_delete(error)
    return text


def check_error(error: int | None) -> None:
    if error:
        raise WasmError(take_message(error))
