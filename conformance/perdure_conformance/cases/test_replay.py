"""Recording and replay: what is on disk before an effect, what is never repeated, and divergence."""

import asyncio
import re
import signal

import pytest

from perdure_conformance.server import Reply
from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import PerdureError


@pytest.mark.rule("O4", "O5", "O6", "D1")
def test_an_agent_killed_mid_invocation_finishes_with_the_same_values(perdure, server):
    server.hold("/1", answer=False)
    command = "run", GUESTS / "core", f'Payer("a").pay("{server.url}", 3)'
    process = perdure.start(*command)
    wait_until(lambda: server.seen("/1") or process.poll() is not None)
    process.kill()
    assert process.wait() == -signal.SIGKILL, process.stderr.read()
    assert process.stderr.read().count("paying") == 2

    again = perdure(*command)
    assert again.stdout == "3\n"
    assert re.findall(r"paying \d", again.stderr) == ["paying 2"]
    assert [request.path for request in server.requests] == ["/0", "/1", "/1", "/2"]
    cut_off, repeated = server.seen("/1")
    assert (cut_off.key, cut_off.body) == (repeated.key, repeated.body)
    completed = [request for request in server.requests if request.answered]
    assert len({request.key for request in completed}) == len(completed) == 3
    assert perdure.json("call", 'Payer("a").history()') == [[request.body.decode() for request in completed]]


@pytest.mark.rule("O4")
async def test_no_request_and_no_result_leaves_without_a_commit(world, server):
    await world.deploy("core")
    for call in (lambda payer: payer.pay(server.url), lambda payer: payer.draw(), lambda payer: payer.draw.send()):
        # This leaves the agent loaded and a connection open, so that a request could leave at once.
        await world.agent("Payer").request("GET", server.url)
        await world.wait_until_idle()
        with world.fail_commits(after_seconds=0.05), pytest.raises(PerdureError):
            await call(world.agent("Payer"))
    await world.crash()
    assert len(await world.agent("Payer").history()) == 3
    assert [request.method for request in server.requests] == ["GET"] * 3


@pytest.mark.rule("O4")
async def test_the_end_of_a_remote_write_is_committed_at_once(world, server):
    await world.deploy("core")
    gate = server.hold("/pay")
    await world.agent("Payer").pay_and_spin.send(f"{server.url}/pay")
    await wait_until_async(lambda: server.requests)
    await asyncio.sleep(0.05)
    journal = world.host.runtime.inspector.open_journal(world.id("Payer"))
    stored, before = journal.history, journal.last
    gate.set()
    while journal.last == before:
        await asyncio.sleep(0)
    for _ in range(5):
        await asyncio.sleep(0)
    # The commit must have begun by now, but a slow one ends on another thread.
    await world.host.runtime.committer.wait_until_not_writing()
    assert stored.store.last_index(stored.number) > before


@pytest.mark.rule("O4")
async def test_local_reads_need_no_commit_of_their_own(world):
    await world.deploy("core")
    await world.agent("Glutton").read_clock(1)
    before = world.commits
    await world.agent("Glutton").read_clock(200)
    assert world.commits - before < 10
    assert len(await world.oplog(world.id("Glutton"), "read")) > 200


@pytest.mark.rule("O5")
async def test_replay_gives_recorded_answers_and_errors_and_repeats_nothing(world, server):
    await world.deploy("core")
    server.routes["/broken"] = lambda request: None
    server.routes["/text"] = lambda request: Reply("é".encode())
    payer = world.agent("Payer")
    await payer.draw()
    await payer.key()
    await payer.pay(server.url, 2)
    assert await payer.request("GET", f"{server.url}/text") == "é"
    assert (await payer.request("POST", f"{server.url}/broken")).startswith("error: ")
    history, sent = await payer.history(), len(server.requests)
    server.routes.clear()

    for _ in range(2):
        await world.crash()
        assert await world.agent("Payer").history() == history
    assert len(server.requests) == sent
    assert await world.output(world.id("Payer")) == "paying 0\npaying 1\n"


@pytest.mark.rule("O6")
async def test_an_open_call_runs_again_under_its_start_and_key(world, server):
    await world.deploy("core")
    server.hold("/1")
    await world.agent("Payer").pay.with_key("k").send(server.url, 3)
    await wait_until_async(lambda: server.seen("/1"))
    await world.crash()
    assert await world.agent("Payer").pay.with_key("k")(server.url, 3) == 3

    assert [request.path for request in server.requests] == ["/0", "/1", "/1", "/2"]
    keys = [request.key for request in server.requests]
    assert keys[1] == keys[2]
    assert len(set(keys)) == 3
    starts, ends = (await world.oplog(world.id("Payer"), "start"), await world.oplog(world.id("Payer"), "end"))
    assert [start["index"] for start in starts] == [end["start"] for end in ends]
    assert [start["effect"] for start in starts] == ["write-remote"] * 3


