"""What resumes after a restart or an interruption, and which host may run it."""

import asyncio
import random
import signal
import time

import pytest

from perdure_conformance.components import write_describing
from perdure_conformance.waiting import poll_condition, wait_until, wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host.clock import Clock


class SetBack(Clock):
    """The clock of a machine that starts a day in the past."""

    def __init__(self):
        super().__init__()
        self.wall_ns = lambda: time.time_ns() - 86_400 * 10**9

    def steady_ns(self):
        return super().steady_ns() - 86_400 * 10**9


def kill_during_request(perdure, server, name):
    """Leaves `Payer(name)` in the middle of an invocation, and returns the call."""
    server.hold(f"/{name}/0")
    call = f'Payer("{name}").pay("{server.url}/{name}", 2)'
    process = perdure.start("run", GUESTS / "core", call)
    wait_until(lambda: server.seen(f"/{name}/0") or process.poll() is not None)
    process.kill()
    assert process.wait() == -signal.SIGKILL, process.stderr.read()
    return call


@pytest.mark.rule("O12")
async def test_unfinished_and_queued_calls_continue_automatically(world, server):
    await world.deploy("core")
    server.hold("/running/0")
    await world.agent("Payer").pay.send(f"{server.url}/running")
    await world.agent("Payer").pay.send(f"{server.url}/queued")
    await wait_until_async(lambda: server.requests)
    await world.crash()
    await wait_until_async(lambda: server.seen("/queued/0"))
    assert [request.path for request in server.requests] == ["/running/0", "/running/0", "/queued/0"]


@pytest.mark.rule("O12")
def test_inspection_and_calls_to_others_leave_an_unfinished_agent_alone(perdure, server):
    call = kill_during_request(perdure, server, "a")
    [before] = perdure.json("agent", "get", 'Payer("a")', "--json")
    for inspection in ("logs", "state", "verify"):
        perdure("agent", inspection, 'Payer("a")')
    assert perdure.json("call", 'Counter("b").append_digit(1, 0.1)') == [1]
    assert perdure.json("agent", "get", 'Payer("a")', "--json") == [before]
    assert len(server.requests) == 1

    again = perdure("call", call)
    assert again.stdout == "2\n"
    assert "Joining the unfinished call" in again.stderr
    assert perdure.json("call", call) == [4]


@pytest.mark.rule("O12")
def test_a_command_finishes_effects_and_snapshots_and_names_what_is_pending(perdure, server):
    perdure("deploy", GUESTS / "core")
    pay = f'SavedPayer("a").pay("{server.url}")'
    sent = perdure("call", "--send", pay, pay, 'Sleeper("b").nap(3600)', 'Counter("c").append_digit(1, 3600)')
    assert 'Counter("c") still has work pending' in sent.stderr
    assert "SavedPayer" not in sent.stderr
    [payer] = perdure.json("agent", "get", 'SavedPayer("a")', "--json")
    assert (payer["invocations"], len(payer["snapshots"]["usable"]), len(server.requests)) == (2, 1, 2)


@pytest.mark.rule("O12")
@pytest.mark.parametrize("inside", ["a request", "clock readings"])
def test_ctrl_c_in_a_host_call_stops_cleanly_and_the_same_command_finishes_the_call(perdure, server, inside):
    perdure("deploy", GUESTS / "core")
    server.hold("/0")
    if inside == "a request":
        agent_id, call, result = 'Payer("a")', f'pay("{server.url}", 2)', 2
    else:
        agent_id, call, result = 'Payer("a")', f'read_clock_between("{server.url}", 100000)', 100000
    process = perdure.start("call", f"{agent_id}.{call}")
    wait_until(lambda: server.requests or process.poll() is not None)
    time.sleep(0.03)
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (130, ""), stderr
    assert "Traceback" not in stderr
    assert "Exception ignored" not in stderr

    again = perdure("call", f"{agent_id}.{call}")
    assert again.stdout == f"{result}\n"
    assert "Joining the unfinished call" in again.stderr
    assert perdure.json("agent", "get", agent_id, "--json")[0]["invocations"] == 1
    assert len({request.key for request in server.requests}) == 2


