"""Downloads the Emscripten wheel of an installed distribution, and caches its extension modules.

The download runs the installer that the user has configured, so it follows their index, proxy and offline settings.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from perdure_host.build.cache import open_entry
from perdure_host.build.environment import Distribution
from perdure_host.build.errors import BuildError
from perdure_host.disk import write_checksummed

PLATFORM = "pyemscripten_2026_0_wasm32"
_TIMEOUT_SECONDS = 300
# pip reports an unreachable index as a missing version, after warnings that name the cause.
_NETWORK_ERROR = re.compile(r"Retrying \(|Could not fetch URL|Failed to fetch|network was disabled|connectivity")
_HASH_ERROR = re.compile(r"hash mismatch|do not match the hashes", re.IGNORECASE)
_MISSING_WHEEL_ERROR = re.compile(r"No matching distribution|No solution found")


def load_extension_modules(distribution: Distribution, cache_directory: Path) -> dict[str, bytes]:
    """Return the unconverted extension modules of `distribution`, by their path relative to the search path."""
    path = cache_directory / "wheels" / f"{distribution.name}-{distribution.version}-{PLATFORM}.zip"
    if entry := open_entry(path):
        with entry.file, zipfile.ZipFile(entry.file) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    modules = _download_modules(distribution)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in modules.items():
            archive.writestr(name, data)
    with contextlib.suppress(OSError):  # The cache only saves a download.
        path.parent.mkdir(exist_ok=True)
        write_checksummed(path, buffer.getvalue())
    return modules


def _build_install_command(distribution: Distribution) -> list[str]:
    uv_path = shutil.which(os.environ.get("UV", "uv"))
    if uv_path and distribution.read_installer() == "uv":
        platform = "wasm32-" + PLATFORM.removesuffix("_wasm32")
        return [uv_path, "pip", "install", "--python", sys.executable, "--python-platform", platform]
    return [sys.executable, "-m", "pip", "install", "--no-input", "--no-user", "--no-compile", "--platform", PLATFORM]


def _download_modules(distribution: Distribution) -> dict[str, bytes]:
    requirement = f"{distribution.name}=={distribution.version}"
    with tempfile.TemporaryDirectory(prefix="perdure-wheel-") as directory:
        options = ["--python-version", "3.14", "--no-deps", "--only-binary", ":all:", "--target", directory]
        try:
            result = subprocess.run(
                [*_build_install_command(distribution), *options, requirement],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise BuildError(_describe_download_failure(requirement, f"no result in {_TIMEOUT_SECONDS} s")) from None
        paths = sorted(Path(directory).rglob("*.so"))
        if result.returncode == 0 and paths:
            return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
    output = " ".join(result.stderr.split())
    if result.returncode == 0 or (_MISSING_WHEEL_ERROR.search(output) and not _NETWORK_ERROR.search(output)):
        raise BuildError(
            f"agents need the WebAssembly wheel of {requirement} ({PLATFORM}), which the package index does not "
            "have. Upgrade the package to a version that has one, or use it only in an @activity"
        )
    if _HASH_ERROR.search(output):
        raise BuildError(_describe_download_failure(requirement, "its hash differs from the one in the index"))
    lines = [line.strip() for line in result.stderr.splitlines() if line.strip()] or ["the installer failed"]
    cause = next((line for line in lines if _NETWORK_ERROR.search(line)), lines[-1])
    raise BuildError(_describe_download_failure(requirement, cause))


def _describe_download_failure(requirement: str, cause: str) -> str:
    return (
        f"cannot download the WebAssembly wheel of {requirement} ({cause}). Check the network and build again. "
        f"To build offline, run `pip download --no-deps --python-version 3.14 --platform {PLATFORM} {requirement}` "
        "on another machine, and set PIP_FIND_LINKS or UV_FIND_LINKS to the wheel's directory"
    )