@pytest.mark.rule("O6")
async def test_the_same_first_request_has_another_key_after_a_delete(world, server):
    await world.deploy("core")
    for _ in range(2):
        assert await world.agent("Payer").pay.with_key("k")(server.url) == 1
        await world.admin.delete(world.id("Payer"))
    first, second = server.requests
    assert first.key != second.key


@pytest.mark.rule("O6")
async def test_the_same_first_request_has_another_key_in_another_store(world, server, data_directory):
    for store in ("one", "other"):
        await world.start(data=data_directory / store)
        await world.deploy("core")
        await world.agent("Payer").pay(server.url)
    first, second = server.requests
    assert first.key != second.key


@pytest.mark.rule("O6", "U8")
async def test_no_key_repeats_after_a_fork_or_a_revert(world):
    await world.deploy("core")
    source, keys = world.agent("Payer"), []
    await source.draw()
    await source.draw()
    # Indexes of the source and its fork can only collide if both make keys at many of them.
    for padding in range(4):
        fork_id = (await world.admin.fork(world.id("Payer")))["id"]
        fork = source[fork_id[-37:-1]]
        keys.append(await fork.key())
        await world.admin.revert(fork_id, None, 2)
        for _ in range(padding):
            await fork.history()
        keys += [await handle.key() for _ in range(8) for handle in (source, fork)]
    await world.admin.revert(world.id("Payer"), None, 3)
    keys += [await source.key() for _ in range(3)]
    assert len(set(keys)) == len(keys)


@pytest.mark.rule("O7")
@pytest.mark.parametrize(
    ("drift", "kind", "position", "report"),
    [
        ("function", "read", -2, r"has wall-clock\.now.*tried random\."),
        ("request", "start", 0, r"has http\.start.*tried http\.start"),
        ("result", "finished", -1, "has the result 1.*tried the result 2"),
        ("fewer", "read", -1, r"has wall-clock\.now.*tried the result 1"),
    ],
)
async def test_replay_reports_what_was_recorded_and_what_was_tried(world, server, drift, kind, position, report):
    await world.deploy("core")
    await world.agent("Drifter").act(server.url)
    index = (await world.oplog(world.id("Drifter"), kind))[position]["index"]
    update = await world.admin.update(world.id("Drifter"), await world.deploy("core", env={"DRIFT": drift}))

    assert update["status"] == "failed"
    assert re.search(f"diverged at index {index}: .*{report}", update["details"])
    assert len(server.requests) == 1


@pytest.mark.rule("O7", "S10")
async def test_nothing_goes_live_after_a_divergence(world, server):
    await world.deploy("core")
    await world.agent("Ledger").add(1, server.url)
    await world.admin.update(world.id("Ledger"), await world.deploy("core", env={"UNUSED": "1"}), "manual")
    await world.agent("Ledger").add(2, server.url)
    await world.admin.set_config(world.name, "forget")
    await world.crash()

    with pytest.raises(PerdureError, match="diverged at index"):
        await world.agent("Ledger").add(3, server.url)
    assert "diverged at index" in (await world.admin.get(world.id("Ledger")))["problem"]
    await world.admin.set_config(world.name, None)
    assert await world.agent("Ledger").read() == [1, 2]
    assert len(server.requests) == 2


@pytest.mark.rule("O5", "S8")
@pytest.mark.parametrize("agent_type", ["Payer", "SavedPayer"])
async def test_an_agent_that_stays_loaded_and_one_that_is_evicted_agree(world, server, agent_type):
    server.routes["/text"] = lambda request: Reply(b"text")
    runs = []
    for max_resident in (10, 0):
        await world.start(max_resident=max_resident)
        await world.deploy("core")
        name, results = f"{world.name}-{max_resident}", []
        payer = world.agent(agent_type, name)
        for line in "abc":
            results += [await payer.write(line), await payer.pay(server.url, 2), await payer.order(server.url)]
            results += [await payer.pay_at_once(server.url, 2), await payer.request("GET", f"{server.url}/text")]
        draws = [note for note in await payer.history() if note != "text"]
        assert {request.body.decode() for request in server.requests if request.body} == set(draws)
        recovery = (await world.admin.get(world.id(agent_type, name)))["recovery"]
        assert (recovery == {"snapshot": None, "replayed": 0}) == bool(max_resident)
        runs.append((results, len(draws), len(server.requests), await world.output(world.id(agent_type, name))))
        server.requests.clear()
    assert runs[0] == runs[1]
