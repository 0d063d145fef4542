"""The SDK's event loop, against a fake host whose clock jumps to each deadline."""

import asyncio
import math

import pytest

from perdure._runtime import event_loop, host_calls


class Host:
    def __init__(self):
        self.now = 100.0
        self.finishing = []
        self.clock_reads = 0
        self.waits = []

    def time(self):
        self.clock_reads += 1
        return self.now

    def wait(self, calls, deadline_ns=None, owns_calls=True):
        self.waits.append((calls, deadline_ns))
        if self.finishing and self.finishing[0] in calls:
            return self.finishing.pop(0)
        self.now = max(self.now, deadline_ns / 1e9)
        return None


@pytest.fixture
def host(monkeypatch):
    host = Host()
    monkeypatch.setattr(host_calls, "wait_for_event", host.wait)
    monkeypatch.setattr(event_loop.EventLoop, "time", lambda loop: host.time())
    return host


def test_tasks_wake_in_the_order_that_calls_finish(host):
    host.finishing = [3, 1, 2]
    order = []

    async def take(call):
        await event_loop.wait_for_call(call)
        order.append(call)

    async def main():
        await asyncio.gather(take(1), take(2), take(3))

    event_loop.run_coroutine(main())
    assert order == [3, 1, 2]
    assert host.clock_reads == 0


def test_a_sleep_costs_one_clock_read_and_one_wait(host):
    event_loop.run_coroutine(asyncio.sleep(5))
    assert (host.clock_reads, host.waits) == (1, [([], 105 * 10**9)])


def test_timers_with_one_deadline_fire_oldest_first(host):
    order = []

    async def nap(number):
        await asyncio.sleep(1 + number % 2)
        order.append(number)

    async def main():
        await asyncio.gather(*map(nap, range(40)))

    event_loop.run_coroutine(main())
    assert order == [*range(0, 40, 2), *range(1, 40, 2)]


def test_a_task_that_spins_does_not_starve_timers(host):
    async def main():
        async with asyncio.timeout(1):
            while True:
                host.now += 0.01
                await asyncio.sleep(0)

    with pytest.raises(TimeoutError):
        event_loop.run_coroutine(main())


def test_cancelled_timers_do_not_accumulate(host):
    async def main():
        for _ in range(2000):
            async with asyncio.timeout(3600):
                await asyncio.sleep(0.001)
        return len(asyncio.get_running_loop()._timers)

    assert event_loop.run_coroutine(main()) < 200


def test_tasks_left_running_are_joined_oldest_first_with_those_they_start(host):
    ended, tasks = [], []

    async def wait_until_cancelled(name, heir=None):
        try:
            await asyncio.sleep(math.inf)
        finally:
            ended.append(name)
            if heir:
                tasks.append(asyncio.create_task(wait_until_cancelled(heir)))

    async def main():
        tasks.extend(
            asyncio.create_task(wait_until_cancelled(name, "heir" if name == 0 else None)) for name in range(20)
        )
        await asyncio.sleep(0)

    event_loop.run_coroutine(main())
    assert ended == [*range(20), "heir"]


def test_a_deadlock_is_an_error(host):
    async def main():
        await asyncio.Event().wait()

    with pytest.raises(RuntimeError, match="deadlock"):
        event_loop.run_coroutine(main())


def test_another_loop_can_run_in_a_paused_one(host):
    def run_nested_loop():
        return event_loop.run_coroutine(asyncio.sleep(1, "inner"))

    async def main():
        task = asyncio.current_task()
        return await asyncio.to_thread(run_nested_loop), asyncio.current_task() is task

    assert event_loop.run_coroutine(main()) == ("inner", True)


@pytest.mark.parametrize("seconds", [-1, math.inf, math.nan, 300 * 365 * 86400])
def test_an_impossible_sleep_is_refused(seconds):
    with pytest.raises(ValueError, match="from 0 to 100 years"):
        host_calls.sleep(seconds)
