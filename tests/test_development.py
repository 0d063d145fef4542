"""`perdure run` and the pytest plugin deploy an edit as an overlay, and production gets a full build."""

import pytest

from perdure_conformance.server_process import ServerProcess
from perdure_conformance.world import GUESTS
from perdure_host import Host
from perdure_host.api import development
from perdure_host.build import BuildError, overlay
from support import EXAMPLES
from support.apps import AGENT, write_files

COUNTER = EXAMPLES / "counter.py"
INCREMENT = 'Counter("a").increment()'


def create_source(answer):
    return f"{AGENT}\n    def get(self) -> int:\n        return {answer}\n"


def count_content_bytes(data):
    return sum(path.stat().st_size for path in (data / "content").iterdir())


async def list_overlay_flags(data):
    async with Host(data, read_only=True) as host:
        return [revision.record.overlay is not None for revision in host.runtime.catalog.list_revisions()]


def test_run_builds_nothing_for_an_edit_and_stores_only_the_source(perdure, data, tmp_path):
    app = write_files(tmp_path, {"app/echo.py": create_source(1)})
    assert perdure.json("run", app, 'Echo("a").get()') == [1]
    stored_bytes = count_content_bytes(data)

    app.write_text(create_source(2))
    edited = perdure("run", app, 'Echo("b").get()')
    assert (edited.stdout, edited.stderr) == ("2\n", "")
    assert 0 < count_content_bytes(data) - stored_bytes < 2000

    app.write_text(create_source(3) + "1 / 0\n")
    failed = perdure("run", app, 'Echo("c").get()', status=1)
    assert failed.stderr == f"error: {app}:11: ZeroDivisionError: division by zero\n"


async def test_deploy_replaces_an_overlay_once_and_run_keeps_either_kind(perdure, data):
    assert perdure.json("run", COUNTER, INCREMENT) == [1]
    server = ServerProcess(perdure)
    assert perdure.json("run", COUNTER, INCREMENT) == [2]
    server.stop()
    assert await list_overlay_flags(data) == [True]

    assert perdure.json("deploy", COUNTER) == [2]
    assert perdure.json("run", COUNTER, INCREMENT, "--update") == [3]
    async with Host(data) as host:
        assert await host.deploy(COUNTER) == 2
    assert await list_overlay_flags(data) == [True, False]


async def test_run_gives_a_server_a_full_build(perdure, data):
    server = ServerProcess(perdure)
    assert perdure.json("run", COUNTER, INCREMENT) == [1]
    server.stop()
    assert await list_overlay_flags(data) == [False]


async def test_the_full_build_keeps_the_environment_of_the_overlay(world):
    await world.deploy("managed.py", env={"A": "kept"}, as_overlay=True)
    assert await world.deploy("managed.py") == 2
    assert await world.agent("Recorder").read_variable() == "kept"


def test_the_plugin_deploys_edits_and_locates_their_errors(perdure_host, tmp_path):
    for answer in 1, 2:
        assert perdure_host.deploy(write_files(tmp_path, {"app/echo.py": create_source(answer)})) == answer
        assert perdure_host.agent("Echo", str(answer)).get() == answer
    with pytest.raises(BuildError, match=r"echo\.py:8: NameError") as raised:
        perdure_host.deploy(write_files(tmp_path, {"app/echo.py": AGENT + "absent\n"}))
    assert [entry.path.name for entry in raised.traceback.filter(raised)] == ["test_development.py"]


async def test_an_app_with_a_slow_import_gets_a_full_build_without_a_second_attempt(tmp_path, monkeypatch):
    monkeypatch.setattr(overlay, "_get_marker_path", lambda key, cache_dir: tmp_path / key)
    for name, max_import_seconds in ("first", 0), ("second", 1000):
        monkeypatch.setattr(development, "MAX_IMPORT_SECONDS", max_import_seconds)
        async with Host(tmp_path / name) as host:
            await development.deploy_for_development(host, GUESTS / "managed.py")
        assert await list_overlay_flags(tmp_path / name) == [False]
