"""The files that a build includes, the errors that planning reports, and when the build key changes."""

import base64
import json
import os
import shutil
import time
from unittest import mock

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from perdure_conformance.waiting import wait_until
from perdure_host.build import BuildError, Source, import_cache, plan
from perdure_host.build.environment import Distribution
from perdure_host.build.file_tracker import FileAccessTracker, are_fingerprints_current
from perdure_host.build.overlay import plan_interpreter
from support.apps import AGENT, write_files


def list_staged_files(app, directory="0"):
    names = Source(app).make_plan().contents
    return sorted(name.removeprefix(f"{directory}/") for name in names if name.startswith(f"{directory}/"))


def entries(app):
    return [module.name for module in Source(app).make_plan().app.entries]


def get_build_error(app):
    with pytest.raises(BuildError) as caught:
        Source(app)
    return str(caught.value)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a distribution as pip would, in its own directory on the path."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def install(name, files, requires=()):
        info = f"{name}-1.0.dist-info"
        metadata = "".join([f"Name: {name}\nVersion: 1.0\n", *(f"Requires-Dist: {each}\n" for each in requires)])
        files = files | {f"{info}/METADATA": metadata}
        write_files(site, files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)})

    return install


def test_a_script_takes_the_modules_that_it_imports_and_no_others(tmp_path):
    files = {
        "app.py": "import near\n" + AGENT + "    def f(self):\n        from tools.late import x\n",
        "near.py": "import far",
        "far.py": "",
        "tools/late.py": "x = 1",
        "tools/unused.py": "",
        "unused.py": "this is not even Python",
    }
    assert list_staged_files(write_files(tmp_path, files)) == ["app.py", "far.py", "near.py", "tools/late.py"]


def test_a_package_is_taken_with_its_data_and_without_its_tests(tmp_path):
    files = ["shop/__init__.py", "shop/data/rates.csv", "shop/tests/test_a.py", "shop/__pycache__/a.pyc"]
    write_files(tmp_path, dict.fromkeys(files, "") | {"shop/agents.py": "from . import data\n" + AGENT})
    for app in (tmp_path, tmp_path / "shop", tmp_path / "shop/__init__.py", tmp_path / "shop/agents.py"):
        assert entries(app) == ["shop.agents"]
        assert list_staged_files(app) == ["shop/__init__.py", "shop/agents.py", "shop/data/rates.csv"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["src/shop/__init__.py", "src/shop/a.py", "src/shop/b/c.py", "tests/test_a.py"], ["shop.a", "shop.b.c"]),
        (["one.py", "two.py", "examples/three.py", "test_four.py"], ["one", "two"]),
        (["agents/one.py", ".venv/two.py"], ["agents.one"]),
    ],
)
def test_a_project_directory_gives_every_module_that_defines_an_agent(tmp_path, files, expected):
    write_files(tmp_path, {"pyproject.toml": ""} | {name: "" if "__init__" in name else AGENT for name in files})
    assert entries(tmp_path) == expected


@pytest.mark.parametrize("first_line", ["from perdure import agent as durable_agent", "import perdure\nperdure.agent"])
@pytest.mark.parametrize("encode", [lambda text: text.encode("utf-8-sig"), lambda text: text.replace("\n", "\r\n")])
def test_a_directory_finds_agents_however_the_file_was_saved(tmp_path, first_line, encode):
    write_files(tmp_path, {"app.py": encode(first_line + "\n")})
    assert entries(tmp_path) == ["app"]


def test_a_script_takes_the_data_files_that_it_names(tmp_path):
    code = "from pathlib import Path\nHERE = Path(__file__).parent\nHERE / 'a.csv', HERE / 'pages', 'data'\n"
    files = {"app.py": code + AGENT, "a.csv": "", "b.csv": "", "pages/x/y.html": "", "data/z": ""}
    assert list_staged_files(write_files(tmp_path, files)) == ["a.csv", "app.py", "pages/x/y.html"]


SECRETS = [
    *(".env", "prod.env", "server.key", "id_rsa", "secrets.toml", "credentials.json", ".git/config"),
    *(".perdure/token", "state/perdure.db", "state/token", "state/content/ab", "env/pyvenv.cfg", "env/x.py"),
    "with-postgres/token",
]


@pytest.mark.parametrize("inside", ["", "shop/"])
def test_secrets_and_data_directories_stay_out_even_if_the_code_names_them(tmp_path, inside):
    code = f"import shop\nfor name in {[*SECRETS, 'state/', '../above.txt']}: __file__\n"
    files = {"app.py": code + AGENT, "shop/__init__.py": "", "../above.txt": ""}
    app = write_files(tmp_path / "app", files | {inside + name: "hunter2" for name in SECRETS})
    assert list_staged_files(app) == ["app.py", "shop/__init__.py"]


