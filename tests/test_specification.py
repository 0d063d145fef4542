"""The specification, the code and the conformance cases agree."""

import json
import subprocess
import sys

import pytest

from perdure_conformance.rules import RULES
from perdure_conformance.tables import GENERATED, LABEL, regenerate_page
from support import ROOT

PAGE = (ROOT / "docs/specification.md").read_text(encoding="utf-8")
# In a process of its own, so that what this run has selected makes no difference.
COLLECT = """
import json, pathlib, sys, pytest
from perdure_conformance.plugin import list_rules

class Collector:
    def pytest_collection_finish(self, session):
        pathlib.Path(sys.argv[1]).write_text(json.dumps({item.nodeid: list_rules(item) for item in session.items}))

options = ["--collect-only", "--assert=plain", "-p", "no:cacheprovider", "-W", "ignore"]
sys.exit(pytest.main([*options, "conformance/perdure_conformance/cases"], plugins=[Collector()]))
"""


def test_the_page_has_each_rule_once_and_in_order():
    assert LABEL.findall(PAGE) == list(RULES)


@pytest.mark.parametrize(
    ("path", "parts"), [("docs/specification.md", ["host calls", "entries"]), ("docs/conformance.md", ["agents"])]
)
def test_the_generated_parts_are_fresh(path, parts):
    page = (ROOT / path).read_text(encoding="utf-8")
    assert [name for _, name in GENERATED.findall(page)] == parts
    assert regenerate_page(page) == page, f"it is stale; run: python -m perdure_conformance.tables {path}"


def test_each_rule_has_a_case_and_each_case_a_rule(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    subprocess.run([sys.executable, "-c", COLLECT, tmp_path / "cases.json"], cwd=ROOT, check=True)
    cases = json.loads((tmp_path / "cases.json").read_text())
    assert {rule for rules in cases.values() for rule in rules} == set(RULES)
    assert [case for case, rules in cases.items() if not rules] == []
