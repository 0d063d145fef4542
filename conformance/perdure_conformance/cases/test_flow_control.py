"""Limits on outgoing requests, Retry-After, retried operations, and the endpoints in the oplog."""

import asyncio
import os
import time
import zlib
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from perdure_conformance.server import Reply
from perdure_conformance.stream_server import StreamServer
from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_host import InvocationError

FETCHER = 'Fetcher("a")'


def reply_in_order(*replies):
    remaining = list(replies)
    return lambda request: remaining.pop(0) if remaining else Reply()


def get_call_time(host, call):
    """Returns the result of `call`, and how many whole minutes of the host's clock it took."""
    host.release_time()
    start_time = host.now
    return call(), (host.now - start_time) // timedelta(minutes=1)


@pytest.mark.rule("C3")
async def test_the_peer_sees_no_more_than_the_rate_and_waiting_is_not_a_timeout(world, server):
    await world.deploy("scheduled.py")
    arrival_times = []

    def record_arrival(request):
        arrival_times.append(time.monotonic())
        return Reply(status=429 if request.number <= 2 else 200)

    server.routes["/"] = record_arrival
    await world.admin.set_limit(f"127.0.0.1:{server.port}", "4/s")
    try:
        fetchers = [world.agent("Fetcher", f"{world.name}{number}") for number in range(3)]
        assert await asyncio.gather(*(each.fetch(server.url, 5, 2.5) for each in fetchers)) == [[200] * 5] * 3
    finally:
        await world.admin.unset_limit(f"127.0.0.1:{server.port}")
    assert len(arrival_times) == 17
    assert min(later - earlier for earlier, later in zip(arrival_times, arrival_times[4:], strict=False)) > 0.99


@pytest.mark.rule("C3")
@pytest.mark.parametrize("is_closed", [True, False])
async def test_a_streamed_response_holds_its_slot_until_it_ends(world, is_closed):
    await world.deploy("scheduled.py")
    async with StreamServer() as peer:
        await world.admin.set_limit(f"127.0.0.1:{peer.port}", None, 1)
        await world.agent("Fetcher").stream.send(peer.url, 3600)
        # The retry needs the slot of the response that it replaces.
        (await peer.accept_request()).send_head(429)
        (unread := await peer.accept_request()).send_head(200)
        other_name = f"{world.name}-other"
        waiting = asyncio.ensure_future(world.agent("Fetcher", other_name).fetch(peer.url))
        await wait_until_async(lambda: world.admin.agents(contains=other_name))
        await wait_until_async(lambda: world.oplog(world.id("Fetcher", other_name), "start"))
        await world.wait_until_idle()
        assert len(peer.exchanges) == 2

        await (world.admin.delete(world.id("Fetcher")) if is_closed else unread.send(b"end", is_last=True))
        await (await peer.accept_request()).send(b"", is_last=True)
        assert await waiting == [200]


@pytest.mark.rule("C3")
async def test_a_long_unread_stream_is_buffered_once_a_request_waits_for_its_slot(world, server):
    await world.deploy("scheduled.py")
    server.routes["/"] = reply_in_order(Reply(body=(body := os.urandom(8 << 20))))
    await world.admin.set_limit(f"127.0.0.1:{server.port}", None, 1)
    try:
        assert await world.agent("Fetcher").fetch_during_stream(server.url) == zlib.crc32(body)
    finally:
        await world.admin.unset_limit(f"127.0.0.1:{server.port}")


@pytest.mark.rule("C3")
def test_a_rate_survives_a_crash_and_a_long_wait_holds_no_instance(timed_host, server):
    timed_host.admin.set_limit("127.0.0.1", "2/h")
    timed_host.agent("Fetcher", "a").fetch.send(server.url, 7)
    timed_host.advance(timedelta(minutes=59))
    assert len(server.requests) == 2
    timed_host.admin.crash("Nightly()")
    runtime = timed_host._driver.host.runtime
    wait_until(lambda: runtime.get_stats().instance_count == 0)

    timed_host.crash()
    timed_host.settle()
    assert len(server.requests) == 2
    timed_host.advance(timedelta(minutes=1))
    assert len(server.requests) == 4

    timed_host.admin.unset_limit("127.0.0.1")
    timed_host.settle()
    assert len(server.requests) == 7
    assert timed_host.admin.get(FETCHER)["status"] == "idle"


@pytest.mark.rule("C3")
def test_a_long_wait_inside_an_operation_holds_no_instance(timed_host, server):
    timed_host.admin.set_limit("127.0.0.1", "2/h")
    timed_host.agent("Fetcher", "a").charge.send(server.url)
    timed_host.advance(60)
    timed_host.admin.crash("Nightly()")
    runtime = timed_host._driver.host.runtime
    wait_until(lambda: runtime.get_stats().instance_count == 0)
    timed_host.advance(3600)
    assert [request.path for request in server.requests] == ["/reserve", "/reserve", "/charge"]
    assert timed_host.admin.get(FETCHER)["invocations"] == 1


