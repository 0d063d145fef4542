"""Real installs into fresh environments, each used from a directory outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import EXAMPLES, ROOT
from support.apps import write_files

ENTRY = """\
from perdure.component import Guest, seal

import counter
import report

seal()
"""
REPORT = """\
from perdure import agent


@agent
class Report:
    def __init__(self) -> None:
        pass

    def late(self) -> str:
        import csv
        from zoneinfo import ZoneInfo

        return next(csv.reader(["€,x"]))[0].encode("cp1250").hex() + ZoneInfo("Asia/Tokyo").key
"""


def run(*command, cwd=None, **env):
    """Nothing of the checkout is on the path, and the compiler is the default unless it is given."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PERDURE_COMPILER")}
    done = subprocess.run(command, cwd=cwd, env=inherited | env, capture_output=True, encoding="utf-8", timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_uv(*arguments):
    run(sys.executable, "-m", "uv", "--quiet", *arguments)


def install(requirement, venv):
    run_uv("venv", "--python", sys.executable, venv)
    run_uv("pip", "install", "--python", venv, requirement)
    return venv / "bin"


@pytest.fixture
def elsewhere(tmp_path):
    (tmp_path / "my work").mkdir()
    shutil.copy(EXAMPLES / "counter.py", tmp_path / "my work")
    return tmp_path / "my work"


def test_a_wheel_runs_an_agent_and_one_built_by_plain_componentize_py(tmp_path, elsewhere):
    run_uv("build", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    commands = install(wheel, tmp_path / "venv")
    for expected in ("2\n", "4\n"):
        assert run(commands / "perdure", "run", "counter.py", 'Counter("a").increment(2)', cwd=elsewhere) == expected

    write_files(elsewhere, {"entry.py": ENTRY, "report.py": REPORT, ".env": "KEY=secret"})
    build = ["-w", "agent", "componentize", "entry", "-o", "app.wasm"]
    run(commands / "componentize-py", *build, cwd=elsewhere, VIRTUAL_ENV=str(tmp_path / "venv"))
    calls = ['Counter("b").increment()', "Report().late()"]
    settings = {"PERDURE_COMPILER": "winch", "PERDURE_CACHE": str(tmp_path / "cache")}
    assert run(commands / "perdure", "run", "app.wasm", *calls, cwd=elsewhere, **settings) == '1\n"80Asia/Tokyo"\n'
    (bundle,) = (tmp_path / "cache/compiled").glob("*.zip")
    with zipfile.ZipFile(bundle) as files:
        assert [name for name in files.namelist() if name.startswith("0/")] == [
            "0/counter.py",
            "0/entry.py",
            "0/report.py",
        ]


def test_an_install_from_git_runs_an_agent(tmp_path, elsewhere):
    # A repository of the files as they are now, committed or not.
    repository = tmp_path / "perdure.git"
    run("git", "init", "--quiet", "--bare", repository)
    git = ["git", "--git-dir", repository, "--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email=test@test"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message", "All files", cwd=ROOT)
    commands = install(f"perdure @ git+{repository.as_uri()}", tmp_path / "venv")
    call = ["run", "counter.py", 'Counter("a").increment()']
    assert run(commands / "perdure", *call, cwd=elsewhere, PERDURE_COMPILER="winch") == "1\n"
