"""Runs componentize-py on a plan, in a child process, and translates a failure into a message about the app's source.

The child sees only staged copies, because it writes into its Python path. It is called through its Python
function, because its command adds every site-packages directory that it can find.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perdure_host.build import stdlib
from perdure_host.build.app import describe_missing_module
from perdure_host.build.dependencies import describe_native_dependency
from perdure_host.build.errors import BuildError, ImageTooLarge
from perdure_host.build.extensions import EXTENSION_SUFFIX
from perdure_host.build.layout import NATIVE_SUFFIXES
from perdure_host.build.library_archive import append_library_archive
from perdure_host.build.linking import stage_extension_modules
from perdure_host.build.plan import APP, DRIVER, LIBRARIES, PYTHON_PATH, TOOLS, Plan
from perdure_host.build.schedules import find_schedule_failure
from perdure_host.disk import write_atomically

TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.05
_LARGE_SOURCE_BYTES = 256 << 10
# componentize-py copies the guest's memory in one call, which wasmtime limits to 128 MiB.
_MEMORY_LIMIT_ERROR = "fuel allocated for hostcalls has been exhausted"

# The compiler never returns to Python, so signals must kill it outright. SIGIO does that on Linux when the
# parent dies and its end of stdin closes.
_CHILD = rf"""
import fcntl, os, pathlib, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
import componentize_py, wasmtime
os.chdir(sys.argv[1])
for extension in pathlib.Path({TOOLS!r}).glob("*.wat"):
    text = extension.read_text().rstrip()
    if (world := extension.with_suffix(".world")).exists():
        escaped = "\\" + wasmtime.wat2wasm(world.read_text()).hex("\\")
        text = f'{{text[:-1]}} (@custom "component-type" "{{escaped}}"))'
    extension.with_suffix({EXTENSION_SUFFIX!r}).write_bytes(wasmtime.wat2wasm(text))
componentize_py.componentize(
    wit_path=["wit"], worlds=["agent"], features=[], all_features=False, world_module=None,
    python_path={list(PYTHON_PATH)!r}, module_worlds=[], app_name={DRIVER!r}, output_path="./app.wasm",
    stub_wasi=False, import_interface_names=[], export_interface_names=[], full_names=False,
    intersect_world=None,
)
"""


def run_componentize(plan: Plan, temporary_root: Path, report_phase: Callable[[str], None]) -> bytes:
    """Build `plan` in a temporary directory under `temporary_root`, and return the component."""
    report_phase("collecting files")
    with tempfile.TemporaryDirectory(prefix="staging-", dir=temporary_root.absolute()) as name:
        staging_directory = Path(name)
        # componentize-py numbers only the directories that exist.
        for directory in PYTHON_PATH:
            (staging_directory / directory).mkdir()
        for staged, content in plan.contents.items():
            (staging_directory / staged).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / staged).write_bytes(content)
        extension_names = stage_extension_modules(plan, staging_directory, temporary_root.parent)
        shutil.copyfile(Path(__file__).with_name("hash_seed.wat"), staging_directory / TOOLS / "_perdure_hash_seed.wat")
        seed = b"%010d" % _get_hash_seed(temporary_root.parent)
        for path in (staging_directory / TOOLS).glob("*.wat"):
            path.write_bytes(path.read_bytes().replace(b"0" * 10, seed))
        library_files = {name: content for name, content in plan.contents.items() if name.startswith(f"{LIBRARIES}/")}
        large_sources = [
            f"/{name}"
            for name, content in library_files.items()
            if name.endswith(".py") and len(content) > _LARGE_SOURCE_BYTES
        ]
        (staging_directory / TOOLS / "large_sources.json").write_text(json.dumps(large_sources), encoding="ascii")
        status, log = _run_compiler(staging_directory, plan, report_phase)
        if (report := staging_directory / TOOLS / "failure.json").exists():
            raise BuildError(explain_failure(json.loads(report.read_bytes()), plan))
        if status < 0:
            raise BuildError(f"the build of {plan.entry.name} was stopped by {signal.Signals(-status).name}")
        if status != 0 and _MEMORY_LIMIT_ERROR in log:
            raise ImageTooLarge(
                f"{plan.entry}: importing the app takes more than the 128 MiB of memory that a build can capture. "
                "Split the app, or use some of its libraries only in an @activity"
            )
        if status != 0:
            raise BuildError(
                f"{plan.entry}: the build failed while it ran the app's imports: {extract_root_cause(log)}"
            )
        schedules_path = staging_directory / TOOLS / "schedules.json"
        if schedules_path.exists() and (failure := find_schedule_failure(json.loads(schedules_path.read_bytes()))):
            raise BuildError(explain_failure(failure, plan))
        for name in large_sources:
            source_path = staging_directory / name[1:]
            for path in source_path.parent.glob(f"__pycache__/{source_path.stem}.*.pyc"):
                library_files[path.relative_to(staging_directory).as_posix()] = path.read_bytes()
        # An extension module's code is linked in. A later import only has to find a file of that name.
        library_files |= dict.fromkeys(extension_names, b"")
        return append_library_archive((staging_directory / "app.wasm").read_bytes(), library_files)


def _get_hash_seed(cache_directory: Path) -> int:
    """Return the seed of `hash(str)`, which all builds in a cache directory share.

    It decides the order of sets, so a new seed would make automatic updates diverge. It is random because a public seed
    lets a caller choose keys that collide.
    """
    path = cache_directory / "hash-seed"
    if not path.exists():
        write_atomically(path, os.urandom(4), sync=False, mode=0o600)
    return int.from_bytes(path.read_bytes()[:4]) or 1


def _run_compiler(staging_directory: Path, plan: Plan, report_phase: Callable[[str], None]) -> tuple[int, str]:
    report_phase("linking CPython")
    command = [sys.executable, "-P", "-c", _CHILD, str(staging_directory)]
    environment = {**os.environ, "TMPDIR": str(staging_directory), "RUST_BACKTRACE": "0"}
    with (
        (staging_directory / "log").open("wb") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment) as child,
    ):
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while child.poll() is None and time.monotonic() < deadline:
                # The driver creates this before its first import.
                if (staging_directory / TOOLS / "started").exists():
                    report_phase("running imports")
                    break
                time.sleep(_POLL_SECONDS)
            status = child.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise BuildError(
                f"{plan.entry}: importing the app did not finish in {TIMEOUT_SECONDS} s. "
                "Top-level code runs during the build, so move long work into a method"
            ) from None
        finally:
            child.kill()
            child.wait()
    return status, (staging_directory / "log").read_text(encoding="utf-8", errors="replace")


def extract_root_cause(log: str) -> str:
    """Return the last line of componentize-py's chain of causes."""
    lines = log.partition("Stack backtrace:")[0].strip().splitlines() or ["no reason was given"]
    return re.sub(r"^\s*(\d+: |AssertionError: )?", "", lines[-1])


