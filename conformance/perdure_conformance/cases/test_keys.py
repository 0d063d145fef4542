"""Idempotency keys, against a peer that honours them and compares payloads."""

import asyncio
import json
import random
import shutil
import uuid
from collections import Counter

import pytest

from perdure_conformance.faults import CrashPoint
from perdure_conformance.server import Reply

STYLES = ["host", "body", "generated"]


def list_payments(server):
    """Returns the invoice of each payment that the peer has applied. Fails if one key came with two payloads."""
    payments = {}
    for request in server.seen("/pay"):
        assert payments.setdefault(request.key, json.loads(request.body)) == json.loads(request.body), request.key
    return list(payments.values())


def serve_unpaid(server, invoices):
    def list_unpaid(request):
        return Reply(json.dumps([invoice for invoice in invoices if invoice not in list_payments(server)]).encode())

    server.routes["/unpaid"] = list_unpaid


async def copy_store(world, source, target):
    """Stands for a backup or a standby that lags, and in the other direction for a restore or a failover."""
    await world.kill()
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)
    await world.start()


async def crash_during_payment(world, server, call):
    """Crashes the host while the peer, which has applied the call's first payment, holds the response."""
    count, gate = len(server.requests), server.hold("/pay")
    pending = asyncio.ensure_future(call())
    while not any(request.path == "/pay" for request in server.requests[count:]):
        assert not pending.done(), pending.result()
        await asyncio.sleep(0.005)
    pending.cancel()
    await world.kill()
    gate.set()


@pytest.mark.rule("O6")
@pytest.mark.parametrize("style", STYLES)
async def test_after_a_restore_only_a_repeated_request_gets_a_used_key(world, server, data_directory, tmp_path, style):
    await world.deploy("recovery.py")
    await world.agent("Invoices").pay(server.url, "A", style)
    await copy_store(world, data_directory, tmp_path / "backup")
    for invoice in "BCB":
        await world.agent("Invoices").pay(server.url, invoice, style)
        await copy_store(world, tmp_path / "backup", data_directory)
    for invoice in "DE":
        await world.agent("Invoices").select(invoice)
        await world.agent("Invoices").pay(server.url, "", style)
        await copy_store(world, tmp_path / "backup", data_directory)
    assert list_payments(server) == list("ABCDE")


@pytest.mark.rule("O6")
@pytest.mark.parametrize("style", STYLES)
async def test_an_agent_that_is_created_again_after_a_restore_keeps_its_keys(
    world, server, data_directory, tmp_path, style
):
    await world.deploy("recovery.py")
    await copy_store(world, data_directory, tmp_path / "backup")
    await world.agent("Invoices").pay.with_key("k")(server.url, "A", style)
    await copy_store(world, tmp_path / "backup", data_directory)
    await world.agent("Invoices").pay.with_key("k")(server.url, "A", style)
    assert list_payments(server) == ["A"]
    await world.admin.delete(world.id("Invoices"))
    await world.agent("Invoices").pay.with_key("k")(server.url, "A", style)
    assert list_payments(server) == ["A", "A"]


@pytest.mark.rule("O6", "U8")
async def test_a_key_from_the_random_module_is_new_after_a_restore_a_revert_or_a_fork(
    world, server, data_directory, tmp_path
):
    await world.deploy("recovery.py")
    await world.agent("Invoices").pay(server.url, "A", "drawn")
    await copy_store(world, data_directory, tmp_path / "backup")
    await world.agent("Invoices").pay(server.url, "B", "drawn")
    await copy_store(world, tmp_path / "backup", data_directory)
    await world.agent("Invoices").pay(server.url, "C", "drawn")
    await world.admin.revert(world.id("Invoices"))
    await world.admin.fork(world.id("Invoices"), phantom=(phantom := str(uuid.uuid4())))
    await world.agent("Invoices").pay(server.url, "D", "drawn")
    await world.agent("Invoices")[phantom].pay(server.url, "E", "drawn")
    assert list_payments(server) == list("ABCDE")


@pytest.mark.rule("O6")
async def test_a_generated_key_follows_what_the_invocation_has_read(world, server, data_directory, tmp_path):
    serve_unpaid(server, "AB")
    await world.deploy("recovery.py")
    await world.agent("Invoices").select("")
    await copy_store(world, data_directory, tmp_path / "backup")
    for _ in range(2):
        await world.agent("Invoices").pay_first_unpaid(server.url)
        await copy_store(world, tmp_path / "backup", data_directory)
    assert list_payments(server) == ["A", "B"]


