"""Several hosts in this process on one database."""

import asyncio
import contextlib
import hmac
import uuid

import pytest

from perdure import StreamReset
from perdure_conformance.caching import cache_compiled_code
from perdure_conformance.stream_server import StreamServer
from perdure_conformance.waiting import wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import Host
from perdure_host.agents.references import Arguments, Target
from perdure_host.errors import Conflict, InvalidRequest, InvocationError, NotFound, Unavailable, Unreachable
from perdure_host.testing.clock import ControllableClock


class Hosts:
    def __init__(self, settings):
        # A host that is stopped or crashed releases its lease, so none has to expire.
        self.settings = settings | {"allow_net": ["127.0.0.1"], "lease_seconds": 60}
        self.running = []

    async def start(self, **settings):
        self.running.append(await Host(**self.settings | settings).__aenter__())
        return self.running[-1]

    async def stop(self, host, *, crash=False):
        self.running.remove(host)
        await (host.close(commit=False) if crash else host.__aexit__(None, None, None))

    async def wait_until_balanced(self):
        await wait_until_async(
            lambda: (
                all(map(get_shards, self.running))
                and all(not m._shards_to_release for m in map(get_membership, self.running))
            )
        )
        await wait_until_async(
            lambda: all(get_shards(host) == get_membership(host)._assigned_shards for host in self.running)
        )
        await wait_until_async(lambda: sum(len(get_shards(host)) for host in self.running) == 256)


def get_shards(host):
    return host.runtime.services.store.lease.shards


def get_membership(host):
    return host._router.membership


def name_on(host, agent_type, prefix="n"):
    names = (f"{prefix}{n}" for n in range(10_000))
    defaults = ', "eu"' if agent_type == "Callee" else ""
    return next(name for name in names if host.runtime.agent_cache.is_agent_owned(f'{agent_type}("{name}"{defaults})'))


@contextlib.asynccontextmanager
async def start_hosts(database, count, **settings):
    hosts = Hosts(database | settings)
    with cache_compiled_code():
        try:
            for _ in range(count):
                await hosts.start()
            await hosts.running[0].deploy(GUESTS / "teamwork")
            await hosts.wait_until_balanced()
            yield hosts
        finally:
            for host in hosts.running:
                await host.close()


async def test_agents_spread_and_any_host_answers_for_any(database):
    async with start_hosts(database, 3) as hosts:
        one, two, three = hosts.running
        for n, host in enumerate(hosts.running):
            results = await asyncio.gather(*(host.agent("Callee", f"c{k}").add(n) for k in range(40)))
            assert results == [list(range(n + 1))] * 40
        homes = [set(host.runtime.agent_cache.agents) for host in hosts.running]
        assert all(homes) and sum(map(len, homes)) == len(set().union(*homes)) == 40

        # Named arguments spell one agent in a way that belongs to another shard.
        for k in range(10):
            assert await two.agent("Callee", name=f"c{k}").add(3) == [0, 1, 2, 3]
        far = one.agent("Callee", name_on(three, "Callee"))
        assert await asyncio.gather(*map(far.add, range(20))) == [list(range(n + 1)) for n in range(20)]
        with pytest.raises(InvocationError, match="no such thing") as failure:
            await far.fail()
        assert failure.value.type == "KeyError" and "raise KeyError" in failure.value.traceback
        with pytest.raises(InvalidRequest, match="n"):
            await far.add("1")
        assert await far.add.with_key("k")(7) == await far.add.with_key("k")(7)
        with pytest.raises(Conflict):
            await far.add.with_key("k")(8)

        name = name_on(three, "Account")
        agent_id = f'Account("{name}")'
        for n in 1, 2:
            await one.agent("Account", name).change(f"t{n}", n)
        await two.admin.revert(agent_id)
        assert (await one.admin.state(agent_id))["balance"] == 1001
        for n in range(8):
            phantom = str(uuid.UUID(int=n))
            await one.admin.fork(agent_id, phantom=phantom)
            assert await two.agent("Account", name)[phantom].change("own", 10) == 1011
        await one.admin.delete(agent_id)
        with pytest.raises(NotFound):
            await two.admin.get(agent_id)
        assert await two.agent("Account", name).peek() == 1000


