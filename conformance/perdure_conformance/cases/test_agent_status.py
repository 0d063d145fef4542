"""Statuses, queries and logs of an agent."""

import pytest

from perdure_conformance.waiting import wait_until_async
from perdure_host import PerdureError


async def get_statuses(world, agent_type):
    """Returns the status in `get` and the one in the list of agents."""
    await world.wait_until_idle()
    [listed] = await world.admin.agents(contains=world.id(agent_type))
    return {(await world.admin.get(world.id(agent_type)))["status"], listed["status"]}


async def wait_until_spinning(world):
    async def is_spinning():
        return "spinning" in await world.output(world.id("Recorder"))

    await wait_until_async(is_spinning)


@pytest.mark.rule("D9")
async def test_an_agent_that_waits_for_its_promise_is_sleeping_with_or_without_an_instance(world):
    await world.deploy("managed.py")
    await world.agent("Recorder").wait_for_promise.send()
    assert await get_statuses(world, "Recorder") == {"sleeping"}
    await world.crash()
    assert await get_statuses(world, "Recorder") == {"sleeping"}
    await world.start(max_resident=0)
    assert await get_statuses(world, "Recorder") == {"sleeping"}


@pytest.mark.rule("S10")
async def test_an_agent_that_cannot_start_is_blocked_though_it_has_no_work(world):
    new = await world.deploy("state_next.py")
    await world.deploy("state")
    await world.agent("Fussy").add()
    await world.admin.update(world.id("Fussy"), new, "manual")
    await world.admin.set_config(f"load:{world.name}", "raise")
    await world.crash()
    with pytest.raises(PerdureError, match="cannot be recovered"):
        await world.agent("Fussy").add()
    assert await get_statuses(world, "Fussy") == {"blocked"}
    await world.crash()
    assert await get_statuses(world, "Fussy") == {"blocked"}
    await world.admin.set_config(f"load:{world.name}", None)
    assert await world.agent("Fussy").add() == 2
    assert await get_statuses(world, "Fussy") == {"idle"}


@pytest.mark.rule("O19")
async def test_an_interrupted_agent_answers_a_query_at_its_wait(world):
    await world.deploy("managed.py")
    await world.agent("Recorder").wait_for_promise.send()
    await world.wait_until_idle()
    await world.admin.interrupt(world.id("Recorder"))
    assert await world.agent("Recorder").get_labels() == ["waiting"]
    await world.crash()
    assert await world.agent("Recorder").get_labels() == ["waiting"]


@pytest.mark.rule("O19")
async def test_a_computing_agent_answers_a_query_at_its_latest_wait(world, server):
    await world.deploy("managed.py")
    await world.agent("Recorder").spin.send(server.url)
    await wait_until_spinning(world)
    assert await world.agent("Recorder").get_labels() == ["before the wait"]
    await world.crash()
    assert await world.agent("Recorder").get_labels() == ["before the wait"]
    await world.admin.interrupt(world.id("Recorder"))
    await world.crash()
    assert await world.agent("Recorder").get_labels() == ["before the wait"]


@pytest.mark.rule("O19")
async def test_a_query_fails_while_an_earlier_invocation_has_reached_no_wait(world):
    await world.deploy("managed.py")
    await world.agent("Recorder").spin.send()
    await wait_until_spinning(world)
    with pytest.raises(PerdureError, match="still running the calls that came before") as refused:
        await world.agent("Recorder").get_labels()
    assert refused.value.code == "busy"
    await world.admin.interrupt(world.id("Recorder"))
    with pytest.raises(PerdureError, match="was interrupted"):
        await world.agent("Recorder").get_labels()


@pytest.mark.rule("O19")
async def test_a_query_changes_no_transient_state_for_later_queries(world):
    await world.deploy("managed.py")
    for source in ("field", "global", "environment"):
        assert [await world.agent("Recorder").pop(source) for _ in range(3)] == [3, 3, 3], source
    assert [await world.agent("Reader").read_line() for _ in range(2)] == ["1\n", "1\n"]


@pytest.mark.rule("O5")
async def test_a_long_line_of_multibyte_characters_is_logged_exactly(world):
    await world.deploy("managed.py")
    text = "x" + "é€😀" * 50_000
    await world.agent("Recorder").show(text, b"\xe2\x82")
    await world.crash()
    await world.agent("Recorder").show("end")
    assert await world.output(world.id("Recorder")) == f"{text}\n\ufffdend\n"
