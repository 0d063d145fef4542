"""Valid and invalid HTTP requests to one server, which must stay healthy throughout."""

import asyncio
import contextlib
import json
import re
import socket
import time
import tracemalloc
import uuid
from urllib.parse import quote

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from perdure_conformance.command import Command
from perdure_conformance.server_process import SERVED, ServerProcess
from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_host import Host

PAYLOAD_BYTES = 24 << 20
ADD = "/call/Ledger/refusing/add"
HEAD = b"POST /call/Ledger/refusing/add HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served café")
    with Command(directory / "data", directory) as perdure:
        limits = {"MAX_PAYLOAD_BYTES": PAYLOAD_BYTES, "MAX_BUFFERED_BYTES": 1 << 20, "MAX_QUEUE": 3}
        env = {f"PERDURE_{name}": str(value) for name, value in limits.items()}
        running = ServerProcess(perdure, SERVED, PERDURE_CLIENT_SECONDS="1.5", **env)
        yield running
        assert running.post("/call/Ledger/refusing/add").json == 1
        assert running.stop() == 0
        records = [json.loads(line) for line in running.log]
        assert {record["level"] for record in records if not is_sent_refuse_failure(record)} == {"info"}, records


def is_sent_refuse_failure(record):
    """Returns whether `record` logs the exception of a `refuse` invocation that schemathesis made through /send."""
    return (
        record["level"] == "error"
        and record.get("agent", "").startswith("Ledger(")
        and record.get("method") == "refuse"
        and "raise ValueError" in record.get("traceback", "")
    )