@pytest.mark.rule("O12")
@pytest.mark.parametrize("agent_type", ["Payer", "SavedPayer"])
async def test_the_monotonic_clock_does_not_follow_the_machine_backwards(world, agent_type):
    await world.deploy("core")
    readings = [await world.agent(agent_type).monotonic() for _ in range(2)]
    await world.wait_until_idle()
    await world.start(clock=SetBack())
    readings += [await world.agent(agent_type).monotonic() for _ in range(2)]
    await world.crash()
    readings += [await world.agent(agent_type).monotonic()]
    assert readings == sorted(readings)
    assert readings[2] < readings[3]


@pytest.mark.rule("O12", "D9")
async def test_an_evicted_suspended_agent_wakes_after_the_clock_has_moved_backwards(world):
    await world.deploy("core")
    await world.agent("Sleeper").nap(0.001)
    await world.start(clock=SetBack(), max_resident=0)
    assert await world.agent("Sleeper").nap(0.1) == 2


@pytest.mark.rule("O12", "U1")
async def test_a_sleeping_agent_outlives_a_build_without_its_class(world, tmp_path):
    revision = await world.deploy("core")
    await world.agent("Counter").append_digit.with_key("k").send(7, 0.3)
    await world.admin.interrupt(world.id("Counter"))
    assert await world.deploy(write_describing(tmp_path, {"name": "Bystander"})) > revision
    await world.admin.resume(world.id("Counter"))
    await world.crash()

    async def finished():
        return (await world.admin.get(world.id("Counter")))["invocations"]

    await wait_until_async(finished)
    assert await world.agent("Counter").append_digit.with_key("k")(7, 0.3) == 7
    assert (await world.admin.get(world.id("Counter")))["revision"] == revision


@pytest.mark.rule("O12", "O5")
async def test_a_loop_stops_and_resumes_at_a_hundred_moments_and_runs_no_finally_block(world, server):
    await world.deploy("core")
    moments, agent_id = random.Random(7), world.id("Sleeper")
    sleeper, walks = world.agent("Sleeper"), 0
    for _ in range(100):
        if not walks or not (await world.admin.get(agent_id))["pending"]:
            walks += 1
            await sleeper.walk.send(40, server.url)
        await asyncio.sleep(moments.uniform(0, 0.03))
        await world.admin.interrupt(agent_id)
        stopped = await world.admin.get(agent_id)
        await asyncio.sleep(0.012)
        assert stopped["status"] == "interrupted"
        assert await world.admin.get(agent_id) == stopped
        await world.admin.resume(agent_id)
    assert await sleeper.walk(0, f"{server.url}/last") == 40 * walks
    posted = {request.key: int(request.body) for request in server.seen("/")}
    assert list(posted.values()) == [40 * (walk + 1) for walk in range(walks)]


@pytest.mark.rule("O2", "O5")
async def test_fifty_sleeping_agents_share_two_instance_slots(world):
    await world.start(max_resident=2)
    await world.deploy("core")

    async def run_sleeps(number):
        sleeper, calls = world.agent("Sleeper", f"{world.name}-{number}"), []
        for _ in range(3):
            calls.append(asyncio.ensure_future(sleeper.nap(0.02)))
            await asyncio.sleep(0.005)
        return await asyncio.gather(*calls)

    assert await asyncio.gather(*map(run_sleeps, range(50))) == [[1, 2, 3]] * 50
    await world.wait_until_idle()
    assert world.host.runtime.get_stats().instance_count <= 2


@pytest.mark.rule("O15")
def test_a_second_host_does_not_run_an_agent_that_the_first_one_holds(perdure, server):
    gate = server.hold("/0")
    first = perdure.start("run", GUESTS / "core", f'Payer("a").pay("{server.url}")')
    wait_until(lambda: server.requests or first.poll() is not None)
    second = perdure.start("call", 'Payer("a").history()')
    # Time enough for a host that ignores the first to recover the agent, and send its request again.
    assert not poll_condition(2, lambda: len(server.requests) > 1)
    gate.set()
    assert first.communicate()[0] == "1\n"
    stdout, stderr = second.communicate()
    assert stdout == f'["{server.requests[0].body.decode()}"]\n', stderr
    assert len(server.requests) == 1
