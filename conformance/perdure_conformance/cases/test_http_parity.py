"""urllib, requests and httpx give in an agent what they give on native Python, and send the same requests."""

import asyncio
import contextlib
import gzip
import json
import re
import runpy
import socket
import zlib

import pytest

from perdure_conformance.raw_peers import RawServer
from perdure_conformance.world import GUESTS

TEXT = b"".join(b"line %d\n" % number for number in range(2000))
GZIPPED = gzip.compress(TEXT, mtime=0)
CHUNKED = "Transfer-Encoding: chunked"


def build_head(status="200 OK", *headers, version="1.1"):
    return "\r\n".join([f"HTTP/{version} {status}", *headers, "", ""]).encode("latin-1")


def build_response(body=b"ok", status="200 OK", *headers):
    return build_head(status, *headers, f"Content-Length: {len(body)}") + body


def build_redirect(status, location="/target", *headers):
    return build_response(b"moved", f"{status} Moved", f"Location: {location}", *headers)


def negotiate_encoding(request):
    """Compresses if the client accepts that, and applies a Range to the bytes that it would send."""
    headers = {name.lower(): value for name, value in request.headers}
    body, fields = (GZIPPED, ["Content-Encoding: gzip"]) if "gzip" in headers["accept-encoding"] else (TEXT, [])
    if "range" in headers:
        return build_response(body[:100], "206 Partial Content", f"Content-Range: bytes 0-99/{len(body)}", *fields)
    response = build_response(body, "200 OK", *fields)
    return response.removesuffix(body) if request.line.startswith("HEAD") else response


def encode_response(body, coding):
    return build_response(body, "200 OK", f"Content-Encoding: {coding}")


