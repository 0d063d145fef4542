"""Agents that the format 1 release recorded keep their HTTP behaviour and secrets, and update automatically."""

import base64
import gzip
import json

import pytest

from perdure_conformance.server import Reply
from perdure_host import Host
from perdure_host.api.development import deploy_for_development
from support.releases import FORMAT_COMMITS, Release

pytestmark = pytest.mark.xdist_group("upgrade")

APP = """
import urllib.request

import httpx
import requests

from perdure import Effect, agent, durable, http, secret


@durable(Effect.READ_LOCAL)
def build_header(key: str) -> str:
    return f"Bearer {key}"


class Base:
    def __init__(self) -> None:
        self.header = build_header(secret("api"))

    def fetch_all(self, url: str) -> list[str]:
        headers = {"Authorization": self.header}
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers))
        return [
            f"{response.reason} {response.read()[:2].hex()}",
            requests.post(url, data="data", auth=("user", secret("api"))).text,
            httpx.get(url, headers=headers).text,
            http.get(url, headers=headers | {"Accept-Encoding": "gzip"}).text,
        ]

    def fail(self, url: str) -> None:
        requests.get(url, params={"api_key": "k" * 12}).raise_for_status()


@agent(snapshot="disabled")
class Replayed(Base):
    header: str


@agent(snapshot="every(1)")
class Saved(Base):
    header: str
"""
WRITER = """
import asyncio, contextlib, json, sys, perdure_host

async def write_agents(data, app, url):
    async with perdure_host.Host(data=data, allow_net=["127.0.0.1"]) as host:
        await host.deploy(app)
        await host.admin.set_secret("api", "sk-value", ["127.0.0.1"])
        for name in ("Replayed", "Saved"):
            with contextlib.suppress(perdure_host.PerdureError):
                await host.agent(name).fail(f"{url}/missing")
            texts = await host.agent(name).fetch_all(f"{url}/")
        await host.runtime.drain()
    print(json.dumps(texts))

asyncio.run(write_agents(*sys.argv[1:]))
"""


async def test_old_guests_keep_their_behaviour_until_they_are_updated(data, server, tmp_path):
    (app := tmp_path / "clients.py").write_text(APP)
    server.routes["/"] = lambda request: Reply(gzip.compress(b"text"), headers={"Content-Encoding": "gzip"})
    server.routes["/missing"] = lambda request: Reply(status=404)
    writer = Release(FORMAT_COMMITS[1], tmp_path / "release").start_python("-c", WRITER, data, app, server.url)
    stdout, stderr = writer.communicate()
    assert writer.returncode == 0, stderr
    assert json.loads(stdout) == ["OK 7465", "text", "text", "text"]

    async with Host(data=data, allow_net=["127.0.0.1"]) as host:
        revision = (await deploy_for_development(host, app, {"RELEASE": "present"}))["revision"]
        for name in ("Replayed", "Saved"):
            assert await host.agent(name).fetch_all(f"{server.url}/") == json.loads(stdout)
            result = await host.admin.update(f"{name}()", revision)
            assert result["status"] == "succeeded", result
            assert await host.agent(name).fetch_all(f"{server.url}/") == ["OK 1f8b", "text", "text", "text"]
            assert await host.admin.verify(f"{name}()") == []
    logins = ["Bearer sk-value", f"Basic {base64.b64encode(b'user:sk-value').decode()}", *["Bearer sk-value"] * 2]
    assert [request.headers["Authorization"] for request in server.seen("/")] == logins * 6
