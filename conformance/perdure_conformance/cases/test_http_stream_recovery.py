"""Recovery of an invocation whose streamed response was cut off."""

import asyncio

import pytest

from perdure_conformance.cases.stream_readers import LOST_ERRORS, send_line, start_call
from perdure_conformance.peers import LIBRARIES
from perdure_conformance.stream_server import StreamServer
from perdure_conformance.waiting import wait_until_async
from perdure_host import InvocationError


@pytest.mark.rule("D15", "O6")
@pytest.mark.parametrize("stop", ["crash", "shutdown"])
async def test_with_no_write_since_the_request_the_invocation_reads_a_new_response(world, server, stop):
    await world.start(drain_seconds=0)
    await world.deploy("effects")
    async with StreamServer() as peer:
        for library in LIBRARIES if stop == "crash" else LIBRARIES[:1]:
            world.name += "x"
            first, get_result = await start_call(world, peer, "read", library, peer.url)
            await send_line(world, first, f"get {server.url}")
            await (world.crash() if stop == "crash" else world.start())
            second = await peer.accept_request()
            await send_line(world, second, "other")
            assert await world.agent("Reader").get_lines() == ["other"]
            await world.crash()
            await (await peer.accept_request()).send(b"new\nanswer\n", is_last=True)
            assert await get_result() == ["new", "answer"]
            assert first.key and {each.key for each in peer.exchanges[-3:]} == {first.key}
            assert len(await world.oplog(world.id("Reader"), "rewound")) == 2
        await world.crash()
        assert await world.agent("Reader").get_lines() == ["new", "answer"]
        assert await world.admin.verify(world.id("Reader")) == []


@pytest.mark.rule("D15", "O6")
async def test_after_a_write_the_stream_continues_only_if_the_new_body_has_the_same_prefix(world, server):
    await world.deploy("effects")
    write = f"post {server.url}"
    async with StreamServer() as peer:
        for library in LIBRARIES:
            for prefix, expected in (("one", "two"), ("uno", LOST_ERRORS[library])):
                world.name += "x"
                first, get_result = await start_call(world, peer, "read", library, peer.url)
                await send_line(world, first, "one")
                await send_line(world, first, write)
                await world.crash()
                second = await peer.accept_request()
                await second.send(f"{prefix}\n{write}\ntwo\n".encode(), is_last=True)
                assert await get_result() == ["one", write, expected]
                assert second.key == first.key
        assert len(server.requests) == 2 * len(LIBRARIES)
        assert await world.admin.verify(world.id("Reader")) == []


@pytest.mark.rule("D15")
@pytest.mark.parametrize(("status", "size"), [(200, 3), (404, None)])
async def test_a_shorter_body_or_another_status_does_not_continue_a_stream(world, server, status, size):
    await world.deploy("effects")
    write = f"post {server.url}"
    async with StreamServer() as peer:
        first, get_result = await start_call(world, peer, "read", "perdure", peer.url)
        await send_line(world, first, write)
        await world.crash()
        (second := await peer.accept_request()).send_head(status)
        await second.send(f"{write}\ntwo\n".encode()[:size], is_last=True)
        assert await get_result() == [write, "perdure.http.StreamLost"]


@pytest.mark.rule("D15")
async def test_a_body_that_has_arrived_in_full_is_not_requested_again(world, server):
    await world.deploy("effects")
    server.hold("/write", answer=False)
    async with StreamServer() as peer:
        exchange, get_result = await start_call(world, peer, "read", "httpx", peer.url)
        await exchange.send(f"post {server.url}/write\ntwo\n".encode(), is_last=True)
        await wait_until_async(lambda: server.requests)
        await world.crash()
        assert (await get_result())[1:] == ["two"]
        assert len(peer.exchanges) == 1


@pytest.mark.rule("D15", "D10")
async def test_concurrent_streams_are_all_read_again(world):
    await world.deploy("effects")
    async with StreamServer() as peer:
        first, get_result = await start_call(world, peer, "read_concurrently", [f"{peer.url}/{n}" for n in range(3)])
        exchanges = [first, await peer.accept_request(), await peer.accept_request()]
        for exchange in exchanges[:2]:
            await send_line(world, exchange, f"old {exchange.path}")
        await world.crash()
        for _ in exchanges:
            await (exchange := await peer.accept_request()).send(exchange.path.encode(), is_last=True)
        assert await get_result() == [["/0"], ["/1"], ["/2"]]
        assert len({exchange.key for exchange in peer.exchanges}) == 3
        assert await world.admin.verify(world.id("Reader")) == []


