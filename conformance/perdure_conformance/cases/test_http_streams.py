"""Responses that a guest reads as they arrive."""

import asyncio
import base64
import gzip
import hashlib
import json
import random
import zlib

import pytest

from perdure_conformance.cases.stream_readers import LOST_ERRORS, send_line, start_call
from perdure_conformance.peers import LIBRARIES, SecureServer, create_certificates
from perdure_conformance.raw_peers import RawServer
from perdure_conformance.server import Reply
from perdure_conformance.stream_server import StreamServer
from perdure_conformance.waiting import wait_until_async
from perdure_host import InvocationError


@pytest.mark.rule("D14", "O5")
async def test_each_library_gets_lines_as_they_arrive_and_replay_sends_nothing(world):
    await world.deploy("effects")
    async with StreamServer() as peer:
        for library in LIBRARIES:
            exchange, get_result = await start_call(world, peer, "read", library, peer.url)
            for line in ("one", "två"):
                await send_line(world, exchange, line)
            await exchange.send(b"three", is_last=True)
            assert await get_result() == ["one", "två", "three"]
        await world.crash()
        assert await world.agent("Reader").get_lines() == ["one", "två", "three"]
        assert await world.admin.verify(world.id("Reader")) == []
        assert len(peer.exchanges) == len(LIBRARIES)


@pytest.mark.rule("D14")
async def test_a_plain_request_of_each_library_is_one_call(world, server):
    await world.deploy("effects")
    server.routes["/"] = lambda request: Reply(bytes(300_000))
    for library in LIBRARIES:
        await world.agent("Client").send(library, "GET", server.url + "/")
    assert [start["function"] for start in await world.oplog(world.id("Client"), "start")] == ["http.start"] * 6


@pytest.mark.rule("D14", "G1")
async def test_a_body_over_the_payload_limit_streams_in_few_entries(world, server):
    await world.start(max_payload_bytes=1 << 20)
    await world.deploy("effects")
    body = random.Random(0).randbytes(1 << 16) * 80
    server.routes["/plain"] = lambda request: Reply(body)
    server.routes["/gzip"] = lambda request: Reply(
        gzip.compress(bytes(len(body))), headers={"Content-Encoding": "gzip"}
    )
    reader, digest = world.agent("Reader"), hashlib.sha256(body).hexdigest()
    for library in LIBRARIES:
        assert (await reader.compute_digest(library, f"{server.url}/plain"))[0] == digest
    for library in ("perdure", "requests", "httpx"):
        for headers in ({}, {"Authorization": "Bearer a-long-token"}):
            result = await reader.compute_digest(library, f"{server.url}/gzip", headers)
            assert result[0] == hashlib.sha256(bytes(len(body))).hexdigest()
    assert len(await world.oplog(world.id("Reader"), "start")) < 100 * len(LIBRARIES)
    assert "max_payload_bytes" in await reader.read_whole(f"{server.url}/plain")
    # Each result has a hash of the sizes of its chunks, which replay checks.
    assert await world.admin.verify(world.id("Reader")) == []


@pytest.mark.rule("D14")
async def test_chunks_cost_no_commit_and_are_coalesced(world):
    await world.start(max_resident=10)
    await world.deploy("effects")
    async with StreamServer() as peer:
        exchange, get_result = await start_call(world, peer, "compute_digest", "perdure", peer.url)
        commit_count, start_time = world.commits, asyncio.get_running_loop().time()
        for _ in range(100):
            await exchange.send(b"x")
            await asyncio.sleep(0.003)
        elapsed_seconds = asyncio.get_running_loop().time() - start_time
        assert world.commits - commit_count < 5 + elapsed_seconds
        start_count = len(await world.oplog(world.id("Reader"), "start"))
        for _ in range(5000):
            await exchange.send(b"x")
        await exchange.send(b"", is_last=True)
        assert (await get_result())[0] == hashlib.sha256(b"x" * 5100).hexdigest()
        assert len(await world.oplog(world.id("Reader"), "start")) - start_count < 200


