"""Downloading and converting the Emscripten wheels of extension modules, and refusing other native code."""

import random
import socket
import struct
import zipfile
from pathlib import Path

import pytest
import uv
import wasmtime

from perdure_conformance.server import Reply
from perdure_host.build import BuildError, Source, extensions
from perdure_host.build.environment import Distribution
from perdure_host.build.extensions.conversion import convert_module, remove_exception_handling
from perdure_host.build.extensions.wheels import PLATFORM, load_extension_modules
from perdure_host.build.file_tracker import FileAccessTracker
from support.apps import write_files

SHIM_TEXT = Path(extensions.__file__).with_name("shim.wat").read_text()
MODULE_PATH = "demo/_core.cpython-314-wasm32-emscripten.so"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        # try (nop) catch 0 (drop) catch_all (rethrow 0) end
        ("00 0640 01 0700 1a 19 0900 0b 0b", "00 0240 01 0b 0b"),
        # try (throw 0) delegate 0
        ("00 0640 0800 1800 0b", "00 0240 00 0b 0b"),
        # A handler that contains a try and a block.
        ("00 0640 19 0640 19 0b 0240 0b 0b 01 0b", "00 0240 0b 01 0b"),
        # The immediates of locals, constants and br_table have the values of opcodes.
        ("01067f 4106 4306070809 0e02060708 0b", "01067f 4106 4306070809 0e02060708 0b"),
    ],
)
def test_exception_handlers_are_removed(body, expected):
    assert remove_exception_handling(bytes.fromhex(body)) == bytes.fromhex(expected)


def test_exports_get_a_prefix_and_imports_are_checked():
    text = """(module
      (import "env" "%s" (func)) (import "env" "clock_gettime" (func)) (import "GOT.func" "helper" (global (mut i32)))
      (func (export "helper")) (func (export "PyInit_demo")))"""
    module = wasmtime.Module(
        wasmtime.Engine(), convert_module(bytes(wasmtime.wat2wasm(text % "abort")), "d", SHIM_TEXT)
    )
    assert [each.name for each in module.imports] == ["abort", "emscripten:clock_gettime", "d:helper"]
    assert [each.name for each in module.exports] == ["d:helper", "PyInit_demo"]
    with pytest.raises(ValueError, match="it imports fstat,"):
        convert_module(bytes(wasmtime.wat2wasm(text % "fstat")), "d", SHIM_TEXT)


def test_the_shims_128_bit_arithmetic_is_exact():
    store = wasmtime.Store()
    memory = wasmtime.Memory(store, wasmtime.MemoryType(wasmtime.Limits(1, None)))
    integer = wasmtime.ValType.i32()
    clock = wasmtime.Func(store, wasmtime.FuncType([integer] * 2, [integer]), lambda *_: 0)
    address = wasmtime.Global(store, wasmtime.GlobalType(integer, True), 0)
    module = wasmtime.Module(store.engine, SHIM_TEXT)
    exports = wasmtime.Instance(store, module, [memory, clock, address, address]).exports(store)

    def split_halves(value):
        return struct.unpack("<2q", value.to_bytes(16, "little"))

    def call_builtin(name, *arguments):
        exports[f"emscripten:{name}"](store, 0, *arguments)
        return int.from_bytes(memory.read(store, 0, 16), "little")

    generator = random.Random(1)
    values = [0, 1, 2**64 - 1, 2**64, 2**128 - 1, *(generator.getrandbits(128) for _ in range(10))]
    for left in values:
        for right in values:
            assert call_builtin("__multi3", *split_halves(left), *split_halves(right)) == left * right % 2**128
        for count in range(128):
            assert call_builtin("__lshrti3", *split_halves(left), count) == left >> count


