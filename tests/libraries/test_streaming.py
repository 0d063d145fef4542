"""The vendors' SDKs get a model's tokens as they arrive, also across a crash, and a cancellation stops the model."""

import json

import pytest

from perdure import StreamReset
from perdure_conformance.stream_server import StreamServer
from perdure_conformance.waiting import wait_until_async
from perdure_host import InvocationError

pytestmark = pytest.mark.xdist_group("libraries")

CLIENTS = [(library, method) for library in ("openai", "anthropic", "httpx2") for method in ("relay", "relay_async")]


def encode_events(*events):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


def encode_token(library, token):
    if library == "anthropic":
        return encode_events(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": token}}
        )
    chunk = {
        "id": "chatcmpl-1",
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": {"content": token}}],
    }
    return f"data: {json.dumps(chunk)}\n\n".encode() if library == "openai" else f"{token}\n".encode()


async def start_answer(upstream, library, *tokens):
    exchange = await upstream.accept_request()
    exchange.send_head(200, {"Content-Type": "text/event-stream"})
    if library == "anthropic":
        message = {"id": "msg_1", "role": "assistant", "content": [], "usage": {"input_tokens": 1, "output_tokens": 1}}
        block_start = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        await exchange.send(encode_events({"type": "message_start", "message": message}, block_start))
    for token in tokens:
        await exchange.send(encode_token(library, token))
    return exchange


async def start_relay(world, library, method, upstream, server):
    """Returns the stream of a new agent's items. The call's key is `k`."""
    world.name += "x"
    call = getattr(world.agent("TokenRelay"), method).with_key("k")
    await call.send(library, upstream.url, server.url)
    return call.stream(library, upstream.url, server.url)


async def test_tokens_arrive_one_by_one_and_a_cut_off_answer_is_replaced(world, deploy_app, server):
    await deploy_app("sdks.py")
    async with StreamServer() as upstream:
        for library, method in CLIENTS:
            stream = await start_relay(world, library, method, upstream, server)
            first = await start_answer(upstream, library)
            for token in ("Pa", "ris"):
                await first.send(encode_token(library, token))
                assert await anext(stream) == token
            await world.admin.crash(world.id("TokenRelay"))
            second = await start_answer(upstream, library, "Ro", "me")
            await second.send(b"data: [DONE]\n\n" if library == "openai" else b"", is_last=True)
            with pytest.raises(StreamReset):
                await anext(stream)
            assert [token async for token in stream] == ["Ro", "me"]
            assert (second.key, second.body) == (first.key, first.body)
            assert await world.admin.verify(world.id("TokenRelay")) == []


async def test_after_a_write_another_answer_raises_the_librarys_error(world, deploy_app, server):
    await deploy_app("sdks.py")
    async with StreamServer() as upstream:
        for library, method in CLIENTS:
            stream = await start_relay(world, library, method, upstream, server)
            await start_answer(upstream, library, "write")
            assert await anext(stream) == "write"
            await world.admin.crash(world.id("TokenRelay"))
            await start_answer(upstream, library, "other", "answer")
            with pytest.raises(InvocationError) as raised:
                await anext(stream)
            assert raised.value.type in ("RemoteProtocolError", "APIConnectionError"), library


async def test_a_cancellation_closes_the_connection_before_the_cleanup_ends(world, deploy_app, server):
    await deploy_app("sdks.py")
    async with StreamServer() as upstream:
        for library, method in CLIENTS:
            cleanup_gate = server.hold("/cleanup")
            stream = await start_relay(world, library, method, upstream, server)
            exchange = await start_answer(upstream, library, "Pa")
            assert await anext(stream) == "Pa"
            await world.admin.cancel(world.id("TokenRelay"), "k", running=True)
            await wait_until_async(lambda exchange=exchange: exchange.is_closed)
            cleanup_gate.set()
            with pytest.raises(InvocationError) as raised:
                await anext(stream)
            assert raised.value.code == "cancelled"
        assert len(upstream.exchanges) == len(server.seen("/cleanup")) == len(CLIENTS)