@pytest.mark.rule("D14")
async def test_a_peer_is_held_back_while_the_agent_does_not_read(world, server):
    await world.deploy("effects")
    gate = server.hold("/gate")
    async with StreamServer() as peer:
        exchange, get_result = await start_call(world, peer, "read", "perdure", peer.url)
        await exchange.send(f"get {server.url}/gate\nstop\n".encode())
        await wait_until_async(lambda: server.requests)
        with pytest.raises(TimeoutError):
            for _ in range(200):
                await asyncio.wait_for(exchange.send(bytes(1 << 20)), 0.5)
        assert exchange.sent_size < 64 << 20
        gate.set()
        assert (await get_result())[-1] == "stop"


@pytest.mark.rule("D14")
async def test_a_compressed_body_is_decoded_as_it_arrives(world):
    await world.deploy("effects")
    async with StreamServer() as peer:
        for library in ("perdure", "requests", "httpx-async"):
            exchange, get_result = await start_call(world, peer, "read", library, peer.url)
            exchange.send_head(200, {"Content-Encoding": "gzip"})
            compressor, output = zlib.compressobj(wbits=31), await world.output(world.id("Reader"))
            await exchange.send(compressor.compress(b"one\n") + compressor.flush(zlib.Z_SYNC_FLUSH))

            async def is_printed(output=output):
                return await world.output(world.id("Reader")) == output + "one\n"

            await wait_until_async(is_printed)
            await exchange.send(compressor.compress(b"two\n") + compressor.flush(), is_last=True)
            assert await get_result() == ["one", "two"]


@pytest.mark.rule("D14")
async def test_the_connection_is_closed_with_the_response_a_cancelled_read_or_the_invocation(world):
    await world.deploy("effects")
    async with StreamServer() as peer:
        for library in LIBRARIES:
            exchange, get_result = await start_call(world, peer, "read", library, peer.url)
            await exchange.send(b"stop\n")
            assert await get_result() == ["stop"]
            await wait_until_async(lambda exchange=exchange: exchange.is_closed)

        exchange, get_result = await start_call(world, peer, "leave_open", peer.url)
        exchange.send_head(201)
        assert await get_result() == 201
        await wait_until_async(lambda: exchange.is_closed)

        exchange, get_result = await start_call(world, peer, "time_out_read", peer.url)
        exchange.send_head()
        # The invocation is still running while this request has no response.
        later_exchange = await peer.accept_request()
        await wait_until_async(lambda: exchange.is_closed)
        await later_exchange.send(b"", is_last=True)
        assert await get_result() == "the response is closed"
        assert await world.admin.verify(world.id("Reader")) == []


@pytest.mark.rule("D14")
async def test_a_peer_that_fails_within_the_body_raises_an_error_after_what_arrived(world):
    await world.deploy("effects")
    async with StreamServer() as peer:
        for library in ("perdure", "requests", "httpx-async"):
            exchange, get_result = await start_call(world, peer, "read", library, peer.url)
            await exchange.send(b"one\n")
            exchange.close()
            assert await get_result() == ["one", LOST_ERRORS[library]]
        for library, error in (("perdure", "perdure.http.StreamLost"), ("httpx", "httpx.ReadTimeout")):
            exchange, get_result = await start_call(world, peer, "read", library, peer.url, None, 1)
            await exchange.send(b"one\n")
            assert await get_result() == ["one", error]
        assert len(peer.exchanges) == 5


