"""The pytest plugin, and the temporary host that it offers."""

import asyncio
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from perdure_conformance.peers import SocketServer
from perdure_conformance.server import Reply
from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_host import InvocationError
from perdure_host.errors import Stopped
from perdure_host.settings import load_settings
from perdure_host.testing import TemporaryHost

pytest_plugins = ["pytester"]

APP = Path(__file__).parent.parent / "fixtures/daily_tools.py"
# Found now, because pytester changes the home directory.
CACHE = load_settings().cache_dir
START = datetime(2020, 1, 1, tzinfo=UTC)
HOUR, DAY = 3600, 86400


@pytest.fixture
def host():
    """Its time is held at START."""
    with TemporaryHost(now=START, allow_net=["127.0.0.1"]) as host:
        host.deploy(APP)
        yield host


def list_firings(timer):
    return [(label, (datetime.fromisoformat(at) - START).total_seconds()) for label, at in timer.rung()]


@pytest.mark.parametrize(("seconds", "times"), [(5, 200), (DAY, 30), (365 * DAY, 1)])
def test_a_call_skips_sleeps(host, seconds, times):
    host.release_time()
    slept = host.agent("Timer", "a").nap(seconds, times)
    assert seconds * times <= slept <= (host.now - START).total_seconds() < seconds * times + 120


def test_a_call_skips_the_sleep_of_an_agent_that_it_waits_for(host):
    host.release_time()
    assert host.agent("Timer", "a").delegate("b", DAY) >= DAY


def test_a_timeout_passes_only_while_a_call_is_awaited(host):
    host.release_time()
    timer = host.agent("Timer", "a")
    key = timer.ask.send(DAY)
    host.settle()
    # The query takes long enough to leave the host's thread, and even then no time may be skipped.
    promise = timer.asking(work=5_000_000)
    host.complete(promise, "yes")
    assert timer.ask.with_key(key)(DAY) == "yes"
    assert host.now < START + timedelta(hours=1)

    assert timer.ask(DAY) == "no answer"
    assert host.now >= START + timedelta(days=1)


def test_nothing_is_skipped_while_a_request_is_in_flight(host, server):
    host.release_time()
    host.agent("Timer", "other").nap.send(HOUR)
    server.routes["/slow"] = lambda request: threading.Event().wait(0.3) or Reply()
    assert host.agent("Timer", "a").fetch(f"{server.url}/slow", HOUR) == 200
    assert host.now < START + timedelta(minutes=10)


async def test_nothing_is_skipped_while_a_message_may_be_in_flight(host):
    host.release_time()
    async with SocketServer() as sockets:
        heard = asyncio.create_task(host.aio.agent("Timer", "a").listen(sockets.url, HOUR))
        await wait_until_async(lambda: sockets.connections)
        await asyncio.sleep(0.3)
        await sockets.connections[0].socket.send_str("late")
        assert await heard == "late"


def test_back_offs_wait_for_the_clock(host):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        post = host.agent("Timer", "a").post
        key = post.send(url)
        host.settle()
        assert host.admin.get('Timer("a")')["pending"] == 1
        host.advance(HOUR)
        with pytest.raises(InvocationError, match="POST http"):
            post.with_key(key)(url)
    assert sum(entry["kind"] == "attempt" for entry in host.admin.oplog('Timer("a")')) > 1


@pytest.mark.parametrize("method", ["nap", "doze"])
@pytest.mark.parametrize("seconds", [0.3, 7, 30 * DAY])
def test_held_time_moves_exactly_as_far_as_it_is_advanced(host, method, seconds):
    timer = host.agent("Timer", "a")
    getattr(timer, method).send(seconds)
    host.advance(seconds - 0.001)
    assert timer.rung() == []
    host.advance(timedelta(milliseconds=1))
    assert list_firings(timer) == [(method, pytest.approx(seconds, abs=2e-6, rel=0))]


