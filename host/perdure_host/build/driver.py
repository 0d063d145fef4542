"""The module that componentize-py imports, inside the guest. The host only copies this file.

It imports the app, seals it, and on failure leaves a report for the host in place of a traceback. For an
interpreter it imports only libraries, and each instance does the rest on the app in its overlay.
"""

import functools
import gc
import importlib.util
import json
import marshal
import os
import sqlite3
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NoReturn

_APP = "/0"
_LIBRARIES = "/1"
_SMALLEST_BLOCK_BYTES, _LARGE_GAP_BYTES, _MAX_FILLER_COUNT = 16, 16 << 10, 250_000
_JOB = "/2/job.json"
_LARGE_SOURCES = "/2/large_sources.json"
# PEP 552: the flags 1 mean that the 8-byte hash after them is not compared with the source.
_UNCHECKED_BYTECODE_HEADER = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
_REPORT = "/2/failure.json"
_SCHEDULES = "/2/schedules.json"
_STARTED_MARKER = "/2/started"


class HostCallAtImport(BaseException):
    """Top-level code made a host call. It is not an Exception, so that the app cannot catch it and use a fallback
    value.
    """


def _reject_host_call(*arguments: object) -> NoReturn:
    raise HostCallAtImport


@contextmanager
def _replace_function(owner: object, name: str, replacement: Callable[..., object]) -> Iterator[None]:
    """Replace a function within the block. Afterwards, a reference that the app retained calls the original."""
    original = getattr(owner, name)
    current = replacement
    setattr(owner, name, lambda *arguments: current(*arguments))
    try:
        yield
    finally:
        current = original
        setattr(owner, name, original)


def _import_entry(name: str, package: str, path: str) -> None:
    if package or name in sys.modules:
        importlib.import_module(name)
        return
    # By path, because the file may have a name that an import cannot reach.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _preload_import(path: str, line: int, module: str, names: list[str], is_optional: bool) -> None:
    """Run a function-level import now, so that no instance has to compile the module."""
    statement = f"from {module} import {', '.join(names)}" if names else f"import {module}"
    try:
        # Compiled at its own file and line, which a failure then names.
        exec(compile("\n" * (line - 1) + statement, path, "exec"), {})
    except Exception:
        if not is_optional:
            raise


def _import_app(job: dict[str, Any]) -> None:
    late_imports = job["late_imports"]
    for name, package, path in job["entries"]:
        _import_entry(name, package, path)
    # Each round may load more of the app's modules.
    while loaded := [name for name in late_imports if name in sys.modules]:
        for name in loaded:
            for late_import in late_imports.pop(name):
                _preload_import(*late_import)


def _describe_failure(error: BaseException) -> dict[str, Any]:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    frames = [(file, line) for file, line in frames if not file.startswith("<frozen")]
    message = str(error).encode(errors="backslashreplace").decode()
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno or 1))
        message = error.msg
    return {
        "kind": type(error).__name__,
        "message": message,
        "module": error.name if isinstance(error, ModuleNotFoundError) else None,
        "frames": frames,
    }


@contextmanager
def _block_host_calls() -> Iterator[None]:
    """Reject host calls and discard output. During a build, componentize-py traps on a host call or on more than 10,000
    bytes of output.
    """
    with (
        _replace_function(importlib.import_module("componentize_py_runtime"), "call_import", _reject_host_call),
        _replace_function(sys.stdout.buffer, "write", len),
        _replace_function(sys.stderr.buffer, "write", len),
    ):
        yield


@contextmanager
def _load_io_modules_on_exit() -> Iterator[None]:
    """If the block succeeds, initialise `sqlite_vfs.wat` and `direct_io.wat`. After that, the build can use no file."""
    # Sealing the app removes the modules' directory from `sys.path`.
    sqlite_module = importlib.import_module("_perdure_sqlite")
    spec = importlib.util.find_spec("_perdure_direct_io")
    assert spec is not None
    # componentize-py would read these bindings after the driver.
    for interface in "sqlite_files", "direct_io":
        importlib.import_module(f"wit_world.imports.{interface}")
    yield
    with closing(sqlite3.connect(":memory:")) as connection:
        sqlite_module.patch_vfs(connection)
    importlib.util.module_from_spec(spec)


def _read_job() -> Any:
    with open(_JOB, encoding="ascii") as file:
        return json.load(file)


