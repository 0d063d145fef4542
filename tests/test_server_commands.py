"""Commands and `Client` give the same results through a server as on a data directory."""

import asyncio
import inspect
import json
import shlex
import signal
import socket
import sqlite3
import tarfile
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from aiohttp import test_utils, web
from click.testing import CliRunner

from perdure_conformance.server_process import SERVED, ServerProcess
from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_host import Client, InvalidRequest, InvocationError
from perdure_host.api.operations import OPERATIONS
from perdure_host.cli import main
from perdure_host.client import connections
from perdure_host.errors import Conflict, NotFound, Unauthorized, Unreachable

LEDGER = 'Ledger("a")'


@pytest.fixture
def command(data, tmp_path, monkeypatch):
    """Runs a command in this process, which saves starting one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PERDURE_DATA", str(data))

    def run(*words, status=0):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_every_operation_has_a_wire_format(operation):
    with pytest.raises(InvalidRequest, match="unknown field"):
        operation.signature.decode_arguments(b'{"no_such_parameter": 1}')
    assert msgspec.inspect.type_info(inspect.signature(operation.handler).return_annotation)


def run_command_sequence(command):
    """Runs a series of commands, and returns the outputs that contain no timestamps."""
    outputs = []

    def run_command(*words, status=0):
        result = command(*words, status=status)
        outputs.append((result.stdout, result.stderr))

    command("deploy", SERVED)
    run_command("run", SERVED, f"{LEDGER}.add(2)", f"{LEDGER}.note('héllo')")
    run_command("call", f"{LEDGER}.refuse('no')", status=1)
    run_command("call", f"{LEDGER}.add('2')", status=2)
    run_command("call", *[f'Ledger("{name}").add()' for name in "bcd"], "--idempotency-key", "k")
    run_command("call", 'Ledger("b").add(7)', "--idempotency-key", "k", status=1)
    run_command("agent", "list", "--after", LEDGER, "--limit", 2)
    run_command("agent", "interrupt", LEDGER)
    run_command("agent", "list", "--status", "interrupted", "--json")
    command("call", "--send", f"{LEDGER}.add(100)", "--idempotency-key", "unwanted")
    command("agent", "cancel", LEDGER, "unwanted")
    for action in ("resume", "crash", "logs", "state", "files", "verify"):
        run_command("agent", action, LEDGER)
    run_command("agent", "revert", LEDGER, "--invocations", 2)
    run_command("agent", "state", LEDGER)
    run_command("agent", "fork", LEDGER, "--phantom", "00000000-0000-0000-0000-000000000001")
    run_command("agent", "update", "--all")
    run_command("agent", "delete", 'Ledger("d")')
    run_command("agent", "get", 'Ledger("d")', status=2)
    run_command("config", "set", "colour", "red")
    command("token", "create", "shop", "--claim", "role=till")
    run_command("token", "list")
    run_command("token", "revoke", "shop")
    return outputs


def test_commands_print_the_same_on_an_idle_directory_and_through_a_server(command, perdure, monkeypatch, tmp_path):
    ServerProcess(perdure)
    server_outputs = run_command_sequence(command)
    monkeypatch.setenv("PERDURE_DATA", str(tmp_path / "idle"))
    assert server_outputs == run_command_sequence(command)
    assert server_outputs[0] == ('2\n"héllo"\n', "héllo\n")
    assert server_outputs[5][0] == 'ID           STATUS  REVISION\nLedger("b")  idle    1\nLedger("c")  idle    1\n'


def test_typed_results_keep_every_key_that_the_server_sends(perdure):
    serving = ServerProcess(perdure, SERVED)
    serving.post("/call/Ledger/a/note", {"text": "output"})
    serving.post("/send/Ledger/a/refuse", {"text": "no"})
    wait_until(lambda: serving.admin("get", agent=LEDGER)["last_failure"])
    with Client(serving.url, serving.token) as client:
        assert client.admin.update(LEDGER, client.deploy(SERVED, env={"NAME": "value"}))["status"] == "succeeded"
        client.admin.interrupt(LEDGER)
        client.agent("Ledger", "a").add.send()
        client.admin.set_retry_rule("default", 'exponential("100ms")')
        requests = {name: {"agent": LEDGER} for name in ("get", "oplog", "logs", "find_entries", "files", "try_update")}
        requests |= {name: {} for name in ("agents", "revisions", "counts", "retry_rules")}
        for name, arguments in requests.items():
            assert json.dumps(getattr(client.admin, name)(**arguments)) == json.dumps(serving.admin(name, **arguments))
        assert client.admin.outline(LEDGER).keys() == serving.admin("outline", agent=LEDGER).keys()
        for index in range(1, client.admin.get(LEDGER)["entries"] + 1):
            assert client.admin.summaries(LEDGER, [index]) == serving.admin("summaries", agent=LEDGER, indexes=[index])


def test_url_and_oplog_filters(command, perdure, server, monkeypatch, tmp_path):
    serving = ServerProcess(perdure, SERVED)
    assert serving.url in perdure("serve", "--port", 0, status=1).stderr
    command("call", f'Courier("a").post("{server.url}")', "--url", serving.url)
    monkeypatch.setenv("PERDURE_DATA", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("PERDURE_URL", serving.url)
    assert "PERDURE_TOKEN" in command("agent", "list", status=1).stderr
    monkeypatch.setenv("PERDURE_TOKEN", serving.token)

    def read_oplog(*options):
        printed = command("agent", "oplog", 'Courier("a")', "--json", *options).stdout
        return [json.loads(line) for line in printed.splitlines()]

    all_entries = read_oplog()
    assert read_oplog("--from", 2, "--to", 4) == all_entries[1:4]
    assert read_oplog("--tail", 2) == all_entries[-2:]
    assert [entry["kind"] for entry in read_oplog("--effect", "write-remote")] == ["start", "end"]
    assert read_oplog("--function", "http") == read_oplog("--kind", "start", "--kind", "end")
    assert "snapshot" in command("agent", "oplog", 'Courier("a")', "--kind", "snap", status=2).stderr
    assert not (tmp_path / "elsewhere").exists()
    serving.stop()
    assert "cannot connect" in command("agent", "list", status=1).stderr


def test_a_stale_notice_gets_no_token(command, perdure, server, data):
    serving = ServerProcess(perdure, SERVED)
    serving.stop(signal.SIGKILL)
    server_info = json.loads((data / "server.json").read_text())
    # Another program now has the port.
    (data / "server.json").write_text(json.dumps(server_info | {"url": server.url}))
    assert command("call", f"{LEDGER}.add()").stdout == "1\n"
    command("agent", "list", "--url", server.url, status=1)
    assert {request.method for request in server.requests} == {"HEAD"}
    assert not any(serving.token in f"{request.path}{request.headers}" for request in server.requests)
    assert ServerProcess(perdure).token == serving.token


def test_equal_commands_at_once_are_two_calls_and_a_repeated_one_joins(perdure, server):
    serving = ServerProcess(perdure, SERVED)
    gate, call = server.hold("/held"), f'Courier("a").post("{server.url}/held")'

    def list_pending_calls():
        return serving.admin("get", agent='Courier("a")')["pending"]

    first = perdure.start("call", call)
    assert first.stderr.readline() == "posting\n"
    second = perdure.start("call", call)
    wait_until(lambda: list_pending_calls() == 2)
    second.send_signal(signal.SIGINT)
    assert second.wait() == 130
    rerun = perdure.start("call", call)
    assert "Joining" in rerun.stderr.readline()
    gate.set()
    assert [process.stdout.read() for process in (first, rerun)] == ["200\n", "200\n"]
    assert len(server.requests) == 2


def test_a_command_says_which_call_it_is_queued_behind_and_how_to_cancel_that(command, perdure, server):
    ServerProcess(perdure, SERVED)
    server.hold("/held")
    command("call", "--send", f'Courier("a").post("{server.url}/held")')
    queued = perdure.start("call", f'Courier("a").post("{server.url}/other")')
    notice = next(line for line in queued.stderr if line != "posting\n")
    assert notice.startswith('This call is queued behind Courier("a").post')
    assert "before post, which has not finished" in command("agent", "state", 'Courier("a")').stderr
    command(*shlex.split(notice.split("`")[1])[1:])
    assert queued.wait() == 0


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["rn"], "Did you mean 'run'?"),
        (["run", f"{LEDGER}.add()"], "give APP"),
        (["call", SERVED, f"{LEDGER}.add()"], "use `perdure run`"),
        (["secret", "set", "name", "sk-private"], "give the value on stdin"),
        (["promise", "complete", "--data", ".", "id", "yes"], "write a value such as true"),
    ],
)
def test_a_mistyped_command_names_the_remedy(command, words, expected):
    output = command(*words, status=2).output
    assert expected in output and "sk-private" not in output


def test_a_call_in_a_directory_without_data_creates_none(command, tmp_path):
    assert "there is no data in absent" in command("call", f"{LEDGER}.add()", "--data", "absent", status=2).stderr
    assert not (tmp_path / "absent").exists()


def test_an_error_that_names_a_variable_of_the_shell_says_that_agents_do_not_see_it(command, monkeypatch):
    command("deploy", SERVED)
    call = f'{LEDGER}.refuse("set SHOP_API_KEY")'
    assert "--env" not in command("call", call, status=1).stderr
    monkeypatch.setenv("SHOP_API_KEY", "1")
    assert "do not see this shell's SHOP_API_KEY" in command("call", call, status=1).stderr


def test_logs_follow(perdure):
    serving = ServerProcess(perdure, SERVED)
    serving.post("/call/Ledger/a/note", {"text": "before"})
    follow_process = perdure.start("agent", "logs", "--follow", LEDGER)
    assert follow_process.stdout.readline() == "before\n"
    serving.post("/call/Ledger/a/note", {"text": "after"})
    assert follow_process.stdout.readline() == "after\n"
    follow_process.send_signal(signal.SIGINT)
    assert (follow_process.wait(), follow_process.stderr.read()) == (130, "")


def test_a_backup_under_load_restores_to_one_moment(command, perdure, tmp_path):
    serving, counts, file = ServerProcess(perdure, SERVED), [], tmp_path / "nightly copy.tar"

    def generate_load():
        while not file.exists():
            counts.append(serving.post("/call/Ledger/a/add").json)
        return serving.post("/call/Ledger/a/add").json

    with ThreadPoolExecutor() as pool:
        load_future = pool.submit(generate_load)
        before = wait_until(lambda: len(counts) > 60 and counts[-1])
        try:
            command("backup", file)
        finally:
            file.touch()
    assert serving.token.encode() not in file.read_bytes()
    assert file.stat().st_mode & 0o077 == 0
    assert "has data already" in command("restore", file, status=1).stderr

    with tarfile.open(file) as archive:
        cuts = [archive.getmembers()[-1].offset, archive.getmembers()[-1].offset_data + 5000, 100]
    for cut in cuts:
        (tmp_path / "cut.tar").write_bytes(file.read_bytes()[:cut])
        assert "not a whole backup" in command("restore", "cut.tar", "--data", "restored", status=2).stderr
    command("restore", file, "--data", "restored")
    assert before <= int(command("call", f"{LEDGER}.add(0)", "--data", "restored").stdout) < load_future.result()
    command("agent", "verify", LEDGER, "--data", "restored")
    database = sqlite3.connect(tmp_path / "restored" / "perdure.db")
    assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    database.close()


def test_the_client_blocks_or_is_awaited(perdure, data):
    serving = ServerProcess(perdure)
    with Client(serving.url, data=data) as client:
        assert client.deploy(SERVED) == 1
        assert client.admin.revisions()[0]["revision"] == 1

    with Client(serving.url) as client:
        ledger = client.agent("Ledger", name="a")
        with ThreadPoolExecutor(8) as pool:
            assert sorted(pool.map(ledger.add, [1] * 8)) == list(range(1, 9))
        assert ledger.add.with_key(ledger.add.send(by=2))(by=2) == 10
        assert ledger["00000000-0000-0000-0000-000000000001"].add() == 1
        assert ledger.echo(10**5000, float("-inf")) == [10**5000, "-Infinity", "0"]
        assert ledger.same("\ud800") == "\ud800"
        with pytest.raises(InvocationError) as raised:
            ledger.refuse("no")
        assert (raised.value.type, raised.value.message) == ("ValueError", "no")
        for error, attempt in (
            (InvalidRequest, lambda: ledger.add("1")),
            (NotFound, ledger.nothing),
            (Conflict, lambda: [ledger.add.with_key("k")(by) for by in (0, 1)]),
            (Unauthorized, client.admin.agents),
        ):
            with pytest.raises(error):
                attempt()

    async def use_async_client():
        async with Client(serving.url, serving.admin("create_token", name="shop")) as client:
            ledger = client.agent("Ledger", "a")
            assert sorted(await asyncio.gather(ledger.add(), ledger.add())) == [11, 12]
            assert await ledger.caller() == {"tag": "token", "val": {"name": "shop"}}
            serving.stop()
            with pytest.raises(Unreachable):
                await ledger.add()

    asyncio.run(use_async_client())


async def test_a_client_reconnects_to_a_server_that_restarted_while_its_event_loop_was_blocked(perdure, data):
    serving = ServerProcess(perdure, SERVED)
    async with Client(serving.url, data=data) as client:
        assert await client.agent("Ledger", "a").add() == 1
        serving.stop(signal.SIGKILL)
        ServerProcess(perdure, "--port", serving.port)
        assert await client.agent("Ledger", "a").add() == 2
        assert (await client.admin.get(LEDGER))["invocations"] == 2


async def test_a_client_reuses_its_connection_and_fails_its_requests_when_it_closes():
    peers, has_hanging_request = [], asyncio.Event()

    async def send_response(request):
        peers.append(request.transport.get_extra_info("peername"))
        if len(peers) == 3:
            has_hanging_request.set()
            await asyncio.Event().wait()
        return web.Response(body=b"[]", content_type="application/json")

    application = web.Application()
    application.router.add_post("/pré fix/admin/revisions", send_response)
    async with test_utils.TestServer(application) as server:
        async with Client(f"http://{server.host}:{server.port}/pré fix/") as client:
            assert [await client.admin.revisions() for _ in range(2)] == [[], []]
            request = asyncio.create_task(client.admin.revisions())
            await has_hanging_request.wait()
        with pytest.raises(Unreachable, match="may have been carried out"):
            await request
    assert len(set(peers)) == 1


async def test_a_client_skips_a_silent_address_and_closes_its_idle_connections(monkeypatch):
    async def send_response(_request):
        return web.Response(body=b"[]", content_type="application/json")

    def resolve_name(name, port, *_options):
        assert name == "server.test."
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", address) for address in addresses]

    application = web.Application()
    application.router.add_post("/admin/revisions", send_response)
    monkeypatch.setattr(connections, "_MAX_IDLE_SECONDS", 0.05)
    # A listener with a full backlog does not answer.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as silent, socket.create_connection(silent.getsockname()):
        async with test_utils.TestServer(application) as server, Client("http://server.test./x/..") as client:
            addresses = silent.getsockname(), (server.host, server.port)
            monkeypatch.setattr(socket, "getaddrinfo", resolve_name)
            assert await asyncio.gather(*(client.admin.revisions() for _ in range(5))) == [[]] * 5
            await wait_until_async(lambda: not server.runner.server.connections)
    with pytest.raises(InvalidRequest, match="a server's URL is like"):
        Client("http://127.0.0.1:1/\udc80")


async def test_client_reports_result_of_other_server_version():
    async def send_response(_request):
        return web.Response(body=msgspec.json.encode({"id": LEDGER}), content_type="application/json")

    application = web.Application()
    application.router.add_post("/admin/get", send_response)
    async with test_utils.TestServer(application) as server, Client(str(server.make_url(""))) as client:
        with pytest.raises(Unreachable, match="restart the server with the same version") as raised:
            await client.admin.get(LEDGER)
    assert raised.value.sent
