"""Limits, schedules and traces with several hosts on one database."""

import asyncio
import contextlib
import itertools
import threading
import time

from perdure_conformance.caching import cache_compiled_code
from perdure_conformance.server import Reply
from perdure_conformance.trace_receiver import TraceReceiver
from perdure_conformance.waiting import wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import Host
from perdure_host.storage.limits import Usage, exchange_usage
from support.stores import open_leased_store


@contextlib.asynccontextmanager
async def start_two_hosts(database):
    """Yields the hosts, and for each the names of `Fetcher` agents that it owns."""
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(cache_compiled_code())
        hosts = [await stack.enter_async_context(Host(**database, allow_net=["127.0.0.1"])) for _ in range(2)]
        await wait_until_async(
            lambda: (
                all(host.runtime.store.lease.shards for host in hosts)
                and all(host.runtime.store.lease.shards == host._router.membership._assigned_shards for host in hosts)
                and sum(len(host.runtime.store.lease.shards) for host in hosts) == 256
            )
        )
        # The other host owns the scheduled agent, and has not loaded the revision yet.
        await next(host for host in hosts if not host.runtime.agent_cache.is_agent_owned("Nightly()")).deploy(
            GUESTS / "scheduled.py"
        )
        owned_names = [
            [f"f{n}" for n in range(100) if host.runtime.agent_cache.is_agent_owned(f'Fetcher("f{n}")')]
            for host in hosts
        ]
        yield hosts, owned_names


async def test_limits_hold_at_the_peer_over_two_hosts_and_neither_starves(database, server):
    arrivals, active_counts, lock = [], [0], threading.Lock()

    def respond_slowly(request):
        with lock:
            arrivals.append((time.monotonic(), request.path))
            active_counts.append(active_counts[-1] + 1)
        time.sleep(0.05)
        with lock:
            active_counts.append(active_counts[-1] - 1)
        return Reply()

    server.routes["/"] = respond_slowly
    async with start_two_hosts(database) as (hosts, names):
        assert (await hosts[0].admin.get("Nightly()"))["timers"] == 1
        await hosts[0].admin.set_limit("127.0.0.1", "12/s", 2)
        calls = [hosts[0].agent("Fetcher", names[n][0]).fetch(f"{server.url}/?{n}", 24) for n in range(2)]
        assert await asyncio.gather(*calls) == [[200] * 24] * 2
    assert max(active_counts) == 2
    assert min(later - earlier for (earlier, _), (later, _) in zip(arrivals, arrivals[12:], strict=False)) > 0.99
    assert len(list(itertools.groupby(path for _, path in arrivals))) > 4


async def test_a_host_keeps_its_slots_until_its_lease_expires(database, server):
    async with start_two_hosts(database) as (hosts, names):
        await hosts[0].admin.set_limit("127.0.0.1", None, 1)
        with contextlib.closing(open_leased_store(**database, lease_seconds=600)) as store:
            assert exchange_usage(store, "127.0.0.1", Usage(waiting_count=1), 0).permit_count == 1
            fetcher = hosts[0].agent("Fetcher", names[0][0])
            await fetcher.fetch.send(server.url)
            await wait_until_async(lambda: hosts[0].runtime.has_waiting_host_call("http.start"))
            await asyncio.sleep(0.3)
            assert not server.requests
            expire = "UPDATE hosts SET expires = now() - interval '1 s', lease = '0 s' WHERE name = ?"
            store.link.fetch_rows(expire, [store.host_name])
            await wait_until_async(lambda: server.requests)


async def test_a_trace_continues_on_the_host_of_the_callee(database, monkeypatch):
    with TraceReceiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        async with start_two_hosts(database) as (hosts, names):
            assert await hosts[1].agent("Fetcher", names[0][0]).call_flaky(names[1][0]) == 3
    [root] = receiver.list_spans("Fetcher.call_flaky")
    call_ids = {span.span_id for span in receiver.list_spans("call Fetcher.count")}
    callees = receiver.list_spans("Fetcher.count")
    assert len(callees) == 3
    assert all(span.trace_id == root.trace_id and span.parent_span_id in call_ids for span in callees)
