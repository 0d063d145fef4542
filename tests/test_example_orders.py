"""`examples/orders.py` against a local shop, and `make demo`."""

import subprocess
import sys

from perdure_conformance.server import Reply
from perdure_conformance.waiting import wait_until, wait_until_async
from support import EXAMPLES

ORDERS = EXAMPLES / "orders.py"


def list_paths(server):
    return [request.path for request in server.requests]


async def open_shop(world, server):
    await world.deploy(ORDERS, as_overlay=True)
    await world.admin.set_config("shop_url", server.url)
    await world.agent("Stock", "tea").restock(10)


async def get_approval_id(order):
    return (await order.status())["approval"]


async def test_a_rejection_a_timeout_and_a_failed_step_are_undone(world, server):
    await open_shop(world, server)
    rejected, late, unshipped = (world.agent("Order", number) for number in "123")
    server.routes["/ship"] = lambda request: Reply(status=500)
    for order, verdict in ((rejected, "false"), (unshipped, "true")):
        await order.place.with_key("k").send("tea", 2)
        promise = await wait_until_async(lambda order=order: get_approval_id(order))
        assert await world.agent("Stock", "tea").available() == 8
        await world.admin.complete_promise(promise, verdict)
        assert (await order.place.with_key("k")("tea", 2)).startswith("cancelled")
    assert await late.place("tea", 2, patience_seconds=0.01) == "cancelled: no result came within 0.01 s"
    assert await world.agent("Order", "4").place("tea", 11) == "cancelled: ValueError: cannot reserve 11 of 10"
    assert list_paths(server) == ["/charge", "/refund", "/charge", "/ship", "/refund", "/charge", "/refund"]
    assert await world.agent("Stock", "tea").available() == 10


def test_an_order_survives_a_kill_and_is_approved_from_the_command_line(perdure, server):
    place = 'Order("1").place("tea", 2)'
    perdure("config", "set", "shop_url", server.url)
    assert perdure.json("run", ORDERS, 'Stock("tea").restock(10)') == [10]
    process = perdure.start("call", place)
    wait_until(lambda: "promises.join" in perdure("agent", "oplog", 'Order("1")').stdout if server.requests else None)
    process.kill()
    process.wait()
    [status] = perdure.json("call", 'Order("1").status()')
    assert status["step"] == "awaiting approval"
    assert "expected bool" in perdure("promise", "complete", status["approval"], '"yes"', status=2).stderr
    assert "pending" in perdure("promise", "complete", status["approval"], "true").stderr
    assert "already" in perdure("promise", "complete", status["approval"], "false", status=1).stderr
    assert perdure.json("call", place) == ["shipped"]
    assert list_paths(server) == ["/charge", "/ship"]


def test_the_demo_shows_each_invoice_paid_once():
    shown = subprocess.run([sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True, timeout=600)
    assert shown.returncode == 0, shown.stdout + shown.stderr
    assert "kill -KILL" in shown.stdout and "Joining the unfinished call" in shown.stderr
    assert [shown.stdout.count(f"invoice {n} paid") for n in range(1, 7)] == [1] * 6
