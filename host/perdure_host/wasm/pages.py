"""Private memory mappings at addresses that the caller manages, which the `mmap` module cannot reserve or replace."""

import ctypes
import mmap
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p

PROT_NONE, READ_WRITE = 0, mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED, _MAP_FAILED = 0x10, c_void_p(-1).value

_libc = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.restype, _libc.mmap.argtypes = c_void_p, (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_libc.mprotect.argtypes = _libc.madvise.argtypes = c_void_p, c_size_t, c_int
#: Takes an address and a size. It releases the GIL, since freeing many pages is slow.
unmap_pages = ctypes.CDLL(None).munmap
unmap_pages.argtypes = c_void_p, c_size_t


def _create_os_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def map_pages(address: int, size: int, protection: int, descriptor: int = -1) -> int:
    """Maps the file of `descriptor`, or zeros. It replaces the pages at `address` or, if that is 0, chooses one."""
    flags = mmap.MAP_PRIVATE | (_MAP_FIXED if address else 0) | (mmap.MAP_ANON if descriptor < 0 else 0)
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == _MAP_FAILED:
        raise _create_os_error()
    return mapped


def make_writable(address: int, size: int) -> None:
    if _libc.mprotect(address, size, READ_WRITE):
        raise _create_os_error()


def discard_pages(address: int, size: int) -> None:
    """Advises the kernel to free the pages of a range, which stays mapped."""
    _libc.madvise(address, size, mmap.MADV_DONTNEED)