IDENTITY = {"Accept-Encoding": "identity"}
POST = {"method": "POST", "body": "data"}
# `response` is what the server sends to /case, and `ending` what it then does with the connection.
CASES = {
    "plain": {},
    **{f"empty {method}": {"method": method} for method in ("POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PURGE")},
    "GET with a body": {"body": "data"},
    "binary body": {"method": "PUT", "body": "\x00\xff\r\n0\r\n\r\n"},
    "large body": {"method": "PUT", "size": 3 << 20},
    "chunked body": {"method": "POST", "chunks": ["a", "bc"]},
    "multipart upload": {"method": "POST", "upload": True},
    "ignored Expect": POST | {"headers": {"Expect": "100-continue"}},
    "Latin-1 header": {"headers": {"X-City": "Orléans"}},
    "UTF-8 header": {"headers": {"X-City": "Orléans".encode().decode("latin-1")}},
    "odd headers": {"headers": {"X-Empty": "", "x-lower": "a\tb", "Cookie": "b=2; a=1", "Connection": "close"}},
    "Host header": {"headers": {"Host": "other.example"}},
    "header with a line break": {"headers": {"X-Note": "a\r\nX-Other: b"}},
    "login": {"login": ["user", "pass:word"]},
    **{
        f"URL {suffix}": {"suffix": suffix}
        for suffix in ("?", "?a=%7e+%2f&b=[1]|{}", "/../x/./y", "//x;p=1", "#part", "/%zz", "/é?é", "/a b", "?a=?&a=")
    },
    "negotiated gzip": {"response": negotiate_encoding},
    "range": {"response": negotiate_encoding, "headers": IDENTITY | {"Range": "bytes=0-99"}},
    "range of gzip": {"response": negotiate_encoding, "headers": {"Range": "bytes=0-99"}},
    "HEAD": {"response": negotiate_encoding, "method": "HEAD", "headers": IDENTITY},
    "HEAD of gzip": {"response": negotiate_encoding, "method": "HEAD"},
    "stored gzip": {"response": encode_response(GZIPPED, "gzip")},
    "stored gzip, read raw": {"response": encode_response(GZIPPED, "gzip"), "raw": True},
    "gzip twice": {"response": encode_response(gzip.compress(GZIPPED, mtime=0), "gzip, gzip")},
    "deflate": {"response": encode_response(zlib.compress(TEXT), "deflate")},
    "raw deflate": {"response": encode_response(zlib.compress(TEXT, wbits=-15), "deflate")},
    "corrupt gzip": {"response": encode_response(b"not gzip at all", "gzip")},
    "unknown coding": {"response": encode_response(b"data", "custom")},
    "charset": {"response": build_response(b"\xe9", "200 OK", "Content-Type: text/plain; charset=latin-1")},
    "custom reason": {"response": build_response(b"ok", "200 Très bien")},
    "no reason": {"response": build_response(b"ok", "200")},
    "unknown status": {"response": build_response(b"ok", "599 Odd")},
    "not found": {"response": build_response(b"missing", "404 Nope")},
    "no content": {"response": build_head("204 No Content")},
    "not modified": {"response": build_head("304 Not Modified", "Content-Length: 10", 'ETag: "a"')},
    "continue": POST | {"response": build_head("100 Continue") + build_response()},
    "repeated headers": {"response": build_response(b"ok", "200 OK", "X-A: 1", "X-B: é", "x-a: 2", "X-Empty:")},
    "repeated equal length": {"response": build_response(b"ok", "200 OK", "Content-Length: 2")},
    "long header": {"response": build_response(b"ok", "200 OK", "X-Long: " + "a" * 30000)},
    "bare line feeds": {"response": b"HTTP/1.1 200 OK\nContent-Length: 2\n\nok"},
    "cookies": {"response": build_redirect(302, "/target", "Set-Cookie: a=1", "Set-Cookie: b=2; Path=/")},
    **{f"POST {status}": POST | {"response": build_redirect(status)} for status in (301, 302, 303, 307, 308)},
    "relative redirect": {"response": build_redirect(302, "x/../target?a=b c#part")},
    "redirect loop": {"response": build_redirect(302, "/case")},
    "redirect with no location": {"response": build_response(b"ok", "302 Found")},
    "chunked": {"response": build_head("200 OK", CHUNKED) + b"1;x=y\r\na\r\n2\r\nbc\r\n0\r\nX-Trailer: 1\r\n\r\n"},
    "empty chunked": {"response": build_head("200 OK", CHUNKED) + b"0\r\n\r\n"},
    "HEAD of chunked": {"response": build_head("200 OK", CHUNKED), "method": "HEAD"},
    "HTTP/1.0": {"response": build_head(version="1.0") + TEXT, "ending": "close"},
    "body until close": {"response": build_head() + TEXT, "ending": "close"},
    "truncated body": {"response": build_response(TEXT)[:500], "ending": "close"},
    "truncated chunks": {"response": build_head("200 OK", CHUNKED) + b"1\r\na\r\n", "ending": "close"},
    "stalled body": {"response": build_response(TEXT)[:500], "ending": "stall", "timeout": 1},
    "no response": POST | {"response": b"", "ending": "close"},
    "reset": {"response": b"", "ending": "reset"},
    "not HTTP": {"response": b"220 mail ready\r\n\r\n", "ending": "close"},
    "read timeout": {"response": b"", "ending": "stall", "timeout": 0.2},
    "refused": {"peer": "refusing"},
    "connect timeout": {"peer": "saturated", "connect_timeout": 0.2, "timeout": 500},
    "write timeout": {"peer": "unresponsive", "method": "PUT", "size": 24 << 20, "timeout": 0.5},
}


@pytest.fixture
def broken_peers():
    """The ports of a socket that does not listen, one whose backlog is full, and one that never reads."""
    with contextlib.ExitStack() as stack:
        peers = {name: stack.enter_context(socket.socket()) for name in ("refusing", "saturated", "unresponsive")}
        for peer in peers.values():
            peer.bind(("127.0.0.1", 0))
        peers["unresponsive"].listen()
        peers["saturated"].listen(0)
        stack.enter_context(socket.create_connection(peers["saturated"].getsockname()))
        yield {name: peer.getsockname()[1] for name, peer in peers.items()}