def read_metric(serving, name, **labels):
    families = text_string_to_metric_families(serving.get("/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def read_until_closed(connection):
    received = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            received += chunk
    return received


INVALID_REQUESTS = {
    "cut off": (ADD, '{"by": ', 400, "not valid JSON"),
    "not UTF-8": (ADD, b'{"by": "\xff"}', 400, "not valid JSON"),
    "repeated member": (ADD, '{"by": 1, "by": 2}', 400, "repeated"),
    "no object": (ADD, "[1]", 400, "JSON object"),
    "wrong type": (ADD, '{"by": "2"}', 400, "by: expected int"),
    "fraction": (ADD, '{"by": 3.7}', 400, "by: expected int"),
    "unknown argument": (ADD, '{"step": 1}', 400, "step"),
    "very deep": (ADD, '{"by":' + "[" * 100_000, 400, "nested"),
    "deep": ("/call/Ledger/refusing/same", '{"value":' + "[" * 900 + "]" * 900 + "}", 400, "nested"),
    "endless number": (ADD, '{"by":' + "9" * 900_000 + "}", 413, "digits"),
    "arguments in the query": (ADD + "?by=2", "", 400, "body"),
    "bad phantom": (ADD + "?phantom=x", "", 400, "UUID"),
    "unknown type": ("/call/Nothing/a/add", "", 404, "Ledger"),
    "unknown method": ("/call/Ledger/refusing/nothing", "", 404, "add"),
    "private method": ("/call/Ledger/refusing/__init__", "", 404, "no method"),
    "no method": ("/call/Ledger", "", 404, "method"),
    "no path": ("/call", "", 400, "target"),
    "too few parts": ("/call/Ledger/add", "", 400, "name"),
    "too many parts": ("/call/Ledger/a/b/add", "", 404, "%2F"),
    "id not UTF-8": ("/call/Ledger/%ff/add", "", 400, "UTF-8"),
    "long id": (f"/call/Ledger/{'a' * 3000}/add", "", 413, "limit"),
    "id of the wrong type": ("/call/Crate/seven/red/%7B%22row%22:1%7D/name", "", 400, "number: expected int"),
    "id out of range": ("/call/Crate/1/red/%7B%22row%22:1e999%7D/name", "", 400, "JSON"),
    "deep id": (f"/call/Crate/1/red/%7B%22row%22:{'%5B' * 400}{'%5D' * 400}%7D/name", "", 413, "nested"),
    "unknown promise": ("/promise/nothing", "1", 404, "promise"),
    "unknown path": ("/nothing", "", 404, "openapi"),
    "wrong verb": ("/healthz", "", 405, "GET"),
}


@pytest.mark.parametrize("case", INVALID_REQUESTS)
def test_a_bad_request_is_refused_with_its_reason(serving, case):
    path, body, status, reason = INVALID_REQUESTS[case]
    response = serving.post(path, body)
    assert response.status == status, response.body
    assert reason in response.json["error"]["message"]


@pytest.mark.parametrize("key", ["", "k" * 2000, "\xff"])
def test_a_bad_key_is_refused(serving, key):
    assert serving.post(ADD, key=key).error == (400, "invalid-request")


@pytest.mark.parametrize(
    ("operation", "arguments", "status"),
    [
        ("_journal", {"agent": "x"}, 404),
        ("__init__", {}, 404),
        ("get", {}, 400),
        ("get", {"agent": 1}, 400),
        ("get", {"agent": "__import__('os').getpid()"}, 400),
        ("get", {"agent": 'Ledger("nobody")'}, 404),
        ("agents", {"nothing": 1}, 400),
        ("agents", {"after": "\ud800"}, 400),
        ("set_config", {"name": "\ud800", "value": "x"}, 400),
        ("deploy", {"source": "x", "component": "bm8gd2FzbQ==", "env": None, "files": None}, 400),
    ],
)
def test_a_bad_operation_is_refused(serving, operation, arguments, status):
    assert serving.post(f"/admin/{operation}", arguments, token=serving.token).status == status


@pytest.mark.parametrize("name", ["a/b", "", "007", "null", '"q"', "café ☕", "a%2Fb", "a+b", "\0", "x?y#z"])
def test_any_text_can_name_an_agent(serving, name):
    assert serving.post(f"/call/Ledger/{quote(name, safe='')}/add", {"by": 5}).json == 5
    assert serving.admin("state", agent=f"Ledger({name!r})")["value"] == 5


@pytest.mark.parametrize(
    ("tag", "shown"), [("", "None"), ("/null", "None"), ("/7", "7"), ("/%227%22", '"7"'), ("/1.5", '"1.5"')]
)
def test_path_arguments_are_typed_by_the_constructor(serving, tag, shown):
    name = serving.post(f"/call/Crate/{2**64}/red/{quote(json.dumps({'row': 1}))}{tag}/name").json
    assert name == f'Crate({2**64}, "red", {{"label": "", "row": 1}}, {shown})'


def test_bodies_as_editors_and_clients_send_them(serving):
    path = f"/call/Ledger/bodies/add?phantom={uuid.uuid4()}"
    bodies = [b'\xef\xbb\xbf{"by": 1}\r\n', b"\r\n", iter([b'{"by"', b": 1}"])]
    assert [serving.post(path, body).json for body in bodies] == [1, 2, 3]
    assert serving.post("/call/Ledger/bodies/add").json == 1
    assert serving.post("/call/Ledger/bodies/same", {"value": "9" * 200_000}).json == "9" * 200_000


UPGRADE_OFFERS = {
    "h2c": b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQAAP__\r\n",
    "websocket": b"Upgrade: websocket\r\nConnection: keep-alive\r\nConnection: upgrade\r\n",
}
FRAMED_BODIES = {
    "length": b'Content-Length: 11\r\n\r\n{"by": 500}',
    "chunked": b'Transfer-Encoding: chunked\r\n\r\n5\r\n{"by"\r\n6\r\n: 500}\r\n0\r\n\r\n',
    "expect": b'Expect: 100-continue\r\nContent-Length: 11\r\n\r\n{"by": 500}',
}


@pytest.mark.parametrize("packet_bytes", [1, 1000])
@pytest.mark.parametrize("framing", FRAMED_BODIES)
@pytest.mark.parametrize("offer", UPGRADE_OFFERS)
def test_an_upgrade_offer_is_ignored_and_the_body_is_read(serving, offer, framing, packet_bytes):
    head = HEAD.replace(b"refusing", uuid.uuid4().hex.encode()) + UPGRADE_OFFERS[offer]
    sent = head + FRAMED_BODIES[framing] + head + b"Connection: close\r\n" + FRAMED_BODIES[framing]
    connection = serving.connect()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for start in range(0, len(sent), packet_bytes):
        connection.sendall(sent[start : start + packet_bytes])
    assert re.findall(rb"\r\n\r\n(\d+)", read_until_closed(connection)) == [b"500", b"1000"]


def test_a_promise_gets_the_body_of_an_upgrade_request(serving):
    promise = serving.post("/call/Approval/upgrade/ask").json
    assert serving.post(f"/promise/{promise}", "7", Connection="Upgrade", Upgrade="h2c").status == 200
    assert serving.post("/call/Approval/upgrade/wait").json == 7


@pytest.mark.parametrize("offer", [b"", UPGRADE_OFFERS["h2c"]])
def test_no_call_runs_on_a_truncated_body(serving, offer):
    name = uuid.uuid4().hex
    connection = serving.connect()
    connection.sendall(HEAD.replace(b"refusing", name.encode()) + offer + b"Content-Length: 11\r\n\r\n")
    assert read_until_closed(connection).startswith(b"HTTP/1.1 408")
    assert serving.post(f"/call/Ledger/{name}/add").json == 1


def test_an_exception_is_the_recorded_answer(serving):
    response = serving.post("/call/Ledger/raising/refuse", {"text": "no"})
    error = response.json["error"]
    assert (response.status, error["code"], error["type"], error["message"]) == (422, "exception", "ValueError", "no")
    assert "raise ValueError" in error["traceback"]
    assert read_metric(serving, "perdure_call_seconds_count", type="Ledger", method="refuse", outcome="exception") >= 1
    assert read_metric(serving, "perdure_http_requests_total", route="call", status="422") >= 1


def test_an_oversize_body_is_refused_before_it_is_read(serving):
    with serving.connect() as connection:
        connection.sendall(HEAD + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % (PAYLOAD_BYTES + 1))
        response = read_until_closed(connection)
    assert response.startswith(b"HTTP/1.1 413")
    assert f"{PAYLOAD_BYTES + 1:,}".encode() in response and b"max_payload_bytes" in response
    assert serving.post(ADD, (b" " * (1 << 20) for _ in range(25))).error == (413, "too-large")


def test_a_full_queue_is_429(serving):
    responses = [serving.post("/send/Courier/full/nap", {"seconds": 1000}) for _ in range(4)]
    assert [response.status for response in responses] == [202, 202, 202, 429]
    assert responses[-1].headers["Retry-After"]


def test_bodies_in_progress_share_one_budget(serving):
    large = b" " * 800_000
    with serving.connect() as holder:
        holder.sendall(HEAD + b"Content-Length: 2000000\r\n\r\n" + large)
        wait_until(lambda: read_metric(serving, "perdure_http_buffered_bytes") == len(large))
        assert serving.post("/call/Ledger/budget/add", large).error == (503, "busy")
        assert serving.post("/call/Ledger/budget/add", {"by": 1}).status == 200
    wait_until(lambda: read_metric(serving, "perdure_http_buffered_bytes") == 0)
    assert serving.post("/call/Ledger/budget/add", large * 3).status == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (b"POST /call/\xff HTTP/1.1\r\nHost: localhost\r\n\r\n", 400),
        (HEAD + b"Content-Length: -1\r\n\r\n", 400),
        (HEAD + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (HEAD + b"X: " + b"a" * (65536 - len(HEAD) - 3), 431),
    ],
    ids=["garbage", "raw bytes", "negative length", "two lengths", "endless header"],
)
def test_broken_http_is_refused_and_closed(serving, sent, status):
    connection = serving.connect()
    connection.sendall(sent)
    head, _, body = read_until_closed(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status)
    assert json.loads(body)["error"]["code"]


def test_slow_clients_are_closed_and_waiting_ones_are_not(serving):
    silent, half_head, half_body, dripping, waiting = (serving.connect() for _ in range(5))
    half_head.sendall(HEAD)
    half_body.sendall(HEAD + b'Content-Length: 9\r\n\r\n{"by"')
    nap = b"POST /call/Courier/patient/nap HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    waiting.sendall(nap + b'Content-Length: 16\r\n\r\n{"seconds": 2.5}')
    with dripping, pytest.raises(ConnectionError):
        dripping.sendall(HEAD + b"X: ")
        for _ in range(1000):
            dripping.sendall(b"a")
            time.sleep(0.1)
    assert read_until_closed(silent) == b""
    assert read_until_closed(half_head).startswith(b"HTTP/1.1 408")
    assert read_until_closed(half_body).startswith(b"HTTP/1.1 408")
    assert read_until_closed(waiting).endswith(b"\r\n\r\n1")


def test_a_client_that_does_not_read_is_dropped(serving):
    body = b'{"size": %d}' % (PAYLOAD_BYTES // 2)
    with serving.connect() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        head = b"POST /call/Courier/unread/fill HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
        connection.sendall(head + body)
        assert connection.recv(12) == b"HTTP/1.1 200"
        server = psutil.Process(serving.process.pid)
        wait_until(lambda: connection.getsockname() not in {held.raddr for held in server.net_connections("tcp")})
        assert len(read_until_closed(connection)) < PAYLOAD_BYTES // 2
    wait_until(lambda: read_metric(serving, "perdure_http_buffered_bytes") == 0)


def test_a_client_that_leaves_after_a_large_body_releases_its_buffer(serving):
    serving.post("/call/Ledger/left/add")
    serving.admin("interrupt", agent='Ledger("left")')
    body = json.dumps({"value": "x" * 100_000}).encode()
    with serving.connect() as connection:
        head = b"POST /call/Ledger/left/same HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
        connection.sendall(head + body)
        wait_until(lambda: serving.admin("get", agent='Ledger("left")')["pending"])
    wait_until(lambda: read_metric(serving, "perdure_http_buffered_bytes") == 0)
    assert serving.admin("get", agent='Ledger("left")')["pending"] == 1


def test_only_the_inspector_s_own_files_are_served(serving):
    page = serving.get("/ui")
    assert page.status == 200
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    for name in ("../static.py", "..%2Fstatic.py", "%2Fetc%2Fhostname", "%00"):
        assert serving.get(f"/ui/{name}").status == 404


def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_schema(serving):
    import hypothesis
    import jsonschema
    import schemathesis
    from schemathesis.checks import not_a_server_error
    from schemathesis.specs.openapi.checks import status_code_conformance

    schema = schemathesis.openapi.from_url(f"{serving.url}/openapi.json")
    schema.validate()
    # A Courier would send requests to whatever URL was drawn, and both may wait forever.
    operations = [found.ok() for found in schema.exclude(path_regex="Courier|Approval").get_all_operations()]
    assert {"/call/Crate/{number}/{colour}/{place}/{tag}/pack", "/promise/{id}"} <= {each.path for each in operations}
    statuses, document = set(), serving.get("/openapi.json").json

    for mode in schemathesis.GenerationMode:

        @hypothesis.settings(
            max_examples=150,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(hypothesis.strategies.one_of([each.as_strategy(mode) for each in operations]))
        def check_response(case):
            response = case.call_and_validate(checks=[not_a_server_error, status_code_conformance])
            statuses.add(response.status_code)
            # schemathesis's own check of a reply rewrites `prefixItems` into a form that it then refuses.
            response_schemas = document["paths"][case.path]["post"]["responses"]
            response_schema = response_schemas.get(str(response.status_code), response_schemas["4XX"])["content"][
                "application/json"
            ]["schema"]
            jsonschema.Draft202012Validator(response_schema | {"components": document["components"]}).validate(
                response.json()
            )

        check_response()
    assert {200, 202, 400} <= statuses


async def test_the_arguments_of_abandoned_calls_leave_memory(data):
    async with Host(data) as host:
        await host.deploy(SERVED)
        ledger, text = host.agent("Ledger", "a"), "x" * (1 << 20)
        await ledger.add()
        await host.admin.interrupt('Ledger("a")')
        tracemalloc.start()
        try:
            for number in range(8):
                waiting = asyncio.create_task(ledger.note.with_key(f"k{number}")(text))
                await ledger.note.with_key(f"k{number}").send(text)
                await wait_until_async(
                    lambda: host.runtime.agent_cache.open_existing('Ledger("a")').mailbox.has_waiters
                )
                waiting.cancel()
                await asyncio.wait([waiting])
            held_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert (await host.admin.get('Ledger("a")'))["pending"] == 8
        assert held_bytes < 4 * len(text)
