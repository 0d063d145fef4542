"""The application runs on another ASGI server, and the HTTP server runs another ASGI application."""

import asyncio
import contextlib
import socket

import httpx
import pytest
import uvicorn

from perdure_conformance.server_process import SERVED
from perdure_conformance.waiting import wait_until_async
from perdure_host import Host
from perdure_host.client.server_info import ServerInfo
from perdure_host.server import protocol
from perdure_host.server.application import Application
from perdure_host.server.http_server import HttpServer

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.mark.parametrize("root_path", ["", "/api/agents"])
async def test_the_application_runs_on_uvicorn_and_detects_disconnects(data, root_path):
    async with Host(data) as host:
        await host.deploy(SERVED)
        application = Application(host, ServerInfo("", "token"), require_token=False)
        application.routes.ready.set()
        server = uvicorn.Server(uvicorn.Config(application, root_path=root_path, log_config=None))
        listener = socket.create_server(("127.0.0.1", 0))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                assert (await client.post("/call/Ledger/a%2Fb/add", json={"by": 2}, timeout=60)).json() == 2
                assert (await client.get("/")).headers["location"] == f"{root_path}/ui"
                await host.admin.interrupt('Ledger("a/b")')
                with pytest.raises(httpx.ReadTimeout):
                    await client.post("/call/Ledger/a%2Fb/add", timeout=0.5)
            await wait_until_async(lambda: not application.admission.request_count)
            assert (await host.admin.get('Ledger("a/b")'))["pending"] == 1
        finally:
            server.should_exit = True
            await serving


@contextlib.asynccontextmanager
async def connect_to(application, client_seconds=30):
    server, listener = HttpServer(application, client_seconds, lambda _: None), socket.create_server(("127.0.0.1", 0))
    await server.start(listener)
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    try:
        async with asyncio.timeout(30):
            yield reader, writer
    finally:
        writer.close()
        await server.close()


async def echo_path(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"x-path", scope["path"].encode())]})
    await send({"type": "http.response.body", "body": scope["raw_path"]})


async def test_a_response_streams_until_the_client_disconnects():
    disconnected = asyncio.Event()

    async def stream_events(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"data: 1\n\n", "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass
        disconnected.set()

    async with connect_to(stream_events) as (reader, writer):
        writer.write(REQUEST)
        assert b"transfer-encoding: chunked" in await reader.readuntil(b"\r\n\r\n9\r\ndata: 1\n\n\r\n")
        assert not disconnected.is_set()
        writer.close()
        await disconnected.wait()


async def test_pipelined_requests_get_responses_in_order():
    async with connect_to(echo_path) as (reader, writer):
        writer.write(REQUEST + REQUEST.replace(b"GET /", b"HEAD /b") + b"GET /c HTTP/1.0\r\n\r\n")
        responses = (await reader.read()).split(b"HTTP/1.1 200 OK")[1:]
    assert [response.partition(b"\r\n\r\n")[2] for response in responses] == [b"1\r\n/\r\n0\r\n\r\n", b"", b"/c"]


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n", 400),
        (REQUEST.replace(b"/", b"/%0D%0Ax:y", 1), 500),
    ],
    ids=["no host", "two hosts", "connect", "line break in a response header"],
)
async def test_an_invalid_exchange_closes_the_connection(request_bytes, status):
    async with connect_to(echo_path) as (reader, writer):
        writer.write(request_bytes)
        assert (await reader.read()).startswith(b"HTTP/1.1 %d" % status)


async def test_an_idle_connection_is_closed_after_the_keep_alive_timeout(monkeypatch):
    async with connect_to(echo_path, client_seconds=0.2) as (reader, writer):
        for _ in range(2):
            writer.write(REQUEST)
            await reader.readuntil(b"\r\n0\r\n\r\n")
            await asyncio.sleep(0.4)
        monkeypatch.setattr(protocol, "_KEEP_ALIVE_SECONDS", 0)
        assert await reader.read() == b""
