"""What a server promises: exact counts under load and kills, its guards, and a clean stop."""

import http.client
import itertools
import json
import random
import re
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from perdure_conformance.server_process import SERVED, ServerProcess
from perdure_conformance.waiting import wait_until

HOSTILE = '<img src=x onerror=alert(1)>\x1b]0;title\x07\x1b[2J\x9b1m\r\nX-Injected: yes\u202e"}'
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.mark.rule("O2", "O8")
def test_80_concurrent_increments_give_80(perdure):
    serving = ServerProcess(perdure, SERVED)
    with ThreadPoolExecutor(80) as pool:
        distinct = pool.map(lambda _: serving.post("/call/Ledger/a/add").json, range(80))
        assert sorted(distinct) == list(range(1, 81))
        assert set(pool.map(lambda _: serving.post("/call/Ledger/a/add", key="once").json, range(20))) == {81}
    assert serving.post("/call/Ledger/a/add", {"by": 2}, key="once").error == (409, "conflict")


@pytest.mark.rule("O4", "O8", "O12")
def test_no_acknowledged_call_is_lost_or_repeated_across_kills(perdure):
    serving, chance, done = ServerProcess(perdure, SERVED), random.Random(5), threading.Event()
    acknowledged = {name: [] for name in "abc"}

    def client(number):
        name, route = "abc"[number % 3], "send" if number >= 6 else "call"
        for step in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            key = f"{number}-{step}"
            while True:
                target = serving
                try:
                    answer = target.post(f"/{route}/Ledger/{name}/note", {"text": key}, key=key)
                    break
                except OSError, http.client.HTTPException:
                    wait_until(lambda killed=target: serving is not killed)
            assert answer.json == ({"key": key} if route == "send" else key)
            acknowledged[name].append(key)

    def progress(calls):
        target = sum(map(len, acknowledged.values())) + calls
        wait_until(lambda: sum(map(len, acknowledged.values())) >= target or any(c.done() for c in clients))

    with ThreadPoolExecutor(9) as pool:
        clients = [pool.submit(client, number) for number in range(9)]
        try:
            for _ in range(4):
                progress(chance.randrange(20, 120))
                serving.stop(signal.SIGKILL)
                serving = ServerProcess(perdure)
            progress(20)
        finally:
            done.set()
        for finished in clients:
            finished.result()
    for name, keys in acknowledged.items():
        serving.post(f"/call/Ledger/{name}/add")
        assert sorted(serving.admin("state", agent=f'Ledger("{name}")')["notes"]) == sorted(keys)


@pytest.mark.rule("O12")
def test_a_restarted_server_continues_automatically(perdure, server):
    serving = ServerProcess(perdure, SERVED)
    server.hold("/running")
    keys = [serving.post("/send/Courier/a/post", {"url": f"{server.url}/{path}"}) for path in ("running", "queued")]
    assert [answer.status for answer in keys] == [202, 202]
    wait_until(lambda: server.requests)
    serving.stop(signal.SIGKILL)
    serving = ServerProcess(perdure)
    wait_until(lambda: server.seen("/queued"))
    assert serving.post("/call/Courier/a/post", {"url": f"{server.url}/queued"}, key=keys[1].json["key"]).json == 200
    assert [request.path for request in server.requests] == ["/running", "/running", "/queued"]


@pytest.mark.rule("O12")
def test_sigterm_finishes_what_it_can_and_keeps_the_remainder(perdure, server):
    serving = ServerProcess(perdure, SERVED, PERDURE_DRAIN_SECONDS="100")
    brief, _ = server.hold("/brief"), server.hold("/long")
    with ThreadPoolExecutor() as pool:
        finishing, cut = (
            pool.submit(serving.post, f"/call/Courier/{name}/post", {"url": f"{server.url}/{name}"}, key="k")
            for name in ("brief", "long")
        )
        wait_until(lambda: len(server.requests) == 2)
        serving.process.terminate()
        wait_until(lambda: any("stopping" in line for line in serving.log))
        brief.set()
        assert finishing.result().json == 200
        assert serving.stop() == 0
        assert cut.result().error == (503, "stopped")
    assert ServerProcess(perdure).post("/call/Courier/long/post", {"url": f"{server.url}/long"}, key="k").json == 200
    assert len(server.seen("/brief")) == 1
    assert len({request.key for request in server.seen("/long")}) == 1


