"""Rewrites a component to instantiate its merged module in place of its core modules.

Every index in the component keeps its meaning. The first instantiation becomes that of the merged module, the others
become empty instances, and the aliases of their exports refer to the merged one.
"""

from collections.abc import Mapping

from perdure_host.build.extensions.binary import (
    Reader,
    SymbolKind,
    WasmModule,
    encode_sections,
    encode_sized,
    encode_unsigned,
    encode_vector,
    read_sections,
)

from .modules import HOST_TABLE_NAME, HostFunction, ModuleMerger, Symbol

CORE_MODULE_SECTION, _CORE_INSTANCE_SECTION, _ALIAS_SECTION, _CANON_SECTION = 1, 2, 6, 8
_INSTANTIATION, _INLINE_EXPORTS, _CORE_INSTANCE_SORT = b"\0", b"\1", b"\x12"
_CORE_SORT, _INSTANCE_EXPORT, _CORE_INSTANCE_EXPORT = 0, 0, 1
_LIFT, _LOWER, _RESOURCE_FUNCTIONS = 0, 1, (2, 3, 4)
# The three string encodings, and then `memory`, `realloc` and `post-return`.
_PLAIN_OPTIONS, _INDEXED_OPTIONS = (0, 1, 2), (3, 4, 5)

type _Definition = Symbol | HostFunction


def merge_core_modules(component: bytes) -> bytes:
    """Raises ValueError or IndexError unless `component` is like the code that `split_memory_image` returns."""
    return _ComponentRewriter().rewrite_component(component)


def _read_name(reader: Reader) -> str:
    return reader.read_sized().decode()


def _read_option(reader: Reader) -> None:
    if (option := reader.read_byte()) in _INDEXED_OPTIONS:
        reader.read_unsigned()
    elif option not in _PLAIN_OPTIONS:
        raise ValueError(f"the canonical option {option} is not supported")


class _ComponentRewriter:
    def __init__(self) -> None:
        self._merger = ModuleMerger()
        self._modules: list[WasmModule] = []
        # The component's core index spaces. An instance has its exports, and whether it was made from a module.
        self._instances: list[tuple[Mapping[str, _Definition], bool]] = []
        self._definitions: dict[SymbolKind, list[_Definition]] = {kind: [] for kind in SymbolKind}
        self._merged_index: int | None = None
        self._exports: dict[str, Symbol] = {}

    def rewrite_component(self, component: bytes) -> bytes:
        sections: list[tuple[int, bytes]] = []
        for kind, content in read_sections(component):
            if kind == CORE_MODULE_SECTION:
                self._modules.append(WasmModule(content))
                continue
            if kind == _CORE_INSTANCE_SECTION:
                content = encode_vector(Reader(content).read_vector(self._rewrite_instance))
            elif kind == _ALIAS_SECTION:
                content = encode_vector(Reader(content).read_vector(self._rewrite_alias))
            elif kind == _CANON_SECTION:
                Reader(content).read_vector(self._read_canon)
            sections.append((kind, content))
        merged = CORE_MODULE_SECTION, self._merger.encode_merged(self._exports)
        return component[:8] + encode_sections([merged, *sections, *self._list_filler_sections()])

    def _rewrite_instance(self, reader: Reader) -> bytes:
        start = reader.offset
        if reader.read_byte() == _INLINE_EXPORTS[0]:
            self._instances.append((dict(reader.read_vector(self._read_inline_export)), False))
            return reader.data[start : reader.offset]
        module, arguments = self._modules[reader.read_unsigned()], dict(reader.read_vector(self._read_argument))
        exports = self._merger.add_instance(
            module, lambda entry: _get_item(_get_item(arguments, entry.module), entry.name)
        )
        self._instances.append((exports, True))
        if self._merged_index is not None:
            return _INLINE_EXPORTS + encode_vector([])
        self._merged_index = len(self._instances) - 1
        return _INSTANTIATION + encode_unsigned(0) + encode_vector([])

    def _read_inline_export(self, reader: Reader) -> tuple[str, _Definition]:
        return _read_name(reader), self._definitions[SymbolKind(reader.read_byte())][reader.read_unsigned()]

    def _read_argument(self, reader: Reader) -> tuple[str, Mapping[str, _Definition]]:
        name = _read_name(reader)
        reader.skip_expected(_CORE_INSTANCE_SORT)
        return name, self._instances[reader.read_unsigned()][0]

    def _rewrite_alias(self, reader: Reader) -> bytes:
        start = reader.offset
        if reader.read_byte() != _CORE_SORT:
            is_export = reader.read_byte() == _INSTANCE_EXPORT
            reader.read_unsigned()
            reader.read_sized() if is_export else reader.read_unsigned()
            return reader.data[start : reader.offset]
        kind = SymbolKind(reader.read_byte())
        reader.skip_expected(bytes([_CORE_INSTANCE_EXPORT]))
        exports, is_from_module = self._instances[reader.read_unsigned()]
        self._definitions[kind].append(definition := _get_item(exports, _read_name(reader)))
        if not (is_from_module and isinstance(definition, Symbol)):
            return reader.data[start : reader.offset]
        name = "global" if kind is SymbolKind.GLOBAL else f"{definition.kind.name} {definition.number}"
        self._exports[name] = definition
        return self._encode_alias(kind, name)

    def _encode_alias(self, kind: SymbolKind, name: str) -> bytes:
        if self._merged_index is None:
            raise ValueError("the component instantiates no module")
        target = bytes([_CORE_SORT, kind, _CORE_INSTANCE_EXPORT]) + encode_unsigned(self._merged_index)
        return target + encode_sized(name.encode())

    def _read_canon(self, reader: Reader) -> None:
        if (form := reader.read_byte()) in (_LIFT, _LOWER):
            reader.skip_expected(b"\0")
            reader.read_unsigned()
            reader.read_vector(_read_option)
        elif form not in _RESOURCE_FUNCTIONS:
            raise ValueError(f"the canonical function {form} is not supported")
        if form != _LOWER:
            reader.read_unsigned()  # A type.
        if form != _LIFT:
            functions = self._definitions[SymbolKind.FUNCTION]
            functions.append(HostFunction(len(functions)))

    def _list_filler_sections(self) -> list[tuple[int, bytes]]:
        def encode_export(name: str, kind: SymbolKind, index: int) -> bytes:
            return encode_sized(name.encode()) + bytes([kind]) + encode_unsigned(index)

        exports = [
            encode_export(str(position), SymbolKind.FUNCTION, function.core_index)
            for position, function in enumerate(self._merger.host_stubs)
        ]
        exports.append(encode_export(HOST_TABLE_NAME, SymbolKind.TABLE, len(self._definitions[SymbolKind.TABLE])))
        argument = encode_sized(b"") + _CORE_INSTANCE_SORT + encode_unsigned(len(self._instances))
        instances = [_INLINE_EXPORTS + encode_vector(exports), _INSTANTIATION + b"\1" + encode_vector([argument])]
        return [
            (CORE_MODULE_SECTION, self._merger.encode_table_filler()),
            (_ALIAS_SECTION, encode_vector([self._encode_alias(SymbolKind.TABLE, HOST_TABLE_NAME)])),
            (_CORE_INSTANCE_SECTION, encode_vector(instances)),
        ]


def _get_item[T](items: Mapping[str, T], name: str) -> T:
    if name not in items:
        raise ValueError(f"nothing provides {name!r}")
    return items[name]
