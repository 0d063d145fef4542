"""What a guest observes of the machine without a recorded call: memory, NaNs, file times, and its CPU limit."""

import asyncio
import signal
import time

import pytest

from perdure_conformance.server_process import ServerProcess
from perdure_conformance.waiting import wait_until
from perdure_conformance.world import GUESTS

MIB = 1 << 20


@pytest.mark.rule("G1", "O5")
@pytest.mark.parametrize(
    ("first_limit", "second_limit", "expected"),
    [(128, 512, ["refused", "allocated"]), (512, 128, ["allocated", "refused"])],
)
async def test_replay_applies_the_memory_limit_that_was_in_force(world, first_limit, second_limit, expected):
    await world.start(max_memory_bytes=first_limit * MIB)
    await world.deploy("managed.py")
    await world.agent("Prober").allocate(130 * MIB)
    await world.start(max_memory_bytes=second_limit * MIB)
    await world.agent("Prober").allocate(300 * MIB)
    assert await world.agent("Prober").get_results() == expected
    assert await world.admin.verify(world.id("Prober")) == []


@pytest.mark.rule("O5")
async def test_arithmetic_gives_the_canonical_nan(world):
    await world.deploy("managed.py")
    assert await world.agent("Prober").make_nan(float("inf")) == "7ff8000000000000"


@pytest.mark.rule("F1")
async def test_files_written_in_sequence_have_different_times_which_recovery_repeats(world):
    await world.deploy("managed.py")
    assert [await world.agent("Prober").compare_files() for _ in range(4)] == [False] * 4
    times = await world.agent("Prober").get_results()
    await world.crash()
    assert await world.agent("Prober").get_results() == times
    assert await world.admin.verify(world.id("Prober")) == []


@pytest.mark.rule("F1")
async def test_synchronous_writes_and_lock_directories_work_as_on_a_disk(world):
    await world.deploy("managed.py")
    assert await world.agent("Prober").write_synchronously() == "stored"
    assert await world.agent("Prober").use_lock_directories() == [True] * 5


@pytest.mark.rule("O12")
async def test_process_time_starts_at_zero_omits_sleeps_and_never_decreases(world):
    await world.deploy("managed.py")
    readings, began = [], time.monotonic()
    for _ in range(4):
        readings += await world.agent("Prober").measure_sleep(0.2)
        await world.wait_until_idle()
        await world.crash()
    assert readings == sorted(readings)
    # The guest cannot have run for longer than the time that passed outside its sleeps.
    assert 0 <= readings[0] < readings[-1] < time.monotonic() - began - 4 * 0.2


@pytest.mark.rule("G1")
async def test_time_for_which_the_host_is_stopped_is_not_cpu_time(perdure):
    serving = ServerProcess(perdure, GUESTS / "managed.py", PERDURE_MAX_CPU_SECONDS="4")
    call = asyncio.create_task(asyncio.to_thread(serving.post, "/call/Recorder/a/count_to", {"count": 3_000_000}))
    await asyncio.to_thread(wait_until, lambda: any("counting" in line for line in serving.log))
    serving.process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(4.5)
    finally:
        serving.process.send_signal(signal.SIGCONT)
    assert (await call).json == 3_000_000


@pytest.mark.rule("S9", "S17")
async def test_recovery_can_start_where_the_last_instance_did(world, server):
    await world.deploy("managed.py")
    await world.agent("Cached").fetch(f"{server.url}/cached")
    await world.wait_until_idle()
    await world.crash()
    for _ in range(3):
        await world.agent("Cached").fetch(f"{server.url}/cached")
    # Each later snapshot would request /cached again before this call, and the beginning would request it only once.
    gate = server.hold("/held")
    await world.agent("Cached").fetch.with_key("last").send(f"{server.url}/cached", f"{server.url}/held")
    await asyncio.to_thread(wait_until, lambda: server.seen("/held"))
    await world.crash()
    gate.set()
    assert await world.agent("Cached").fetch.with_key("last")(f"{server.url}/cached", f"{server.url}/held") == 200