@pytest.mark.rule("O8")
def test_a_client_that_disconnects_loses_nothing_and_holds_no_request_slot(perdure, server):
    serving = ServerProcess(perdure, SERVED, PERDURE_MAX_REQUESTS="1")
    gate, body = server.hold("/slow"), json.dumps({"url": f"{server.url}/slow"})
    with serving.connect() as connection:
        head = "POST /call/Courier/a/post HTTP/1.1\r\nHost: localhost\r\nIdempotency-Key: k\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: server.requests)
        busy = serving.post("/call/Ledger/a/add")
        assert (busy.error, busy.headers["Retry-After"]) == ((503, "busy"), "1")
        assert serving.get("/healthz").status == 200
    assert wait_until(lambda: serving.post("/call/Ledger/a/add").json == 1)
    gate.set()
    assert serving.post("/call/Courier/a/post", body, key="k").json == 200
    assert len(server.requests) == 1


@pytest.mark.rule("D9")
def test_a_promise_is_completed_over_http_with_no_token(perdure):
    serving = ServerProcess(perdure, SERVED, PERDURE_TOKEN="a-token-of-this-case")
    promise = serving.post("/call/Approval/a/ask", token=serving.token).json
    key = serving.post("/send/Approval/a/wait", token=serving.token).json["key"]
    wait_until(lambda: serving.admin("get", agent='Approval("a")')["waiting_for"])
    assert re.search(f"Waiting for .*{promise}", perdure("agent", "get", 'Approval("a")').stdout)
    assert serving.post(f"/promise/{promise}", '"seven"').error == (400, "invalid-request")
    assert serving.post(f"/promise/x{promise[1:]}", "7").error == (404, "not-found")
    assert serving.post(f"/promise/{promise}", str(2**64)).status == 200
    assert serving.post(f"/promise/{promise}", "8").error == (409, "conflict")
    assert serving.post("/call/Approval/a/wait", key=key, token=serving.token).json == 2**64


@pytest.mark.rule("O16")
def test_numbers_stay_exact_through_http_and_the_command_line(perdure):
    serving = ServerProcess(perdure, SERVED)
    for whole, real in ((2**53 + 1, '"NaN"'), (2**64, "-0.0")):
        body = f'{{"whole":{whole},"real":{real},"price":"1.10"}}'
        assert serving.post("/call/Ledger/a/echo", body).body.decode() == f'[{whole},{real},"1.10"]'
    for lossy in ('{"real": NaN}', '{"real": 1e999}', '{"price": 1.10}', f'{{"real": {2**53 + 1}}}'):
        assert serving.post("/call/Ledger/a/echo", lossy).error == (400, "invalid-request")
    calls = f'Ledger("a").echo({2**53 + 1}, nan, Decimal("1.10"))', f'Ledger("a").echo({2**64}, -0.0, "1.10")'
    expected = [f'[{2**53 + 1},"NaN","1.10"]', f'[{2**64},-0.0,"1.10"]']
    assert perdure("call", *calls).stdout.splitlines() == expected
    oplog = perdure("agent", "oplog", 'Ledger("a")', "--kind", "finished", "--json").stdout
    assert [oplog.count(f'"result":{result}') for result in expected] == [2, 2]