@pytest.fixture(params=["pip", "uv"])
def distribution(request, tmp_path, monkeypatch):
    """An installed distribution, whose installer sees only the directory `wheels`."""
    (tmp_path / "wheels").mkdir()
    (tmp_path / "uv.toml").write_text("no-index = true\nno-cache = true\n")
    monkeypatch.setenv("UV", str(uv.find_uv_bin()))
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    for name in ("PIP_FIND_LINKS", "UV_FIND_LINKS"):
        monkeypatch.setenv(name, str(tmp_path / "wheels"))
    write_files(tmp_path, {"site/demo-1.0.dist-info/INSTALLER": request.param})
    return Distribution(tmp_path / "site" / "demo-1.0.dist-info", FileAccessTracker())


def write_wheel(directory):
    path = directory / f"demo-1.0-cp314-cp314-{PLATFORM}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(MODULE_PATH, b"module")
        wheel.writestr("demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n")
        wheel.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        wheel.writestr("demo-1.0.dist-info/RECORD", f"{MODULE_PATH},,\n")
    return path


def set_index_url(index_url, tmp_path, monkeypatch):
    (tmp_path / "uv.toml").write_text("no-cache = true\n")
    monkeypatch.delenv("PIP_NO_INDEX")
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX"):
        monkeypatch.setenv(name, index_url)


def test_a_wheel_with_another_hash_than_in_the_index_is_rejected(distribution, server, tmp_path, monkeypatch):
    wheel_path = write_wheel(tmp_path)
    link = f'<a href="/{wheel_path.name}#sha256={"0" * 64}">{wheel_path.name}</a>'
    server.routes["/simple/demo/"] = lambda request: Reply(link.encode(), headers={"Content-Type": "text/html"})
    server.routes[f"/{wheel_path.name}"] = lambda request: Reply(wheel_path.read_bytes())
    set_index_url(f"{server.url}/simple", tmp_path, monkeypatch)
    with pytest.raises(BuildError, match="its hash differs"):
        load_extension_modules(distribution, tmp_path)


def test_a_missing_wheel_is_not_remembered_and_a_downloaded_one_is_cached(distribution, tmp_path):
    with pytest.raises(BuildError, match=r"wheel of demo==1\.0 .* does not have\. Upgrade .* @activity"):
        load_extension_modules(distribution, tmp_path)

    wheel_path = write_wheel(tmp_path / "wheels")
    (cache_directory := tmp_path / "cache").mkdir()
    assert load_extension_modules(distribution, cache_directory) == {MODULE_PATH: b"module"}
    wheel_path.unlink()
    assert load_extension_modules(distribution, cache_directory) == {MODULE_PATH: b"module"}


def test_an_unreachable_index_is_not_reported_as_a_missing_wheel(distribution, tmp_path, monkeypatch):
    # A port that is bound and not listening refuses connections.
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        set_index_url(f"http://127.0.0.1:{bound_socket.getsockname()[1]}/simple", tmp_path, monkeypatch)
        for name in ("PIP_RETRIES", "UV_HTTP_RETRIES"):
            monkeypatch.setenv(name, "1")
        with pytest.raises(BuildError, match=r"cannot download .* demo==1\.0 .* To build offline"):
            load_extension_modules(distribution, tmp_path)


@pytest.mark.parametrize(
    ("library_files", "import_chain"),
    [
        ({"report.py": "import numpy", "numpy/__init__.py": "if True:\n    import numpy._core"}, "report -> numpy"),
        ({"report.py": "import locks", "locks.py": "import fcntl"}, "report -> locks -> fcntl"),
    ],
)
def test_a_library_that_cannot_run_is_refused_with_its_import_chain(tmp_path, monkeypatch, library_files, import_chain):
    (site := tmp_path / "site").mkdir()
    write_files(site, library_files)
    monkeypatch.syspath_prepend(site)
    app = write_files(tmp_path, {"app/app.py": "\nimport report\n"})
    with pytest.raises(BuildError) as caught:
        Source(app)
    assert str(caught.value).startswith(f"{app}:2: 'report' needs native code ({import_chain})")
    assert "@activity" in str(caught.value)
