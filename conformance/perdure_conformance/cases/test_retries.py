"""Retry policies: the default, those in code, and those named at the host."""

import asyncio
import socket

import pytest

from perdure_conformance.server import Reply, Server
from perdure_conformance.waiting import wait_until_async
from perdure_host import PerdureError
from perdure_host.clock import Clock


def unavailable(request):
    return Reply(str(request.number).encode(), 503)


@pytest.mark.rule("D3")
async def test_by_default_only_what_cannot_happen_twice_is_retried(world, server):
    await world.deploy("effects")
    caller = world.agent("Caller")
    server.routes |= {"/read": lambda request: None, "/write": lambda request: None, "/busy": unavailable}

    assert (await caller.call("GET", f"{server.url}/read"))["error"] == "Error lost"
    assert len(server.seen("/read")) == 4
    for method in ("POST", "PUT", "DELETE"):
        seen = await caller.call(method, f"{server.url}/write")
        assert seen["error"] == "OutcomeUnknown lost" and "outcome is unknown" in seen["message"]
    assert len(server.seen("/write")) == 3
    assert (await caller.call("GET", f"{server.url}/busy"))["status"] == 503
    assert len(server.seen("/busy")) == 1

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert (await caller.call("POST", f"http://127.0.0.1:{deaf.getsockname()[1]}"))["error"] == "Error connect"
    reasons = [attempt["reason"].partition(":")[0] for attempt in await world.oplog(world.id("Caller"), "attempt")]
    assert reasons == ["lost"] * 3 + ["connect"] * 3


@pytest.mark.rule("D2", "D3", "D1")
async def test_a_policy_must_name_a_status_or_an_unknown_outcome(world, server):
    await world.deploy("effects")
    server.routes |= {"/drop": lambda request: None, "/busy": unavailable}

    async def count_attempts(method, path, policy):
        server.requests.clear()
        seen = await world.agent("Caller").call(method, server.url + path, policy)
        assert len({request.key for request in server.requests}) == 1
        assert path == "/drop" or seen["text"] == str(len(server.requests)), "the last response is returned"
        return len(server.requests)

    assert await count_attempts("POST", "/busy", "status") == 3
    assert await count_attempts("POST", "/drop", "writes") == 3
    assert await count_attempts("GET", "/drop", "unnamed") == 3
    assert await count_attempts("POST", "/drop", "unnamed") == 1
    assert await count_attempts("GET", "/busy", "unnamed") == 1
    assert await count_attempts("GET", "/drop", "never") == 1


@pytest.mark.rule("D2")
async def test_the_highest_priority_applies_and_then_the_innermost_block(world, server):
    await world.deploy("effects")
    server.routes["/"] = unavailable

    async def count_attempts(outer_priority):
        server.requests.clear()
        assert await world.agent("Caller").nested(server.url + "/", outer_priority) == 503
        return len(server.requests)

    assert (await count_attempts(0), await count_attempts(1)) == (2, 5)
    when = f"status_in(503) & port_in({server.port})"
    await world.admin.set_retry_rule(world.name, "immediate().max_retries(6)", when)
    assert await count_attempts(0) == 2
    await world.admin.set_retry_rule(world.name, "immediate().max_retries(6)", when, 2)
    assert await count_attempts(1) == 7
    await world.admin.unset_retry_rule(world.name)
    assert await count_attempts(0) == 2


@pytest.mark.rule("D2")
async def test_a_block_covers_only_its_own_task(world, server):
    await world.deploy("effects")
    server.routes["/"] = unavailable
    assert await world.agent("Caller").one_task_retries(server.url + "/") == [503, 503]
    assert (len(server.seen("/?policy")), len(server.seen("/?none"))) == (3, 1)


@pytest.mark.rule("D3")
async def test_raising_after_a_response_retries_nothing(world, server):
    await world.deploy("effects")
    with pytest.raises(PerdureError, match="LookupError"):
        await world.agent("Caller").raise_after(server.url)
    await world.crash()
    await world.agent("Caller").call("GET", server.url)
    assert [request.method for request in server.requests] == ["POST", "GET"]


@pytest.mark.rule("D3", "D1")
async def test_the_budget_survives_a_crash_at_any_point(world, server):
    await world.deploy("effects")
    async for point in world.each_crash():
        path = f"/{world.name}"
        server.routes[path] = unavailable
        seen = await world.retry_across_crashes(
            lambda path=path: world.agent("Caller").call.with_key("k")("POST", server.url + path, "status")
        )
        assert seen["status"] == 503
        assert len(await world.oplog(world.id("Caller"), "attempt")) == 2, point
        # Only the attempt whose answer the crash lost is made twice.
        assert len(server.seen(path)) in (3, 4), point
        assert len({request.key for request in server.seen(path)}) == 1


def create_future_clock(hours):
    clock = Clock()
    now = clock.wall_ns
    clock.wall_ns = lambda: now() + int(hours * 3600e9)
    return clock