@pytest.mark.rule("G4")
def test_admin_needs_the_token_even_from_a_guest_that_reaches_the_port(perdure):
    serving = ServerProcess(perdure, SERVED)
    for path, status in (("/call/Ledger/b/add", 200), ("/admin/delete", 401)):
        body = '{"agent": "Ledger(\\"a\\")"}' if status == 401 else ""
        assert serving.post("/call/Courier/a/post", {"url": serving.url + path, "body": body}).json == status
    assert serving.post("/call/Ledger/a/caller").json == {"tag": "anonymous"}
    named = serving.admin("create_token", name="shop", claims={"role": "till"})
    assert serving.post("/call/Ledger/a/caller").error == (401, "unauthorized")
    assert serving.post("/call/Ledger/a/caller", token=named).json["val"] == {"name": "shop", "role": "till"}
    for token in (None, "", "wrong", serving.token[:-1], named):
        for path in ("/admin/agents", "/admin/nothing", "/admin/"):
            assert serving.post(path, token=token).error == (401, "unauthorized")
    deletion = {"url": f"{serving.url}/admin/delete", "body": '{"agent": "Ledger(\\"a\\")"}'}
    assert serving.post("/call/Courier/a/post", deletion, token=named).json == 401
    assert serving.admin("get", agent='Ledger("a")')["invocations"] == 2
    whole_call = {"target": {"agent_type": "Ledger", "arguments": {"positional": ["a"]}}, "method": "caller"}
    assert serving.post("/call", whole_call | {"arguments": {}, "principal": '{"tag":"x"}'}, token=named).status == 400
    serving.admin("revoke_token", name="shop")
    assert serving.post("/call/Ledger/a/caller", token=named).error == (401, "unauthorized")
    assert not any(serving.token in line or named in line for line in serving.log)

    for origin in ("http://other.example", "null", f"http://127.0.0.1:{serving.port + 1}"):
        assert serving.post("/call/Ledger/c/add", Origin=origin).error == (403, "forbidden")
    for host in ("other.example", f"other.example:{serving.port}", "127.0.0.1.other.example"):
        assert serving.post("/call/Ledger/c/add", Host=host, Origin=f"http://{host}").error == (403, "forbidden")
        assert serving.post("/admin/agents", token=serving.token, Host=host).status == 403
    own = f"localhost:{serving.port}"
    assert serving.post("/call/Ledger/c/add", token=serving.token, Host=own, Origin=f"http://{own}").json == 1


@pytest.mark.rule("G4")
def test_the_default_is_loopback_and_a_private_token(perdure, data_directory):
    assert "PERDURE_TOKEN" in perdure("serve", "--bind", "0.0.0.0", "--port", 0, status=2).stderr
    serving = ServerProcess(perdure)
    assert serving.url.startswith("http://127.0.0.1:")
    assert (data_directory / "token").read_text().strip() == serving.token
    holders = [
        path for path in data_directory.iterdir() if path.is_file() and serving.token.encode() in path.read_bytes()
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


@pytest.mark.rule("G4")
def test_a_server_that_is_given_a_token_takes_no_call_without_one(perdure):
    serving = ServerProcess(perdure, SERVED, "--allow-host", "agents.example", PERDURE_TOKEN="a-token-of-this-case")
    assert serving.token not in serving.link
    for refused in (serving.post("/call/Ledger/a/add"), serving.get("/metrics"), serving.get("/openapi.json")):
        assert refused.error == (401, "unauthorized")
    assert serving.get("/healthz").status == 200
    assert serving.post("/call/Ledger/a/add", token=serving.token, Host="agents.example:443").json == 1


@pytest.mark.rule("G5")
def test_markup_and_escapes_stay_text(perdure):
    serving = ServerProcess(perdure, SERVED, "--log-format", "text", "--access-log")
    path = f"/call/Ledger/{quote(HOSTILE, safe='')}"
    noted, refused = (serving.post(f"{path}/{method}", {"text": HOSTILE}) for method in ("note", "refuse"))
    assert (noted.json, refused.json["error"]["message"]) == (HOSTILE, HOSTILE)
    for answer in (noted, refused, serving.post(f"/call/{quote(HOSTILE, safe='')}/a/{quote(HOSTILE, safe='')}")):
        assert answer.headers["Content-Type"] == "application/json"
        assert answer.headers["X-Content-Type-Options"] == "nosniff"
        assert "img" not in str(answer.headers)
    assert b"img" not in serving.get("/metrics").body

    (agent,) = (found["id"] for found in serving.admin("agents"))
    shown = [perdure("agent", *words).stdout for words in (["list"], ["logs", agent], ["oplog", agent])]
    shown += [state := perdure("agent", "state", agent).stdout]
    shown += [perdure("call", f"{agent}.note({HOSTILE!r})", f"{agent}.refuse({HOSTILE!r})", status=1).stderr]
    serving.stop()
    assert json.loads(state)["notes"] == [HOSTILE]
    for text in (*shown, "".join(serving.log)):
        assert "<img" in text
        assert not CONTROL.search(text)
    assert not any(line.startswith("X-Injected") for line in serving.log)
