"""Generator methods, whose items reach a subscriber once they are on disk."""

import asyncio
import datetime
import http.client
import itertools
import signal

import pytest

from perdure import StreamReset, remote
from perdure_conformance.events import EventReader
from perdure_conformance.guests.teamwork.generators import Line, Producer
from perdure_conformance.server_process import ServerProcess
from perdure_conformance.stream_server import StreamServer
from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import Client, InvalidRequest, InvocationError

pytestmark = pytest.mark.rule("R1")
TEAMWORK = GUESTS / "teamwork"


async def collect_items(stream):
    return [item async for item in stream]


async def test_an_item_arrives_while_the_method_waits(world):
    await world.deploy("teamwork")
    stream = world.agent("Producer").ask.stream()
    await world.admin.complete_promise(await anext(stream), '"yes"')
    assert await collect_items(stream) == ["yes"]


async def test_a_plain_call_returns_the_array_and_a_key_repeats_the_items(world):
    await world.deploy("teamwork")
    producer = world.agent("Producer")
    assert await producer.count(0) == []
    assert await producer.count.with_key("k")(3) == [0, 1, 2]
    assert await producer.repeat(2, 2) == ["xx", "xx"]
    assert await producer.list_lines(1) == [{"number": 0, "day": "2030-01-01"}]
    assert await collect_items(producer.count.with_key("k").stream(3)) == [0, 1, 2]
    assert await collect_items(producer.count.stream(0)) == []
    assert await collect_items(producer.list_events.stream()) == [["closed"] * 3]
    assert await world.admin.verify(world.id("Producer")) == []


async def test_concurrent_subscribers_get_only_their_own_items(world):
    await world.deploy("teamwork")
    streams = [world.agent("Producer").echo.stream([f"{n}a", f"{n}b"]) for n in range(20)]
    assert await asyncio.gather(*map(collect_items, streams)) == [[f"{n}a", f"{n}b"] for n in range(20)]


@pytest.mark.parametrize(
    ("items", "error", "message"),
    [(["a"], "broken", "ValueError: broken"), (["a", 1, "b"], "", "TypeError: Producer.echo yielded a value")],
)
async def test_a_failure_follows_the_items_before_it(world, items, error, message):
    await world.deploy("teamwork")
    stream = world.agent("Producer").echo.stream(items, error)
    assert await anext(stream) == "a"
    with pytest.raises(InvocationError, match=message) as raised:
        await anext(stream)
    assert "yield from items" in raised.value.traceback or error


async def test_a_stream_may_exceed_the_payload_limit_but_an_item_may_not(world):
    await world.start(max_payload_bytes=1 << 20)
    await world.deploy("teamwork")
    producer = world.agent("Producer")
    assert list(map(len, await collect_items(producer.repeat.stream(100_000, 50)))) == [100_000] * 50
    with pytest.raises(InvocationError, match="read them as a stream"):
        await producer.repeat(100_000, 50)
    with pytest.raises(InvocationError, match=r"the item is .* over the limit"):
        await producer.repeat(2 << 20, 1)
    await world.start(max_payload_bytes=8 << 20)
    assert await world.admin.verify(world.id("Producer")) == []


@pytest.mark.rule("O4")
async def test_no_item_is_missed_or_repeated_at_any_crash(world, server):
    await world.deploy("teamwork")
    async for _ in world.each_crash():
        url, received, position = f"{server.url}/{world.name}", [], 0

        async def read_page(url=url):
            await world.agent("Producer").relay.with_key("k").send(f"{world.name}-source", 2, url)
            return await world.admin.read_items(world.id("Producer"), "k", position)  # noqa: B023

        while True:
            page = await world.retry_across_crashes(read_page)
            received, position = received + [item for _, item in page.items], page.next
            if page.done:
                break
        assert received == ["0", "10"]
        assert len({request.key for request in server.requests if world.name in request.path}) == 2


