"""`serve --workers`, with real processes."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from perdure_conformance.command import Command
from perdure_conformance.server import Reply
from perdure_conformance.server_process import ServerProcess
from perdure_conformance.waiting import wait_until
from perdure_conformance.world import GUESTS

MIB = 1 << 20


@pytest.fixture
def command(tmp_path, database):
    with Command(tmp_path / "data", tmp_path) as command:
        command.env |= {f"PERDURE_{name.upper()}": value for name, value in database.items()}
        yield command


def read_metric(server, name):
    families = text_string_to_metric_families(server.get("/metrics").body.decode())
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def list_workers(server):
    return psutil.Process(server.process.pid).children()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def increment_counters(server):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda number: server.post(f"/call/Counter/{number}/increment").json, range(16)))


def test_workers_share_a_port_and_metrics_are_replaced_and_drain(command):
    server = ServerProcess(
        command, GUESTS / "core", "--workers", 2, PERDURE_MAX_RESIDENT_BYTES=str(512 * MIB), PERDURE_LEASE_SECONDS="2"
    )
    first_workers = list_workers(server)
    assert len(first_workers) == read_metric(server, "perdure_workers") == 2
    assert read_metric(server, "perdure_instance_memory_budget_bytes") == 512 * MIB
    assert increment_counters(server) == [1] * 16
    # Each worker serves the port while the other is stopped.
    for worker in first_workers:
        worker.suspend()
        assert server.get("/healthz").status == 200
        worker.resume()
    assert {read_metric(server, "perdure_call_seconds_count") for _ in range(4)} == {16}
    assert read_metric(server, "perdure_newest_revision") == 1

    for count, worker in enumerate(first_workers, 1):
        worker.kill()
        assert increment_counters(server) == [count + 1] * 16
        wait_until(lambda count=count: read_metric(server, "perdure_worker_restarts_total") == count)
        wait_until(lambda: read_metric(server, "perdure_workers") == 2)
    assert read_metric(server, "perdure_call_seconds_count") == 48
    workers = list_workers(server)
    assert len(workers) == 2
    assert not {*workers} & {*first_workers}

    with ThreadPoolExecutor(6) as pool:
        naps = [pool.submit(server.post, f"/call/Sleeper/{number}/nap", {"seconds": 1.5}) for number in range(6)]
        wait_until(lambda: read_metric(server, "perdure_queued_calls") == 6)
        # A service manager signals every process, so a worker gets SIGTERM twice.
        for worker in workers:
            worker.terminate()
        assert server.stop() == 0
        assert [nap.result().json for nap in naps] == [1] * 6
    assert not any(map(is_alive, workers))
    messages = [json.loads(line)["message"] for line in server.log]
    assert sum("was killed by signal 9, and is replaced" in message for message in messages) == 2
    assert sum(message.startswith("Revision 1 has") for message in messages) == 1


def test_every_worker_runs_the_activities_of_the_named_app(command, server):
    server.routes["/"] = lambda _: Reply(b"ok")
    serving = ServerProcess(command, GUESTS / "activities", "--workers", 2, PERDURE_LEASE_SECONDS="1")
    # Neither of the replacements has deployed the app.
    for worker in list_workers(serving):
        worker.kill()
        wait_until(lambda worker=worker: not is_alive(worker))
    wait_until(lambda: read_metric(serving, "perdure_worker_restarts_total") == 2)
    assert serving.post("/call/Biller/a/run", {"name": "once", "url": f"{server.url}/"}).json == ["ok"]
    assert serving.stop() == 0


def test_no_worker_outlives_a_killed_supervisor(command):
    server = ServerProcess(command, "--workers", 2)
    workers = list_workers(server)
    server.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, workers)))
    with pytest.raises(ConnectionRefusedError):
        server.connect()


def test_an_app_that_cannot_be_deployed_stops_the_server(command):
    assert "absent.py" in command("serve", "absent.py", "--port", 0, "--workers", 2, status=1).stderr


def test_workers_need_a_database(tmp_path):
    with Command(tmp_path / "data", tmp_path) as command:
        assert "--workers needs a database" in command("serve", "--workers", 2, status=2).stderr
    assert not (tmp_path / "data").exists()
