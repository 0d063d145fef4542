"""The compile cache, which can be deleted at any time.

A component has a file with its memory image. That file's metadata is the digest of its code, which names the file of
machine code. So components that differ only in their image share one compilation.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path

from .. import wasm
from ..build.cache import evict_entries, open_entry, record_use
from ..capabilities import TABLE
from ..disk import write_checksummed
from ..errors import InvalidComponent

_CACHE_LIMIT_BYTES = 4 << 30
_IMAGE_SUFFIX = ".image"
# Increment this when `_compile_code` changes what it writes for the same code.
_CODE_VERSION = 3
# An empty file cannot be mapped.
_NO_IMAGE = b"\0"


async def load_program(
    stem: Path,
    read: Callable[[], bytes],
    compiler: wasm.Compiler,
    canonical_nans: bool,
    on_progress: Callable[[str], None],
) -> wasm.Program:
    """`stem` is the cache directory and the component's digest. `read` returns its bytes on a cache miss."""
    open_program = functools.partial(open_cached_program, stem, compiler, canonical_nans)
    if program := await asyncio.to_thread(open_program):
        return program
    code, has_image = await asyncio.to_thread(_store_image, stem, bytes(read()))
    if not (program := await asyncio.to_thread(open_program)):
        on_progress("Compiling to machine code")
        path = _get_code_path(stem, hashlib.sha256(code).digest(), compiler, canonical_nans)
        await _run_on_daemon_thread(lambda: _compile_code(path, code, has_image, compiler, canonical_nans))
    await asyncio.to_thread(evict_entries, stem.parent, _CACHE_LIMIT_BYTES)
    if not (program := program or await asyncio.to_thread(open_program)):
        raise OSError("a file that was just written is missing or corrupt")
    return program


def _run_on_daemon_thread(function: Callable[[], None]) -> asyncio.Future[None]:
    """Like `asyncio.to_thread`, but the process can exit before `function` returns, as after Ctrl-C."""
    result: concurrent.futures.Future[None] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            function()
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run_function, name="perdure-compiler", daemon=True).start()
    return asyncio.wrap_future(result)


def open_cached_program(stem: Path, compiler: wasm.Compiler, canonical_nans: bool) -> wasm.Program | None:
    if (entry := open_entry(stem.with_suffix(_IMAGE_SUFFIX))) is None:
        return None
    path = _get_code_path(stem, entry.metadata, compiler, canonical_nans)
    component = wasm.load_compiled(path, compiler, canonical_nans)
    with entry.file:
        if component is None:
            return None
        image = wasm.MemoryImage(entry.file.fileno()) if len(entry.data) > len(_NO_IMAGE) else None
    record_use(path)
    return wasm.Program(component, image, {name: call.binding for name, call in TABLE.items()})


def _get_code_path(stem: Path, code_digest: bytes, compiler: wasm.Compiler, canonical_nans: bool) -> Path:
    return stem.with_name(f"{code_digest.hex()}.{_CODE_VERSION}-{wasm.format_target(compiler, canonical_nans)}")


def _store_image(stem: Path, component: bytes) -> tuple[bytes, bool]:
    """Writes the image of `component`. Returns its code, and whether it has an image."""
    from ..build.memory_image import split_memory_image

    code, image = split_memory_image(component)
    stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_checksummed(stem.with_suffix(_IMAGE_SUFFIX), image or _NO_IMAGE, hashlib.sha256(code).digest())
    return code, bool(image)


def _compile_code(path: Path, code: bytes, has_image: bool, compiler: wasm.Compiler, canonical_nans: bool) -> None:
    from ..build.merging.component import merge_core_modules
    from ..wasm.compilation import compile_to

    if has_image:
        # Wasmtime compiles a component with another structure as it is, or reports why it is invalid.
        with contextlib.suppress(ValueError, IndexError, InvalidComponent):
            return compile_to(path, merge_core_modules(code), compiler, canonical_nans)
    compile_to(path, code, compiler, canonical_nans)
