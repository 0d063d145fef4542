"""Everything that goes into one build, as the files of its staging directory.

The key is a hash of exactly those bytes, so a file that changes during a build cannot corrupt the cache.
"""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from perdure_host.build.activities import ActivitySplit, NativeApp
from perdure_host.build.app import App, RootTooDeepError
from perdure_host.build.credentials import contains_credential
from perdure_host.build.dependencies import Dependencies
from perdure_host.build.environment import Environment
from perdure_host.build.errors import BuildError
from perdure_host.build.file_tracker import FileAccessTracker
from perdure_host.build.import_cache import ImportCache
from perdure_host.build.layout import Module, list_files

# The guest sees these directories as /0, /1 and /2.
APP, LIBRARIES, TOOLS = PYTHON_PATH = ("0", "1", "2")
DRIVER = "_perdure_driver"
JOB = f"{TOOLS}/job.json"
LINKED_VERSIONS = f"{TOOLS}/linked_versions.json"
EXTENSION_SHIM = f"{TOOLS}/_perdure_emscripten.wat"
# The guest keeps its files in memory, of which it has 4 GiB at most.
LIMIT_BYTES = 256 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Plan:
    key: str
    contents: dict[str, bytes]
    origins: dict[str, Path]
    """Where each staged file came from."""
    app: App
    environment: Environment
    credential_files: list[Path]
    """The data files that were left out because they hold a private key."""

    @property
    def entry(self) -> Path:
        return self.app.entries[0].path


def make_plan(path: Path, search_path: list[Path], tracker: FileAccessTracker, import_cache: ImportCache) -> Plan:
    environment = Environment(search_path, tracker)
    native_app, _ = _collect_app(path, environment, tracker, import_cache, NativeApp, None, {})
    split = ActivitySplit(native_app, {module: tracker.read_file(module.path) for module in native_app.modules})
    try:
        root = native_app.root if split.metadata else None
        app, dependencies = _collect_app(path, environment, tracker, import_cache, App, root, split.guest_sources)
    except BuildError as error:
        raise split.explain_error(error) from None
    dependencies.add_distribution(_require_installed(environment.find_distribution("tzdata"), "tzdata"))

    build_directory, sdk = (
        Path(__file__).parent,
        _require_installed(environment.find_module("perdure"), "the SDK").path.parent,
    )
    # A wheel has the WIT inside the SDK, and a checkout has it at the top.
    wit = sdk / "wit" if tracker.is_directory(sdk / "wit") else sdk.parent.parent / "wit"
    origins = {
        **{f"{APP}/{file.relative_to(app.root).as_posix()}": file for file in app.files},
        **{f"{LIBRARIES}/{name}": file for name, file in dependencies.files.items()},
        **{
            f"{LIBRARIES}/{file.relative_to(sdk.parent).as_posix()}": file
            for file in list_files(sdk, tracker)
            if file.suffix == ".py"
        },
        **{f"wit/{file.relative_to(wit).as_posix()}": file for file in list_files(wit, tracker)},
        f"{TOOLS}/{DRIVER}.py": build_directory / "driver.py",
        f"{TOOLS}/_perdure_memory.wat": build_directory / "memory.wat",
        f"{TOOLS}/_perdure_direct_io.wat": build_directory / "direct_io.wat",
        f"{TOOLS}/_perdure_direct_io.world": build_directory / "direct_io.world.wat",
        f"{TOOLS}/_perdure_sqlite.wat": build_directory / "sqlite_vfs.wat",
        f"{TOOLS}/_perdure_sqlite.world": build_directory / "sqlite_vfs.world.wat",
    }
    if dependencies.linked_versions:
        origins[EXTENSION_SHIM] = build_directory / "extensions" / "shim.wat"
    _check_size(origins)
    if undecodable := [file for name, file in origins.items() if _UNDECODED.search(name)]:
        raise BuildError(
            f"{os.fsencode(undecodable[0]).decode(errors='replace')}: its name is not UTF-8. Rename the file"
        )
    contents = {name: split.guest_sources.get(file) or tracker.read_file(file) for name, file in origins.items()}
    own_data = [name for name, file in origins.items() if _is_own_data(name, file)]
    credentials = [name for name in own_data if contains_credential(contents[name])]
    contents = {name: content for name, content in contents.items() if name not in credentials}
    credential_files = sorted(origins.pop(name) for name in credentials)
    if split.metadata:
        from perdure_host.activities.source import ARCHIVE_PATH, create_archive

        native_files = {file.relative_to(native_app.root).as_posix(): file for file in native_app.files}
        _check_size(native_files)
        archived = {name: tracker.read_file(file) for name, file in native_files.items()}
        excluded = [name for name in archived if not name.endswith(".py") and contains_credential(archived[name])]
        credential_files = sorted({*credential_files, *(native_files[name] for name in excluded)})
        contents[ARCHIVE_PATH] = create_archive(
            {n: data for n, data in archived.items() if n not in excluded}, split.metadata
        )

    def get_guest_path(module: Module) -> str:
        return f"/{APP}/{module.path.relative_to(app.root).as_posix()}"

    job = {
        "entries": [[module.name, module.package, get_guest_path(module)] for module in app.entries],
        "late_imports": {
            module.name: [[get_guest_path(module), each.line, each.module, each.names, each.optional] for each in late]
            for module, late in app.late_imports.items()
        },
        "compiler": _require_installed(environment.find_distribution("componentize-py"), "componentize-py").info.stem,
    }
    contents[JOB] = json.dumps(job).encode()
    contents[LINKED_VERSIONS] = json.dumps(dependencies.linked_versions, sort_keys=True).encode()
    return Plan(compute_key(contents), contents, origins, app, environment, credential_files)


def _collect_app[T: App](
    path: Path,
    environment: Environment,
    tracker: FileAccessTracker,
    import_cache: ImportCache,
    app_class: type[T],
    root: Path | None,
    sources: dict[Path, bytes],
) -> tuple[T, Dependencies]:
    """Collect the app, restarting from a higher directory whenever one of its imports requires that."""
    while True:
        dependencies = Dependencies(environment, tracker, import_cache)
        try:
            return app_class(path, dependencies, tracker, root, sources), dependencies
        except RootTooDeepError as error:
            root = error.root


def _is_own_data(name: str, file: Path) -> bool:
    """Return whether the staged file `name` is data of the app or of a library that is installed as editable."""
    is_published = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return file.suffix != ".py" and (name.startswith(f"{APP}/") or not is_published)


def compute_key(contents: dict[str, bytes]) -> str:
    digests = sorted((name, hashlib.sha256(content).hexdigest()) for name, content in contents.items())
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()


def _require_installed[T](found: T | None, name: str) -> T:
    if found is None:
        raise BuildError(f"building needs {name}, which is not installed. Install perdure again")
    return found


def _check_size(origins: dict[str, Path]) -> None:
    sizes = {file: file.stat().st_size for file in origins.values()}
    if (total := sum(sizes.values())) > LIMIT_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise BuildError(
            f"the app's files come to {total:,} bytes, over the limit of {LIMIT_BYTES:,}. "
            f"The largest is {largest}. Give large data to agents with `perdure deploy --files`"
        )