async def test_another_agent_iterates_over_the_items(world):
    await world.deploy("teamwork")
    producer, other = world.agent("Producer"), f"{world.name}-source"
    assert await producer.relay(other, 3) == [0, 10, 20]
    assert await producer.collect_days(other, 2) == [1, 2]
    assert await producer.collect_echo(other, ["a"], "broken") == ["a", "ValueError: broken", "whole"]
    with pytest.raises(InvocationError, match="a cycle of waiting calls"):
        await producer.relay(world.name, 1)
    assert await world.admin.verify(world.id("Producer")) == []


async def test_a_subscriber_outlasts_an_eviction_and_an_update_but_not_a_revert(world):
    await world.deploy("teamwork")
    agent_id, stream = world.id("Producer"), world.agent("Producer").ask.stream()
    promise = await anext(stream)
    pending = asyncio.ensure_future(anext(stream))
    await world.admin.crash(agent_id)
    revision = await world.deploy("teamwork", env={"changed": "yes"})
    assert (await world.admin.update(agent_id, revision))["status"] == "succeeded"
    await world.admin.complete_promise(promise, '"yes"')
    assert await pending == "yes"
    fork = (await world.admin.fork(agent_id))["id"]
    assert await world.admin.verify(fork) == []

    stream = world.agent("Producer").ask.stream()
    await anext(stream)
    pending = asyncio.ensure_future(anext(stream))
    await world.admin.revert(agent_id)
    assert await world.agent("Producer").count(1) == [0]
    for waiting in (pending, anext(stream)):
        with pytest.raises(InvocationError, match="reverted"):
            await waiting


async def test_a_position_cannot_reach_the_items_of_another_call(world):
    await world.deploy("teamwork")
    producer, agent_id = world.agent("Producer"), world.id("Producer")
    await producer.echo(["earlier"])
    await producer.echo.with_key("k")(["own"])
    await producer.echo(["later"])
    last = len(await world.oplog(agent_id))
    pages = [await world.admin.read_items(agent_id, "k", after) for after in range(last)]
    assert {item for page in pages for _, item in page.items} == {'"own"'}
    with pytest.raises(InvalidRequest, match="is not the id of an item"):
        await world.admin.read_items(agent_id, "k", last + 100)


async def test_typed_calls_decode_the_items(world):
    await world.deploy("teamwork")
    method, expected = remote(Producer)(world.name).list_lines, [Line(0, datetime.date(2030, 1, 1))]
    assert await collect_items(world.host.stream(method, 1)) == await world.host.call(method, limit=1) == expected


async def test_output_is_followed_without_polling(world):
    await world.deploy("served/app.py")
    pending = asyncio.ensure_future(world.admin.follow_logs(world.id("Ledger")))
    await world.agent("Ledger").add()
    await world.wait_until_idle()
    assert not pending.done()
    await world.agent("Ledger").note("hello")
    assert [entry["text"] for entry in (await pending)["output"]] == ["hello\n"]


@pytest.mark.rule("G5")
def test_events_carry_items_and_end_with_the_outcome(perdure):
    serving, texts = ServerProcess(perdure, TEAMWORK), ["a\n\nevent: end\r\n", "é\u2028\x85"]
    with EventReader(serving.port, "/call/Producer/a/echo", {"items": texts}) as reader:
        assert reader.response.headers["Content-Type"] == "text/event-stream"
        assert [(event.name, event.data) for event in reader] == [*(("message", t) for t in texts), ("end", {})]
        key = reader.response.headers["Idempotency-Key"]
    assert serving.post("/call/Producer/a/echo", {"items": texts}, key=key).json == texts
    with EventReader(serving.port, "/call/Producer/a/echo", {"items": ["a"], "error": "broken"}) as reader:
        item, error = reader
        assert (item.data, error.name, error.data["error"]["message"]) == ("a", "error", "broken")
    for headers, status in [
        ({"Last-Event-ID": "5"}, 400),
        ({"Last-Event-ID": "-1", "Idempotency-Key": key}, 400),
        ({"Last-Event-ID": "5", "Idempotency-Key": "unknown"}, 404),
    ]:
        with EventReader(serving.port, "/call/Producer/a/echo", {"items": texts}, headers) as reader:
            assert reader.response.status == status


