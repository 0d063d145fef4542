"""From source to an answer: a first build, cached starts, and a one-line edit under `perdure run`, in the pytest plugin
and under `serve --watch`.
"""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from measuring import COMMAND, report, start_server

APP = """\
from perdure import agent


@agent(snapshot="every(100)")
class Counter:
    value: int = 0

    def __init__(self, name: str) -> None:
        pass

    def increment(self) -> tuple[int, int]:
        self.value += 1
        return self.value, {edit}
"""
CALL = 'Counter("a").increment()'
#: By description, the lines that precede APP. The client sends no request.
PREAMBLES = {
    "plain app": "",
    "app with openai": 'import openai\nCLIENT = openai.OpenAI(api_key="unused", base_url="http://127.0.0.1:1")\n',
}
TEST = """\
import os


def test_edit(perdure_host):
    perdure_host.deploy("counter.py")
    assert perdure_host.agent("Counter", "a").increment() == [1, int(os.environ["EDIT"])]
"""


def measure_seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def perdure(*arguments: str) -> float:
    return measure_seconds(lambda: subprocess.run([*COMMAND, *arguments], check=True, capture_output=True))


@contextlib.contextmanager
def serve_counter(*arguments: str) -> Iterator[Callable[[], int]]:
    """Yields a function that calls the counter and returns the number of the edit that responded."""
    with start_server("counter.py", *arguments) as (server, url):

        def call() -> int:
            with urllib.request.urlopen(f"{url}/call/Counter/a/increment", b"") as response:
                return int(json.load(response)[1])

        yield call
        # The next start on this directory is timed after a clean stop.
        server.terminate()
        server.wait()


def start_to_answer(*arguments: str) -> float:
    began = time.perf_counter()
    with serve_counter(*arguments) as call:
        call()
        return time.perf_counter() - began


def save_to_answer(call: Callable[[], int], edit: int) -> float:
    """The edit changes a result, so the automatic update fails and a manual one follows: the slower way."""
    began = time.perf_counter()
    Path("counter.py").write_text(APP.format(edit=edit))
    while call() != edit:
        time.sleep(0.02)
    return time.perf_counter() - began


def count_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def measure_edits(label: str, preamble: str, env: dict[str, str], edit_count: int) -> None:
    """Reports the median cost of an edit, with `env` added to the environment of each process."""
    directory = Path(tempfile.mkdtemp(dir=".")).absolute()
    (directory / "test_counter.py").write_text(TEST)
    # No run of the benchmark finds its edits in the cache.
    edit = time.time_ns()

    def run_process(command: list[str]) -> tuple[float, str]:
        began = time.perf_counter()
        variables = os.environ | env | {"EDIT": str(edit), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(command, cwd=directory, env=variables, check=True, capture_output=True, text=True)
        return time.perf_counter() - began, done.stdout

    def save_edit() -> None:
        nonlocal edit
        edit += 1
        (directory / "counter.py").write_text(preamble + APP.format(edit=edit))

    def run_app() -> float:
        seconds, stdout = run_process([*COMMAND, "run", "counter.py", f'Counter("{edit}").increment()'])
        assert json.loads(stdout)[1] == edit
        return seconds

    def run_test() -> float:
        return run_process([sys.executable, "-m", "pytest", "-q", "-p", "perdure_host.testing"])[0]

    save_edit()
    try:
        run_app()
    except subprocess.CalledProcessError as error:
        print(f"{label}: {error.stderr.strip().splitlines()[-1]}", flush=True)
        return
    # The first run of pytest compiles its bytecode.
    run_test()
    stored_bytes = count_bytes(directory / ".perdure")
    for name, run_once in ("`perdure run`", run_app), ("pytest", run_test):
        edited_seconds, unchanged_seconds = [], []
        for _ in range(edit_count):
            save_edit()
            edited_seconds.append(run_once())
            unchanged_seconds.append(run_once())
        report(f"{label}, {name}: edit to answer", statistics.median(edited_seconds), "s")
        report(f"{label}, {name}: unchanged", statistics.median(unchanged_seconds), "s")
    added_bytes = count_bytes(directory / ".perdure") - stored_bytes
    report(f"{label}, `perdure run`: data stored for each edit", added_bytes / edit_count / 1000, "kB")


def install_release(commit: str, directory: Path) -> dict[str, str]:
    """Extracts `commit` from git history, and returns the environment in which Python imports it."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    release = importlib.import_module("support.releases").Release(commit, directory)
    return {"PYTHONPATH": release.search_path}


def main(directory: Path, *, quick: bool, baseline: str | None) -> None:
    runs = range(3 if quick else 15)
    # An installed package has its bytecode, regardless of this shell's settings.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(directory / "bytecode")
    if not quick:
        os.environ["PERDURE_CACHE"] = str(directory / "cache")
    Path("counter.py").write_text(APP.format(edit=0))

    built, compiled = perdure("build", "counter.py", "-o", "counter.wasm"), perdure("deploy", "counter.py")
    if not quick:
        report("first build", built, "s")
        report("first deployment after it, which compiles to machine code", compiled, "s")
    times = [perdure("run", "counter.py", CALL) for _ in runs]
    report("cached `perdure run`, full build, start to exit", statistics.median(times), "s")

    start_to_answer()
    times = [start_to_answer("--data", f"empty-{run}") for run in runs]
    report("`serve APP`, build cached, empty data directory: first answer", statistics.median(times), "s")
    times = [start_to_answer() for _ in runs]
    report("`serve APP`, already deployed: first answer", statistics.median(times), "s")

    releases: dict[str, dict[str, str]] = {"this tree": {}}
    if baseline:
        releases[baseline] = install_release(baseline, directory / "release")
    for description, preamble in PREAMBLES.items():
        for name, env in releases.items():
            measure_edits(f"{name}, {description}", preamble, env, 1 if quick else 5)

    with serve_counter("--watch") as call:
        times = [save_to_answer(call, run + 1) for run in runs]
    report("`serve --watch`: save to new answer, median", statistics.median(times), "s")
    report("`serve --watch`: save to new answer, slowest", max(times), "s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="make fewer runs, with the user's cache of builds")
    parser.add_argument("--baseline", metavar="COMMIT", help="also measure the edits with this commit of Perdure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="perdure-benchmark-") as scratch, contextlib.chdir(scratch):
        main(Path(scratch), quick=options.quick, baseline=options.baseline)
