"""`serve --watch`, and the revisions that it makes."""

import json
import queue
import shutil
import threading
import urllib.request

import pytest

from perdure_conformance.waiting import TIMEOUT_SECONDS
from perdure_host.api.development import deploy_edit
from perdure_host.build import BuildError, Source
from support import EXAMPLES
from support.apps import AGENT, write_files

COUNTER = """\
import steps
from perdure import agent


@agent
class Counter:
    value: int = 0

    def __init__(self, name: str) -> None:
        pass

    def increment(self) -> int:
        self.value += steps.STEP
        return self.value
"""


class Watching:
    """A real server, and its log."""

    def __init__(self, perdure, app):
        self.process = perdure.start("serve", app, "--watch", "--port", 0)
        self._lines = queue.Queue()
        self._reader = threading.Thread(
            target=lambda: [*map(self._lines.put, self.process.stderr), self._lines.put("")]
        )
        self._reader.start()
        self._url = self.process.stdout.readline().split()[-1]

    def wait_for_log(self, words):
        while line := self._lines.get(timeout=TIMEOUT_SECONDS):
            print(line, end="")
            if words in line:
                return line
        raise AssertionError("the server has ended")

    def call(self, path):
        with urllib.request.urlopen(f"{self._url}/call/{path}", b"") as response:
            return json.load(response)

    def kill(self):
        self.process.kill()
        self._reader.join()


def test_saved_edits_are_served_and_broken_ones_are_not(perdure, tmp_path):
    app = write_files(tmp_path / "my app", {"counter.py": COUNTER})
    steps = app.with_name("steps.py")
    server = Watching(perdure, app)
    server.wait_for_log(f"{app}:1: no module named 'steps'")
    steps.write_text("STEP = 1")
    server.wait_for_log("counter.py is now revision 1")
    assert [server.call("Counter/a/increment") for _ in range(2)] == [1, 2]

    # Many editors save by renaming.
    write_files(tmp_path, {"saved": COUNTER + "\n    def read(self) -> int:\n        return self.value\n"}).replace(app)
    server.wait_for_log("Agents updated to revision 2: 1 by replay")
    assert server.call("Counter/a/read") == 2

    steps.write_text("STEP = 100")
    server.wait_for_log("Agents updated to revision 3: 1 by snapshot")
    assert server.call("Counter/a/increment") == 102

    for broken, problem in [("\nSTEP = (", "steps.py:2: SyntaxError"), ("STEP = 1 / 0", "steps.py:1: ZeroDivision")]:
        steps.write_text(broken)
        server.wait_for_log(problem)
        server.wait_for_log("Revision 3 is still serving")
    assert server.call("Counter/a/increment") == 202

    steps.write_text("STEP = 100")
    server.wait_for_log("counter.py is already revision 3")
    good = app.read_text()
    app.write_text(good.replace("value: int = 0", "value: int = 0\n    owner: str").replace("steps.STEP", "7"))
    assert "owner" in server.wait_for_log('Counter("a") stays on its revision')
    assert [server.call("Counter/a/increment"), server.call("Counter/b/increment")] == [302, 7]

    # The revisions are stored, so they need neither the source nor the cache of builds.
    server.kill()
    shutil.rmtree(app.parent)
    assert perdure.json("call", 'Counter("a").increment()', 'Counter("b").increment()') == [402, 14]
    assert perdure.json("agent", "get", 'Counter("a")', "--json")[0]["revision"] == 3


def test_an_edit_that_never_finishes_loading_is_superseded_by_the_next(perdure, tmp_path):
    app = write_files(tmp_path / "app", {"counter.py": COUNTER, "steps.py": "STEP = 1"})
    server = Watching(perdure, app)
    assert server.call("Counter/a/increment") == 1
    app.with_name("steps.py").write_text("while True: pass")
    server.wait_for_log("counter.py has changed")
    assert server.call("Counter/a/increment") == 2
    app.with_name("steps.py").write_text("STEP = 10")
    server.wait_for_log("Agents updated to revision 2")
    assert server.call("Counter/a/increment") == 12
    server.process.terminate()
    assert server.process.wait(TIMEOUT_SECONDS) == 0
    server.kill()


