"""Archives the standard library and the app's files for use after the build.

A component has no file system. At build time this module zips the files into linear memory, in pages that an instance
never touches. The host fetches the archive once and mounts it read-only at the same paths.
"""

import gc
import importlib
import os
import sys
from collections.abc import Iterator

_STDLIB = "/python"
# These need a terminal, a window or native code, or only serve Python's own tools.
_EXCLUDED_STDLIB_NAMES = {
    *("__phello__", "_pyrepl", "config-3.14-wasm32-wasi", "ctypes", "curses", "ensurepip", "idlelib"),
    *("pydoc_data", "site-packages", "tkinter", "turtle.py", "turtledemo", "venv"),
}
# The standard library imports these on first use, and each instance would compile them again.
_HIDDEN_IMPORTS = (
    *("_strptime", "linecache", "tokenize", "traceback", "zoneinfo"),
    *("importlib.readers", "importlib.resources._adapters", "encodings.idna", "encodings.ascii"),
    *("encodings.cp1252", "encodings.latin_1", "encodings.unicode_escape", "encodings.utf_8_sig"),
)
_SKIPPED_SUFFIXES = (".pyc", ".so", ".pyd", ".dylib", ".wasm")
# componentize-py empties this directory after the build.
_TEMPORARY_ARCHIVE = "/bundled/perdure.zip"

_included_directories: list[str] = []
_mounts: list[str] = []
_archive = b""


def include_directories(*directories: str) -> None:
    """Bundle all of `directories`, which are on `sys.path` and contain only what the app needs."""
    _included_directories.extend(directories)


def add_mount(directory: str) -> None:
    """Mount `directory` without archiving it, since the build stores its files in a section of the component."""
    _mounts.append(directory)


def get_mounts() -> list[str]:
    return _mounts


def get_archive() -> bytes:
    return _archive


def create_archive() -> None:
    """Create the archive at the end of the build. For an interpreter component it exists before the app is imported."""
    global _archive
    if _archive:
        return
    import zipfile

    for name in _HIDDEN_IMPORTS:
        importlib.import_module(name)
    library = [f"{_STDLIB}/{name}" for name in os.listdir(_STDLIB) if name not in _EXCLUDED_STDLIB_NAMES]
    paths = sorted(
        {path for top in (*library, *(_included_directories or _list_imported_paths())) for path in _list_files(top)}
    )
    # The archive is written to a file, because freed memory is still included in the component.
    gc.collect()
    with zipfile.ZipFile(_TEMPORARY_ARCHIVE, "w") as bundle:
        for path in paths:
            with open(path, "rb") as file:
                bundle.writestr(zipfile.ZipInfo(path[1:]), file.read(), zipfile.ZIP_DEFLATED, compresslevel=1)
    with open(_TEMPORARY_ARCHIVE, "rb") as file:
        _archive = file.read()

    _mounts[:] = sorted({*_mounts, *("/" + path.split("/")[1] for path in paths)})
    sys.path[:] = [directory for directory in sys.path if directory in _mounts]
    # The finders cache directory listings from build time.
    sys.path_importer_cache.clear()
    sys.dont_write_bytecode = True


def _list_imported_paths() -> Iterator[str]:
    """Yield the paths of the imported modules and packages, and of the time zone database.

    The plain componentize-py command puts the current directory and all of site-packages on the path.
    """
    directories = [directory for directory in sys.path if directory[1:].isdigit()]
    for directory in directories:
        for name in os.listdir(directory):
            if name == "tzdata" or name.removesuffix(".py") in sys.modules:
                yield f"{directory}/{name}"
            elif name.endswith(".dist-info") and name.partition("-")[0].lower() in sys.modules:
                yield f"{directory}/{name}/METADATA"


def _list_files(path: str) -> Iterator[str]:
    if os.path.isdir(path):
        for name in os.listdir(path):
            if not name.startswith(".") and name != "__pycache__":
                yield from _list_files(f"{path}/{name}")
    elif os.path.isfile(path) and not path.endswith(_SKIPPED_SUFFIXES):
        yield path