def serialize_private_key(encoding, key_format=serialization.PrivateFormat.PKCS8):
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(encoding, key_format, serialization.NoEncryption())


PEM_KEY = serialize_private_key(serialization.Encoding.PEM)
SERVICE_ACCOUNT = json.dumps({"type": "service_account", "private_key": PEM_KEY.decode()})
CREDENTIAL_FILES = {
    "service-account.json": SERVICE_ACCOUNT,
    "from-powershell.json": SERVICE_ACCOUNT.encode("utf-16"),
    "deploy_key": serialize_private_key(serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH),
    "AuthKey.p8": PEM_KEY,
    "signing.der": serialize_private_key(serialization.Encoding.DER),
    "sec1.der": serialize_private_key(serialization.Encoding.DER, serialization.PrivateFormat.TraditionalOpenSSL),
    "cluster.yaml": b"client-key-data: " + base64.b64encode(PEM_KEY),
    "jwks.json": json.dumps({"keys": [{"kty": "OKP", "d": "a" * 43}]}),
    "client.json": json.dumps({"client_id": "1.apps.googleusercontent.com", "client_secret": "a" * 30}),
}


@pytest.mark.parametrize("name", CREDENTIAL_FILES)
def test_a_file_with_a_private_key_is_left_out_and_named(tmp_path, caplog, name):
    harmless = {
        "shop/public.json": json.dumps({"kty": "OKP", "x": "a" * 43}),
        "shop/README": "The key begins with -----BEGIN PRIVATE KEY----- and is set with `perdure secret set`.",
    }
    write_files(tmp_path, {"shop/__init__.py": AGENT, f"shop/{name}": CREDENTIAL_FILES[name]} | harmless)
    assert list_staged_files(tmp_path / "shop") == sorted(["shop/__init__.py", *harmless])
    assert f"{tmp_path / 'shop' / name} holds a private key" in caplog.text


def test_a_recalled_key_still_names_the_file_that_is_left_out(tmp_path, caplog):
    app = write_files(tmp_path / "app", {"app.py": "__file__, 'sa.json'\n" + AGENT, "sa.json": SERVICE_ACCOUNT})
    wait_until(lambda: Source(app, tmp_path / "cache") and list(tmp_path.glob("cache/builds/*.json")))
    caplog.clear()
    Source(app, tmp_path / "cache")
    assert "sa.json holds a private key" in caplog.text


NAMESPACE = ["src/acme/billing/agents.py", "src/acme/billing/models.py", "src/acme/util.py"]
SRC_PACKAGE = ["src/agents.py", "src/__init__.py", "src/util.py"]


@pytest.mark.parametrize(
    ("files", "statement", "app", "expected"),
    [
        (NAMESPACE, "", ".", "acme.billing.agents"),
        ([*NAMESPACE, "src/acme/billing/__init__.py"], "import acme.util", ".", "acme.billing.agents"),
        ([name.removeprefix("src/") for name in NAMESPACE], "import acme.util", ".", "acme.billing.agents"),
        *(
            (NAMESPACE, statement, app, "acme.billing.agents")
            for statement in ("from acme.util import x", "from ..util import x", "from .. import util")
            for app in (".", "src", "src/acme", "src/acme/billing", NAMESPACE[0])
        ),
        (NAMESPACE, "from .models import x", NAMESPACE[0], "billing.agents"),
        (NAMESPACE, "import src.acme.util", ".", "src.acme.billing.agents"),
        *((SRC_PACKAGE, "from src.util import x", app, "src.agents") for app in (".", "src", SRC_PACKAGE[0])),
        (SRC_PACKAGE, "from .util import x", ".", "src.agents"),
        (SRC_PACKAGE, "import util", ".", "agents"),
    ],
)
def test_modules_are_named_as_the_apps_imports_require(tmp_path, files, statement, app, expected):
    write_files(tmp_path, dict.fromkeys(["pyproject.toml", *files], "") | {files[0]: f"{statement}\n{AGENT}"})
    assert entries(tmp_path / app) == [expected]


@pytest.mark.parametrize("statement", ["import acme", "from acme import Client"])
def test_a_directory_named_after_a_missing_library_is_not_that_library(tmp_path, statement):
    assert "no module named 'acme'" in get_build_error(write_files(tmp_path, {"acme/app.py": f"{statement}\n{AGENT}"}))


def test_a_link_does_not_let_a_secret_in(tmp_path):
    write_files(tmp_path, {"shop/__init__.py": AGENT, ".env": "hunter2", "state/perdure.db": "", "state/token": ""})
    (tmp_path / "shop/settings.txt").symlink_to("../.env")
    (tmp_path / "shop/access").symlink_to("../state/token")
    (tmp_path / "shop/circle").symlink_to(".")
    assert list_staged_files(tmp_path / "shop") == ["shop/__init__.py"]


