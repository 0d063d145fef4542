"""`perdure conformance` with each of its options, on a few cheap rules."""

import getpass
import re
from xml.etree import ElementTree

import pytest

from perdure_conformance.command import Command
from perdure_conformance.components import write_describing
from perdure_conformance.server_process import ServerProcess
from perdure_conformance.world import GUESTS


@pytest.fixture
def command(tmp_path):
    with Command(tmp_path / "data", tmp_path) as command:
        yield command


def parse_results(done):
    return dict(re.findall(r"^([A-Z]\d+) .*? (passed|FAILED|unchecked) ", done.stdout, re.M))


def test_cases_pass_with_eviction_after_every_invocation_and_are_written_as_junit(command, tmp_path):
    rules = ["O1", "O7", "O18", "S3", "U3"]
    done = command("conformance", "--evict", "--junit", "out.xml", *(f"--rule={rule}" for rule in rules))
    assert {parse_results(done)[rule] for rule in rules} == {"passed"}
    report = ElementTree.parse(tmp_path / "out.xml")
    assert {rule.get("value") for rule in report.iter("property")} == set(parse_results(done))


def test_a_run_keeps_out_of_the_directories_of_other_runs_and_leaves_none(command, tmp_path):
    other = tmp_path / "temporary" / f"pytest-of-{getpass.getuser()}" / "pytest-0"
    other.mkdir(parents=True)
    command("conformance", "--rule=O7", TMPDIR=str(tmp_path / "temporary"))
    assert set((tmp_path / "temporary").rglob("*")) == {other.parent, other}


def test_a_server_is_checked_and_left_without_agents(command):
    serving = ServerProcess(command)
    done = command("conformance", "--url", serving.url, "--rule=O1", "--rule=O15", PERDURE_TOKEN=serving.token)
    assert parse_results(done).items() >= {"O1": "passed", "O15": "unchecked"}.items()
    assert serving.admin("revisions") and serving.admin("agents") == []


def test_another_build_of_the_agents_is_checked_where_it_has_them(command):
    command("build", GUESTS / "core", "-o", "other.wasm")
    done = command("conformance", "--guest", "other.wasm", "--rule=O11", "--rule=S14")
    assert parse_results(done).items() >= {"O11": "passed", "S14": "unchecked"}.items()


def test_a_guest_that_does_not_conform_fails(command, tmp_path):
    done = command("conformance", "--guest", write_describing(tmp_path, {"name": "Counter"}), "--rule=O1", status=1)
    assert parse_results(done) == {"O1": "FAILED"}
