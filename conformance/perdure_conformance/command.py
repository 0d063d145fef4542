"""Runs the `perdure` command in real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

from .external_guest import ExternalGuest
from .waiting import TIMEOUT_SECONDS


class Command:
    def __init__(self, data: Path, directory: Path, substitute: ExternalGuest | None = None) -> None:
        self.directory = directory
        self.env = os.environ | {"PERDURE_DATA": str(data), "PERDURE_ALLOW_NET": "127.0.0.1"}
        self._substitute = substitute
        self._started: list[subprocess.Popen[str]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            process.kill()
            process.communicate()

    def start(self, *arguments: object, piped: bool = False, **env: str) -> subprocess.Popen[str]:
        """A running process, for a test to kill."""
        if self._substitute:
            arguments = tuple(map(self._substitute.map_argument, arguments))
        process = subprocess.Popen(
            [sys.executable, "-m", "perdure_host", *map(str, arguments)],
            cwd=self.directory,
            env=self.env | env,
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        self._started.append(process)
        return process

    def __call__(
        self, *arguments: object, status: int = 0, stdin: str | None = None, **env: str
    ) -> subprocess.CompletedProcess[str]:
        """Runs to the end and checks the exit status."""
        process = self.start(*arguments, piped=stdin is not None, **env)
        stdout, stderr = process.communicate(stdin, timeout=3 * TIMEOUT_SECONDS)
        self._started.remove(process)
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)

    def json(self, *arguments: object, **options: Any) -> list[Any]:
        """The value on each line of stdout."""
        return [json.loads(line) for line in self(*arguments, **options).stdout.splitlines()]