@pytest.mark.rule("O12")
def test_subscribers_resume_after_sigkill(perdure, server):
    serving, gate = ServerProcess(perdure, TEAMWORK), server.hold("/2")
    path, arguments, key = "/call/Producer/a/count", {"limit": 4, "url": server.url}, {"Idempotency-Key": "k"}
    with Client(serving.url, data=perdure.env["PERDURE_DATA"]) as client:
        with EventReader(serving.port, path, arguments, key) as reader:
            events = [next(reader), next(reader)]
            stream = client.with_key("k").stream(remote(Producer)("b").ask)
            promise = next(stream)
            wait_until(lambda: server.seen("/2"))
            serving.stop(signal.SIGKILL)
            with pytest.raises((StopIteration, OSError, http.client.IncompleteRead)):
                next(reader)
        gate.set()
        serving = ServerProcess(perdure, "--port", serving.port)
        with EventReader(serving.port, path, arguments, key | {"Last-Event-ID": events[-1].id}) as reader:
            assert [event.data for event in (*events, *reader)] == [0, 1, 2, 3, {}]
        assert serving.post(f"/promise/{promise}", b'"yes"').status == 200
        assert list(stream) == ["yes"]


@pytest.mark.rule("G2")
def test_a_subscriber_that_does_not_read_holds_up_nothing(perdure):
    serving = ServerProcess(perdure, TEAMWORK)
    with EventReader(serving.port, "/call/Producer/a/repeat", {"size": 50_000, "count": 1000}) as reader:
        assert serving.post("/call/Producer/a/count", {"limit": 1}).json == [0]
        assert sum(event.name == "message" for event in reader) == 1000
    with EventReader(serving.port, "/call/Producer/a/ask", {}) as reader:
        next(reader)
        reader.response.close()
    wait_until(lambda: b"\nperdure_http_requests_in_progress 1.0" in serving.get("/metrics").body)


@pytest.mark.parametrize("has_server", [False, True])
def test_a_command_prints_each_item_as_it_comes(perdure, server, has_server):
    if has_server:
        ServerProcess(perdure, TEAMWORK)
    gate = server.hold("/1")
    process = perdure.start("run", TEAMWORK, f'Producer("a").count(2, "{server.url}")')
    assert process.stdout.readline() == "0\n"
    gate.set()
    assert (process.stdout.read(), process.wait()) == ("1\n", 0)


@pytest.mark.rule("R2")
async def test_an_endless_generator_is_cancelled_at_a_yield(world):
    await world.deploy("teamwork")
    stream = world.agent("Producer").count.stream(-1)
    received = [await anext(stream)]
    await stream.cancel()
    with pytest.raises(InvocationError) as raised:
        async for item in stream:
            received.append(item)
    assert (raised.value.code, received) == ("cancelled", list(range(len(received))))
    await wait_until_async(world.agent("Producer").list_events)
    assert await world.admin.verify(world.id("Producer")) == []