@pytest.mark.rule("C3")
def test_the_limit_commands(perdure):
    perdure("limit", "set", "API.example.com", "--rate", "100/15m", "--concurrency", "3")
    assert "100/15m" in perdure("limit", "list").stdout
    assert perdure.json("retry", "list", "--json") == []
    assert "such as 5/s" in perdure("limit", "set", "api.example.com", "--rate", "0/s", status=2).stderr
    assert perdure.json("limit", "list", "--json") == [{"host": "api.example.com", "rate": "100/15m", "concurrency": 3}]
    perdure("limit", "unset", "api.example.com")
    assert perdure.json("limit", "list", "--json") == []


@pytest.mark.rule("C4")
def test_retry_after_lengthens_a_delay_and_counts_towards_within(timed_host, server):
    fetcher = timed_host.agent("Fetcher", "a")

    def fetch_after(value, **options):
        server.routes["/"] = reply_in_order(Reply(status=429, headers={"Retry-After": value}))
        return get_call_time(timed_host, lambda: fetcher.fetch(server.url, **options))

    assert fetch_after(600) == ([200], 10)
    # The server's Date is the real time, which differs from the host's.
    assert fetch_after(format_datetime(datetime.now(UTC) + timedelta(minutes=20.5), usegmt=True)) == ([200], 20)
    assert fetch_after(10**10) == ([200], 24 * 60)
    assert fetch_after("soon") == ([200], 0)
    assert fetch_after(600, within="5m") == ([429], 0)


@pytest.mark.rule("C5")
def test_each_request_of_an_operation_keeps_its_key_over_attempts_and_crashes(timed_host, server):
    server.routes["/charge"] = reply_in_order(Reply(status=503), Reply(status=503, headers={"Retry-After": 300}))
    timed_host.agent("Fetcher", "a").charge_twice.send(server.url)
    timed_host.advance(30)
    assert timed_host.admin.get(FETCHER)["status"] == "sleeping"
    timed_host.crash()
    timed_host.advance(timedelta(minutes=5))
    assert len(server.seen("/charge")) == 2
    timed_host.crash()
    timed_host.advance(30)

    keys = [(request.key, request.headers["X-Key"]) for request in server.requests]
    first, second, third, next_operation = (keys[start : start + 3] for start in range(0, len(keys), 3))
    assert first == second == third
    assert len({key for key, _ in first + next_operation}) == 6 and first[2][1] != next_operation[2][1]
    timed_host.crash()
    assert timed_host.agent("Fetcher", "a").count(0) == 1
    assert len(server.requests) == 12
    assert all("outcome" in entry for entry in timed_host.admin.oplog(FETCHER) if entry["kind"] == "operation-end")


@pytest.mark.rule("C5")
def test_an_operation_is_retried_only_as_its_options_say(timed_host, server):
    fetcher = timed_host.agent("Fetcher", "a")
    timed_host.release_time()
    for method, status, error_type, attempt_count in [
        ("charge", 503, "Error", 3),
        ("charge", 402, "Declined", 1),
        ("charge_async", 503, "Error", 3),
        ("charge_async", 400, "ValueError", 1),
    ]:
        server.requests.clear()
        server.routes["/charge"] = lambda request, status=status: Reply(status=status)
        with pytest.raises(InvocationError) as raised:
            getattr(fetcher, method)(server.url)
        assert raised.value.type.endswith(error_type)
        assert [request.key for request in server.seen("/charge")] == [server.seen("/charge")[0].key] * attempt_count

    server.routes["/charge"] = lambda request: Reply(status=503)
    server.requests.clear()
    with pytest.raises(InvocationError, match="TimeoutError"):
        fetcher.charge_async(server.url, 30)

    # The call that succeeded is not repeated, and the one that failed is.
    assert fetcher.call_flaky("b") == 3
    timed_host.crash()
    assert fetcher.count(0) == 1
    assert len(server.requests) == 1


@pytest.mark.rule("C7")
async def test_entries_tell_endpoints_apart_without_their_credentials(world, server):
    await world.deploy("scheduled.py")
    paths = ["/v1/charges", "/v1/refunds", "/hooks/letmein", "/hooks/opensesame", "/?a=letmein", "/?a=opensesame"]
    for path in [*paths, paths[2]]:
        await world.agent("Fetcher").fetch(server.url + path)
    requests = [start["request"] for start in await world.oplog(world.id("Fetcher"), "start")]
    assert requests[:2] == [f"GET {server.url}{path}" for path in paths[:2]]
    assert len(set(requests)) == 6 and requests[2] == requests[-1]
    assert "letmein" not in str(requests) and "opensesame" not in str(requests)
