"""How a build splits an app with activities between the guest and the archive for workers. Nothing is compiled."""

import io
import json
import subprocess
import sys
import zipfile

import pytest

from perdure import DefinitionError, activity, retry
from perdure_host.activities.source import ARCHIVE_PATH
from perdure_host.build import BuildError, Source
from support.apps import AGENT, write_files

HEADER = "from perdure import activity, agent\n"
LIST_INERT_NAMES = """
import app, json, os, sys
from perdure._activities.inert import Inert
modules = [each for each in list(sys.modules.values()) if str(getattr(each, "__file__", "")).startswith(os.getcwd())]
names = [f"{each.__name__}.{name}" for each in modules for name, value in vars(each).items() if type(value) is Inert]
print(json.dumps(sorted(name.removeprefix("app.") for name in names)))
assert "numpy" not in sys.modules
"""


def make_plan(directory, code, agent_body="pass", **files):
    """Plans an app that has `code`, and then an agent whose one method has `agent_body`."""
    app = write_files(
        directory, {"app.py": code, **{name.replace("__", "/") + ".py": text for name, text in files.items()}}
    )
    app.write_text(
        f"{HEADER}{app.read_text()}\n@agent\nclass Job:\n    def run(self, numpy=0):\n        {agent_body}\n"
    )
    return Source(app).make_plan()


def list_inert_names(directory, plan):
    """Imports the guest's form of the app natively, and returns its inert names."""
    own_files = {name[2:]: content for name, content in plan.contents.items() if name.startswith("0/")}
    write_files(directory / "guest", own_files)
    for name, content in own_files.items():
        if name.endswith(".py"):
            assert content.count(b"\n") == (directory / name).read_bytes().count(b"\n"), "lines keep their numbers"
    completed = subprocess.run([sys.executable, "-c", LIST_INERT_NAMES], cwd=directory / "guest", capture_output=True)
    assert completed.returncode == 0, completed.stderr.decode()
    return json.loads(completed.stdout)


def open_archive(plan):
    return zipfile.ZipFile(io.BytesIO(plan.contents[ARCHIVE_PATH]))


SPLITS = {
    "imports and the objects made from them": (
        """
        import logging, numpy as np, os
        import numpy.linalg
        LIMIT = 3
        TABLE = np.arange(  # é
            LIMIT); DSN = os.environ["UNSET_VARIABLE"]
        UNUSED = np.zeros(2)
        np.seterr(all="raise")
        logging.basicConfig()
        @activity
        def compute() -> int:
            logging.info(DSN)
            return TABLE.sum() + LIMIT
        """,
        "return [numpy for np in (1,) if np], LIMIT",
        ["DSN", "TABLE", "UNUSED", "np", "numpy", "os"],
    ),
    "helpers, subclasses and late imports": (
        """
        import dataclasses
        from numpy import ndarray, ones
        class Matrix(ndarray): pass
        @dataclasses.dataclass
        class Holder:
            array: "ndarray"
        class Plain:
            def load(self):
                import numpy.fft
                return ones(1)
        class Child(Plain): pass
        def build(): return Child().load()
        CACHE = build()
        @activity
        async def compute() -> int:
            import missing_package
            return Matrix, Holder, CACHE
        """,
        "pass",
        ["CACHE", "Holder", "Matrix", "dataclasses", "ndarray", "ones"],
    ),
    "options, defaults and decorators": (
        """
        import numpy, os
        from numpy.linalg import LinAlgError
        linear = activity(retry_on=(LinAlgError,))
        SIZE = int(os.environ["UNSET_VARIABLE"])
        @linear
        @numpy.errstate(all="raise")
        def compute(size: int = SIZE, *, other: float = numpy.pi) -> int: return size
        """,
        "return compute()",
        ["LinAlgError", "SIZE", "numpy", "os"],
    ),
    "compound statements": (
        """
        try:
            import numpy as np
        except ImportError:
            np = None
        with open("/nonexistent") as file:
            TEXT = file.read()
        if True:
            @activity
            def compute() -> int:
                return np, TEXT
        if __name__ == "__main__":
            print(np)
        """,
        "return compute()",
        ["TEXT", "file", "np"],
    ),
    "what agents share stays": (
        """
        import functools, json, logging
        log = logging.getLogger()
        REGISTRY = {}
        SETTINGS = json.loads("{}")
        def register(function):
            REGISTRY[function.__name__] = function
        @register
        def handle(): return SETTINGS
        def timed(function):
            log.info("timed")
            return function
        import numpy as np
        @timed
        @functools.cache
        def helper(): return np
        @activity
        def compute() -> int:
            return SETTINGS, helper()
        """,
        "log.info(REGISTRY)",
        ["np"],
    ),
}


@pytest.mark.parametrize(("code", "agent_body", "expected"), SPLITS.values(), ids=SPLITS)
def test_only_what_activities_alone_use_is_inert(tmp_path, code, agent_body, expected):
    plan = make_plan(tmp_path, code, agent_body)
    assert list_inert_names(tmp_path, plan) == expected
    assert not any(name.startswith("1/numpy") for name in plan.contents)
    assert open_archive(plan).read("app.py") == (tmp_path / "app.py").read_bytes()