def test_an_app_in_the_data_directory_takes_none_of_the_hosts_files(tmp_path):
    code = "from pathlib import Path\nPath(__file__).parent / 'token', Path() / 'content', 'perdure.db', 'a.csv'\n"
    files = {"app.py": code + AGENT, "a.csv": "", "perdure.db": "", "token": "", "content/ab": ""}
    assert list_staged_files(write_files(tmp_path, files)) == ["a.csv", "app.py"]


def test_a_dependency_comes_whole_with_its_requirements(tmp_path, install):
    requires = ["beta", "windows_only; sys_platform == 'win32'", "optional; extra == 'all'"]
    speedups = "try:\n    from . import _fast\nexcept ImportError:\n    pass\n"
    install("alpha", {"alpha/__init__.py": speedups, "alpha/_fast.abi3.so": "", "alpha/table.json": ""}, requires)
    for name in ("beta", "windows_only", "optional"):
        install(name, {f"{name}.py": ""})
    libraries = list_staged_files(write_files(tmp_path, {"app/app.py": "import alpha\n" + AGENT}), "1")
    assert [name for name in libraries if not name.startswith(("perdure/", "tzdata"))] == [
        *("alpha-1.0.dist-info/METADATA", "alpha/__init__.py", "alpha/table.json"),
        *("beta-1.0.dist-info/METADATA", "beta.py"),
    ]


@pytest.mark.parametrize(
    ("code", "line", "words"),
    [
        ("x = 1\ndef f(:\n", 2, "SyntaxError"),
        ("if 1:\nx = 1\n", 2, "IndentationError"),
        (b"\xef\xbb\xbfx = 1\r\n\r\nx = = 2\r\n", 3, "SyntaxError"),
        ("x = 1\ny = 'café'\n".encode("cp1252"), 2, "Save the file as UTF-8"),
        ("x = 1\n".encode("utf-16"), 1, "Save the file as UTF-8"),
        ("x = 1\nimport no_such_module\n", 2, "no module named 'no_such_module'"),
        ("def f():\n    from no_such_module import x\n", 2, "no module named 'no_such_module'"),
        ("\nimport uvloop\n", 2, "'uvloop' needs native code"),
        ("import ctypes\n", 1, "does not exist in WebAssembly"),
        ("import cgi\n", 1, "not in Python 3.14"),
        ("import profiling\n", 1, "no module named 'profiling'"),
        ("import perdure_host\n", 1, "cannot run inside an agent"),
        ("from . import sibling\n", 1, "outside any package"),
    ],
)
def test_an_error_gets_one_message_with_its_file_and_line(tmp_path, code, line, words):
    message = get_build_error(write_files(tmp_path, {"app.py": "import helper\n" + AGENT, "helper.py": code}))
    assert message.startswith(f"{tmp_path / 'helper.py'}:{line}: ")
    assert words in message
    assert "\n" not in message


def test_a_native_wheel_behind_a_pure_one_is_attributed_to_the_apps_import(tmp_path, install):
    install("outer", {"outer.py": "import inner"})
    install("inner", {"inner/__init__.py": "from ._core import x", "inner/_core.cpython-311-x86_64-linux-gnu.so": ""})
    app = write_files(tmp_path, {"app/app.py": "\n\nimport outer\n"})
    assert get_build_error(app).startswith(f"{app}:3: 'outer' needs native code (outer -> inner -> inner._core)")


def test_imports_that_the_code_can_do_without_are_no_error(tmp_path):
    code = """
        import sys, typing
        try:
            import msgspec
        except ImportError:
            pass
        if typing.TYPE_CHECKING:
            import no_such_module
        if sys.platform == "win32":
            import winreg
        if __name__ == "__main__":
            import perdure_host
    """
    assert list_staged_files(write_files(tmp_path, {"app.py": code})) == ["app.py"]


def test_what_is_no_app_is_refused(tmp_path):
    write_files(tmp_path, {"notes.txt": "", "empty/a.py": "", "app.py": "import random", "random.py": ""})
    assert "no such file" in get_build_error(tmp_path / "missing.py")
    assert "cannot read" in get_build_error(tmp_path / "missing.wasm")
    assert "an app is a .py file" in get_build_error(tmp_path / "notes.txt")
    assert "no module here defines an @agent" in get_build_error(tmp_path / "empty")
    assert "has the name of a module in the standard library" in get_build_error(tmp_path / "app.py")


