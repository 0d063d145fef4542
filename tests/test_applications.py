"""Perdure inside an application: typed calls, the mounted HTTP API and cross-origin requests."""

import asyncio
import contextlib
import datetime
import socket
import subprocess
import sys

import httpx
import pytest
import uvicorn
from fastapi import FastAPI

from perdure import remote
from perdure_conformance.guests.teamwork.generators import Line, Producer
from perdure_conformance.server_process import SERVED, ServerProcess
from perdure_conformance.waiting import TIMEOUT_SECONDS, wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import Client, Host, InvalidRequest, InvocationError
from perdure_host.server.cors import parse_origins
from perdure_host.testing import TemporaryHost
from support import ROOT

TEAMWORK = GUESTS / "teamwork"
LINES = [Line(number, datetime.date(2030, 1, 1 + number)) for number in range(2)]
TYPED_PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

from perdure import agent, remote
from perdure_host import Client, Host

@agent
class Chat:
    def __init__(self, name: str) -> None: ...
    def count(self, by: int = 1) -> int: return by
    async def fetch(self) -> str: return ""
    def ask(self, question: str) -> Iterator[str]: yield question
    async def measure(self) -> AsyncIterator[float]: yield 1.0

chat = remote(Chat)("a")

async def use_host(host: Host) -> None:
    assert_type(await host.call(chat.count, by=2), int)
    assert_type(await host.with_key("k").call(chat.fetch), str)
    assert_type(await host.call(chat.ask, "q"), list[str])
    assert_type(await host.send(chat.count), str)
    assert_type([item async for item in host.stream(chat.measure)], list[float])
    await host.agent(Chat, "a").count()
    await host.call(chat.count, by="2")  # type: ignore[call-overload]
    host.stream(chat.count)  # type: ignore[arg-type]
    async with Client("") as client:
        assert_type(await client.call(chat.count), int)

def use_client(client: Client) -> None:
    assert_type(client.call(chat.count, 2), int)
    assert_type(client.with_key("k").call(chat.fetch), str)
    assert_type(list(client.stream(chat.ask, "q")), list[str])
    client.cancel(chat.ask, client.send(chat.ask, question="q"))
