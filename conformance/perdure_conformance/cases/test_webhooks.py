"""Requests to `@webhook` methods, which anyone may send."""

import base64
import hmac
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from perdure_conformance.server_process import ServerProcess
from perdure_conformance.waiting import wait_until
from perdure_conformance.world import GUESTS

pytestmark = pytest.mark.rule("R3")
SIGNING_KEY, AGENT_ID = "a signing key for these cases", 'Receiver("a")'


@pytest.fixture
def serving(perdure):
    serving = ServerProcess(perdure, GUESTS / "teamwork", PERDURE_TOKEN="t" * 16)
    perdure("secret", "set", "signing", stdin=SIGNING_KEY, PERDURE_TOKEN=serving.token)
    assert list_requests(serving) == []
    return serving


def list_requests(serving):
    return serving.post("/call/Receiver/a/list_requests", token=serving.token).json


def count_entries(serving):
    return serving.admin("get", agent=AGENT_ID)["entries"]


def post_signed(serving, method, body, signing_key=SIGNING_KEY, **headers):
    signature = hmac.new(signing_key.encode(), body, "sha256").hexdigest()
    return serving.post(f"/webhook/Receiver/a/{method}", body, **{"X-Signature": signature}, **headers)


def test_a_webhook_gets_the_exact_request_and_survives_a_kill(perdure, serving):
    body = b'\xef\xbb\xbf{ "a":\r\n 1.0 }\x00\xff'
    assert post_signed(serving, "on_event?q=%C3%A9+1&phantom=", body, Host="tunnel.example", Origin="null").json == 1
    assert post_signed(serving, "on_event", b"").json == 2
    serving.stop(signal.SIGKILL)
    request, _ = list_requests(ServerProcess(perdure, PERDURE_TOKEN=serving.token))
    assert (base64.b64decode(request["body"]), request["query"]) == (body, {"q": "é 1", "phantom": ""})
    assert ["host", "tunnel.example"] in request["headers"]


def test_a_forgery_is_rejected_and_not_stored(serving):
    before = count_entries(serving)
    for _ in range(30):
        response = post_signed(serving, "on_event", b"forged", "another key")
        assert (response.error, b"private" in response.body) == ((422, "exception"), False)
        assert post_signed(serving, "on_file", b"forged", "another key").json is False
    assert count_entries(serving) == before
    wait_until(lambda: any("a private explanation" in line for line in serving.log))
    assert post_signed(serving, "on_file", b"genuine").json is True
    assert base64.b64decode(serving.admin("read_file", agent=AGENT_ID, path="body")) == b"genuine"


@pytest.mark.parametrize("method", ["on_event", "on_file"])
def test_a_flood_after_a_genuine_request_stores_a_bounded_number(serving, method):
    assert post_signed(serving, "on_event", b"genuine").json == 1
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: post_signed(serving, method, b"forged", "another key"), range(150)))
        before = count_entries(serving)
        list(pool.map(lambda _: post_signed(serving, method, b"forged", "another key"), range(50)))
    assert count_entries(serving) == before
    assert post_signed(serving, "on_event", b"genuine").json == 2


def test_a_method_that_has_an_effect_before_it_verifies_is_slowed_down(serving, server):
    method = f"on_lookup?{urlencode({'url': server.url})}"
    assert post_signed(serving, method, b"genuine").status == 200
    assert len(server.requests) == 1
    statuses = [post_signed(serving, method, b"forged", "another key").status for _ in range(60)]
    assert statuses[:20] == [422] * 20
    assert statuses.count(429) > 30


def test_a_stranger_reaches_only_the_webhooks_of_existing_agents(serving):
    paths = "Receiver/b/on_event", "Receiver/a/list_requests", "Receiver/a/other", "Other/a/on_event", "Receiver"
    responses = [serving.post(f"/webhook/{path}", b"{}") for path in paths]
    assert {(response.status, response.body) for response in responses} == {(404, responses[0].body)}
    assert [agent["id"] for agent in serving.admin("agents")] == [AGENT_ID]
    assert post_signed(serving, "on_event", b"x" * (256 << 10)).json == 1
    assert serving.post("/webhook/Receiver/a/on_event", **{"Content-Length": "262145"}).error == (413, "too-large")


def test_a_busy_agent_acknowledges_a_genuine_request_and_runs_it_later(serving):
    assert serving.post("/send/Receiver/a/wait", key="k", token=serving.token).status == 202
    assert post_signed(serving, "on_event", b"forged", "another key").status == 422
    assert post_signed(serving, "on_event", b"genuine").status == 202
    assert serving.post("/cancel/Receiver/a", key="k", token=serving.token).status == 200
    assert len(list_requests(serving)) == 1