@pytest.mark.rule("D14", "D3")
async def test_a_body_that_fails_is_resumed_if_a_retry_rule_matches(world):
    await world.deploy("effects")
    async with StreamServer() as peer:
        await world.admin.set_retry_rule(
            world.name, "immediate().max_retries(1)", f"port_in({peer.port}) & error_in('lost')"
        )
        for library, expected in (("urllib", "two"), ("perdure", "two"), ("httpx", LOST_ERRORS["httpx"])):
            exchange, get_result = await start_call(world, peer, "read", library, peer.url)
            await send_line(world, exchange, "one")
            exchange.close()
            # A body that differs is rejected before it reaches the length of the first.
            await (await peer.accept_request()).send(
                b"one\ntwo\n" if expected == "two" else b"u", is_last=expected == "two"
            )
            assert await get_result() == ["one", expected]
        await world.admin.unset_retry_rule(world.name)


@pytest.mark.rule("D14", "D3")
async def test_a_status_is_retried_and_a_redirect_followed_before_the_body_streams(world):
    await world.deploy("effects")
    async with StreamServer() as peer:
        await world.admin.set_retry_rule(
            world.name, "immediate().max_retries(1)", f"port_in({peer.port}) & status_in(503)"
        )
        exchange, get_result = await start_call(world, peer, "read", "perdure", peer.url)
        exchange.send_head(503)
        (await peer.accept_request()).send_head(307, {"Location": "/moved"})
        await (await peer.accept_request()).send(b"a\r\nb\rc\n\nd\xe2\x80\xa8e", is_last=True)
        assert await get_result() == ["a", "b", "c", "", "d\u2028e"]
        assert [each.path for each in peer.exchanges] == ["/", "/", "/moved"]
        await wait_until_async(lambda: all(each.is_closed for each in peer.exchanges))
        await world.admin.unset_retry_rule(world.name)


@pytest.mark.rule("D14", "D4")
async def test_an_operation_that_reads_an_outer_stream_replays(world):
    await world.deploy("effects")
    async with StreamServer() as peer:
        exchange, get_result = await start_call(world, peer, "read_across_operations", peer.url)
        await exchange.send(b"one")
        await wait_until_async(lambda: world.output(world.id("Reader")))
        await exchange.send(b"two", is_last=True)
        assert list(map(base64.b64decode, await get_result())) == [b"one", b"two"]
        assert await world.admin.verify(world.id("Reader")) == []


@pytest.mark.rule("D14", "U2")
async def test_a_stream_outlives_eviction_and_an_update(world):
    await world.start(max_resident=0)
    await world.deploy("effects")
    async with StreamServer() as peer:
        exchange, get_result = await start_call(world, peer, "read", "httpx-async", peer.url)
        await send_line(world, exchange, "sleep 0.1")
        await send_line(world, exchange, "two")
        update = await world.admin.update(world.id("Reader"), await world.deploy("effects", env={"UNUSED": "1"}))
        assert update["status"] == "succeeded"
        await exchange.send(b"three\n", is_last=True)
        assert await get_result() == ["sleep 0.1", "two", "three"]
        assert len(peer.exchanges) == 1


@pytest.mark.rule("D14", "D13")
@pytest.mark.parametrize("is_compressed", [False, True])
async def test_credentials_that_are_echoed_across_chunks_are_not_stored(world, is_compressed):
    await world.deploy("effects")
    value, own_key = "a-secret-of-the-host", "a-key-of-the-agent"
    await world.admin.set_secret("token", value, ["127.0.0.1"])
    body = f"echo {value}\necho {own_key}\n".encode()
    body = gzip.compress(body, 0) if is_compressed else body
    async with StreamServer() as peer:
        for library in ("perdure", "requests", "httpx"):
            headers = {"Authorization": "Bearer SECRET", "X-Api-Key": own_key}
            exchange, get_result = await start_call(world, peer, "read", library, peer.url, headers)
            assert exchange.headers["Authorization"] == f"Bearer {value}"
            exchange.send_head(
                200, {"Content-Length": len(body)} | ({"Content-Encoding": "gzip"} if is_compressed else {})
            )
            for offset in range(0, len(body), 7):
                await exchange.send(body[offset : offset + 7])
                await asyncio.sleep(0.01)
            redacted, restored = await get_result()
            assert redacted.startswith("echo {{secret.token}}") and restored == f"echo {own_key}"
    outcomes = [entry["outcome"][1][0] for entry in await world.oplog(world.id("Reader"), "end")]
    stored = "".join(outcome for outcome in outcomes if isinstance(outcome, str))
    assert "{{request." in stored and own_key not in stored and value not in stored
    assert value not in json.dumps(await world.oplog(world.id("Reader")))
    assert await world.admin.verify(world.id("Reader")) == []