@pytest.mark.rule("O6", "D1")
async def test_equal_requests_get_distinct_keys_after_any_crash(world, server):
    await world.deploy("recovery.py")
    async for point in world.each_crash():
        server.requests.clear()
        await world.retry_across_crashes(lambda: world.agent("Invoices").pay_equal_amounts.with_key("k")(server.url))
        assert list_payments(server) == ["equal"] * 4, point


@pytest.mark.rule("D5", "O6")
@pytest.mark.parametrize(("method", "expected"), [("pay_unpaid", ["A", "B"]), ("pay_with_own_key", ["own"])])
async def test_a_body_that_a_crash_cut_off_resumes_from_its_recorded_calls(world, server, method, expected):
    serve_unpaid(server, "AB")
    await world.deploy("recovery.py")

    def call():
        return getattr(world.agent("Invoices"), method).with_key("k")(server.url)

    await crash_during_payment(world, server, call)
    await world.start()
    await call()
    assert list_payments(server) == expected
    assert len(server.seen("/unpaid")) <= 1


@pytest.mark.rule("D5", "D3")
async def test_a_crash_does_not_renew_the_retry_budget_of_a_body(world, server):
    server.routes["/poll"] = lambda request: Reply(status=503)
    await world.deploy("recovery.py")
    async for point in world.each_crash():
        assert await world.retry_across_crashes(lambda: world.agent("Invoices").poll.with_key("k")(server.url)) == 503
        assert len(await world.retry_across_crashes(lambda: world.oplog(world.id("Invoices"), "attempt"))) == 3, point


@pytest.mark.rule("O6", "U8")
@pytest.mark.parametrize("seed", range(3))
async def test_each_request_has_one_key_and_each_key_one_request(world, server, data_directory, tmp_path, soak, seed):
    generator, backup = random.Random(seed), tmp_path / "backup"
    await world.deploy("recovery.py")
    await world.agent("Invoices").select("")
    await copy_store(world, data_directory, backup)
    phantoms, backed_up_phantoms = [None], [None]
    invoices, calls_since_backup = [], []

    def pay(phantom, invoice, style, key):
        agent = world.agent("Invoices")
        method = (agent[phantom] if phantom else agent).pay
        return (method.with_key(key) if key else method)(server.url, invoice, style)

    for number in range(400 if soak else 25):
        phantom, invoice = generator.choice(phantoms), f"invoice-{number}"
        agent_id = world.id("Invoices") + (f"[{phantom}]" if phantom else "")
        call = phantom, invoice, generator.choice(STYLES), invoice
        event = generator.choice(["call", "unkeyed call", "crash", "backup", "restore", "revert", "fork"])
        if event == "unkeyed call":
            await pay(*call[:3], None)
        elif event == "backup":
            await crash_during_payment(world, server, lambda call=call: pay(*call))
            await copy_store(world, data_directory, backup)
            backed_up_phantoms, calls_since_backup = list(phantoms), []
            await pay(*call)
        elif event == "restore":
            await copy_store(world, backup, data_directory)
            phantoms = list(backed_up_phantoms)
            # Clients repeat the calls that the restore lost, in any order.
            for lost in generator.sample(calls_since_backup, len(calls_since_backup)):
                await pay(*lost)
            await world.wait_until_idle()
            continue
        elif event == "fork":
            phantoms.append(str(uuid.UUID(int=generator.getrandbits(128))))
            await world.admin.fork(agent_id, phantom=phantoms[-1])
            continue
        elif event == "revert":
            await pay(*call[:3], None)
            await world.admin.revert(agent_id, invocations=1)
        else:
            if event == "crash":
                world.faults.commits = 0
                world.faults.point = CrashPoint(generator.randint(1, 3), generator.random() < 0.5)
            await world.retry_across_crashes(lambda call=call: pay(*call))
            world.faults.point = None
            if world.faults.dead.is_set():
                await world.crash()
            if phantom in backed_up_phantoms:
                calls_since_backup.append(call)
        invoices.append(invoice)
    assert Counter(list_payments(server)) == Counter(invoices)