def test_scheduled_calls_run_in_order_at_their_own_times(host):
    alarm = host.agent("Timer", "alarm")
    for setter, label, seconds in [("a", "third", 9 * DAY), ("b", "first", 2), ("a", "second", HOUR)]:
        host.agent("Timer", setter).set("alarm", label, seconds)
    host.crash()
    host.advance(START + timedelta(days=1))
    assert list_firings(alarm) == [("first", 2), ("second", HOUR)]
    host.crash(down_for=timedelta(days=9))
    host.settle()
    assert list_firings(alarm)[2:] == [("third", 10 * DAY)]


def test_a_crash_repeats_a_request_in_flight_under_its_key(host, server):
    post, url = host.agent("Timer", "a").post, f"{server.url}/pay"
    server.hold("/pay")
    key = post.send(url)
    wait_until(lambda: server.requests)
    host.crash()
    assert post.with_key(key)(url) == 200
    first, second = server.requests
    assert first.key == second.key


def test_a_crash_fails_a_call_that_another_thread_awaits(host):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(host.agent("Timer", "a").ask, None)
        wait_until(host.admin.agents)
        host.crash()
        assert isinstance(call.exception(), Stopped)


async def test_async_tests_await_the_same_host(host):
    timer = host.aio.agent("Timer", "a")
    nap = asyncio.create_task(timer.nap(HOUR))
    await asyncio.sleep(0)
    await host.aio.advance(HOUR)
    assert await nap == HOUR
    await host.aio.crash()
    assert (await host.aio.admin.state('Timer("a")'))["rings"] == await timer.rung() != []


def test_a_call_that_cannot_end_reports_the_cause(host):
    for name in "abc":
        # Starting an instance must not count towards the short timeout.
        host.agent("Timer", name).nap(0)
    host._driver._timeout = 0.5
    with pytest.raises(TimeoutError, match=r'promise is never completed.*Timer\("a"\)'):
        host.agent("Timer", "a").ask(None)
    with pytest.raises(TimeoutError, match="the clock is frozen"):
        host.agent("Timer", "b").nap(HOUR)
    host.release_time()
    with pytest.raises(TimeoutError, match="still in progress"):
        host.agent("Timer", "c").forever()


def test_wrong_use_is_refused():
    with pytest.raises(ValueError, match="time zone"):
        TemporaryHost(now=datetime(2020, 1, 1))
    with TemporaryHost() as host, pytest.raises(ValueError, match="cannot go back"):
        host.advance(-1)
    with pytest.raises(RuntimeError, match="`with` block"):
        host.settle()


def test_the_fixture_in_a_project_of_its_own(pytester, monkeypatch, tmp_path):
    monkeypatch.setenv("PERDURE_CACHE", str(CACHE))
    monkeypatch.setenv("PERDURE_DATA", str(tmp_path / "real"))
    monkeypatch.setenv("PERDURE_MAX_PAYLOAD_BYTES", "1")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(f"""
        from datetime import UTC, datetime
        import pytest

        pytestmark = pytest.mark.perdure(now=datetime(2031, 1, 1, tzinfo=UTC), timeout=100)

        @pytest.fixture
        def timer(perdure_host):
            perdure_host.deploy({str(APP)!r})
            return perdure_host.agent("Timer", "a")

        def test_fails(timer):
            timer.ring("for the report")
            assert timer.rung() == []

        @pytest.mark.perdure(now=datetime(2040, 1, 1, tzinfo=UTC))
        def test_has_its_own_data_and_the_nearest_marker(timer, perdure_host):
            timer.ring("again")
            perdure_host.crash()
            assert timer.rung() == [["again", "2040-01-01T00:00:00+00:00"]]

        @pytest.mark.perdure(no_such=1)
        def test_bad_setting(perdure_host):
            pass
    """)
    result = pytester.runpytest_subprocess("-p", "perdure_host.testing", "--strict-markers", "-W", "error")
    result.assert_outcomes(passed=1, failed=1, errors=1)
    result.stdout.fnmatch_lines(["*bad setting*no_such*", "*Captured stdout call*", "ring for the report"])
    assert not (tmp_path / "real").exists()


def test_loading_the_plugin_loads_no_host():
    code = "import sys, perdure_host.testing; print(*[name for name in sys.modules if name.startswith('perdure')])"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert sorted(loaded) == ["perdure_host", "perdure_host.errors", "perdure_host.testing"]
