"""Earlier releases of Perdure, installed from git history. They use this environment's third-party packages."""

import io
import os
import subprocess
import sys
import tarfile

from support import ROOT

#: The last commit that wrote each earlier store format.
FORMAT_COMMITS = {1: "d0650b2"}
_SOURCE_DIRECTORIES = ("guest_sdk", "host")


class Release:
    def __init__(self, commit, directory):
        command = ["git", "-c", "safe.directory=*", "archive", commit, "wit", *_SOURCE_DIRECTORIES]
        archived = subprocess.run(command, cwd=ROOT, capture_output=True)
        assert archived.returncode == 0, f"{commit} is missing; run `git fetch --unshallow`: {archived.stderr}"
        with tarfile.open(fileobj=io.BytesIO(archived.stdout)) as archive:
            archive.extractall(directory, filter="data")
        self.directory = directory
        self.search_path = os.pathsep.join(str(directory / name) for name in _SOURCE_DIRECTORIES)

    def start_python(self, *arguments, **env):
        """Starts an interpreter that imports `perdure` and `perdure_host` from this release."""
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=self.directory,
            env=os.environ | env | {"PYTHONPATH": self.search_path},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_command(self, *arguments, status=0, **env):
        """Runs this release's `perdure` command, checks its exit status, and returns its stderr."""
        process = self.start_python("-m", "perdure_host", *arguments, **env)
        _, stderr = process.communicate()
        assert process.returncode == status, stderr
        return stderr
