"""Calls: their order, keys, arguments and failures, and the kinds of agent."""

import asyncio
import uuid

import pytest

from perdure import DefinitionError, agent
from perdure_conformance.components import write_describing
from perdure_conformance.server import Reply
from perdure_conformance.waiting import wait_until_async
from perdure_host import InvalidRequest, InvocationError, PerdureError
from perdure_host.agents.references import Arguments
from perdure_host.api.syntax import parse_id
from perdure_host.errors import Conflict, InvalidComponent, NotFound


@pytest.mark.rule("O1")
async def test_the_oplog_is_indexed_from_one_and_only_grows(world):
    await world.deploy("core")
    await world.agent("Counter").increment()
    before = await world.oplog(world.id("Counter"))
    await world.crash()
    await world.agent("Counter").increment()
    await world.admin.revert(world.id("Counter"))
    after = await world.oplog(world.id("Counter"))

    assert [entry["index"] for entry in after] == list(range(1, len(after) + 1))
    assert (after[0]["kind"], after[-1]["kind"]) == ("created", "reverted")
    assert after[: len(before)] == before


@pytest.mark.rule("O2")
async def test_calls_run_one_at_a_time_in_order_of_acceptance(world):
    await world.deploy("core")
    counter = world.agent("Counter")
    for digit in range(1, 6):
        await counter.append_digit.send(digit, 0.05 / digit)
    await world.crash()
    assert await world.agent("Counter").append_digit(6, 0) == 123456


@pytest.mark.rule("O2")
async def test_concurrent_first_calls_create_one_agent(world):
    await world.deploy("core")
    with pytest.raises(NotFound):
        await world.admin.get(world.id("Counter"))
    results = await asyncio.gather(*(world.agent("Counter").increment() for _ in range(30)))
    assert sorted(results) == list(range(1, 31))
    assert await world.output(world.id("Counter")) == "created\n"


@pytest.mark.rule("O8")
async def test_twenty_calls_with_one_key_run_once_and_other_arguments_conflict(world):
    await world.deploy("core")
    call = world.agent("Counter").append_digit.with_key("k")
    assert await asyncio.gather(*(call(7, 0.05) for _ in range(20))) == [7] * 20
    for _ in range(2):
        counter = world.agent("Counter")
        assert await counter.append_digit.with_key("k")(seconds=0.05, digit=7) == 7
        with pytest.raises(Conflict, match="other arguments"):
            await counter.append_digit.with_key("k")(8, 0.05)
        with pytest.raises(Conflict, match="another method"):
            await counter.increment.with_key("k")()
        await world.crash()
    assert len(await world.oplog(world.id("Counter"), "queued")) == 1


@pytest.mark.rule("O8")
async def test_a_key_joins_a_call_that_a_crash_cut_off(world, server):
    await world.deploy("core")
    server.hold("/0")
    await world.agent("Payer").pay.with_key("k").send(server.url)
    await wait_until_async(lambda: server.requests)
    await world.crash()
    assert await world.agent("Payer").pay.with_key("k")(server.url) == 1
    assert len(await world.agent("Payer").history()) == 1


@pytest.mark.rule("O8", "O10")
async def test_a_key_returns_a_stored_exception(world):
    await world.deploy("core")
    for _ in range(2):
        with pytest.raises(InvocationError, match="no luck"):
            await world.agent("Counter").fail.with_key("k")("no luck")
        await world.crash()
    assert await world.agent("Counter").increment(0) == 1


@pytest.mark.rule("O8")
async def test_keys_belong_to_one_agent_and_cannot_be_empty(world):
    await world.deploy("core")
    with pytest.raises(InvalidRequest, match="key"):
        await world.agent("Counter").increment.with_key("")()
    assert await world.agent("Counter").increment.with_key("k")(1) == 1
    assert await world.agent("Counter", f"{world.name}-2").increment.with_key("k")(2) == 2