def explain_failure(report: dict[str, Any], plan: Plan) -> str:
    """Return one message for the driver's `report`, located at the innermost frame of the app's own code."""

    def restore_paths(text: str) -> str:
        for staged in sorted(plan.origins, key=len, reverse=True):
            text = text.replace(f"/{staged}", str(plan.origins[staged]))
        return text

    locations = [f"{file}:{line}" for file, line in report["frames"]]
    app_locations = [location for location in locations if location.startswith(f"/{APP}/")]
    problem = _describe_problem(report, plan)
    if report["module"] and report["frames"]:
        file, line = report["frames"][-1]
        problem = plan.app.tolerated_errors.get((plan.origins.get(file[1:], Path()), line), problem)
    if problem.startswith(f"/{APP}/"):
        return restore_paths(problem)
    if (
        locations
        and locations[-1].startswith(f"/{LIBRARIES}/")
        and not locations[-1].startswith(f"/{LIBRARIES}/perdure/")
    ):
        problem += f" (raised at {locations[-1]})"
    return f"{restore_paths(app_locations[-1]) if app_locations else plan.entry}: {restore_paths(problem)}"


def _describe_problem(report: dict[str, Any], plan: Plan) -> str:
    kind: str = report["kind"]
    message: str = report["message"]
    if module := report["module"]:
        found = plan.environment.find_module(module)
        if found is not None and found.path.name.endswith(NATIVE_SUFFIXES):
            return describe_native_dependency(module.partition(".")[0], module)
        if found is None and (explanation := stdlib.explain_unavailable_module(module)):
            return explanation
        if found is None and "." not in module:
            return describe_missing_module(module)
    match kind:
        case "DefinitionError":
            return message
        case "SyntaxError" if sys.version_info >= (3, 15):
            return f"{kind}: {message}. Agents run on Python 3.14, whatever the host's version"
        case "HostCallAtImport":
            return (
                "this line calls the host while the module is imported. "
                "Top-level code runs once, during the build, so move the call into a method"
            )
        case "FileNotFoundError":
            return (
                f"{kind}: {message}. Only a method can create a file. To bundle a data file, name it in the code "
                "and open it beside the module, as in Path(__file__).parent / 'prices.csv'"
            )
        case _:
            return f"{kind}: {message}" if message else kind