@pytest.mark.rule("D3", "D9")
async def test_a_long_back_off_sleeps_and_keeps_its_time_across_restarts(world, server):
    await world.deploy("effects")
    server.routes["/"] = unavailable
    await world.agent("Caller").call.with_key("k").send("POST", server.url + "/", "slow")

    async def asleep_after(attempts):
        logged = len(await world.oplog(world.id("Caller"), "attempt"))
        return logged == attempts and (await world.admin.get(world.id("Caller")))["status"] == "sleeping"

    await wait_until_async(lambda: asleep_after(1))
    await world.start(clock=create_future_clock(0.9))
    await world.admin.crash(world.id("Caller"))
    await wait_until_async(lambda: asleep_after(1))
    assert len(server.requests) == 1
    await world.start(clock=create_future_clock(1.1))
    await wait_until_async(lambda: asleep_after(2))
    await world.start(clock=create_future_clock(2.2))
    assert (await world.agent("Caller").call.with_key("k")("POST", server.url + "/", "slow"))["text"] == "3"


@pytest.mark.rule("D2")
def test_the_command_line_names_policies(perdure):
    perdure("retry", "set", "busy", 'exponential("100ms").max_retries(5)', "--when", "status_in(503)", "--priority", 2)
    refused = perdure("retry", "set", "other", "immediate()", "--when", "is_idempotent()", status=2)
    assert "there is no is_idempotent()" in refused.stderr
    assert perdure.json("retry", "list", "--json") == [
        {"name": "busy", "priority": 2, "policy": 'exponential("100ms").max_retries(5)', "when": "status_in(503)"}
    ]
    perdure("retry", "unset", "busy")


async def wait_until_asleep(world, agent_type):
    async def is_asleep():
        return (await world.admin.get(world.id(agent_type)))["status"] == "sleeping"

    await wait_until_async(is_asleep)


@pytest.mark.rule("D3", "O6")
async def test_a_write_that_a_crash_cut_off_is_unknown_if_the_peer_is_then_down(world):
    await world.deploy("effects")
    with Server() as peer:
        peer.hold("/pay")
        await world.agent("Caller").call.with_key("k").send("POST", f"{peer.url}/pay")
        await wait_until_async(lambda: peer.requests)
        await world.kill()
    await world.start()
    seen = await world.agent("Caller").call.with_key("k")("POST", f"{peer.url}/pay")
    assert seen["error"] == "OutcomeUnknown lost"


@pytest.mark.rule("D3")
async def test_a_write_is_unknown_if_its_retry_cannot_connect(world):
    await world.deploy("effects")
    with Server() as peer:
        peer.routes["/pay"] = unavailable
        await world.agent("Caller").call.with_key("k").send("POST", f"{peer.url}/pay", "slow")
        await wait_until_asleep(world, "Caller")
    await world.start(clock=create_future_clock(1.1))
    seen = await world.agent("Caller").call.with_key("k")("POST", f"{peer.url}/pay", "slow")
    assert seen["error"] == "OutcomeUnknown lost"


@pytest.mark.rule("D3")
async def test_a_write_is_unknown_if_its_redirect_cannot_be_followed(world, server):
    await world.deploy("effects")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        unreachable = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        for method, location, expected in [
            ("POST", unreachable, "OutcomeUnknown lost"),
            ("POST", "ftp://127.0.0.1/", "OutcomeUnknown lost"),
            ("POST", "http://[", "OutcomeUnknown redirects"),
            ("GET", unreachable, "Error connect"),
        ]:
            server.routes["/pay"] = lambda request, location=location: Reply(b"", 303, {"Location": location})
            assert (await world.agent("Caller").call(method, f"{server.url}/pay"))["error"] == expected


@pytest.mark.rule("D3", "D9")
@pytest.mark.parametrize(("is_sent", "expected"), [(False, "Error connect"), (True, "OutcomeUnknown lost")])
async def test_a_write_that_slept_between_attempts_is_unknown_only_if_it_left(world, is_sent, expected):
    await world.deploy("effects")
    with socket.socket() as peer:
        peer.bind(("127.0.0.1", 0))
        peer.setblocking(False)
        arguments = "POST", f"http://127.0.0.1:{peer.getsockname()[1]}", "reconnect"
        await world.agent("Caller").call.with_key("k").send(*arguments)
        await wait_until_asleep(world, "Caller")
        if is_sent:
            peer.listen()
            await world.start(clock=create_future_clock(1.1))
            loop = asyncio.get_running_loop()
            with (await loop.sock_accept(peer))[0] as connection:
                assert await loop.sock_recv(connection, 4) == b"POST"
                await world.kill()
    await world.start(clock=create_future_clock(1.2))
    assert (await world.agent("Caller").call.with_key("k")(*arguments))["error"] == expected


@pytest.mark.rule("D3", "O6")
async def test_a_conflict_is_retried_only_for_a_resent_key(world, server):
    await world.deploy("effects")
    server.routes["/taken"] = lambda request: Reply(status=409)
    assert (await world.agent("Caller").call("POST", f"{server.url}/taken"))["status"] == 409
    assert len(server.seen("/taken")) == 1

    server.hold("/pay")
    await world.agent("Caller").call.with_key("k").send("POST", f"{server.url}/pay")
    await wait_until_async(lambda: server.seen("/pay") and "/pay" not in server.routes)
    server.routes["/pay"] = lambda request: Reply(b"receipt") if len(server.seen("/pay")) > 3 else Reply(status=409)
    await world.crash()
    assert (await world.agent("Caller").call.with_key("k")("POST", f"{server.url}/pay"))["text"] == "receipt"
    assert [request.key for request in server.seen("/pay")] == [server.seen("/pay")[0].key] * 4
