"""The manual's examples run, and its links lead somewhere.

A `python` block that begins with `# name.py` is that file. In a `console` block, each `$` line is a shell command
and the lines below it are its stdout. A page's blocks share one directory, in order.
"""

import os
import re
import subprocess
import sys
import sysconfig

import pytest

from perdure_host.settings import Settings
from support import EXAMPLES, ROOT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/**/*.md")])
}
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.M | re.S)
FILE = re.compile(r"# (\w+\.py)\n(.*)", re.S)


@pytest.fixture
def shell(tmp_path):
    env = os.environ | {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "PERDURE_SECRET_KEY": "a key for the examples",
    }

    def run(command):
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, f"$ {command}\n{done.stdout}{done.stderr}"
        return done.stdout

    return run


@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if re.search("^```(python|console)", text, re.M)]
)
def test_examples(page, tmp_path, shell):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    for language, block in BLOCK.findall(PAGES[page]):
        if language == "python" and (file := FILE.match(block)):
            name, source = file.groups()
            (tmp_path / name).write_text(source, encoding="utf-8")
            if name.startswith("test_"):
                shell(f"'{sys.executable}' -m pytest {name}")
            else:
                shell(f"'{sys.executable}' -c 'import {name.removesuffix('.py')}'")
        elif language == "console":
            for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
                assert shell(command) == expected, command


def test_the_library_example(shell):
    library = EXAMPLES / "library.py"
    add = """'Library("city").add("Dune", 1965)' 'Library("city").add("Emma", 1815)'"""
    assert shell(f"perdure run '{library}' {add}") == "1\n2\n"
    ask = """'Library("city").lend("dune")' 'Library("city").older_than(1900)'"""
    assert shell(f"perdure run '{library}' {ask}") == '1\n["Emma"]\n'


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", PAGES[page])):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text(encoding="utf-8")), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_links_every_page():
    assert [page for page in PAGES if page.startswith("docs/") and f"({page})" not in PAGES["README.md"]] == []


def test_the_readme_shows_the_example_that_the_library_tests_run():
    source = (EXAMPLES / "assistant.py").read_text(encoding="utf-8")
    assert BLOCK.findall(PAGES["README.md"])[0] == ("python", f"# examples/assistant.py\n{source}")


def test_every_setting_is_listed():
    listed = PAGES["docs/operating.md"]
    assert [name for name in Settings.__struct_fields__ if f"`{name}`" not in listed] == []