def test_a_name_that_a_guest_cannot_encode_is_refused(tmp_path):
    write_files(tmp_path, {"shop/__init__.py": AGENT, os.fsdecode(b"shop/caf\xe9.csv"): ""})
    assert "its name is not UTF-8" in get_build_error(tmp_path / "shop")


def test_a_long_chain_of_imports_is_followed_to_its_end(tmp_path):
    files = {f"m{number}.py": f"def f():\n    import m{(number + 1) % 600}" for number in range(600)}
    assert list_staged_files(write_files(tmp_path, files)) == sorted(files)


def test_an_app_over_the_limit_names_its_largest_file(tmp_path):
    write_files(tmp_path, {"shop/__init__.py": AGENT, "shop/big.bin": ""})
    os.truncate(tmp_path / "shop/big.bin", plan.LIMIT_BYTES)
    assert f"The largest is {tmp_path / 'shop/big.bin'}" in get_build_error(tmp_path / "shop")


def test_the_key_follows_content_alone(tmp_path, install):
    def key(directory="here"):
        # A key is memoized only once the files' timestamps are old enough, and the second call reads the memo.
        time.sleep(0.03)
        first, second = (Source(tmp_path / directory / "app.py", tmp_path / "cache").key for _ in range(2))
        assert first == second
        return first

    install("alpha", {"alpha.py": "x = 1"})
    files = {"app.py": "import alpha, shop\n" + AGENT, "shop/__init__.py": "x = 1", "shop/a.csv": "1"}
    app = write_files(tmp_path / "here", files)
    keys = [key()]

    app.touch()
    write_files(app.parent, {"notes.txt": "", ".env": "", "shop/a.log": "", "shop/test_a.py": ""})
    shutil.copytree(app.parent, tmp_path / "déjà moved")
    assert key() == key("déjà moved") == keys[0]

    for name, content in [("shop/__init__.py", "x = 2"), ("shop/a.csv", "2"), ("shop/b", ""), ("alpha.py", "x = 1")]:
        directory = (app.parent / "shop").stat()
        before = (app.parent / name).stat() if (app.parent / name).exists() else directory
        os.utime(write_files(app.parent, {name: content}), ns=(before.st_atime_ns, before.st_mtime_ns))
        keys.append(key())
    (app.parent / "alpha.py").unlink()
    install("alpha", {"alpha.py": "x = 2"})
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_only_a_change_of_libraries_needs_another_interpreter(tmp_path, install):
    def key(code):
        return plan_interpreter(Source(write_files(tmp_path, {"app/app.py": code, "app/near.py": ""})).make_plan()).key

    install("alpha", {"alpha.py": ""})
    assert key(AGENT) == key("import csv, wave, near\nfrom perdure import http\n") != key("import alpha")
    install("beta", {"beta/__init__.py": "from . import eager", "beta/eager.py": "", "beta/lazy.py": ""})
    assert key("import beta") == key("from beta import eager") != key("from beta import lazy")


def test_an_edit_parses_only_the_library_modules_that_have_changed(tmp_path, install, monkeypatch):
    def plan_in_new_process(edit):
        monkeypatch.setattr(import_cache, "_process_cache", {})
        Source(write_files(tmp_path, {"app/app.py": f"import gamma\n{AGENT}# {edit}"}), tmp_path / "cache").make_plan()

    install("gamma", {"gamma/__init__.py": "from . import inner", "gamma/inner.py": ""})
    plan_in_new_process(1)
    with mock.patch.object(import_cache, "Scan", wraps=import_cache.Scan) as scan:
        plan_in_new_process(2)
        assert scan.call_count == 0
        write_files(tmp_path, {"site/gamma/inner.py": "import ctypes"})
        with pytest.raises(BuildError, match=r"gamma\.inner -> ctypes"):
            plan_in_new_process(3)
        assert scan.call_count == 1


def test_a_record_with_blank_rows_and_missing_files_is_read_through_the_tracker(tmp_path):
    info = tmp_path / "sample-1.0.dist-info"
    info.mkdir()
    (info / "RECORD").write_bytes(b"sample.py,,\r\r\nmissing.py,,\r\r\n")
    (info / "METADATA").write_bytes(b"Name: sample\nAuthor: Ren\xe9\nRequires-Dist: other>=1\n")
    (tmp_path / "sample.py").touch()
    tracker = FileAccessTracker()
    distribution = Distribution(info, tracker)
    assert [name for name, _ in distribution.list_files()] == ["sample.py"]
    assert [requirement.name for requirement in distribution.list_requirements("")] == ["other"]
    assert tracker.fingerprints["stamp"].keys() == {str(info / "RECORD"), str(info / "METADATA")}
    assert are_fingerprints_current(tracker.fingerprints)
    (tmp_path / "missing.py").touch()
    assert not are_fingerprints_current(tracker.fingerprints)