def _load_and_seal(job: dict[str, Any]) -> type:
    from perdure import component

    sys.path.insert(sys.path.index(_LIBRARIES), _APP)
    _import_app(job)
    component.seal()
    return component.Guest


@functools.cache
def _load_overlay_guest() -> Any:
    from perdure._patches import imports

    job = _read_job()
    with imports.simulate_build(job["time"], job["seed"]), _block_host_calls():
        return _load_and_seal(job)()


class _Interpreter:
    """Forwards the guest's exports to the app in the overlay, which it imports on the first call."""

    def __getattr__(self, export: str) -> Callable[..., object]:
        return lambda *arguments: getattr(_load_overlay_guest(), export)(*arguments)

    def describe(self) -> Any:
        from perdure._runtime import bundle
        from perdure.definitions.cron import declared_schedules

        if not os.path.exists(_JOB):
            return json.dumps({"agents": [], "mounts": bundle.get_mounts()})
        try:
            manifest = json.loads(_load_overlay_guest().describe())
            return json.dumps(manifest | {"loads_lazily": True, "declared_schedules": declared_schedules})
        except BaseException as error:
            return json.dumps({"failure": _describe_failure(error)})

    def bundle(self) -> None:
        from perdure import component

        component.Guest().bundle()


def _compile_large_sources() -> None:
    """Compile the largest library modules to bytecode files, which the host bundles.

    Compiling takes 25 times a file's size in memory. Done first, that memory is reused and does not add to the peak.
    """
    with open(_LARGE_SOURCES, encoding="ascii") as file:
        paths = json.load(file)
    for path in paths:
        # An import of the module reports such an error, with the line of the app that caused it.
        with suppress(SyntaxError, ValueError), open(path, "rb") as source:
            bytecode = marshal.dumps(compile(source.read(), path, "exec", dont_inherit=True))
            # `py_compile` fails on WASI's partial writes.
            os.makedirs(os.path.dirname(output_path := importlib.util.cache_from_source(path)), exist_ok=True)
            with open(output_path, "wb") as output:
                output.write(_UNCHECKED_BYTECODE_HEADER + bytecode)


def _build_guest() -> type:
    job = _read_job()
    os.mkdir(_STARTED_MARKER)
    _compile_large_sources()
    # The SDK comes first, so that no file of the app can shadow it.
    sys.path.remove(_APP)
    from perdure import component  # noqa: F401
    from perdure._runtime import bundle, open_files, warm_up
    from perdure.definitions.cron import declared_schedules

    bundle.include_directories(_APP)
    bundle.add_mount(_LIBRARIES)
    if "preload" not in job:
        guest = _load_and_seal(job)
        with open(_SCHEDULES, "w", encoding="ascii") as file:
            json.dump(declared_schedules, file)
        return guest
    for name in job["preload"]:
        # The app's own import raises the same error, which is then reported with its line.
        with suppress(BaseException):
            importlib.import_module(name)
    open_files.detach_open_files()
    bundle.create_archive()
    sys.stdout.flush()
    sys.stderr.flush()
    gc.collect()
    warm_up.immortalize_objects()
    gc.freeze()
    return _Interpreter


def _fill_heap_gaps() -> object:
    """Fill the small free blocks that the build has left in the heap, which the allocator would use first.

    An instance copies each page that it writes to. With the gaps gone, its new objects share a few pages.
    """
    fillers: list[object] = [None] * _MAX_FILLER_COUNT
    contiguous_count = previous = 0
    for index in range(_MAX_FILLER_COUNT):
        fillers[index] = filler = object()
        contiguous_count = contiguous_count + 1 if id(filler) - previous == _SMALLEST_BLOCK_BYTES else 0
        if contiguous_count * _SMALLEST_BLOCK_BYTES >= _LARGE_GAP_BYTES:
            break
        previous = id(filler)
    del fillers[index + 1 :]
    gc.freeze()
    return fillers


# Without it the SDK does not take this module for part of the app, whose objects `seal` numbers.
del __file__
sys.dont_write_bytecode = True
try:
    with _block_host_calls(), _load_io_modules_on_exit():
        Guest = _build_guest()
    _HEAP_FILLERS = _fill_heap_gaps()
except BaseException as failure:
    with open(_REPORT, "w", encoding="ascii") as report:
        json.dump(_describe_failure(failure), report)
    raise RuntimeError("the app failed to load") from None