@pytest.mark.rule("D15")
async def test_a_subscriber_gets_a_reset_for_the_items_that_a_crash_withdraws(perdure):
    async def read_events(reader, count):
        return await asyncio.to_thread(lambda: list(itertools.islice(reader, count)))

    async with StreamServer() as upstream:
        serving = await asyncio.to_thread(ServerProcess, perdure, TEAMWORK)
        path, arguments, key = "/call/Producer/a/download", {"url": upstream.url}, {"Idempotency-Key": "k"}
        key["Authorization"] = f"Bearer {serving.token}"
        async with Client(serving.url, serving.token) as client:
            stream = client.with_key("k").stream(remote(Producer)("a").download, upstream.url)
            assert await anext(stream) == "start"
            await (await upstream.accept_request()).send(b"old\n")
            assert await anext(stream) == "old"
            with EventReader(serving.port, path, arguments, key) as reader:
                start, old = await read_events(reader, 2)
            serving.stop(signal.SIGKILL)
            serving = await asyncio.to_thread(ServerProcess, perdure, "--port", serving.port)
            await (await upstream.accept_request()).send(b"new\n", is_last=True)
            with pytest.raises(StreamReset) as raised:
                await anext(stream)
            assert (raised.value.kept_count, await collect_items(stream)) == (1, ["new"])

    def resume_after(event_id):
        with EventReader(serving.port, path, arguments, key | {"Last-Event-ID": event_id}) as reader:
            return list(reader)

    reset, *rest = resume_after(old.id)
    assert (reset.name, reset.data, [event.data for event in rest]) == ("reset", int(start.id), ["new", {}])
    assert resume_after(reset.id) == resume_after(start.id) == rest
    assert serving.post(path, arguments, key="k", token=serving.token).json == ["start", "new"]


async def wait_for_line(world, line):
    async def is_printed():
        return f"{line}\n" in await world.output(world.id("Producer"))

    await wait_until_async(is_printed)


@pytest.mark.rule("D15")
@pytest.mark.parametrize("max_resident", [10, 0])
async def test_agents_that_relay_withdrawn_items_are_rewound_too(world, max_resident):
    await world.start(max_resident=max_resident)
    await world.deploy("teamwork")
    others = [f"{world.name}-relay", f"{world.name}-source"]
    async with StreamServer() as upstream:
        stream = world.agent("Producer").relay_download.stream(others, upstream.url)
        assert await anext(stream) == "start"
        await (await upstream.accept_request()).send(b"first\n")
        assert await anext(stream) == "first"
        for line, is_last in (("second", False), ("third", True)):
            await world.admin.crash(world.id("Producer", others[-1]))
            await (await upstream.accept_request()).send(f"{line}\n".encode(), is_last=is_last)
            with pytest.raises(StreamReset) as raised:
                await anext(stream)
            assert (raised.value.kept_count, await anext(stream)) == (1, line)
        assert await collect_items(stream) == []
    for name in (world.name, *others):
        assert await world.admin.verify(world.id("Producer", name)) == []


@pytest.mark.rule("D15")
async def test_an_agent_that_merges_streams_is_rewound_after_a_crash(world):
    await world.deploy("teamwork")
    others = [f"{world.name}-{number}" for number in range(2)]
    async with StreamServer() as upstream:
        await world.agent("Producer").merge_downloads.with_key("k").send(others, upstream.url)
        for exchange in [await upstream.accept_request() for _ in others]:
            await exchange.send(f"old {exchange.path}\n".encode())
            await wait_for_line(world, f"old {exchange.path}")
        await world.crash()
        for _ in others:
            await (exchange := await upstream.accept_request()).send(exchange.path.encode(), is_last=True)
        result = await world.agent("Producer").merge_downloads.with_key("k")(others, upstream.url)
    assert result == [[f"/{other}"] for other in others]
    assert await world.admin.verify(world.id("Producer")) == []


@pytest.mark.rule("D15")
async def test_an_agent_that_has_written_since_a_withdrawn_item_gets_a_reset(world):
    await world.deploy("teamwork")
    async with StreamServer() as upstream:
        arguments = f"{world.name}-source", upstream.url
        await world.agent("Producer").collect_download.with_key("k").send(*arguments)
        await (await upstream.accept_request()).send(b"old\n")
        await wait_for_line(world, "old")
        await world.crash()
        await (await upstream.accept_request()).send(b"new\n", is_last=True)
        assert await world.agent("Producer").collect_download.with_key("k")(*arguments) == ["start", "new"]
    assert (await world.output(world.id("Producer"))).split() == ["start", "old", "reset", "new"]
    assert await world.admin.verify(world.id("Producer")) == []
