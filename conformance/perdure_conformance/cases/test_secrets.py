"""Secrets, and the credentials that a guest sets itself."""

import base64
import gzip
import hashlib
import hmac
import json
import uuid
from urllib.parse import quote

import pytest

from perdure_conformance.peers import LIBRARIES, SecureServer, SocketServer, create_certificates
from perdure_conformance.server import Reply, Server
from perdure_conformance.waiting import wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import PerdureError


def new_value():
    return f'sk/{uuid.uuid4().hex}+"end'


def echo_everything(request):
    login = request.headers["Authorization"] or ""
    body = json.dumps({"path": request.path, "headers": dict(request.headers), "quoted": quote(login, safe="")})
    return Reply(body.encode(), headers={"X-Echo": login})


def find_files_with_text(directory, text):
    return [path.name for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.rule("D13")
async def test_no_credential_is_in_the_data_directory_even_if_the_peer_echoes_it(world, server, data_directory):
    await world.deploy("effects")
    value = new_value()
    await world.admin.set_secret("api", value, ["127.0.0.1"])
    server.routes["/"] = echo_everything
    server.routes["/later"] = lambda request: Reply(value.encode())
    caller, url = world.agent("Caller"), server.url + "/"

    seen = await caller.with_secret(url, "api")
    assert server.requests[-1].headers["Authorization"] == f"Bearer {value}"
    assert json.loads(seen["text"])["headers"]["Authorization"] == seen["headers"]["x-echo"] == "Bearer {{secret.api}}"
    assert (await caller.call("GET", f"{server.url}/later"))["text"] == "{{secret.api}}"
    await caller.with_login(url, "api")
    login = base64.b64encode(f"user:{value}".encode()).decode()
    assert server.requests[-1].headers["Authorization"] == f"Basic {login}"
    # The guest sees its own credentials come back: twice from the header, and once from the URL.
    assert [await caller.with_token(library, url, "word") for library in LIBRARIES] == [3] * len(LIBRARIES)

    await world.wait_until_idle()
    assert await world.oplog(world.id("Caller"), "snapshot")
    assert await world.admin.verify(world.id("Caller")) == []
    tokens = [hashlib.sha256(word).hexdigest() for word in (b"word", b"wordword")]
    assert find_files_with_text(data_directory, "{{secret.api}}")
    for credential in (value[3:35], login, *tokens):
        assert not find_files_with_text(data_directory, credential)


@pytest.mark.rule("D13")
async def test_a_secret_goes_only_to_its_hosts(world, server):
    await world.deploy("effects")
    caller, name = world.agent("Caller"), world.name
    assert f"perdure secret set {name}" in (await caller.with_secret(server.url, name))["message"]
    await world.admin.set_secret(name, new_value(), [f"127.0.0.1:{server.port}"])
    with Server() as other:
        for url in (
            other.url,
            f"http://localhost:{server.port}",
            f"http://127.0.0.1:{server.port}@127.0.0.1:{other.port}",
        ):
            assert (await caller.with_secret(url, name))["error"] == "Error denied"
        placeholder = f"{{{{secret.{name}}}}}"
        assert (await caller.call("GET", f"{server.url}/?key={placeholder}"))["error"] == "Error invalid"
        fronted = await caller.call("GET", server.url, headers={"Host": "other.example", "X-Key": placeholder})
        assert fronted["error"] == "Error denied"
        assert (await caller.with_secret(server.url, name, "Host"))["error"] == "Error denied"
        assert not server.requests and not other.requests

        server.routes["/away"] = lambda request: Reply(status=307, headers={"Location": other.url})
        assert (await caller.with_secret(f"{server.url}/away", name, "X-Key"))["status"] == 200
        assert "redirect" in await world.agent("Talker").connect(f"ws://127.0.0.1:{server.port}/away", key=name)
        assert [request.headers["X-Key"] for request in other.requests] == [None]


@pytest.mark.rule("D13")
async def test_a_secret_is_sent_unencrypted_only_to_a_host_that_is_allowed_by_name(
    world, server, tmp_path, set_host_variable
):
    authority, context = create_certificates(tmp_path / "tls")
    set_host_variable("SSL_CERT_FILE", str(authority))
    await world.deploy("effects")
    await world.admin.set_secret("api", value := new_value(), ["localhost", "127.0.0.1"])
    refused = await world.agent("Caller").with_secret(f"http://localhost:{server.port}", "api")
    assert "unencrypted" in refused["message"] and not server.requests
    with SecureServer(context) as secure:
        await world.agent("Caller").with_secret(secure.url, "api")
    assert secure.requests[0].headers["Authorization"] == f"Bearer {value}"

    async with SocketServer(context) as peer:
        assert await world.agent("Talker").connect(peer.url, key="api") == "'chat'"
        [connection] = await wait_until_async(lambda: peer.connections)
        assert connection.request.headers["X-Key"] == value
        await connection.socket.send_str(f"you are {value}")
        assert await world.agent("Talker").hear() == "'you are {{secret.api}}'"


@pytest.mark.rule("D13")
async def test_replay_needs_no_key_and_a_new_value_applies_at_once(world, server, set_host_variable):
    await world.deploy("effects")
    await world.admin.set_secret("api", new_value(), ["127.0.0.1"])
    await world.agent("Caller").with_secret(server.url, "api")
    set_host_variable("PERDURE_SECRET_KEY", "another key")
    await world.crash()
    assert (await world.agent("Caller").call("GET", server.url))["status"] == 200
    assert "PERDURE_SECRET_KEY" in (await world.agent("Caller").with_secret(server.url, "api"))["message"]
    await world.admin.set_secret("api", "rotated", ["127.0.0.1"])
    await world.agent("Caller").with_secret(server.url, "api")
    assert [request.headers["Authorization"] for request in server.requests[1:]] == [None, "Bearer rotated"]


@pytest.mark.rule("D13")
def test_the_command_line_reads_the_value_from_stdin_and_makes_a_key_file(perdure, server, data_directory, tmp_path):
    perdure.env |= {"PERDURE_SECRET_KEY": "", "XDG_CONFIG_HOME": str(tmp_path / "config")}
    value = uuid.uuid4().hex
    assert "4 to" in perdure("secret", "set", "api", "--for", "127.0.0.1", status=2).stderr
    perdure("secret", "set", "api", "--for", "127.0.0.1", stdin=f"\ufeff{value}\r\n")
    assert perdure.json("secret", "list", "--json") == [{"name": "api", "hosts": ["127.0.0.1"]}]
    perdure("run", GUESTS / "effects", f'Caller("a").with_secret("{server.url}", "api")')
    assert server.requests[0].headers["Authorization"] == f"Bearer {value}"
    [key_file] = (tmp_path / "config").rglob("*.key")
    assert key_file.stat().st_mode & 0o777 == 0o600
    assert not find_files_with_text(data_directory, value) and not find_files_with_text(
        data_directory, key_file.read_text().strip()
    )


PLACEHOLDER = "{{secret.signing}}"


def compute_signature(key, payload, algorithm="sha256"):
    return hmac.new(key.encode(), payload.encode(), algorithm).hexdigest()


@pytest.mark.rule("D13")
async def test_the_host_computes_hmacs_and_comparisons_with_the_value(world, data_directory):
    await world.deploy("effects")
    verifier, value = world.agent("Verifier"), new_value()
    with pytest.raises(PerdureError, match="perdure secret set signing"):
        await verifier.verify_event("évent", compute_signature(PLACEHOLDER, "évent"))
    await world.admin.set_secret("signing", value, [])
    for verify in (verifier.verify_event, verifier.verify_in_query):
        assert await verify("évent", compute_signature(value, "évent")) is True
        assert await verify("évent", compute_signature(await verifier.get_placeholder(), "évent")) is False
    assert await verifier.sign_in_each_form("a", "b") == [
        compute_signature(value, "ab"),
        compute_signature(value, "a"),
        compute_signature(value, "ab", "sha1"),
        compute_signature(value, "ab", "sha512"),
        compute_signature(f"AWS4{value}", "ab"),
    ]
    assert not find_files_with_text(data_directory, value[3:35])
    assert await verifier.check_token(value) == [True] * 3
    assert await verifier.check_token(value[:-1]) == [False] * 3

    await world.admin.unset_secret("signing")
    assert await world.admin.verify(world.id("Verifier")) == []


@pytest.mark.rule("D13")
async def test_a_placeholder_from_a_caller_or_a_peer_is_only_text(world, server):
    await world.deploy("effects")
    await world.admin.set_secret("signing", new_value(), ["127.0.0.1"])
    server.routes["/echo"] = lambda request: Reply(request.body)
    verifier = world.agent("Verifier")
    assert await verifier.get_placeholder() == PLACEHOLDER
    assert await verifier.compare_plainly(PLACEHOLDER) is False
    for text in (PLACEHOLDER, f"{PLACEHOLDER}~{'0' * 32}"):
        assert await verifier.check_token(text) == [False] * 3
    assert await verifier.ask_other_agent(f"{world.name}-other") == [False] * 3
    assert await verifier.forward_response(f"{server.url}/echo", f"{server.url}/sink") == [False] * 3
    await verifier.forward_text(f"{server.url}/sink", PLACEHOLDER)
    assert [(sent.headers["X-Text"], sent.body.decode()) for sent in server.seen("/sink")] == [(PLACEHOLDER,) * 2] * 2


@pytest.mark.rule("D13", "U2")
@pytest.mark.parametrize(("agent_type", "mode"), [("Verifier", "auto"), ("SavedVerifier", "manual")])
async def test_a_kept_placeholder_stays_valid_and_kept_text_inert_in_another_build(world, agent_type, mode):
    await world.deploy("effects")
    await world.admin.set_secret("signing", value := new_value(), [])
    expected = [compute_signature(PLACEHOLDER, "event"), compute_signature(value, "event")]
    await world.agent(agent_type).keep_keys(PLACEHOLDER)
    await world.wait_until_idle()
    await world.crash()
    assert await world.agent(agent_type).sign_with_kept_keys("event") == expected
    revision = await world.deploy("effects/webhooks.py", as_overlay=True)
    assert (await world.admin.update(world.id(agent_type), revision, mode))["status"] == "succeeded"
    assert await world.agent(agent_type).sign_with_kept_keys("event") == expected


@pytest.mark.rule("D13")
async def test_a_document_that_has_a_secrets_value_is_restored_or_refused(world, server, data_directory):
    await world.deploy("effects")
    verifier, value = world.agent("Verifier"), uuid.uuid4().hex
    await world.admin.set_secret("database", value, [f"127.0.0.1:{server.port}"])
    server.routes["/document"] = lambda request: Reply(json.dumps({"team": f"{value}-team"}).encode())
    source_url, url = f"{server.url}/document", f"{server.url}/copy"

    text = await verifier.copy_document(source_url, url)
    assert json.loads(text) == {"team": "{{secret.database}}-team"}
    assert not find_files_with_text(data_directory, value)
    with Server() as other:
        assert await verifier.copy_document(source_url, other.url) == "denied"
        assert not other.requests
    with pytest.raises(PerdureError, match="cannot be restored"):
        await verifier.forward_text(url, text)
    assert [json.loads(request.body) for request in server.seen("/copy")] == [{"team": f"{value}-team"}]

    await world.admin.set_secret("database", value := new_value(), ["127.0.0.1"])
    assert await verifier.copy_document(source_url, url) == "denied"
    assert len(server.seen("/copy")) == 1


@pytest.mark.rule("D13")
async def test_a_credential_is_removed_from_a_compressed_response(world, server):
    await world.deploy("effects")
    await world.admin.set_secret(world.name, value := new_value(), [f"127.0.0.1:{server.port}"])
    encoded = {"Content-Encoding": "gzip"}
    server.routes["/secret"] = lambda request: Reply(gzip.compress(value.encode()), headers=encoded)
    server.routes["/own"] = lambda request: Reply(gzip.compress(request.path.encode()), headers=encoded)
    for library in LIBRARIES:
        reply = await world.agent("Client").send(library, "GET", f"{server.url}/secret")
        assert base64.b64decode(reply["body"]).decode().startswith(f"{{{{secret.{world.name}}}}}")
        assert await world.agent("Caller").with_token(library, f"{server.url}/own", "word") == 1
    outcomes = [entry["outcome"] for entry in await world.oplog(world.id("Caller"), "end")]
    assert ["api_key={{request." in outcome[1][2] for outcome in outcomes] == [True] * len(LIBRARIES)


@pytest.mark.rule("D13")
async def test_an_uncaught_error_stores_no_credential_of_its_url(world, server, data_directory):
    await world.deploy("effects")
    server.routes["/missing"] = lambda request: Reply(status=404)
    with Server() as stopped:
        pass
    await world.admin.set_retry_rule(world.name, "never()", f"port_in({stopped.port})")
    messages = []
    for library in ("perdure", "urllib", "requests", "httpx", "task"):
        for url in (f"{server.url}/missing", stopped.url):
            with pytest.raises(PerdureError) as raised:
                await world.agent("Caller").fail_with_token(library, url, "word")
            messages.append(str(raised.value))
    assert any(f"://***@127.0.0.1:{server.port}/missing?page=2&api_key=***" in message for message in messages)
    assert "api_key=***" in await world.output(world.id("Caller"))
    assert await world.admin.verify(world.id("Caller")) == []
    for word in (b"word", b"wordword"):
        assert not find_files_with_text(data_directory, hashlib.sha256(word).hexdigest())
