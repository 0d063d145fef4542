"""Outgoing HTTP, through each library."""

import asyncio
import base64
import gzip
import hashlib
import json
import socket
import threading
import zlib

import pytest

from perdure_conformance.peers import LIBRARIES, SecureServer, SocketServer, create_certificates
from perdure_conformance.raw_peers import Proxy
from perdure_conformance.server import Reply, Server
from perdure_conformance.waiting import TIMEOUT_SECONDS, wait_until_async
from perdure_host import PerdureError


def decode_body(reply):
    assert not reply["error"]
    return base64.b64decode(reply["body"])


@pytest.mark.rule("D1", "O5")
async def test_each_library_is_recorded_and_not_sent_again(world, server):
    await world.deploy("effects")
    for library in LIBRARIES:
        for method, body in [("GET", None), ("POST", b"\x00\xff"), ("PUT", b"put"), ("DELETE", None)]:
            reply = await world.agent("Client").send(library, method, f"{server.url}/a%2Fb?x=%7E+1", body)
            echo = json.loads(decode_body(reply))
            assert (echo["method"], echo["body"]) == (method, (body or b"").decode("latin-1"))
            assert server.requests[-1].headers["X-Library"] == library
            # `requests` itself writes the tilde plainly.
            assert echo["path"] == ("/a%2Fb?x=~+1" if library == "requests" else "/a%2Fb?x=%7E+1")
    keys = [request.key for request in server.requests if request.method != "GET"]
    assert all(keys) and len(set(keys)) == 3 * len(LIBRARIES)
    assert not any(request.key for request in server.requests if request.method == "GET")
    starts = await world.oplog(world.id("Client"), "start")
    assert [start["effect"] for start in starts[:2]] == ["read-remote", "write-remote"]

    await world.crash()
    assert await world.agent("Client").ping()
    assert len(server.requests) == 4 * len(LIBRARIES)


@pytest.mark.rule("D1")
async def test_a_key_that_the_guest_sets_is_kept(world, server):
    await world.deploy("effects")
    await world.agent("Caller").call("POST", server.url, headers={"idempotency-key": "mine"})
    assert server.requests[0].headers.get_all("Idempotency-Key") == ["mine"]


@pytest.mark.rule("D1", "O6")
async def test_a_request_cut_off_by_a_crash_goes_again_with_its_key(world, server):
    await world.deploy("effects")
    server.hold("/pay", answer=False)
    await world.agent("Caller").call.with_key("k").send("POST", f"{server.url}/pay")
    await wait_until_async(lambda: server.requests)
    await world.crash()
    assert (await world.agent("Caller").call.with_key("k")("POST", f"{server.url}/pay"))["status"] == 200
    first, second = server.requests
    assert first.key == second.key
    assert len(await world.oplog(world.id("Caller"), "start")) == 1


@pytest.mark.rule("D1")
async def test_https_is_verified_against_the_hosts_trust_store(world, tmp_path, set_host_variable):
    authority, trusted = create_certificates(tmp_path / "trusted")
    set_host_variable("SSL_CERT_FILE", str(authority))
    await world.deploy("effects")
    client = world.agent("Client")
    with SecureServer(trusted) as good, SecureServer(create_certificates(tmp_path / "unknown")[1]) as bad:
        for library in LIBRARIES:
            assert json.loads(decode_body(await client.send(library, "POST", good.url, b"hello")))["body"] == "hello"
        errors = [(await client.send(library, "GET", bad.url))["error"] for library in LIBRARIES]
        wrong_name = await world.agent("Caller").call("GET", f"https://localhost:{good.port}")
    assert errors == [
        *["perdure.http.Error"] * 2,
        "urllib.error.URLError",
        "requests.exceptions.SSLError",
        *["httpx.ConnectError"] * 2,
    ]
    assert wrong_name["error"] == "Error tls"
    assert (len(good.requests), bad.requests) == (len(LIBRARIES), [])


@pytest.mark.rule("D1", "D3")
async def test_each_library_raises_its_own_errors(world, server):
    await world.deploy("effects")
    await world.admin.set_retry_rule(world.name, "never()", f"port_in({server.port}) | path_in('/{world.name}')")
    released = threading.Event()
    server.routes["/drop"] = lambda request: None
    server.routes["/slow"] = lambda request: released.wait(TIMEOUT_SECONDS) and None

    async def errors(url, timeout=30):
        return [(await world.agent("Client").send(each, "POST", url, b"", timeout))["error"] for each in LIBRARIES]

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert await errors(f"http://127.0.0.1:{deaf.getsockname()[1]}/{world.name}") == [
            *["perdure.http.Error"] * 2,
            "urllib.error.URLError",
            "requests.exceptions.ConnectionError",
            *["httpx.ConnectError"] * 2,
        ]
    assert await errors(f"{server.url}/drop") == [
        *["perdure.http.OutcomeUnknown"] * 2,
        "http.client.RemoteDisconnected",
        "requests.exceptions.ConnectionError",
        *["httpx.RemoteProtocolError"] * 2,
    ]
    assert await errors(f"{server.url}/slow", 0.25) == [
        *["perdure.http.OutcomeUnknown"] * 2,
        "builtins.TimeoutError",
        "requests.exceptions.ReadTimeout",
        *["httpx.ReadTimeout"] * 2,
    ]
    released.set()
    await world.admin.unset_retry_rule(world.name)


