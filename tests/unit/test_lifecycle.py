"""The agent's transition table, and waiting for state changes without polling."""

import asyncio
import re

from perdure_host.agents.busy_counter import BusyCounter, ChangeEvent
from perdure_host.agents.lifecycle import CLOSED, TRANSITIONS, AgentState
from support import ROOT


def test_the_documented_diagram_matches_the_transition_table():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    expected = {(old.name, new.name) for old, states in TRANSITIONS.items() for new in states - {CLOSED}}
    assert set(re.findall(r"(\w+) --> (\w+)", page)) == expected


def test_every_state_can_close_and_closed_is_final():
    assert {state for state in AgentState if CLOSED in TRANSITIONS[state]} == set(AgentState) - {CLOSED}
    assert not TRANSITIONS[CLOSED]


async def test_a_change_event_wakes_only_its_current_waiters():
    event = ChangeEvent()
    cancelled, current = event.wait(), event.wait()
    cancelled.cancel()
    event.notify_waiters()
    assert current.done()
    assert not event.wait().done()


async def test_wait_until_idle_follows_a_chain_of_handovers():
    busy_counter, finished_indexes = BusyCounter(), []
    futures = [asyncio.get_running_loop().create_future() for _ in range(21)]

    async def run_step(index):
        await futures[index]
        with busy_counter:
            for _ in range(10):
                await asyncio.sleep(0)
        # The count is already zero when the next step is woken.
        futures[index + 1].set_result(None)
        finished_indexes.append(index)

    async with asyncio.TaskGroup() as tasks:
        for index in range(20):
            tasks.create_task(run_step(index))
        await asyncio.sleep(0)
        futures[0].set_result(None)
        await busy_counter.wait_until_idle()
        assert finished_indexes == list(range(20))


async def test_paused_work_is_not_busy():
    busy_counter = BusyCounter()
    with busy_counter:
        with busy_counter.pause_work():
            async with asyncio.timeout(5):
                await busy_counter.wait_until_idle()
        assert busy_counter.is_busy
    assert not busy_counter.is_busy
