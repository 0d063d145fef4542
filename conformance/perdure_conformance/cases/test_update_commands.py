"""Updates, reverts and snapshots through the command line."""

import json

import pytest

from perdure_conformance.world import GUESTS

OLD, NEW = GUESTS / "state", GUESTS / "state_next.py"


@pytest.mark.rule("U1", "U2", "U5")
def test_run_reports_that_an_agent_is_outdated_and_updates_it_on_request(perdure):
    perdure("run", OLD, 'Tally("a").add(5)', 'Tally("b").code()')
    behind = perdure("run", NEW, 'Tally("a").add()')
    assert behind.stdout == "6\n" and "--update" in behind.stderr
    assert perdure.json("run", NEW, 'Tally("a").code()', 'Tally("a").add()', "--update") == ["new", 7]
    failed = perdure("run", NEW, 'Tally("b").add()', "--update", status=1)
    assert failed.stdout == "" and "UPDATE_REPLAY_FAILED" in failed.stderr
    assert "Failed update to " in perdure("agent", "get", 'Tally("b")').stdout


@pytest.mark.rule("U7", "U5")
def test_update_all_lists_who_fails_and_why(perdure):
    perdure("run", OLD, 'Tally("a").add()', 'Tally("b").code()', 'Retired("c").add()')
    [new] = perdure.json("deploy", NEW)
    tried = perdure("agent", "update", "--all", "--dry-run", status=1)
    failure, summary = tried.stdout.splitlines()
    assert failure.startswith('Tally("b"): Would fail') and "diverged at index" in failure
    assert summary == "Dry run: 1 failed, 1 succeeded, 1 unchanged"
    done = perdure("agent", "update", "--all", "--to", new, "--mode", "manual")
    assert done.stdout == "2 succeeded\n" and "2 agents" in done.stderr
    [agent] = perdure.json("agent", "get", 'Tally("b")', "--json")
    assert [(one["to"], one["mode"], one["status"]) for one in agent["updates"]] == [(new, "manual", "succeeded")]
    assert "UPDATE_TARGET_NOT_FOUND" in perdure("agent", "update", 'Tally("a")', "--to", new + 99, status=1).stdout
    perdure("agent", "update", status=2)


@pytest.mark.rule("U8", "S12")
def test_state_snapshot_fork_revert_and_delete(perdure, tmp_path):
    agent = 'Assisted("a")'
    perdure("run", OLD, *(f"{agent}.add({amount})" for amount in (1, 20, 300)))
    [snapshot] = [entry for entry in perdure.json("agent", "oplog", agent, "--json") if entry["kind"] == "snapshot"]
    assert perdure.json("agent", "state", agent, "--at", snapshot["index"]) == [{"total": 21}]
    assert "has the indexes 1 to" in perdure("agent", "state", agent, "--at", 999, status=2).stderr
    assert perdure("agent", "snapshot", agent, "-o", "saved é.json").stdout == "application/json\n"
    assert json.loads((tmp_path / "saved é.json").read_bytes())["state"] == {"total": 21}
    copy = perdure("agent", "fork", agent).stdout.strip()
    perdure("agent", "revert", agent, "--invocations", 2)
    assert perdure.json("call", f"{agent}.add()", f"{copy}.add()") == [2, 322]
    perdure("agent", "delete", agent)
    assert [found["id"] for found in perdure.json("agent", "list", "--json")] == [copy]


@pytest.mark.rule("U7", "S7")
def test_verify_and_get_name_a_module_global(perdure):
    perdure("run", OLD, 'Leaky("a", "global").work()')
    assert "SEEN" in perdure("agent", "verify", 'Leaky("a", "global")', status=1).stdout
    assert "SEEN" in perdure("agent", "get", 'Leaky("a", "global")').stdout
