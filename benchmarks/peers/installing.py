"""Installs the peers into one directory, through pip, npm and micromamba as they are configured."""

import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

_REQUIREMENTS = Path(__file__).with_name("requirements.txt")
_RESTATE = "@restatedev/restate-server@1.8.1"
_CONDA_PACKAGES = {"temporal": "temporalio-cli", "postgres": "postgresql"}


def get_peers_python(directory: Path) -> Path:
    return directory / "python/bin/python"


def install(directory: Path, parts: Iterable[str]) -> None:
    """A part is `python`, `restate`, `temporal` or `postgres`. One that is there as specified is left alone."""
    for part in parts:
        commands, stamp = _list_install_commands(directory, part), directory / f"{part}.installed"
        if stamp.exists() and stamp.read_text() == repr(commands):
            continue
        print(f"installing {directory / part}", file=sys.stderr)
        for command in commands:
            if not shutil.which(command[0]):
                raise SystemExit(f"installing {part} needs {command[0]} on PATH; or choose systems with --system")
            subprocess.run(command, check=True, stdout=sys.stderr)
        stamp.write_text(repr(commands))


def _list_install_commands(directory: Path, part: str) -> list[list[str]]:
    target = str(directory / part)
    if part == "python":
        pip = [str(get_peers_python(directory)), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        return [[str(Path(sys.executable).resolve()), "-m", "venv", target], pip + _REQUIREMENTS.read_text().split()]
    if part == "restate":
        # One of the server's dependencies reports installs from its install script.
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        return [["npm", "install", "--prefix", target, *quiet, _RESTATE]]
    return [
        ["micromamba", "create", "--quiet", "--yes", "--prefix", target, "-c", "conda-forge", _CONDA_PACKAGES[part]]
    ]
