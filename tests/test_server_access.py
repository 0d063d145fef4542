"""When a server requires a token, where its tokens appear, and what /healthz says of its timers."""

import json
import os
import pty
import subprocess
import sys

import httpx
import pytest

from perdure_conformance.server_process import SERVED, ServerProcess
from perdure_conformance.waiting import wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import Client, Host
from perdure_host.client.server_info import ServerInfo
from perdure_host.errors import StorageError
from perdure_host.server.application import Application
from perdure_host.testing.clock import ControllableClock

ADD = "/call/Ledger/a/add"


@pytest.mark.rule("G4")
def test_a_revoked_token_cannot_call_anonymously(perdure):
    serving = ServerProcess(perdure, SERVED)
    assert serving.post(ADD).json == 1
    token = perdure("token", "create", "shop").stdout.strip()
    assert serving.post(ADD, token=token).json == 2
    for refused in serving.post(ADD), serving.post("/send/Ledger/a/add"), serving.get("/metrics"):
        assert refused.error == (401, "unauthorized")
    perdure("token", "revoke", "shop")
    serving.stop()
    serving = ServerProcess(perdure)
    assert [serving.post(ADD, token=each).status for each in (None, token, serving.token)] == [401, 401, 200]
    serving.stop()
    assert ServerProcess(perdure, PERDURE_ALLOW_ANONYMOUS="1").post(ADD).json == 4


@pytest.mark.rule("G4")
def test_a_proxied_call_needs_a_token(perdure):
    serving = ServerProcess(perdure, SERVED)
    for name in "Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP":
        assert serving.post(ADD, **{name: "value"}).error == (401, "unauthorized")
        assert serving.post(ADD, token=serving.token, **{name: "value"}).status == 200
    assert serving.post(ADD).status == 200
    serving.stop()
    serving = ServerProcess(perdure, "--allow-host", "agents.example")
    assert [serving.post(ADD, Host=name).status for name in ("agents.example", "localhost")] == [401, 401]


@pytest.mark.parametrize("env", [{}, {"PERDURE_TOKEN": "a-token-of-this-test"}])
def test_the_admin_token_is_in_neither_the_output_nor_the_notice(perdure, data, env):
    serving = ServerProcess(perdure, SERVED, **env)
    holders = [path.name for path in data.iterdir() if path.is_file() and serving.token.encode() in path.read_bytes()]
    assert holders == ([] if env else ["token"])
    assert perdure.json("call", 'Ledger("a").add()') == [1]
    local_token = json.loads((data / "server.json").read_text())["token"]
    serving.stop()
    assert serving.token not in "".join([serving.link, *serving.log, serving.process.stdout.read()])
    assert ServerProcess(perdure, **env).post("/admin/agents", token=local_token).status == 401


def test_a_terminal_gets_the_sign_in_link(perdure, data):
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "perdure_host", "serve", "--port", "0"]
    with subprocess.Popen(command, env=perdure.env, stdout=terminal) as process, open(controller) as output:
        os.close(terminal)
        try:
            link = [output.readline() for _ in range(2)][1]
        finally:
            process.kill()
    assert link.strip().endswith(f"/ui#token={(data / 'token').read_text().strip()}")


async def get_health(host):
    application = Application(host, ServerInfo("", "token"), require_token=False)
    application.routes.ready.set()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(application)) as client:
        response = await client.get("http://localhost/healthz")
    return response.status_code, response.json()


@pytest.fixture(params=[ZeroDivisionError, StorageError])
def raise_unexpected_error(request):
    def raise_error(*arguments):
        raise request.param("unexpected error")

    return raise_error


async def set_timers(data, server, names):
    async with Host(data) as host:
        await host.deploy(GUESTS / "teamwork")
        for name in names:
            await host.agent("Alarm", name).set({name: 3600}, server.url)
    clock = ControllableClock()
    clock.jump_to(clock.now() + 7200 * 10**6)
    return Host(data, clock=clock, allow_net=["127.0.0.1"])


async def test_a_failing_timer_loop_is_logged_reported_and_restarted(
    data, server, monkeypatch, caplog, raise_unexpected_error
):
    async with await set_timers(data, server, "a") as host:
        with monkeypatch.context() as patch:
            patch.setattr(host.runtime.services.store, "list_due_agents", raise_unexpected_error)
            await wait_until_async(lambda: "unexpected error" in caplog.text)
            status, body = await get_health(host)
            assert (status, body["error"]["code"]) == (503, "timers-failing")
        await wait_until_async(lambda: server.seen("/a"))
        status, body = await get_health(host)
        assert (status, body["timer_errors"] > 0) == (200, True)


async def test_an_agent_that_cannot_be_woken_blocks_no_other(data, server, monkeypatch, caplog, raise_unexpected_error):
    async with await set_timers(data, server, "ab") as host:
        open_agent = host.runtime.agent_cache.open
        with monkeypatch.context() as patch:
            patch.setattr(
                host.runtime.agent_cache,
                "open",
                lambda agent_id: (raise_unexpected_error if agent_id == 'Alarm("a")' else open_agent)(agent_id),
            )
            await wait_until_async(lambda: server.seen("/b"))
            assert 'waking Alarm("a") failed' in caplog.text
            assert (await get_health(host))[1]["timer_errors"] > 0
        await wait_until_async(lambda: server.seen("/a"))


async def test_agents_that_are_due_during_shutdown_log_no_error(data, server, caplog):
    async with await set_timers(data, server, "ab") as host:
        await host.runtime.agent_cache.close(commit=True)
        await host.runtime.wake_due_agents()
        assert host.runtime.get_scheduler_health().error_count == 0
    assert "waking" not in caplog.text


async def test_a_handle_is_not_iterable(data, server):
    async with Host(data) as host:
        client = Client(server.url, "token")
        for handle in host.agent("Ledger", "a"), client.agent("Ledger", "a"):
            for use in list, lambda iterable: 1 in iterable:
                with pytest.raises(TypeError):
                    use(handle)
