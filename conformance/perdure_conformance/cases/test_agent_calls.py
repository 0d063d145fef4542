"""Calls between agents."""

import asyncio
import uuid

import pytest

from perdure_conformance.waiting import wait_until_async

pytestmark = pytest.mark.rule("D8")


@pytest.fixture
def names(world):
    return [f"{world.name}-{n}" for n in range(6)]


async def test_each_kind_of_call_takes_effect_once_and_in_order_across_crashes(world):
    await world.deploy("teamwork")
    async for point in world.each_crash():
        third = await world.retry_across_crashes(lambda: world.agent("Caller").each_way.with_key("k")(world.name))
        seen = await world.retry_across_crashes(lambda: world.agent("Callee").add.with_key("k")(5))
        assert (third, seen) == ([1, 2, 3], [1, 2, 3, 4, 5]), point


@pytest.mark.rule("O16")
async def test_arguments_and_results_keep_their_types(world):
    await world.deploy("teamwork")
    assert await world.agent("Caller").typed(world.name) == "Quote(price=Decimal('2.20'), tags=frozenset({'a'}))"
    assert (await world.admin.get(f'Callee("{world.name}", region="us")'))["invocations"] == 1


@pytest.mark.rule("O9", "O10")
async def test_a_failure_reaches_the_caller(world):
    await world.deploy("teamwork")
    waited, started, absent, ill_typed = await world.agent("Caller").errors(world.name)
    assert waited == started == "exception KeyError: 'no such thing'"
    assert absent.startswith("not-found no agent type 'Absent'")
    assert ill_typed.startswith("TypeError Callee.add: n: expected int")


@pytest.mark.rule("O18")
async def test_the_callee_knows_its_caller_and_its_phantom_id(world):
    await world.deploy("teamwork")
    phantom, callee = str(uuid.uuid4()), f'Callee("{world.name}", "eu")'
    caller = {"tag": "agent", "val": {"agent_id": world.id("Caller")}}
    assert await world.agent("Caller").who(world.name) == [callee, caller]
    assert await world.agent("Caller").who(world.name, phantom) == [f"{callee}[{phantom}]", caller]


@pytest.mark.rule("S8")
async def test_references_and_futures_are_saved_by_id(world):
    await world.deploy("teamwork")
    await world.agent("Caller").keep(world.name)
    await world.wait_until_idle()
    snapshot = (await world.oplog(world.id("Caller")))[-1]
    await world.crash()
    assert await world.agent("Caller").use() == "[9] Quote(price=Decimal('5.0'), tags=frozenset())"
    recovery = (await world.admin.get(world.id("Caller")))["recovery"]
    assert (snapshot["kind"], snapshot["index"]) == ("snapshot", recovery["snapshot"])


async def test_awaited_calls_run_side_by_side(world, server, names):
    await world.deploy("teamwork")
    gates = [server.hold(f"/{n}") for n in range(3)]
    call = asyncio.create_task(world.agent("Caller").gather(names[:3], server.url))
    await wait_until_async(lambda: len(server.requests) == 3)
    for gate in gates:
        gate.set()
    assert await call == ["/0", "/1", "/2"]


async def test_race_returns_the_first_to_finish(world, server, names):
    await world.deploy("teamwork")
    gates = [server.hold("/0"), server.hold("/2")]
    assert await world.agent("Caller").fastest(names[:3], server.url) == "/1"
    for gate in gates:
        gate.set()
    await wait_until_async(lambda: sum(request.answered for request in server.requests) == 3)


@pytest.mark.parametrize("length", [1, 2, 4])
async def test_a_cycle_fails_at_once_and_is_named(world, names, length):
    await world.deploy("teamwork")
    ring = names[:length]
    answer = await world.agent("Relay", ring[0]).relay([*ring[1:], ring[0]])
    assert answer.startswith("cycle: ")
    assert " -> ".join(world.id("Relay", name) for name in [ring[-1], *ring]) in answer
    assert [await world.agent("Relay", name).count() for name in ring] == [1] * length


async def test_a_cycle_is_found_wherever_the_host_crashes(world):
    await world.deploy("teamwork")
    async for point in world.each_crash():
        route = [f"{world.name}-b", world.name]
        answer = await world.retry_across_crashes(lambda route=route: world.agent("Relay").relay.with_key("k")(route))
        assert answer.startswith("cycle: "), point
        assert await world.retry_across_crashes(lambda: world.agent("Relay").count.with_key("c")()) == 1, point


async def test_two_callers_that_cross_are_a_cycle_too(world, server, names):
    await world.deploy("teamwork")
    gates = [server.hold("/a"), server.hold("/b")]
    one = asyncio.create_task(world.agent("Relay", names[0]).relay([names[1]], f"{server.url}/a"))
    other = asyncio.create_task(world.agent("Relay", names[1]).relay([names[0]], f"{server.url}/b"))
    await wait_until_async(lambda: len(server.requests) == 2)
    for gate in gates:
        gate.set()
    answers = [(await call).partition(":")[0] for call in (one, other)]
    assert "cycle" in answers and set(answers) <= {"cycle", "end"}
    assert sum([await world.agent("Relay", name).count() for name in names[:2]]) == 2 + answers.count("end")


async def test_a_one_way_call_breaks_a_cycle(world, names):
    await world.deploy("teamwork")
    assert await world.agent("Relay", names[0]).relay([names[1], f"{names[0]}!"]) == "sent"
    assert await world.agent("Relay", names[0]).count() == 2


async def test_many_callers_of_one_busy_agent_are_no_cycle(world, names):
    await world.deploy("teamwork")
    calls = [world.agent("Relay", name).relay(names[:2]) for name in names[2:] * 3]
    assert await asyncio.gather(*calls) == ["end"] * 12


@pytest.mark.rule("G1")
async def test_a_chain_of_five_waiting_calls_completes_with_two_instance_slots(world, names):
    await world.start(max_resident=2)
    await world.deploy("teamwork")
    assert await world.agent("Relay", names[0]).relay(names[1:]) == "end"
    assert [await world.agent("Relay", name).count() for name in names] == [1] * 6


@pytest.mark.rule("D12")
async def test_the_barrier_returns_how_many_copies_there_are(world):
    await world.deploy("teamwork")
    assert [await world.agent("Caller").barrier(n) for n in (0, 1)] == [0, 1]
    assert 1 <= await world.agent("Caller").barrier(1000) < 1000
