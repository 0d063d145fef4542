"""Real builds. The app in fixtures/imports behaves the same built whole and deployed as an edit."""

import hashlib
import io
import os
import shutil
import zipfile
from importlib import metadata

import pytest

from perdure_conformance.components import write_describing
from perdure_host.api.development import deploy_edit
from perdure_host.build import Source, find_built
from perdure_host.disk import write_checksummed
from support import EXAMPLES, FIXTURES
from support.apps import AGENT, write_files

SECRET = "hunter2-" * 4


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """The fixture as a Windows editor saves it, among the things that lie in a real project directory."""
    directory = shutil.copytree(FIXTURES / "imports", tmp_path_factory.mktemp("apps") / "Zoë's apps (new)")
    for path in directory.rglob("*.py"):
        path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    names = [".env", ".perdure/token", "shop/.env", "shop/secrets.toml", "shop/state/perdure.db", "shop/state/token"]
    write_files(directory, dict.fromkeys(names, SECRET))
    return directory / "library-café.py"


@pytest.fixture(params=["built", "overlaid"])
def deployed(request, world, app):
    async def deploy():
        await world.start()
        await (world.deploy(app) if request.param == "built" else deploy_edit(world.host, Source(app)))
        return world.agent("Imports")

    return deploy


async def test_modules_data_files_and_dependencies_are_there(deployed):
    agent = await deployed()
    assert await agent.loaded(["csv", "shop.tax", "shop.dice"]) == ["csv", "shop.tax"]
    assert await agent.prices() == {"tea": 480, "café": 360}
    assert await agent.greetings("Zoë") == ["Grüß dich, Zoë"] * 3
    assert await agent.halves(5) == [2.5, 2.5]
    assert await agent.dependency() == {
        "url": "https://xn--strae-oqa.example/a%20b",
        "version": metadata.version("requests"),
        "text": "Grüße aus Köln",
    }
    for text, codec in [("€é", "cp1252"), ("日本", "shift_jis"), ("Жук", "koi8-r"), ("中", "gb18030"), ("é", "utf-16")]:
        assert await agent.encode(text, codec) == text.encode(codec).hex()
    assert await agent.local_time("1 July 2024 12:00 +0000", "Asia/Kathmandu") == "2024-07-01T17:45:00+05:45"
    assert await agent.load("wave") == "wave"
    assert await agent.load("msgspec") == "No module named 'msgspec'"


async def test_nothing_else_from_beside_the_app_is_there(deployed, data):
    agent = await deployed()
    assert await agent.exists("prices.csv")
    for name in (".env", ".perdure", "shop/.env", "shop/secrets.toml", "shop/state", "notes"):
        assert not await agent.exists(name)
    for path in (data / "content").iterdir():
        assert SECRET.encode() not in path.read_bytes()


async def test_a_late_import_does_not_disturb_recovery_from_a_snapshot(deployed, world):
    agent = await deployed()
    for _ in range(3):
        before = await agent.draw()
        await world.wait_until_idle()
    await agent.log("after the snapshot")
    await world.crash()
    assert (await world.agent("Imports").draw())[:-1] == before
    assert await world.oplog(world.id("Imports"), "snapshot-rejected") == []
    assert (await world.admin.get(world.id("Imports")))["recovery"]["snapshot"]
    assert await world.output(world.id("Imports")) == "after the snapshot\n"


def test_a_corrupt_cache_is_built_again_and_a_lost_one_costs_no_revision(perdure, tmp_path):
    cache = tmp_path / "cache"
    perdure.env["PERDURE_CACHE"] = str(cache)
    app = shutil.copy(EXAMPLES / "counter.py", tmp_path)
    key = Source(tmp_path / "counter.py").key
    (cache / "builds").mkdir(parents=True)
    write_checksummed(cache / f"builds/{key}.wasm", b"\0asm and so on")
    os.truncate(cache / f"builds/{key}.wasm", 6)

    assert perdure("build", app, "-o", "out/counter.wasm").stderr.splitlines()[:-1] == [
        f"Building counter.py: {phase}..." for phase in ("collecting files", "linking CPython", "running imports")
    ]
    component = (tmp_path / "out/counter.wasm").read_bytes()
    assert find_built(key, cache) == (hashlib.sha256(component).hexdigest(), component)

    os.utime(app)
    moved = shutil.move(app, tmp_path / "out")
    assert "Building" not in perdure("deploy", moved).stderr
    first = perdure("run", moved, 'Counter("a").increment()')
    assert (first.stdout, "Building" in first.stderr) == ("1\n", False)

    shutil.rmtree(cache / "builds")
    (bundle,) = (cache / "compiled").glob("*.zip")
    os.truncate(bundle, 1000)
    second = perdure("run", moved, 'Counter("a").increment()')
    assert (second.stdout, second.stderr) == ("2\n", "")
    assert zipfile.ZipFile(io.BytesIO(bundle.read_bytes())).read("0/counter.py")


def test_the_command_reports_an_error_in_one_line_and_writes_nothing(perdure, tmp_path):
    app = write_files(tmp_path, {"my app.py": "import json\nimport uvloop\n"})
    failed = perdure("build", app, "-o", "app.wasm", status=1)
    assert failed.stderr.startswith(f"error: {app}:2: 'uvloop' needs native code")
    assert (failed.stdout, failed.stderr.count("\n")) == ("", 1)
    assert not (tmp_path / "app.wasm").exists()


@pytest.mark.parametrize("content", [b"", b"not WebAssembly", b"\0asm\1\0\0\0", b"\0asm\x0d\0\1\0"])
def test_a_file_that_is_no_agent_component_is_refused_and_not_stored(perdure, tmp_path, data, content):
    failed = perdure("deploy", write_files(tmp_path, {"app.wasm": content}), status=1)
    assert "component" in failed.stderr or "WebAssembly" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert not list(data.glob("content/*"))
    assert perdure.json("deploy", write_describing(tmp_path, {"name": "A"})) == [1]


@pytest.mark.parametrize(
    ("module", "helper", "extra_files"),
    [("src/acme/billing/agents.py", "acme.util", {}), ("src/agents.py", "src.util", {"src/__init__.py": ""})],
)
async def test_namespace_and_src_packages_run(world, tmp_path, module, helper, extra_files):
    code = f"from {helper} import VALUE\n{AGENT}\n    def get(self) -> int:\n        return VALUE\n"
    helper_path = f"src/{helper.removeprefix('src.').replace('.', '/')}.py"
    write_files(tmp_path / "project", {module: code, helper_path: "VALUE = 7\n", "pyproject.toml": ""} | extra_files)
    await world.deploy(tmp_path / "project", as_overlay=True)
    assert await world.agent("Echo").get() == 7