@pytest.mark.rule("D15", "D4")
async def test_a_rewind_inside_an_operation_keeps_what_arrived_from_outside(world):
    await world.deploy("effects")
    promise = await world.agent("Reader").create_promise()
    async with StreamServer() as peer:
        first, get_result = await start_call(world, peer, "read_then_wait", peer.url)
        await send_line(world, first, "old")
        await world.admin.complete_promise(promise, '"approved"')
        await world.agent("Reader").create_promise.with_key("queued").send()
        await send_line(world, first, "older")
        await world.crash()
        await (await peer.accept_request()).send(b"new\n", is_last=True)
        assert await get_result() == ["new", "approved"]
        assert await world.agent("Reader").create_promise.with_key("queued")() != promise
        assert await world.admin.verify(world.id("Reader")) == []


@pytest.mark.rule("D15", "U8")
async def test_a_fork_and_a_revert_within_a_rewound_stream_start_before_its_invocation(world):
    await world.deploy("effects")
    async with StreamServer() as peer:
        exchange, get_result = await start_call(world, peer, "read", "perdure", peer.url)
        await exchange.send(b"earlier\n", is_last=True)
        await get_result()
        exchange, get_result = await start_call(world, peer, "read", "perdure", peer.url)
        await send_line(world, exchange, "old")
        await world.crash()
        await send_line(world, exchange := await peer.accept_request(), "new")

        fork_id = (await world.admin.fork(world.id("Reader")))["id"]
        assert await world.agent("Reader")[fork_id[-37:-1]].get_lines() == ["earlier"]
        await send_line(world, exchange, "newer")
        await world.admin.revert(world.id("Reader"), None, 1)
        await wait_until_async(lambda: exchange.is_closed)
        with pytest.raises(InvocationError, match="reverted"):
            await get_result()
        assert await world.agent("Reader").get_lines() == ["earlier"]
        assert len(peer.exchanges) == 3


@pytest.mark.rule("D15")
@pytest.mark.parametrize("should_read", [False, True])
async def test_a_response_with_an_unread_body_is_requested_again_only_when_it_is_read(world, server, should_read):
    await world.deploy("effects")
    server.hold("/other", answer=False)
    async with StreamServer() as peer:
        first, get_result = await start_call(
            world, peer, "read_after_request", peer.url, f"{server.url}/other", should_read
        )
        first.send_head(200, {"X-Attempt": "first"})
        await wait_until_async(lambda: server.requests)
        await world.crash()
        if should_read:
            (second := await peer.accept_request()).send_head(200, {"X-Attempt": "second"})
            await second.send(b"body", is_last=True)
        assert await get_result() == (["second", "body"] if should_read else ["first", ""])
        assert len(peer.exchanges) == 1 + should_read
        assert await world.admin.verify(world.id("Reader")) == []


@pytest.mark.rule("D15", "O4")
@pytest.mark.parametrize("has_write", [False, True])
async def test_no_crash_point_splices_two_responses(world, server, has_write):
    await world.deploy("effects")
    first_line = f"post {server.url}" if has_write else "start"

    async def answer_requests():
        while exchange := await peer.accept_request():
            for line in (first_line, *[str(len(peer.exchanges))] * 2):
                await exchange.send(f"{line}\n".encode())
                await asyncio.sleep(0.01)
            await exchange.send(b"", is_last=True)

    async with StreamServer() as peer, asyncio.TaskGroup() as group:
        answering = group.create_task(answer_requests())
        async for _ in world.each_crash():
            exchange_count, request_count = len(peer.exchanges), len(server.requests)
            lines = await world.retry_across_crashes(
                lambda: world.agent("Reader").read.with_key("k")("perdure", peer.url)
            )
            is_lost = lines[-1] == "perdure.http.StreamLost"
            assert lines[0] == first_line and (has_write or not is_lost)
            assert len(set(lines[1:-1])) == 1 if is_lost else lines[1:] == [lines[1]] * 2
            assert len({exchange.key for exchange in peer.exchanges[exchange_count:]}) == 1
            assert len({request.key for request in server.requests[request_count:]}) == has_write
        answering.cancel()