@pytest.mark.rule("D1", "D3")
async def test_a_librarys_timeout_bounds_silence_and_the_sdks_the_whole_attempt(world):
    async def send_slowly(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 15\r\n\r\n")
        for _ in range(15):
            await asyncio.sleep(0.1)
            writer.write(b".")
        writer.close()

    await world.deploy("effects")
    async with await asyncio.start_server(send_slowly, "127.0.0.1", 0) as peer:
        url = f"http://127.0.0.1:{peer.sockets[0].getsockname()[1]}"
        sdk, *others = await asyncio.gather(
            *(
                world.agent("Client", world.name + library).send(library, "POST", url, b"", 1.2)
                for library in ("perdure", "urllib", "httpx")
            )
        )
    assert sdk["error"] == "perdure.http.OutcomeUnknown"
    assert [decode_body(reply) for reply in others] == [b"." * 15] * 2


@pytest.mark.rule("D1")
async def test_a_malformed_request_is_an_error_and_is_not_sent(world, server):
    await world.deploy("effects")
    for method, url, headers in [
        ("GET", "file:///etc/hosts", {}),
        ("GET", "http://", {}),
        ("GET", "http://127.0.0.1:99999/", {}),
        ("POST", f"http://127.0.0.1:+{server.port}/", {}),
        ("POST", f"http://127.0.0.1:{server.port // 10}_{server.port % 10}/", {}),
        ("POST", f"http://127.0.0.1: {server.port}/", {}),
        ("GET /", server.url, {}),
        ("GET", server.url, {"X-Note": "a\r\nX-Other: b"}),
        ("GET", server.url, {"X-Note: a": "b"}),
    ]:
        assert (await world.agent("Caller").call(method, url, headers=headers))["error"] == "Error invalid"
    assert not server.requests


@pytest.mark.rule("D1")
async def test_chunked_bodies_uploads_and_proxies(world, server):
    await world.deploy("effects")
    client = world.agent("Client")
    await client.reuse_connection(f"{server.url}/chunks")
    assert [request.body for request in server.requests] == [b"abc", b"\r\n0\r\n\r\n"]
    await client.upload(server.url)
    assert all(b'filename="a.txt"' in request.body for request in server.requests[2:])
    assert ["cannot choose a proxy" in error for error in await client.through_proxy(server.url)] == [True, True]
    # The multipart boundaries are random, and replay must produce the same ones.
    await world.crash()
    assert await world.agent("Client").ping()
    assert len(server.requests) == 4


@pytest.mark.rule("G3")
async def test_looking_up_a_name_raises_and_the_agent_continues(world):
    await world.deploy("effects")
    client = world.agent("Client")
    name, *errors = await client.look_up("localhost")
    assert name == "localhost"
    assert ["cannot look up names" in error for error in errors] == [True, True]
    assert await client.ping()


@pytest.mark.rule("D1", "S8")
async def test_a_restored_agent_with_a_new_session_replays_its_tail(world, server):
    await world.deploy("effects")
    for _ in range(3):
        assert await world.agent("Pooled").get(server.url) == 200
    await world.wait_until_idle()
    await world.crash()
    assert await world.agent("Pooled").get(server.url) == 200
    assert (await world.admin.get(world.id("Pooled")))["recovery"]["snapshot"]
    assert (len(server.requests), await world.oplog(world.id("Pooled"), "snapshot-rejected")) == (4, [])


@pytest.mark.rule("S5")
async def test_a_snapshot_hook_cannot_call_out_through_any_library(world, server):
    await world.deploy("effects")
    await world.agent("SaveHookClient", server.url).report()
    await world.wait_until_idle()
    await world.crash()
    assert await world.agent("SaveHookClient", server.url).report() == [*LIBRARIES, "websocket"]
    assert not server.requests


@pytest.mark.rule("G3")
async def test_a_private_address_needs_the_flag_also_after_a_redirect(world, server):
    with Server() as other:
        await world.start(allow_net=[f"127.0.0.1:{server.port}"])
        await world.deploy("effects")
        server.routes["/away"] = lambda request: Reply(status=302, headers={"Location": other.url})
        for url in (other.url, f"http://localhost:{other.port}", f"{server.url}/away"):
            seen = await world.agent("Caller").call("GET", url)
            assert seen["error"] == "Error denied"
            assert "--allow-net" in seen["message"] and f":{other.port}" in seen["message"]
        for library in LIBRARIES:
            assert (await world.agent("Client").send(library, "GET", f"{server.url}/away"))["error"]
        assert "--allow-net" in await world.agent("Talker").connect(f"ws://127.0.0.1:{other.port}")
        assert (len(server.requests), other.requests) == (1 + len(LIBRARIES), [])
    assert not await world.oplog(world.id("Caller"), "attempt")


@pytest.mark.rule("D1", "G3")
async def test_redirects_keep_credentials_within_their_origin(world, server):
    await world.deploy("effects")
    with Server() as other:
        server.routes["/near"] = lambda request: Reply(status=302, headers={"Location": "/far"})
        server.routes["/far"] = lambda request: Reply(status=302, headers={"Location": other.url})
        for library in LIBRARIES:
            await world.agent("Caller").with_token(library, f"{server.url}/near", "word")
        assert [bool(request.headers["Authorization"]) for request in server.seen("/far")] == [True] * len(LIBRARIES)
        assert [request.headers["Authorization"] for request in other.requests] == [None] * len(LIBRARIES)

    server.routes["/see"] = lambda request: Reply(status=303, headers={"Location": "/seen"})
    server.routes["/again"] = lambda request: Reply(status=307, headers={"Location": "/again"})
    assert json.loads((await world.agent("Caller").call("POST", f"{server.url}/see"))["text"])["method"] == "GET"
    assert (await world.agent("Caller").call("GET", f"{server.url}/again"))["error"] == "Error redirects"


@pytest.mark.rule("D1")
async def test_no_cookie_passes_from_one_request_to_another(world, server):
    await world.deploy("effects")
    server.routes["/"] = lambda request: Reply(headers={"Set-Cookie": "session=1"})
    for name in (world.name, world.name + "2"):
        await world.agent("Caller", name).call("GET", f"http://localhost:{server.port}/")
    assert [request.headers["Cookie"] for request in server.requests] == [None, None]


@pytest.mark.rule("D1")
async def test_compressed_bodies_are_decoded_once(world, server):
    await world.deploy("effects")
    text = b"plain " * 1000
    for encoding, compress in [("gzip", gzip.compress), ("deflate", zlib.compress)]:
        reply = Reply(compress(text), headers={"Content-Encoding": encoding})
        server.routes["/"] = lambda request, reply=reply: reply
        for library in LIBRARIES:
            expected = reply.body if library == "urllib" else text
            assert decode_body(await world.agent("Client").send(library, "GET", server.url + "/")) == expected


@pytest.mark.rule("G1", "D3")
async def test_a_body_over_the_limit_is_refused_at_once_however_well_it_compresses(world, server):
    limit = 1 << 20
    await world.start(max_payload_bytes=limit)
    await world.deploy("effects")
    packer = zlib.compressobj(wbits=31)
    packed = b"".join(packer.compress(bytes(limit)) for _ in range(64)) + packer.flush()
    server.routes["/packed"] = lambda request: Reply(packed, headers={"Content-Encoding": "gzip"})
    server.routes["/over"] = lambda request: Reply(bytes(limit + 1))
    server.routes["/full"] = lambda request: Reply(request.body)
    caller = world.agent("Caller")

    assert await caller.large(f"{server.url}/full", limit) == hashlib.sha256(bytes(range(256)) * 4096).hexdigest()
    assert f"{limit + 256:,} bytes, over the limit of {limit:,}" in await caller.large(server.url, limit + 256)
    assert f"{limit + 1:,} bytes, over the limit of {limit:,}" in await caller.large(f"{server.url}/over", 0)
    unpacked = await caller.call("GET", f"{server.url}/packed")
    assert unpacked["error"] == "Error too-large" and "max_payload_bytes" in unpacked["message"]
    assert int(unpacked["message"].partition(" is ")[2].split()[0].replace(",", "")) < 4 * limit
    assert [request.path for request in server.requests] == ["/full", "/over", "/packed"]


@pytest.mark.rule("O13", "G1")
async def test_a_large_body_is_sent_and_received_and_replays(world, server):
    await world.deploy("effects")
    server.routes["/"] = lambda request: Reply(request.body)
    digest = hashlib.sha256(bytes(range(256)) * (64 << 10)).hexdigest()
    assert await world.agent("Caller").large(server.url + "/", 16 << 20) == digest
    await world.crash()
    assert await world.agent("Caller").large(server.url + "/", 0) == hashlib.sha256().hexdigest()
    assert len(server.requests) == 2


@pytest.mark.rule("G1")
async def test_results_do_not_accumulate_in_the_guest(world, server):
    # An eviction would free whatever has piled up.
    await world.start(max_resident=10)
    await world.deploy("effects")
    server.routes["/"] = lambda request: Reply(bytes(8192))
    before = await world.agent("Caller").many_results(server.url + "/", 20, 8192)
    after = await world.agent("Caller").many_results(server.url + "/", 500, 8192)
    assert after - before < 250


@pytest.mark.rule("D1")
async def test_a_ca_file_replaces_the_hosts_trust_store(world, tmp_path, set_host_variable):
    public_authority, public_context = create_certificates(tmp_path / "public")
    private_authority, private_context = create_certificates(tmp_path / "private")
    set_host_variable("SSL_CERT_FILE", str(public_authority))
    await world.deploy("effects")
    client, pem, refused = world.agent("Client"), private_authority.read_text(), ["SSLError", "ConnectError"]
    with SecureServer(public_context) as public, SecureServer(private_context) as private:
        # Each refusal follows a request that has left a connection to the same peer in the pool.
        assert (await client.send("requests", "GET", public.url))["status"] == 200
        for authority in (pem, None, "", "not a certificate"):
            assert await client.get_with_authority(public.url, authority) == refused
        assert await client.get_with_authority(private.url, pem) == ["200", "200"]
        assert (await client.send("requests", "GET", private.url))["error"] == "requests.exceptions.SSLError"
    assert (len(public.requests), len(private.requests)) == (1, 2)


@pytest.mark.rule("D1", "G3")
async def test_the_hosts_proxy_carries_only_what_the_guard_permits(world, server, tmp_path, set_host_variable):
    authority, context = create_certificates(tmp_path / "tls")
    set_host_variable("SSL_CERT_FILE", str(authority))
    with Proxy() as proxy, SecureServer(context) as secure, SecureServer(context) as forbidden, Server() as excluded:
        for name in ("https_proxy", "http_proxy"):
            set_host_variable(name, proxy.url.replace("://", "://user:pass%40word@"))
        set_host_variable("no_proxy", f"127.0.0.1:{excluded.port}")
        async with SocketServer(context) as sockets:
            socket_port = sockets.url.rpartition(":")[2]
            ports = secure.port, server.port, excluded.port, socket_port
            await world.start(allow_net=[f"127.0.0.1:{port}" for port in ports])
            await world.deploy("effects")
            caller = world.agent("Caller")
            for url in (secure.url, f"http://localhost:{server.port}/plain", excluded.url):
                assert (await caller.call("POST", url))["status"] == 200
            for url in (forbidden.url, f"https://localhost:{forbidden.port}", f"http://127.0.0.1:{forbidden.port}"):
                assert (await caller.call("POST", url))["error"] == "Error denied"
            assert await world.agent("Talker").connect(f"{sockets.url}/echo") == "'chat'"
            assert await world.agent("Talker").echo_bytes(256) == "True"
    assert [request.line for request in proxy.requests] == [
        f"CONNECT 127.0.0.1:{secure.port} HTTP/1.1",
        f"POST http://127.0.0.1:{server.port}/plain HTTP/1.1",
        f"CONNECT 127.0.0.1:{socket_port} HTTP/1.1",
    ]
    login = f"Basic {base64.b64encode(b'user:pass@word').decode()}"
    assert {dict(request.headers)["Proxy-Authorization"] for request in proxy.requests} == {login}
    assert (secure.requests[0].headers["Proxy-Authorization"], forbidden.requests) == (None, [])


@pytest.mark.rule("D1")
async def test_a_bug_in_the_host_blocks_the_agent_and_is_logged(world, server, monkeypatch, caplog):
    await world.deploy("effects")
    pool = await world.host.runtime.services.http.open_pool()
    send = pool.send

    async def send_and_raise(*arguments):
        await send(*arguments)
        raise ZeroDivisionError

    with monkeypatch.context() as patch:
        patch.setattr(pool, "send", send_and_raise)
        with pytest.raises(PerdureError, match="the host failed in the call"):
            await world.agent("Caller").call.with_key("k")("POST", server.url)
        await world.wait_until_idle()
    assert (await world.admin.get(world.id("Caller")))["status"] == "blocked"
    assert len(server.requests) == 1 and "ZeroDivisionError" in caplog.text
    assert (await world.agent("Caller").call.with_key("k")("POST", server.url))["status"] == 200
    assert [request.key for request in server.requests] == [server.requests[0].key] * 2