def normalize_request(request):
    """Removes the documented differences, the random multipart boundary, and what depends on the Python build."""
    headers = []
    for name, value in request.headers:
        if (name.lower(), value) == ("transfer-encoding", "chunked"):
            name, value = "Content-Length", str(len(request.body))
        if name != "Idempotency-Key":
            headers.append((name, re.sub(r"[0-9a-f]{32}|, (zstd|br)|(?<=Python-urllib/).*", "", value)))
    headers.sort(key=lambda header: header[0] != "Host")
    return request.line, headers, re.sub(rb"--[0-9a-f]{32}", b"", request.body)


@pytest.mark.rule("D1")
@pytest.mark.parametrize("library", ["urllib", "requests", "httpx", "httpx-async"])
async def test_a_library_behaves_as_on_native_python(world, broken_peers, library):
    observe_request = runpy.run_path(str(GUESTS / "effects/observations.py"))["observe_request"]
    await world.deploy("effects")
    client, case = world.agent("Client"), {}

    def answer_request(request):
        if "response" not in case or " /case" not in request.line:
            return build_response(), "keep"
        response = case["response"]
        return response(request) if callable(response) else response, case.get("ending", "keep")

    def take_requests():
        requests, server.requests = server.requests, []
        return [normalize_request(request) for request in requests]

    expected, actual = {}, {}
    with RawServer(answer_request) as server:
        ports = ", ".join(map(str, [server.port, *broken_peers.values()]))
        await world.admin.set_retry_rule(world.name, "never()", f"port_in({ports})")
        for name, case in CASES.items():
            url = f"http://127.0.0.1:{broken_peers.get(case.get('peer'), server.port)}/case{case.get('suffix', '')}"
            options = {"method": "GET", "url": url, "headers": {}, "timeout": 30, "connect_timeout": 30} | case
            options.pop("response", None)
            native = await asyncio.to_thread(asyncio.run, observe_request(library, options))
            expected[name] = json.loads(json.dumps(native)), take_requests()
            actual[name] = json.loads(await client.observe_request(library, options)), take_requests()
        await world.admin.unset_retry_rule(world.name)
    assert expected["plain"][0]["status"] == 200
    differences = [
        f"{name}:\n  native {expected[name]!r:.900}\n  agent  {actual[name]!r:.900}"
        for name in CASES
        if actual[name] != expected[name]
    ]
    assert not differences, "\n".join(differences)
    assert await world.admin.verify(world.id("Client")) == []


@pytest.mark.rule("D1")
async def test_the_sdk_client_gets_ranges_and_lengths_of_the_unencoded_body(world):
    await world.deploy("effects")
    caller = world.agent("Caller")
    with RawServer(lambda request: (negotiate_encoding(request), "keep")) as server:
        assert (await caller.call("GET", server.url))["text"] == TEXT.decode()
        assert (await caller.call("GET", server.url, headers={"Range": "bytes=0-99"}))["text"] == TEXT[:100].decode()
        assert (await caller.call("HEAD", server.url))["headers"]["content-length"] == str(len(TEXT))
        await caller.call("POST", server.url, headers=IDENTITY | {"Expect": "100-continue", "X-City": "Orléans"})
    encodings = [dict(request.headers)["Accept-Encoding"] for request in server.requests]
    assert encodings == ["gzip, deflate", "identity", "identity", "identity"]
    assert dict(server.requests[-1].headers)["X-City"] == "Orléans"


@pytest.mark.rule("D1")
async def test_bytes_after_a_response_do_not_answer_the_next_request(world):
    await world.deploy("effects")
    with RawServer(lambda request: (build_response(b"first") + build_response(b"extra"), "keep")) as server:
        assert [(await world.agent("Caller").call("GET", server.url))["text"] for _ in range(2)] == ["first"] * 2