def test_names_are_followed_through_the_apps_modules(tmp_path):
    (tmp_path / "weights.csv").write_text("1,2")
    plan = make_plan(
        tmp_path,
        "import lib.shared\nfrom tasks import compute\nimport agent_only",
        "return lib.shared.LIMIT, compute(), agent_only.requests",
        lib__shared="import numpy as np\nLIMIT = 1\ndef scale(): return np.pi",
        agent_only="import requests",
        database="import psycopg\nopen(os.path.join(__file__, 'weights.csv'))\nPOOL = psycopg.connect()",
        other_agent="from perdure import agent\n@agent\nclass Other: pass\nSIZE = len('a')",
        tasks="""
            import perdure
            from database import POOL
            from lib.shared import *
            from other_agent import SIZE
            try:
                import optional_package
            except ImportError:
                pass
            @perdure.activity
            def compute() -> int:
                import late_package.part
                return scale(), POOL, SIZE
        """,
    )
    assert list_inert_names(tmp_path, plan) == [
        "lib.shared.np",
        "other_agent.SIZE",
        "tasks.POOL",
        "tasks.SIZE",
        "tasks.np",
    ]
    assert not {"0/database.py", "0/weights.csv"} & plan.contents.keys()
    archive = open_archive(plan)
    assert {"database.py", "weights.csv"} < set(archive.namelist())
    metadata = json.loads(archive.read(".perdure-activities.json"))
    assert metadata["modules"] == {"tasks": "tasks.py"}
    assert metadata["requirements"].keys() == {"late_package", "numpy", "perdure", "psycopg"}
    assert metadata["requirements"]["late_package"] == "tasks.py:12"


@pytest.mark.parametrize(
    ("code", "agent_body", "chain"),
    [
        ("TABLE = np.ones(1)", "return TABLE", "app.py:10 uses TABLE, and app.py:3 uses np.ones"),
        ("SIZES = {}\nSIZES['a'] = np.pi", "return SIZES", "app.py:4 uses np.pi"),
        ("@activity(errors=(np.linalg.LinAlgError,))\ndef fail() -> None: ...", "pass", "app.py:3 uses np.linalg"),
    ],
)
def test_agent_code_that_needs_a_native_package_fails_the_build(tmp_path, code, agent_body, chain):
    with pytest.raises(BuildError) as raised:
        make_plan(tmp_path, f"import numpy as np\n{code}\n@activity\ndef compute() -> int: return np\n", agent_body)
    assert str(raised.value).startswith(f"{tmp_path / 'app.py'}:2: 'numpy'") and chain in str(raised.value)


@pytest.mark.parametrize(
    ("helper", "message"),
    [
        ("VALUE = (", r"helper\.py:1: SyntaxError"),
        ("import lib.absent", r"helper\.py:1: no module named 'lib\.absent'"),
    ],
)
def test_an_error_in_a_module_that_only_activities_import_fails_the_build(tmp_path, helper, message):
    with pytest.raises(BuildError, match=message):
        make_plan(tmp_path, "@activity\ndef compute() -> int:\n    import helper", helper=helper, lib__present="")


def test_an_edit_that_only_workers_see_changes_the_key(tmp_path):
    code = "from helper import VALUE\n@activity\ndef compute() -> int: return VALUE"
    assert len({make_plan(tmp_path, code, helper=f"VALUE = {value}").key for value in (1, 22, 1)}) == 2


def test_an_app_without_activities_is_unchanged(tmp_path):
    app = write_files(tmp_path, {"app.py": f"{AGENT}activity = 'a word'\n"})
    plan = Source(app).make_plan()
    assert plan.contents["0/app.py"] == app.read_bytes() and ARCHIVE_PATH not in plan.contents


def test_a_module_keeps_its_encoding_and_a_long_expression_is_no_problem(tmp_path):
    function = f"@activity\r\ndef f() -> str: return 'é' {'+ NAME ' * 1500}\r\n"
    code = f"# coding: latin-1\r\n{HEADER}NAME = 'é'\r\n{function}{AGENT}"
    plan = Source(write_files(tmp_path, {"app.py": code.encode("latin-1")})).make_plan()
    assert "NAME = 'é'\n@activity\ndef f() -> str: ()" in plan.contents["0/app.py"].decode("latin-1")


def double_value(value: int) -> int:
    return 2 * value


def generate_items():
    yield


def test_outside_an_agent_an_activity_is_the_plain_function():
    assert activity(retry=retry.immediate(), name="twice")(double_value) is double_value


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (double_value, {"retry": 3}, "retry must be a policy"),
        (double_value, {"timeout": "soon"}, "not a duration"),
        (double_value, {"timeout": 0}, "timeout must be greater than 0"),
        (double_value, {"errors": KeyError}, "errors must be a tuple"),
        (double_value, {"retry_on": (int,)}, "retry_on must be a tuple"),
        (double_value, {"effect": "write"}, "effect must be a member"),
        (double_value, {"name": ""}, "name must be printable"),
        (generate_items, {}, "a generator has no single outcome"),
        (json.JSONEncoder.encode, {}, "at the top level of its module"),
        (dict, {}, "decorates a function"),
    ],
)
def test_an_invalid_declaration_is_rejected(function, options, message):
    with pytest.raises(DefinitionError, match=message):
        activity(**options)(function)
