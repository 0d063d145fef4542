"""Makes outgoing requests wait for a permit of their destination's rate and concurrency limit.

Permits come from the store, so a limit holds over all hosts and across restarts. One exchange with the store serves all
requests that have arrived or ended since the previous one.
"""

import asyncio
import contextlib
import functools
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping

from ..clock import Clock
from ..errors import PerdureError
from ..net.guard import format_host_port, normalize_host
from ..storage.committer import BusyCounter, Committer
from ..storage.limits import LIMIT_PREFIX, Grant, Limit, Usage, exchange_usage
from .in_flight import InFlightCall

# A request is assumed to reach its peer within this time, unless the response shows that it did sooner.
_MAX_TRANSIT_MICROSECONDS = 250_000
# No host is notified of another's changes. It polls slowly while the rate is exhausted for longer than that interval.
_POLL_SECONDS, _SLOW_POLL_SECONDS = 0.05, 1.0


def find_limit_name(policies: Mapping[str, str], host: str, port: int) -> str | None:
    """Returns the name of the limit among `policies` that applies to a destination, preferring one for its port."""
    host = normalize_host(host)
    return next((name for name in (format_host_port(host, port), host) if LIMIT_PREFIX + name in policies), None)


class Permit:
    """Allows one request. It counts towards the concurrency until `release`, and towards the rate unless never sent."""

    def __init__(self, queue: _LimitQueue) -> None:
        self._queue = queue
        self._is_sent = self._is_released = False
        self._expiry: int | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether requests of this host wait for a permit of the same concurrency limit."""
        queue = self._queue
        return bool(queue.waiting_count and queue.limit and queue.limit.concurrency)

    def mark_sent(self) -> None:
        queue = self._queue
        self._is_sent = True
        queue.unsent_count -= 1
        self._expiry = queue.count_request(_MAX_TRANSIT_MICROSECONDS)
        queue.request_exchange()

    def mark_answered(self) -> None:
        """Replaces the assumed time of the request's arrival by the present, if that is earlier."""
        queue, limit = self._queue, self._queue.limit
        if self._expiry and limit and limit.compute_expiry(queue.clock.now()) < self._expiry:
            queue.expiries[self._expiry] -= 1
            self._expiry = queue.count_request(0)
            queue.request_exchange()

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._queue.active_count -= 1
            self._queue.unsent_count -= not self._is_sent
            self._queue.request_exchange()


class _LimitQueue:
    """This host's usage of one limit, and the requests that wait for it. Agents are served in rotation."""

    def __init__(self, limiter: RequestLimiter, name: str) -> None:
        self._limiter, self._name, self.clock = limiter, name, limiter.clock
        self.limit: Limit | None = None
        self.active_count = self.unsent_count = self.waiting_count = 0
        self.expiries: Counter[int] = Counter()
        self._waiters: OrderedDict[str, deque[asyncio.Future[Permit]]] = OrderedDict()
        self._has_changed = False
        self._task: asyncio.Task[None] | None = None
        self._timers: list[asyncio.TimerHandle] = []

    async def acquire_permit(self, agent_id: str) -> Permit:
        waiter: asyncio.Future[Permit] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(agent_id, deque()).append(waiter)
        self.waiting_count += 1
        self.request_exchange()
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.cancelled():
                self.waiting_count -= 1
                self.request_exchange()
            else:
                waiter.result().release()
            raise

    def count_request(self, transit_microseconds: int) -> int | None:
        """Counts a request towards the rate, if there is one, and returns its expiry."""
        if not (self.limit and self.limit.count):
            return None
        expiry = self.limit.compute_expiry(self.clock.now() + transit_microseconds)
        self.expiries[expiry] += 1
        return expiry

    def request_exchange(self) -> None:
        self._has_changed = True
        if self._task is None and not self._limiter.is_closed:
            self._limiter.busy_counter.begin()
            self._task = asyncio.create_task(self._run_exchanges())
            self._task.add_done_callback(lambda _: self._limiter.busy_counter.end())

    async def _run_exchanges(self) -> None:
        committer = self._limiter.committer
        try:
            while self._has_changed:
                # Lets requested commits start first, which a series of exchanges would otherwise delay.
                await asyncio.sleep(0)
                await committer.wait_until_not_writing()
                self._has_changed, now, grant = False, self.clock.now(), None
                expiries = {expiry: count for expiry, count in self.expiries.items() if expiry > now and count > 0}
                self.expiries = Counter(expiries)
                usage = Usage(self.active_count, self.unsent_count, expiries, self.waiting_count)
                # While the store is unavailable, the requests keep waiting.
                with contextlib.suppress(PerdureError):
                    exchange = functools.partial(exchange_usage, committer.store, self._name, usage, now)
                    self._distribute_permits(grant := await committer.run_write(exchange))
                self._set_timers(grant)
        finally:
            self._task = None

    def _distribute_permits(self, grant: Grant) -> None:
        self.limit, remaining_count = grant.limit, grant.permit_count
        while remaining_count and self._waiters:
            agent_id, waiters = self._waiters.popitem(last=False)
            if not (waiter := waiters.popleft()).done():
                self.active_count += 1
                self.unsent_count += 1
                self.waiting_count -= 1
                remaining_count -= 1
                waiter.set_result(Permit(self))
            if waiters:
                self._waiters[agent_id] = waiters
        if not self.waiting_count:
            self._waiters.clear()

    def _set_timers(self, grant: Grant | None) -> None:
        """Schedules the next exchange. `grant` is None if the latest one failed."""
        self._cancel_timers()
        loop, poll_seconds = asyncio.get_running_loop(), _POLL_SECONDS
        if grant is None:
            self._timers.append(loop.call_later(_SLOW_POLL_SECONDS, self.request_exchange))
            return
        if self.waiting_count and grant.retry_at is not None:
            delay = (grant.retry_at - self.clock.now()) / 1e6
            self._timers.append(self.clock.call_later(delay, self.request_exchange))
            poll_seconds = _SLOW_POLL_SECONDS if delay > 2 * _SLOW_POLL_SECONDS else _POLL_SECONDS
        if self.waiting_count and self._limiter.is_shared:
            self._timers.append(loop.call_later(poll_seconds, self.request_exchange))

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def close(self) -> None:
        self._cancel_timers()
        if self._task:
            self._task.cancel()


class RequestLimiter:
    def __init__(self, committer: Committer, clock: Clock, busy_counter: BusyCounter, *, is_shared: bool) -> None:
        """`is_shared` says that other hosts may use the store at the same time."""
        self.committer = committer
        self.clock = clock
        self.busy_counter = busy_counter
        self.is_shared = is_shared
        self.is_closed = False
        self._queues: dict[str, _LimitQueue] = {}

    async def acquire_permit(self, name: str, in_flight_call: InFlightCall) -> Permit:
        """Waits for a permit of the limit `name`. Meanwhile the agent's instance can be suspended."""
        queue = self._queues.get(name) or self._queues.setdefault(name, _LimitQueue(self, name))
        with in_flight_call.enter_throttled_wait():
            return await queue.acquire_permit(in_flight_call.journal.agent_id)

    def reload_limit(self, name: str) -> None:
        """Applies a changed or removed limit to the requests that wait on this host."""
        if queue := self._queues.get(name):
            queue.request_exchange()

    def close(self) -> None:
        self.is_closed = True
        for queue in self._queues.values():
            queue.close()