def test_a_new_library_is_picked_up(perdure, tmp_path):
    app = write_files(tmp_path / "app", {"counter.py": COUNTER, "steps.py": "STEP = 1"})
    server = Watching(perdure, app)
    assert server.call("Counter/a/increment") == 1
    # The libraries of fixtures/imports, whose interpreter is then built only once.
    app.with_name("steps.py").write_text("import charset_normalizer, requests\nSTEP = requests.codes.ok")
    server.wait_for_log("Agents updated to revision 2: 1 by snapshot")
    assert server.call("Counter/a/increment") == 201
    server.kill()


TOP_LEVEL = """\
import datetime, os, random, time, uuid
from pathlib import Path
from perdure import agent

print("loading")
FIXED = [str(uuid.uuid4()), time.time(), random.random(), datetime.datetime.now().isoformat()]
SEEN = [os.environ.get("COLOUR"), os.path.exists("/note")]


@agent(snapshot="every(1)")
class Top:
    def __init__(self, name: str) -> None:
        Path("/note").write_text(name)

    def look(self) -> dict[str, list[str | float | bool | None]]:
        return {"fixed": FIXED, "seen": SEEN, "now": [os.environ["COLOUR"], Path("/note").read_text(), random.random()]}
"""


async def test_top_level_code_acts_as_if_it_had_run_once_in_a_build(world, tmp_path):
    app = write_files(tmp_path, {"app/top.py": TOP_LEVEL})
    await world.start()
    await deploy_edit(world.host, Source(app))
    assert await world.deploy(app, env={"COLOUR": "red"}, as_overlay=True) == 2
    a, b = [await world.agent("Top", name).look() for name in "ab"]
    await world.wait_until_idle()
    await world.crash()
    restored = await world.agent("Top", "a").look()

    assert (await world.admin.get('Top("a")'))["recovery"]["snapshot"]
    assert a["fixed"] == b["fixed"] == restored["fixed"]
    assert a["seen"] == restored["seen"] == [None, False]
    assert a["now"][:2] == restored["now"][:2] == ["red", "a"]
    assert len({a["now"][2], b["now"][2], restored["now"][2]}) == 3
    assert await world.output('Top("a")') == ""

    app.write_text(TOP_LEVEL + "\n")
    await deploy_edit(world.host, Source(app))
    edited = await world.agent("Top", "c").look()
    assert edited["now"][0] == "red"
    assert all(new != old for new, old in zip(edited["fixed"], a["fixed"], strict=True))


@pytest.mark.parametrize("mode", ["auto", "manual"])
async def test_agents_move_between_built_revisions_and_edits(world, tmp_path, mode):
    built = await world.deploy(EXAMPLES / "counter.py")
    assert await world.agent("Counter").increment() == 1
    app = write_files(tmp_path, {"app/counter.py": (EXAMPLES / "counter.py").read_text() + "\n"})
    edit = (await deploy_edit(world.host, Source(app))).revision.number
    for count, to in enumerate([edit, built, edit], 2):
        assert (await world.admin.update(world.id("Counter"), to, mode))["status"] == "succeeded"
        await world.crash()
        assert await world.agent("Counter").increment() == count


MISTAKES = [
    ("    lock: type\n", 8, "lock"),
    ("    def f(self, x: object()) -> None: ...\n", 8, "agent Echo"),
    ("    def save_snapshot(self) -> bytes: ...\n", 4, "no load_snapshot"),
    ("@agent(snapshot='often')\nclass Other: ...\n", 8, "often"),
    ("import perdure\nperdure.http.get('http://127.0.0.1:1')\n", 9, "move the call into a method"),
    ("open('prices.csv')\n", 8, "To bundle a data file"),
    ("from json import nothing\n", 8, "ImportError"),
    ("def f():\n    from json import nothing\n", 9, "ImportError"),
    ("type A[T] = (\n", 8, "SyntaxError"),
    ("lazy import json\n", 8, "SyntaxError"),
    ("    import perdure\n    @perdure.cron('61 * * * *')\n    def run(self) -> None: ...\n", 9, "@cron: "),
    ("raise SystemExit(3)\n", 8, "SystemExit"),
    ("def f(): f()\nf()\n", 8, "RecursionError"),
]


async def test_an_error_that_only_loading_shows_gets_one_message_with_its_file_and_line(world, tmp_path):
    await world.start()
    for code, line, words in MISTAKES:
        app = write_files(tmp_path, {"é app/app.py": AGENT + code})
        with pytest.raises(BuildError) as caught:
            await deploy_edit(world.host, Source(app))
        message = str(caught.value)
        assert message.startswith(f"{app}:{line}: ") and words in message and "\n" not in message, message
    assert await world.admin.revisions() == []
