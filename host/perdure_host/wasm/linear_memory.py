"""The linear memories of instances, which the host allocates in place of wasmtime.

A memory is a private mapping of its program's image. Page faults and unmapping are most of an instance's cost, so the
memory of a closed instance is recycled: the pages that differ from the file are overwritten from it, and stay resident.
Every instance therefore starts with exactly the image. All else that it has, such as tables and handles, is new.
"""

import contextvars
import ctypes
import functools
import mmap
import os
import re
import threading
import weakref
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_size_t, c_void_p
from struct import Struct

from . import capi
from .pages import PROT_NONE, READ_WRITE, make_writable, map_pages, unmap_pages

_MAX_SPARE_COUNT = 64
_MAX_SPARE_BYTES = 32 << 20
# The last byte of a page's entry in /proc/self/pagemap has the flags present, swapped and file-backed, from the top.
_PRIVATE_PAGE_MARKS = bytes(bool(flags & 0xC0 and not flags & 0x20) for flags in range(256))
_MARKED_RUN = re.compile(b"\x01+")
# A `wasmtime_memory_request_t` without its type and maximum, and a `wasmtime_linear_memory_t`.
_REQUEST, _CALLBACK_TABLE, _SIZE = Struct("=8xQ8xQQB"), Struct("=4Q"), Struct("=Q")
_LINEAR_MEMORY_KIND = 0


