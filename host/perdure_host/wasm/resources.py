"""The Python objects behind an instance's resource handles.

All resources share one wasmtime type. A component's own validation already keeps a handle of one
imported type from being passed as another.
"""

import itertools
from ctypes import byref, c_void_p

from ..errors import LimitExceeded
from . import capi

HOST_TYPE = 1
MAX_HANDLES = 100_000


class Handle:
    """A `wasmtime_component_resource_any_t` that lives as long as this object."""

    __slots__ = ("address",)

    def __init__(self, address: int | None) -> None:
        self.address = address

    def __del__(self) -> None:
        capi.resource_any_delete(self.address)


class Resources:
    __slots__ = ("_context", "_numbers", "_objects")

    def __init__(self, context: int) -> None:
        self._context = context
        self._objects: dict[int, object] = {}
        self._numbers = itertools.count(1)

    def create_handle(self, value: object) -> Handle:
        """Makes a handle that the guest will own."""
        if len(self._objects) >= MAX_HANDLES:
            raise LimitExceeded(f"the guest holds {MAX_HANDLES} open files, streams and other handles")
        number = next(self._numbers) & 0xFFFFFFFF
        self._objects[number] = value
        host, result = capi.resource_host_new(True, number, HOST_TYPE), c_void_p()
        error = capi.resource_host_to_any(self._context, host, byref(result))
        capi.resource_host_delete(host)
        capi.check_error(error)
        return Handle(result.value)

    def borrow_handle(self, handle: int) -> object:
        """Returns the object that an argument refers to, and ends the borrow, as wasmtime requires."""
        host = c_void_p()
        capi.check_error(capi.resource_any_to_host(self._context, handle, byref(host)))
        number = capi.resource_host_rep(host)
        capi.resource_host_delete(host)
        return self._objects[number]

    def drop_handle(self, number: int) -> None:
        """Releases a handle that the guest has dropped, and calls the object's `drop` method if it has one."""
        drop = getattr(self._objects.pop(number), "drop", None)
        if drop is not None:
            drop()
