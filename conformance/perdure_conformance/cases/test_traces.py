"""OpenTelemetry traces, as an OTLP receiver gets them."""

import os
import subprocess
import sys

import pytest

from perdure_conformance.server import Reply

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def receiver(set_host_variable):
    pytest.importorskip("opentelemetry.exporter.otlp.proto.http")
    from perdure_conformance.trace_receiver import TraceReceiver

    with TraceReceiver() as running:
        set_host_variable("OTEL_EXPORTER_OTLP_ENDPOINT", running.url)
        yield running


def get_attributes(span):
    return {each.key: each.value.string_value or each.value.int_value for each in span.attributes}


@pytest.mark.rule("C6")
def test_one_trace_covers_an_invocation_across_a_crash_and_replay_emits_nothing(receiver, timed_host, server):
    server.routes["/orders/path-credential"] = lambda request: Reply(status=404)
    url = f"{server.url}/orders/path-credential?key=query-credential"
    run_all = timed_host.agent("Fetcher", "a").run_all.with_key("k")
    run_all.send(url, "b).x ")
    timed_host.advance(60)
    timed_host.crash()
    timed_host.advance(3600)
    assert run_all(url, "b).x ") == 4
    assert timed_host.agent("Fetcher", "b).x ").count.with_key("last")(0) == 3
    timed_host.crash()
    assert timed_host.admin.verify('Fetcher("a")') == []
    timed_host.crash()

    [root] = receiver.list_spans("Fetcher.run_all")
    assert root.end_time_unix_nano - root.start_time_unix_nano == 3600 * 10**9
    spans = [span for span in receiver.list_spans() if span.trace_id == root.trace_id]
    names = {span.span_id: span.name for span in spans}
    assert sorted((span.name, names.get(span.parent_span_id), span.status.code) for span in spans) == [
        ("Fetcher.__init__", "call Fetcher.count", 0),
        ("Fetcher.count", "call Fetcher.count", 2),
        ("Fetcher.count", "send Fetcher.count", 0),
        ("Fetcher.run_all", None, 0),
        ("GET", "Fetcher.run_all", 2),
        ("activity double", "Fetcher.run_all", 0),
        ("call Fetcher.count", "Fetcher.run_all", 2),
        ("send Fetcher.count", "Fetcher.run_all", 0),
    ]
    [request_span], [request] = receiver.list_spans("GET"), server.requests
    assert request.headers["traceparent"].startswith(f"00-{root.trace_id.hex()}-{request_span.span_id.hex()}-")
    assert get_attributes(request_span)["http.response.status_code"] == 404
    assert not any(b"credential" in export.body for export in receiver.requests)


@pytest.mark.rule("C6")
async def test_a_call_over_http_continues_the_callers_trace(receiver, world, server):
    import httpx

    await world.deploy("scheduled.py")
    transport = httpx.ASGITransport(world.host.create_asgi_app())
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        for traceparent in f"00-{TRACE_ID}-{PARENT_ID}-01", f"00-{TRACE_ID}-{PARENT_ID}-00", "malformed":
            headers = {"traceparent": traceparent, "tracestate": "vendor=1"}
            response = await client.post("/call/Fetcher/a/fetch", json={"url": server.url}, headers=headers)
            assert response.json() == [200]
    await world.stop()

    sampled, unrelated = receiver.list_spans("Fetcher.fetch")
    assert (sampled.trace_id.hex(), sampled.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert unrelated.trace_id.hex() != TRACE_ID and not unrelated.parent_span_id
    assert [request.headers["tracestate"] for request in server.requests] == ["vendor=1", "vendor=1", None]
    assert server.requests[1].headers["traceparent"].endswith("-00")


@pytest.mark.rule("C6")
def test_nothing_is_imported_while_traces_are_off(tmp_path):
    script = f"""
import asyncio, sys
from perdure_host import Host

async def open_host():
    async with Host({str(tmp_path)!r}):
        print([name for name in sys.modules if name.startswith(("opentelemetry", "perdure_host.tracing."))])

asyncio.run(open_host())
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "[]\n"
