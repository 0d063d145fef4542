"""Drives the agent `Reader`, for the cases of streamed responses."""

import asyncio

from perdure_conformance.waiting import wait_until_async

LOST_ERRORS = {
    "perdure": "perdure.http.StreamLost",
    "perdure-async": "perdure.http.StreamLost",
    "urllib": "http.client.RemoteDisconnected",
    "requests": "requests.exceptions.ChunkedEncodingError",
    "httpx": "httpx.RemoteProtocolError",
    "httpx-async": "httpx.RemoteProtocolError",
}


async def send_line(world, exchange, line):
    """Sends a line, and waits until the agent has printed it and that is on disk."""
    count = (await world.output(world.id("Reader"))).count(f"{line}\n")

    async def is_printed():
        return (await world.output(world.id("Reader"))).count(f"{line}\n") > count

    await exchange.send(f"{line}\n".encode())
    await wait_until_async(is_printed)
    await asyncio.sleep(0.01)


async def start_call(world, peer, method, *arguments):
    """Starts a call of Reader. Returns its first request, and a function that waits for its result on any host."""
    key = f"{world.name}-{len(peer.exchanges)}"

    def get_method():
        return getattr(world.agent("Reader"), method).with_key(key)

    await get_method().send(*arguments)
    return await peer.accept_request(), lambda: get_method()(*arguments)