async def test_a_revision_is_in_use_everywhere_once_it_is_deployed(database):
    async with start_hosts(database, 2) as hosts:
        one, two = hosts.running
        for n in range(2, 5):
            assert await one.deploy(GUESTS / "teamwork", env={"N": str(n)}) == n
            name = name_on(two, "Account", f"r{n}-")
            await two.agent("Account", name).statement()
            assert (await two.admin.get(f'Account("{name}")'))["revision"] == n
        assert await two.deploy(GUESTS / "teamwork") == 4


async def test_calls_timers_promises_and_cycles_cross_hosts(database, server):
    async with start_hosts(database, 3) as hosts:
        one, two, three = hosts.running
        assert await three.agent("Caller", name_on(one, "Caller")).each_way(name_on(two, "Callee")) == [1, 2, 3]

        ring = [name_on(host, "Relay") for host in hosts.running]
        cycle = " -> ".join(f'Relay("{name}")' for name in [ring[2], *ring])
        assert cycle in await two.agent("Relay", ring[0]).relay([*ring[1:], ring[0]])

        owner, far = name_on(one, "Approval"), name_on(two, "Approval")
        promise = await three.agent("Approval", owner).make()
        waiting = asyncio.ensure_future(three.agent("Approval", far).wait_for(promise))
        ringing = name_on(one, "Alarm")
        await three.agent("Alarm", name_on(two, "Alarm")).set({"late": 1.5, "soon": 1.0}, server.url, ringing)
        await hosts.stop(one, crash=True)
        assert await three.admin.complete_promise(promise, '{"approved":true,"day":"2030-01-02"}')
        assert await waiting is True
        await wait_until_async(lambda: server.seen("/late"))
        assert await two.agent("Alarm", ringing).rung() == ["soon", "late"]


async def test_calls_with_no_key_happen_once_while_hosts_come_and_go(database):
    async with start_hosts(database, 1) as hosts:
        (entry,), done = hosts.running, asyncio.Event()

        async def client(name):
            count = 0
            while not done.is_set():
                count += 1
                assert await entry.agent("Account", name).change("t", 1) == 1000 + count
                await asyncio.sleep(0.02)

        async with asyncio.TaskGroup() as clients:
            for n in range(12):
                clients.create_task(client(f"a{n}"))
            for crash in False, True:
                other = await hosts.start()
                await wait_until_async(
                    lambda other=other: any(agent.is_busy for agent in other.runtime.agent_cache.agents.values())
                )
                await hosts.stop(other, crash=crash)
                await hosts.wait_until_balanced()
            done.set()


async def test_a_move_waits_for_an_effect_in_flight(database, server):
    async with start_hosts(database, 2) as hosts:
        staying, leaving = hosts.running
        name, gate = name_on(leaving, "Callee"), server.hold("/slow")
        fetching = asyncio.ensure_future(staying.agent("Callee", name).fetch(f"{server.url}/slow"))
        await wait_until_async(lambda: server.seen("/slow"))
        leaving.begin_leaving()
        await wait_until_async(lambda: len(get_shards(staying)) == 255)
        adding = asyncio.ensure_future(leaving.agent("Callee", name).add(1))
        gate.set()
        assert (await fetching, await adding, len(server.requests)) == ("/slow", [1], 1)
        assert len(get_shards(staying)) == 256