class MemoryImage:
    """The initial contents of a program's memory. The file of `descriptor` must never change."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        self.data = memoryview(mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ))
        weakref.finalize(self, os.close, self.descriptor)


class LinearMemory:
    """An address range of `capacity` bytes between two guards, of which the first `size` are accessible."""

    __slots__ = (
        "_guard_size",
        "_private_ranges",
        "address",
        "capacity",
        "image",
        "max_spare_bytes",
        "may_have_new_pages",
        "retained_bytes",
        "size",
    )

    def __init__(self, image: MemoryImage | None, size: int, capacity: int, guard_size: int) -> None:
        self.image, self.capacity, self._guard_size = image, capacity, guard_size
        self.address = map_pages(0, capacity + 2 * guard_size, PROT_NONE) + guard_size
        self.size = 0
        #: The private memory that earlier instances have left resident.
        self.retained_bytes = 0
        self._private_ranges: list[slice] = []
        #: False only if no page fault has occurred while the memory was in use, so that it has no new private page.
        self.may_have_new_pages = True
        #: The memory is recycled only if all spare memories then retain no more than this.
        self.max_spare_bytes = 0
        try:
            if image:
                map_pages(self.address, len(image.data), READ_WRITE, image.descriptor)
                self.size = len(image.data)
            self.grow_to(size)
        except OSError:
            self.unmap_pages()
            raise

    def grow_to(self, size: int) -> None:
        if size > self.capacity:
            raise OSError(f"a memory of {size} bytes exceeds the reservation of {self.capacity}")
        if size > self.size:
            start = self.size - self.size % mmap.PAGESIZE
            make_writable(self.address + start, size - start)
            self.size = size

    def reset_to_image(self, max_retained_bytes: int) -> bool:
        """Restores the image and its size. Returns False if more than `max_retained_bytes` would stay resident."""
        pagemap = _open_pagemap()
        if self.image is None or pagemap is None:
            return False
        address, image, page_size = self.address, self.image.data, mmap.PAGESIZE
        if self.may_have_new_pages:
            marks = _mark_private_pages(pagemap, address, len(image))
            if len(marks) * page_size != len(image):
                return False
            self.retained_bytes, self._private_ranges = marks.count(1) * page_size, _list_marked_ranges(marks)
        self.may_have_new_pages = True
        if self.retained_bytes > max_retained_bytes:
            return False
        if self.size > len(image):
            map_pages(address + len(image), self.size - len(image), PROT_NONE)
            self.size = len(image)
        memory = capi.MEMORY[address : address + len(image)]
        for pages in self._private_ranges:
            memory[pages] = image[pages]
        return True

    def unmap_pages(self) -> None:
        unmap_pages(self.address - self._guard_size, self.capacity + 2 * self._guard_size)


def _mark_private_pages(pagemap: int, address: int, size: int) -> bytes:
    """Returns a byte for each page, which is 1 if the page is a private copy, in memory or in swap."""
    entries = os.pread(pagemap, size // mmap.PAGESIZE * 8, address // mmap.PAGESIZE * 8)
    return entries[7::8].translate(_PRIVATE_PAGE_MARKS)


@functools.lru_cache(_MAX_SPARE_COUNT)
def _list_marked_ranges(marks: bytes) -> list[slice]:
    """Returns the byte range of each run of marked pages. Instances of one agent type often mark the same pages."""
    return [slice(run.start() * mmap.PAGESIZE, run.end() * mmap.PAGESIZE) for run in _MARKED_RUN.finditer(marks)]


@functools.cache
def _open_pagemap() -> int | None:
    """Returns a descriptor of the page map, or None if the system has none that reports a written page."""
    written_page = bytearray(b"\1")
    address = ctypes.addressof(ctypes.c_char.from_buffer(written_page))
    try:
        descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
        return descriptor if _mark_private_pages(descriptor, address, mmap.PAGESIZE) == b"\1" else None
    except OSError:
        return None


os.register_at_fork(after_in_child=_open_pagemap.cache_clear)


class _SpareMemories:
    """The memories that were reset and have no instance, oldest first. All hosts of a process share them."""

    def __init__(self) -> None:
        self._memories: list[LinearMemory] = []
        self._retained_bytes = 0
        # A finalizer may release a memory during a garbage collection under this lock.
        self._lock = threading.RLock()

    def take_memory(self, image: MemoryImage) -> LinearMemory | None:
        with self._lock:
            for index in reversed(range(len(self._memories))):
                if self._memories[index].image is image:
                    return self._pop_memory(index)
        return None

    def recycle_memory(self, memory: LinearMemory) -> None:
        limit_bytes = min(memory.max_spare_bytes, _MAX_SPARE_BYTES)
        if not (limit_bytes and memory.reset_to_image(limit_bytes // 2)):
            memory.unmap_pages()
            return
        with self._lock:
            self._memories.append(memory)
            self._retained_bytes += memory.retained_bytes
            while self._retained_bytes > limit_bytes or len(self._memories) > _MAX_SPARE_COUNT:
                self._pop_memory(0).unmap_pages()

    def discard_memories(self, image: MemoryImage) -> None:
        while memory := self.take_memory(image):
            memory.unmap_pages()

    def _pop_memory(self, index: int) -> LinearMemory:
        memory = self._memories.pop(index)
        self._retained_bytes -= memory.retained_bytes
        return memory


spare_memories = _SpareMemories()
#: During an instantiation, the program's image, and a function that is called with each new memory.
instantiation: contextvars.ContextVar[tuple[MemoryImage | None, Callable[[LinearMemory], None]]]
instantiation = contextvars.ContextVar("instantiation")
# The memories that wasmtime has, by address.
_memories_in_use: dict[int, LinearMemory] = {}


def _get_memory(address: int, size_pointer: int, capacity_pointer: int) -> int:
    memory = _memories_in_use[address]
    _SIZE.pack_into(capi.MEMORY, size_pointer, memory.size)
    _SIZE.pack_into(capi.MEMORY, capacity_pointer, memory.capacity)
    return address


def _grow_memory(address: int, size: int) -> int:
    try:
        _memories_in_use[address].grow_to(size)
    except BaseException as error:
        return capi.create_error(f"the memory cannot grow: {error}")
    return 0


def _release_memory(address: int) -> None:
    spare_memories.recycle_memory(_memories_in_use.pop(address))


_callbacks = (
    CFUNCTYPE(c_size_t, c_void_p, c_void_p, c_void_p)(_get_memory),
    CFUNCTYPE(c_size_t, c_void_p, c_size_t)(_grow_memory),
    CFUNCTYPE(None, c_void_p)(_release_memory),
)
_CALLBACK_ADDRESSES = [ctypes.cast(callback, c_void_p).value for callback in _callbacks]


def _create_memory(_env: int, request: int, result: int) -> int:
    """Wasmtime asks for zeros, to copy data segments over them. A program with an image has no segments."""
    try:
        size, reserved_size, guard_size, kind = _REQUEST.unpack_from(capi.MEMORY, request)
        # The other kind is the heap for exceptions, which is created on first use.
        image, on_created = instantiation.get() if kind == _LINEAR_MEMORY_KIND else (None, lambda _: None)
        spare = spare_memories.take_memory(image) if image else None
        memory = spare or LinearMemory(image, size, max(size, reserved_size), guard_size)
        _memories_in_use[memory.address] = memory
        _CALLBACK_TABLE.pack_into(capi.MEMORY, result, memory.address, *_CALLBACK_ADDRESSES)
        on_created(memory)
    except BaseException as error:
        return capi.create_error(f"the memory cannot be allocated: {error}")
    return 0


_create_callback = CFUNCTYPE(c_size_t, c_void_p, c_void_p, c_void_p)(_create_memory)
#: A `wasmtime_memory_creator_t`.
CREATOR = (c_void_p * 3)(None, ctypes.cast(_create_callback, c_void_p), None)