"""


def test_typed_calls_pass_strict_mypy(tmp_path):
    # With the project's configuration, which is strict and also reports an unused `type: ignore`.
    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "program.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


async def test_a_client_makes_typed_calls_in_both_modes(perdure):
    serving, producer = ServerProcess(perdure, TEAMWORK), remote(Producer)("a")
    token = perdure("token", "create", "shop").stdout.strip()
    with Client(serving.url, token) as client:
        assert client.call(producer.list_lines, 2) == list(client.stream(producer.list_lines, limit=2)) == LINES
        assert list(client.agent(Producer, "a").count.stream(2)) == [0, 1]
        key = client.send(producer.list_lines, 2, seconds=3600)
        stream = client.with_key(key).stream(producer.list_lines, 2, seconds=3600)
        assert next(stream) == LINES[0]
        client.cancel(producer.list_lines, key)
        with pytest.raises(InvocationError, match="cancelled"):
            next(stream)
        with pytest.raises(TypeError, match=r"Producer\.count: limit"):
            client.call(producer.count, "2")
        with pytest.raises(TypeError, match="is not a method such as"):
            client.call(Producer("a").count, 2)
    async with Client(serving.url, token) as client:
        assert [line async for line in client.stream(producer.list_lines, 2)] == LINES
        with pytest.raises(TypeError, match="async for"):
            next(client.stream(producer.count, 1))


async def test_the_plugin_skips_the_time_between_items():
    with TemporaryHost() as host:
        host.deploy(TEAMWORK)
        start, stream = host.now, host.stream(remote(Producer)("a").list_lines, 2, seconds=86_400)
        assert (next(stream), host.now - start < datetime.timedelta(hours=1)) == (LINES[0], True)
        host.crash()
        assert (list(stream), (host.now - start).days) == (LINES[1:], 2)
        assert [number async for number in host.aio.agent(Producer, "a").count.stream(2)] == [0, 1]


@contextlib.asynccontextmanager
async def serve_application(app):
    listener, server = socket.create_server(("127.0.0.1", 0)), uvicorn.Server(uvicorn.Config(app, log_config=None))
    task = asyncio.create_task(server.serve([listener]))
    try:
        await wait_until_async(lambda: server.started or task.done())
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with httpx.AsyncClient(base_url=url, timeout=TIMEOUT_SECONDS) as client:
            yield client
    finally:
        server.should_exit = True
        await task


async def test_the_api_is_mounted_in_fastapi_and_commands_reach_it(data, perdure):
    host = Host(data)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with host:
            await host.deploy(TEAMWORK)
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/api/agents", host.create_asgi_app())

    @app.get("/lines")
    async def list_lines() -> list[Line]:
        return await host.call(remote(Producer)("a").list_lines, 1)

    async with serve_application(app) as client:
        assert (await client.get("/lines")).json() == [{"number": 0, "day": "2030-01-01"}]
        path, accept = "/api/agents/call/Producer/a%2Fb/ask", {"Accept": "text/event-stream", "Idempotency-Key": "k"}
        async with client.stream("POST", path, headers=accept) as response:
            lines = response.aiter_lines()
            assert (await anext(lines)).startswith("id: ")
            await asyncio.to_thread(perdure, "agent", "cancel", 'Producer("a/b")', "k", "--running")
            assert "event: error" in [line async for line in lines]
        assert await asyncio.to_thread(perdure.json, "call", 'Producer("a").count(2)') == [0, 1]
        assert (await client.get("/api/agents/openapi.json")).json()["servers"] == [{"url": "/api/agents"}]
        page = await client.get("/api/agents/ui/", follow_redirects=True)
        assert 'src="ui/main.js"' in page.text
        assert (await client.get(page.url.join("ui/main.js"))).status_code == 200

        path, arguments = "/api/agents/call/Producer/a/count", {"limit": 1}
        public, admin = {"Host": "shop.example"}, {"Authorization": f"Bearer {(data / 'token').read_text().strip()}"}
        assert (await client.post(path, json=arguments, headers=public)).status_code == 401
        assert (await client.post(path, json=arguments, headers=public | admin)).json() == [0]
        assert (await client.post("/api/agents/admin/counts")).status_code == 401
        transport = httpx.ASGITransport(app, client=("192.0.2.1", 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as in_process:
            assert (await in_process.post(path, json=arguments)).status_code == 401
    assert not (data / "server.json").exists()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as in_process:
        assert (await in_process.post(path, json=arguments)).json()["error"]["code"] == "stopped"


def test_an_allowed_origin_may_use_every_path_but_admin(perdure):
    origin = "http://app.example"
    serving = ServerProcess(perdure, SERVED, "--allow-origin", "HTTP://App.example:80/")
    preflight = {"Origin": origin, "Access-Control-Request-Headers": "idempotency-key"}
    response = serving.request("OPTIONS", "/call/Ledger/a/add", None, preflight)
    assert (response.status, response.headers["Access-Control-Allow-Headers"]) == (200, "idempotency-key")
    for path, status in [("/call/Ledger/a/add", 200), ("/call/Ledger/a/other", 404)]:
        response = serving.post(path, Origin=origin)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, origin)
    for response in (
        serving.post("/call/Ledger/a/add", Origin="http://app.example.org"),
        serving.post("/admin/counts", token=serving.token, Origin=origin),
        serving.request("OPTIONS", "/admin/counts", None, preflight),
    ):
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (403, None)


@pytest.mark.parametrize("text", ["*", "null", "app.example", "https://*.example", "https://app.example/page"])
def test_an_origin_that_no_browser_sends_is_refused(text):
    with pytest.raises(InvalidRequest, match="allow_origin takes one origin"):
        parse_origins([text])