async def test_servers_run_the_agents_and_commands_take_only_what_they_name(database):
    async with start_hosts(database, 1) as hosts:
        await hosts.stop(hosts.running[0])
        first, second = await hosts.start(resume=False), await hosts.start(resume=False)
        assert await first.agent("Callee", "a").add(1) == [1]
        assert await second.agent("Callee", "a").add(2) == [1, 2]
        assert await second.agent("Callee", "b").add(1) == [1]
        assert f"{sorted(first.runtime.agent_cache.agents)}".count('"b"') == 0
        assert 0 < len(get_shards(first)) + len(get_shards(second)) <= 4
        embedded, serving = await hosts.start(), await hosts.start(serving=True)
        await wait_until_async(lambda: len(get_shards(serving)) == 256)
        assert await first.agent("Callee", "a").add(3) == [1, 2, 3]
        await hosts.stop(serving)
        await wait_until_async(lambda: len(get_shards(embedded)) == 256)


async def test_a_long_outage_delays_calls_and_loses_none(database, postgres, server):
    async with start_hosts(database, 2) as hosts:
        one, two = hosts.running
        names = [name_on(host, "Callee") for host in hosts.running]
        gates = [server.hold(f"/{name}") for name in names]
        calls = [asyncio.ensure_future(one.agent("Callee", name).fetch(f"{server.url}/{name}")) for name in names]
        await wait_until_async(lambda: len(server.requests) == 2)
        for host in hosts.running:
            host.runtime.services.store.link.timeout_seconds = 0.2
        postgres.stop()
        try:
            for gate in gates:
                gate.set()
            await wait_until_async(lambda: not one.available and not two.available)
            calls += [asyncio.ensure_future(two.agent("Callee", name).add(1)) for name in names]
            listing = asyncio.ensure_future(two.admin.agents())
            assert not (await asyncio.wait([*calls, listing], timeout=0.3))[0]
        finally:
            for host in hosts.running:
                host.runtime.services.store.link.timeout_seconds = 60
            postgres.start()
        assert await asyncio.gather(*calls) == [f"/{name}" for name in names] + [[1], [1]]
        assert len(await listing) == 2


async def test_a_revert_that_is_cut_off_is_not_repeated(database, monkeypatch):
    async with start_hosts(database, 2) as hosts:
        one, two = hosts.running
        name = name_on(two, "Account")
        for n in range(3):
            await one.agent("Account", name).change(f"t{n}", 1)
        store = two.runtime.services.store

        def commit_and_lose_the_lease(writes):
            monkeypatch.undo()
            store.commit(writes)
            store.lease.mark_lost()
            raise Unavailable("the reply was lost")

        monkeypatch.setattr(store, "commit", commit_and_lose_the_lease)
        with pytest.raises(Unavailable, match="`revert` may have run"):
            await one.admin.revert(f'Account("{name}")')
        assert await one.agent("Account", name).peek() == 1002


async def test_hosts_answer_and_trust_only_those_that_the_database_names(database):
    from perdure_host.cluster.identity import generate_identity
    from perdure_host.cluster.peers import NotReached, Peer, RpcRequest

    async with Host(**database, database_seconds=1, lease_seconds=0.5) as host:
        address, refresh = get_membership(host)._address, RpcRequest("", "", b"")
        assert address.host == "127.0.0.1"
        for wrong, error in [
            ({"token": bytes(32)}, Unavailable),
            ({"certificate": generate_identity()[1]}, NotReached),
        ]:
            with contextlib.closing(Peer(address._replace(**wrong))) as peer, pytest.raises(error):
                await peer.send_request(refresh)
        with contextlib.closing(Peer(address)) as peer:
            assert (await peer.send_request(refresh)).status == "done"

        host._router._listener.close()
        async with Host(**database, resume=False, database_seconds=1, lease_seconds=0.5) as other:
            with pytest.raises(Unreachable, match="--advertise"):
                await other.agent("Account", "a").peek()
    with pytest.raises(InvalidRequest, match="HOST:PORT"):
        await Host(**database, advertise="http://127.0.0.1:1").__aenter__()


