"""A compiled component with its imports bound to handlers."""

import functools
import weakref
from collections.abc import Callable, Mapping
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

from ..errors import InvalidComponent
from . import callbacks, capi, values
from .engine import Component
from .linear_memory import MemoryImage, spare_memories
from .resources import HOST_TYPE
from .signature import FunctionType, InterfaceType

_RESOURCE_TYPE = capi.resource_type_new_host(HOST_TYPE)


class Import(NamedTuple):
    """The handler of one imported function.

    `handler` takes the instance's supervisor and then the arguments. If `waits`, it may return a coroutine in place of
    the result, and the guest is parked until that is done. If `takes_buffer`, the function's last two parameters are
    an address and a length, and `handler` gets in their place a view of the guest's memory, which it must not retain.
    """

    handler: Callable[..., Any]
    waits: bool = False
    takes_buffer: bool = False


class Export(NamedTuple):
    #: The address of a `wasmtime_component_export_index_t`.
    position: int
    parameters: list[values.Lower]
    result_count: int


def _strip_patch_version(interface: str) -> str:
    """Returns the semver-compatible name: `wasi:io/poll@0.2` for `wasi:io/poll@0.2.9`, and `@1` for `@1.3.0`."""
    name, at, version = interface.partition("@")
    return name + at + ".".join(version.split(".")[: 2 if version.startswith("0.") else 1])


class Program:
    """`table` and `export` name functions as `wasi:io/poll@0.2#poll`."""

    def __init__(self, component: Component, image: MemoryImage | None, table: Mapping[str, Import]) -> None:
        self.component = component
        self.image = image
        self.linker: int = capi.linker_new(component.engine)
        weakref.finalize(self, capi.linker_delete, self.linker).atexit = False
        self.imports: list[str] = []
        #: For each label whose latest call allocated much memory within one poll, that size.
        self.bulk_growth_by_label: dict[str, int] = {}
        self._callbacks: list[object] = []
        self._exported = {_strip_patch_version(name): name for name in component.signature.exports}
        self.export = functools.cache(self._find_export)
        for name, interface in component.signature.imports.items():
            self._link_interface(name, interface, table)
        if unknown := [name for name in self.imports if name not in table]:
            raise InvalidComponent(f"the component imports what this host does not offer: {', '.join(unknown)}")

    def discard_spare_memories(self) -> None:
        if self.image:
            spare_memories.discard_memories(self.image)

    def has_export(self, interface: str) -> bool:
        return interface in self._exported

    def _link_interface(self, name: str, interface: InterfaceType | None, table: Mapping[str, Import]) -> None:
        if interface is None:
            self.imports.append(name)
            return
        root, scope, prefix = capi.linker_root(self.linker), c_void_p(), _strip_patch_version(name)
        capi.check_error(capi.scope_add_instance(root, *_encode_name(name), byref(scope)))
        for member in interface.resources:
            capi.check_error(
                capi.scope_add_resource(scope, *_encode_name(member), _RESOURCE_TYPE, callbacks.drop, None, None)
            )
        for member, function in interface.functions.items():
            self.imports.append(f"{prefix}#{member}")
            if binding := table.get(self.imports[-1]):
                self._link_function(scope, member, function, binding)
        capi.scope_delete(scope)
        capi.scope_delete(root)

    def _link_function(self, scope: c_void_p, member: str, function: FunctionType, binding: Import) -> None:
        make, add = callbacks.create_sync_callback, capi.scope_add_func
        if binding.waits:
            make, add = callbacks.create_async_callback, capi.scope_add_func_async
        elif binding.takes_buffer:
            make = callbacks.create_buffer_callback
        callback = make(binding.handler, function)
        self._callbacks.append(callback)
        capi.check_error(add(scope, *_encode_name(member), callback, None, None))

    def _find_export(self, name: str) -> Export:
        interface_name, _, member = name.partition("#")
        exact_name = self._exported.get(interface_name, "")
        interface = self.component.signature.exports.get(exact_name)
        if interface is None or (function := interface.functions.get(member)) is None:
            raise InvalidComponent(f"the component does not export {name}")
        index = self._get_export_index(member, self._get_export_index(exact_name, None))
        return Export(index, list(map(values.build_lowerer, function.parameters)), int(function.result is not None))

    def _get_export_index(self, name: str, parent_index: int | None) -> int:
        index: int = capi.get_export_index(self.component.address, parent_index, *_encode_name(name))
        weakref.finalize(self, capi.export_index_delete, index).atexit = False
        return index


def _encode_name(text: str) -> tuple[bytes, int]:
    data = text.encode()
    return data, len(data)
