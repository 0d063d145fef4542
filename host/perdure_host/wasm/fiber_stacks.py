"""The stacks of fibers, which the host allocates in place of wasmtime so that a new instance reuses resident pages.

A stack is not cleared for its next instance, since WebAssembly code cannot read it.
"""

import ctypes
import mmap
from collections import deque
from ctypes import CFUNCTYPE, c_bool, c_size_t, c_void_p
from struct import Struct

from . import capi
from .pages import PROT_NONE, discard_pages, make_writable, map_pages, unmap_pages

#: Large enough that CPython's own recursion guard, which checks another stack, triggers first.
WASM_STACK_BYTES = 32 << 20
#: Host calls run on the guest's fiber, above its frames.
STACK_BYTES = WASM_STACK_BYTES + (2 << 20)
_GUARD_BYTES = 64 << 10
# A spare stack keeps only this much of its top resident.
_RETAINED_BYTES = max(64 << 10, mmap.PAGESIZE)
_MAX_SPARE_COUNT = 64
# A `wasmtime_stack_memory_t`.
_CALLBACK_TABLE, _SIZE = Struct("=3Q"), Struct("=Q")

# The lowest address of each unused stack. The operations of a deque are atomic.
_spare_addresses: deque[int] = deque()


def _allocate_stack() -> int:
    try:
        return _spare_addresses.pop()
    except IndexError:
        address = map_pages(0, _GUARD_BYTES + STACK_BYTES, PROT_NONE) + _GUARD_BYTES
    try:
        make_writable(address, STACK_BYTES)
    except OSError:
        unmap_pages(address - _GUARD_BYTES, _GUARD_BYTES + STACK_BYTES)
        raise
    return address


def _get_stack_top(address: int, size_pointer: int) -> int:
    _SIZE.pack_into(capi.MEMORY, size_pointer, STACK_BYTES)
    return address + STACK_BYTES


def _release_stack(address: int) -> None:
    if len(_spare_addresses) < _MAX_SPARE_COUNT:
        discard_pages(address, STACK_BYTES - _RETAINED_BYTES)
        _spare_addresses.append(address)
    else:
        unmap_pages(address - _GUARD_BYTES, _GUARD_BYTES + STACK_BYTES)


_callbacks = CFUNCTYPE(c_size_t, c_void_p, c_void_p)(_get_stack_top), CFUNCTYPE(None, c_void_p)(_release_stack)
_CALLBACK_ADDRESSES = [ctypes.cast(callback, c_void_p).value for callback in _callbacks]


def _create_stack(_env: int, _size: int, _is_zeroed: bool, result: int) -> int:
    try:
        _CALLBACK_TABLE.pack_into(capi.MEMORY, result, _allocate_stack(), *_CALLBACK_ADDRESSES)
    except BaseException as error:
        return capi.create_error(f"the stack cannot be allocated: {error}")
    return 0


_create_callback = CFUNCTYPE(c_size_t, c_void_p, c_size_t, c_bool, c_void_p)(_create_stack)
#: A `wasmtime_stack_creator_t`.
CREATOR = (c_void_p * 3)(None, ctypes.cast(_create_callback, c_void_p), None)