@pytest.mark.rule("D14")
async def test_cancelling_the_invocation_closes_the_connection_before_its_cleanup_runs(world):
    await world.deploy("effects")
    calls = [("relay_until_cancelled",), *(("read_until_cancelled", library) for library in LIBRARIES)]
    async with StreamServer() as peer:
        for method, *arguments in calls:
            key = f"{world.name}-{len(peer.exchanges)}"
            exchange, get_result = await start_call(world, peer, method, *arguments, peer.url)
            if arguments:
                await send_line(world, exchange, "one")
            else:
                await exchange.send(b"one\n")
                await wait_until_async(lambda: world.oplog(world.id("Reader"), "yielded"))
            await world.agent("Reader").read.cancel(key)
            cleanup = await peer.accept_request()
            await wait_until_async(lambda exchange=exchange: exchange.is_closed)
            await world.crash()
            resent = await peer.accept_request()
            assert resent.key == cleanup.key
            await resent.send(b"", is_last=True)
            with pytest.raises(InvocationError) as raised:
                await get_result()
            assert (raised.value.code, cleanup.path) == ("cancelled", "/cleanup")
        assert await world.admin.verify(world.id("Reader")) == []


@pytest.mark.rule("D14")
async def test_a_large_body_streams_over_tls(world, tmp_path, set_host_variable):
    authority, context = create_certificates(tmp_path / "trusted")
    set_host_variable("SSL_CERT_FILE", str(authority))
    await world.deploy("effects")
    body = random.Random(0).randbytes(6 << 20)
    with SecureServer(context) as server:
        server.routes["/"] = lambda request: Reply(body, headers={"Connection": "close"} if request.number == 3 else {})
        for library in ("perdure", "requests", "httpx"):
            result = await world.agent("Reader").compute_digest(library, f"{server.url}/")
            assert result[0] == hashlib.sha256(body).hexdigest()


@pytest.mark.rule("D14", "G1")
async def test_only_responses_that_are_still_open_and_referenced_count_towards_the_limit(world):
    await world.start(max_resident=10)
    await world.deploy("effects")

    def answer_request(request):
        return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\nbody" % (4 if "whole" in request.line else 5), "keep"

    with RawServer(answer_request) as server:
        reader = world.agent("Reader")
        assert await reader.count_unclosed(f"{server.url}/whole", 260, True) == 260
        assert await reader.count_unclosed(f"{server.url}/open", 260, False) == 260
        assert await reader.count_unclosed(f"{server.url}/open", 260, True) == 256


@pytest.mark.rule("D14")
async def test_an_agent_that_waits_for_a_chunk_is_suspended_only_after_a_long_wait(world, monkeypatch):
    await world.start(max_resident=0)
    await world.deploy("effects")
    cache = world.host.runtime.agent_cache
    async with StreamServer() as peer:
        exchange, get_result = await start_call(world, peer, "read", "perdure", peer.url)
        await send_line(world, exchange, "one")
        assert cache.instance_count == 1
        monkeypatch.setattr("perdure_host.agents.cache.LONG_WAIT_SECONDS", 0)
        cache.evict_expired_instances()
        await wait_until_async(lambda: cache.instance_count == 0)
        await exchange.send(b"two\n", is_last=True)
        assert await get_result() == ["one", "two"]
        assert len(peer.exchanges) == 1