async def test_items_and_cancellation_cross_hosts_and_outlast_the_owner(database):
    async with start_hosts(database, 2) as hosts:
        owner, other = hosts.running
        producer = other.agent("Producer", name_on(owner, "Producer"))
        relay = owner.agent("Producer", name_on(other, "Producer")).relay
        assert [item async for item in relay.stream(name_on(owner, "Producer"), 2)] == [0, 10]
        stream = producer.ask.stream()
        await anext(stream)
        await stream.cancel()
        with pytest.raises(InvocationError, match="cancelled"):
            await anext(stream)

        stream = producer.ask.stream()
        promise, pending = await anext(stream), asyncio.ensure_future(anext(stream))
        await hosts.stop(owner, crash=True)
        await other.admin.complete_promise(promise, '"yes"')
        assert [await pending, *[item async for item in stream]] == ["yes"]


async def test_any_host_takes_a_webhook_request(database, monkeypatch):
    monkeypatch.setenv("PERDURE_SECRET_KEY", "a key that only this test uses")
    async with start_hosts(database, 2) as hosts:
        owner, other = hosts.running
        target, signing_key = Target("Receiver", Arguments([name_on(owner, "Receiver")])), "a signing key for tests"
        await other.admin.set_secret("signing", signing_key, [])
        signed = {"body": "", "headers": [["x-signature", hmac.new(signing_key.encode(), b"", "sha256").hexdigest()]]}
        with pytest.raises(NotFound):
            await other.admin.receive_webhook(target, "on_event", Arguments([signed]))
        await other.admin.call(target, "list_requests", Arguments())
        with pytest.raises(InvocationError, match="PermissionError"):
            await other.admin.receive_webhook(target, "on_event", Arguments([{"body": ""}]))
        assert await other.admin.receive_webhook(target, "on_event", Arguments([signed])) == "1"


async def test_a_stream_whose_shard_moves_is_read_again_on_the_new_host(database):
    async with start_hosts(database, 2, drain_seconds=0) as hosts, StreamServer() as upstream:
        one, two = hosts.running
        stream = one.agent("Producer", name_on(two, "Producer")).download.stream(upstream.url)
        assert await anext(stream) == "start"
        await (first := await upstream.accept_request()).send(b"old\n")
        assert await anext(stream) == "old"
        await hosts.stop(two)
        await (second := await upstream.accept_request()).send(b"new\n", is_last=True)
        with pytest.raises(StreamReset):
            await anext(stream)
        assert [line async for line in stream] == ["new"]
        assert first.is_closed and first.key == second.key


async def test_retention_and_the_list_of_failures_cover_all_hosts(database):
    async with start_hosts(database, 2) as hosts:
        owner, other = hosts.running
        names = [name_on(host, "Archive") for host in hosts.running]
        for name in names:
            await other.agent("Archive", name).append.with_key("k")("x" * 100_000)
            await other.agent("Archive", name).append("y" * 100_000)
            with pytest.raises(InvocationError):
                await other.agent("Archive", name).fail(name)
            assert (await other.admin.compact(f'Archive("{name}")'))["reason"] is None
        page = await owner.admin.invocations(failed=True, since="1h", type="Archive")
        assert [summary["error"]["message"] for summary in page["invocations"]] == names[::-1]
        assert (await owner.admin.gc())["revisions"] == []
        await hosts.stop(owner, crash=True)
        assert await other.agent("Archive", names[0]).append.with_key("k")("x" * 100_000) == [100_000]
        assert await other.agent("Archive", names[0]).append() == [100_000, 100_000, 0]

        await other.agent("Expiring", "a").add()
        await hosts.stop(other)
        clock = ControllableClock(None)
        clock.jump_to(clock.now() + 8 * 86_400 * 10**6)
        later = await hosts.start(clock=clock)

        async def has_expired():
            return not await later.admin.agents(contains="Expiring")

        await wait_until_async(has_expired)