@pytest.mark.rule("O9")
async def test_a_bad_call_is_refused_by_its_path_and_leaves_nothing(world):
    await world.deploy("core")
    counter = world.agent("Counter")

    async def make_bad_calls():
        for method, arguments, named, path in [
            ("decrement", [], {}, "decrement"),
            ("increment", [3.7], {}, "by"),
            ("increment", ["3"], {}, "by"),
            ("increment", [True], {}, "by"),
            ("increment", [None], {}, "by"),
            ("increment", [1, 2], {}, "positional"),
            ("increment", [1], {"by": 2}, "by"),
            ("increment", [], {"step": 1}, "step"),
            ("fail", [5], {}, "message"),
            ("fail", [], {}, "message"),
            ("add_rows", [[{"a": 1}, {"b": "x"}]], {}, r"rows\[1\]\W+b"),
        ]:
            with pytest.raises(InvalidRequest, match=path):
                await getattr(counter, method)(*arguments, **named)

    await make_bad_calls()
    with pytest.raises(InvalidRequest, match="name"):
        await world.agent("Counter", 5).increment()
    with pytest.raises(NotFound):
        await world.admin.get(world.id("Counter"))

    assert await counter.add_rows([{"a": 1}, {"b": 2}]) == 3
    before = await world.oplog(world.id("Counter"))
    await make_bad_calls()
    assert await world.oplog(world.id("Counter")) == before


@pytest.mark.rule("O9", "U8")
async def test_a_refused_call_is_no_invocation_to_revert(world):
    await world.deploy("core")
    counter = world.agent("Counter")
    await counter.increment(5)
    with pytest.raises(InvalidRequest):
        await counter.increment("ten")
    assert await counter.increment(10) == 15
    await world.admin.revert(world.id("Counter"), None, 1)
    assert await counter.increment(0) == 5


@pytest.mark.rule("O10")
async def test_an_exception_is_an_outcome_and_the_agent_continues(world):
    await world.deploy("core")
    with pytest.raises(InvocationError) as raised:
        await world.agent("Counter").fail("déjà\nvu")
    assert (raised.value.type, raised.value.message) == ("ValueError", "déjà\nvu")
    assert "fail" in raised.value.traceback
    assert await world.agent("Counter").increment() == 2
    await world.crash()
    assert await world.agent("Counter").increment() == 3


@pytest.mark.rule("O10")
async def test_a_constructor_that_raises_runs_again_for_the_next_call(world, server):
    await world.deploy("core")
    url, path = f"{server.url}/{world.name}", f"/{world.name}"
    server.routes[path] = lambda request: Reply(status=503)
    for _ in range(2):
        with pytest.raises(InvocationError, match="not ready"):
            await world.agent("Fragile", url).count()
        await world.crash()
    del server.routes[path]
    assert await world.agent("Fragile", url).count() == 1
    await world.crash()
    assert await world.agent("Fragile", url).count() == 2
    assert len({request.key for request in server.requests}) == len(server.requests) == 3


@pytest.mark.rule("O11")
@pytest.mark.parametrize("how", ["abort", "exit", "stack"])
async def test_a_trap_fails_the_agent_until_it_is_reverted(world, how):
    await world.deploy("core")
    await world.agent("Glutton").produce(1)
    with pytest.raises(InvocationError) as raised:
        await world.agent("Glutton").trap(how)
    assert raised.value.code == "agent-failed"
    await world.crash()

    found = await world.admin.get(world.id("Glutton"))
    assert found["status"] == "failed"
    assert "status 3" in found["failure"] if how == "exit" else found["failure"]
    with pytest.raises(InvocationError) as later:
        await world.agent("Glutton").produce(1)
    assert later.value.message == raised.value.message
    assert found["failure"] in later.value.message
    assert len(await world.oplog(world.id("Glutton"), "failed")) == 1

    await world.admin.revert(world.id("Glutton"))
    assert await world.agent("Glutton").produced() == 1


@pytest.mark.rule("O11")
async def test_calls_queued_behind_a_trap_get_its_cause(world):
    await world.deploy("core")
    glutton = world.agent("Glutton")
    await glutton.produced()
    await world.admin.interrupt(world.id("Glutton"))
    await glutton.trap.send("exit")
    await glutton.produce.with_key("behind").send(1)
    await world.admin.resume(world.id("Glutton"))
    with pytest.raises(InvocationError, match="status 3"):
        await glutton.produce.with_key("behind")(1)


@pytest.mark.rule("O17")
async def test_an_ephemeral_agent_gets_a_fresh_instance_for_each_call(world, server):
    await world.deploy("core")
    visitor = world.agent("Visitor", f"{server.url}/{world.name}")
    assert await asyncio.gather(*(visitor.visit(f"{server.url}/visit") for _ in range(3))) == [1, 1, 1]
    assert [request.path for request in server.requests] == [f"/{world.name}", "/visit"] * 3
    assert await world.oplog(world.id("Visitor", f"{server.url}/{world.name}"), "snapshot") == []


@pytest.mark.rule("O17")
async def test_an_ephemeral_call_that_is_cut_off_fails_and_does_not_run_again(world, server):
    await world.deploy("core")
    url, visit = f"{server.url}/{world.name}", f"{server.url}/visit"
    server.hold("/visit")
    await world.agent("Visitor", url).visit.with_key("k").send(visit)
    await wait_until_async(lambda: server.seen("/visit"))
    await world.crash()
    with pytest.raises(InvocationError, match="ephemeral"):
        await world.agent("Visitor", url).visit.with_key("k")(visit)
    assert len(server.requests) == 2
    assert await world.agent("Visitor", url).visit(visit) == 1


@pytest.mark.rule("O17")
async def test_an_ephemeral_constructor_that_is_cut_off_is_replayed(world, server):
    await world.deploy("core")
    url, visit = f"{server.url}/{world.name}", f"{server.url}/visit"
    server.hold(f"/{world.name}")
    await world.agent("Visitor", url).visit.with_key("k").send(visit)
    await wait_until_async(lambda: server.requests)
    await world.crash()
    assert await world.agent("Visitor", url).visit.with_key("k")(visit) == 1
    first, again, _ = server.requests
    assert first.key == again.key


@pytest.mark.rule("O17")
async def test_an_ephemeral_agent_with_a_snapshot_policy_is_refused_by_name(world, tmp_path):
    with pytest.raises(DefinitionError, match=r"Mayfly.*ephemeral"):
        agent(ephemeral=True, snapshot="every(1)")(type("Mayfly", (), {}))

    source = tmp_path / "mayfly.py"
    source.write_text('from perdure import agent\n@agent(ephemeral=True, snapshot="every(1)")\nclass Mayfly: ...\n')
    with pytest.raises(PerdureError, match=r"mayfly\.py:2.*Mayfly.*ephemeral"):
        await world.deploy(source)

    component = write_describing(tmp_path, {"name": "Mayfly", "ephemeral": True, "snapshot": {"kind": "default"}})
    with pytest.raises(InvalidComponent, match=r"Mayfly.*ephemeral"):
        await world.deploy(component)


@pytest.mark.rule("O18")
async def test_a_phantom_is_another_agent_with_the_same_arguments(world):
    await world.deploy("core")
    one, other = uuid.uuid4(), uuid.uuid4()
    await world.agent("Counter").increment(1)
    await world.agent("Counter")[one].increment(10)
    await world.crash()
    counter = world.agent("Counter")
    assert [await handle.increment(0) for handle in (counter, counter[one], counter[other])] == [1, 10, 0]
    assert await counter[one].whoami() == f"{world.id('Counter')}[{one}]"
    assert (await world.admin.get(f"{world.id('Counter')}[{str(one).upper()}]"))["invocations"] == 3
    with pytest.raises(InvalidRequest, match="UUID"):
        await counter["twin"].increment()


@pytest.mark.rule("O18")
async def test_hooks_and_private_names_cannot_be_called(world):
    await world.deploy("core")
    for agent_type, method in [
        ("Counter", "_reset"),
        ("Counter", "__init__"),
        ("Counter", "__class__"),
        ("Counter", "value"),
        ("Ledger", "save_snapshot"),
        ("Ledger", "load_snapshot"),
    ]:
        with pytest.raises(NotFound, match=method):
            await world.admin.call(parse_id(world.id(agent_type)), method, Arguments())
