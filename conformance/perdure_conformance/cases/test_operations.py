"""Custom durable operations and sagas."""

import base64
import threading

import pytest

from perdure_conformance.server import Reply
from perdure_conformance.waiting import TIMEOUT_SECONDS
from perdure_host import InvocationError, PerdureError


async def can_replay(world):
    """Recovery compares each result, so an agent that responds after a crash has replayed to the same results."""
    await world.crash()
    return await world.agent("Shop").steps(1) == 1


@pytest.mark.rule("D4")
async def test_results_and_declared_errors_are_recorded(world, server, data_directory):
    await world.deploy("effects")
    shop = world.agent("Shop")
    assert "amount=Decimal('1.10'), lines=(1, 2)" in await shop.pay(server.url, "paid")
    assert await shop.pay(server.url, "expired") == "('Expired', ('o-1', 402), {'amount': Decimal('1.10')})"
    first = (await world.oplog(world.id("Shop"), "start"))[0]
    assert (first["function"], first["effect"]) == ("charge", "write-remote")
    assert first["request"] == {"url": server.url, "outcome": "paid"}
    assert await can_replay(world)
    assert [request.headers["Authorization"] for request in server.requests] == ["hunter2"] * 2
    assert not any(b"hunter2" in path.read_bytes() for path in data_directory.rglob("*") if path.is_file())


@pytest.mark.rule("D4")
async def test_cookies_and_settings_that_a_body_changed_are_there_after_replay(world, server):
    server.routes["/login"] = lambda _: Reply(headers={"Set-Cookie": "session=7"})
    await world.deploy("effects")
    assert await world.agent("Shop").in_passing(f"{server.url}/login") == ["200", "7", "/tmp", "ada"]
    assert await can_replay(world)
    assert [request.method for request in server.requests] == ["POST", "GET"]


@pytest.mark.rule("O10")
async def test_a_peers_deeply_nested_json_is_an_exception_and_no_trap(world):
    await world.deploy("effects")
    with pytest.raises(InvocationError) as raised:
        await world.agent("Shop").nested(1_000_000)
    assert raised.value.type == "RecursionError"
    assert await can_replay(world)


@pytest.mark.rule("D4", "O16")
async def test_text_of_any_length_is_restored_as_it_was(world):
    await world.deploy("effects")
    for text in ("", 'a"\\\n', "é\x00", "\ud800", "text:", "{"):
        for times in (1, 1025, 70_000):
            assert await world.agent("Shop").text(text, times)
    assert await world.agent("Shop").text("long " * 20_000, 1)
    assert await can_replay(world)


@pytest.mark.rule("D4", "G1")
async def test_an_outcome_over_the_limit_is_an_error(world):
    await world.start(max_payload_bytes=100_000)
    await world.deploy("effects")
    with pytest.raises(PerdureError, match=r"over the limit of 100,000"):
        await world.agent("Shop").length(50_001)
    await world.start(max_payload_bytes=1_000_000)
    assert await world.agent("Shop").length(50_001) == 50_001


@pytest.mark.rule("D4", "F1")
async def test_a_file_that_a_body_wrote_is_there_when_the_body_is_skipped(world, server):
    await world.deploy("effects")
    server.routes["/"] = lambda request: Reply(bytes(range(256)) * 1000)
    await world.agent("Shop").download(server.url + "/")
    await world.admin.crash(world.id("Shop"))
    assert base64.b64decode(await world.agent("Shop").read()) == bytes(range(256)) * 1000
    assert len(server.requests) == 1


@pytest.mark.rule("D4", "S8")
async def test_what_a_skipped_body_drew_does_not_shift_later_draws(world):
    await world.deploy("effects")
    draws = []
    for arguments in [(1, None), (0, None), (700, None), (5000, None), (1, 7), (623, None), (1, None)]:
        draws += await world.agent("Dice").roll(*arguments)
        await world.wait_until_idle()
        await world.admin.crash(world.id("Dice"))
    assert len(set(draws)) == len(draws)
    assert not await world.oplog(world.id("Dice"), "snapshot-rejected")
    assert await world.admin.verify(world.id("Dice")) == []


@pytest.mark.rule("D4", "D6")
async def test_a_body_that_changes_what_is_not_recorded_gets_an_error(world):
    await world.deploy("effects")
    shop = world.agent("Shop")
    assert await shop.total() == 0
    for how, words in {
        "field": "self.orders",
        "database": "self.database",
        "global": "self.orders",
        "argument": "changed its arguments",
        "helper": "attributes of its Helper",
        "task": "a task outside itself",
        "result": "returned a bad value",
    }.items():
        assert words in await shop.misuse(how)
    total = await shop.total()
    assert await can_replay(world)
    assert await world.agent("Shop").total() == total


@pytest.mark.rule("D5")
async def test_an_undeclared_error_abandons_the_operation_and_repeats_nothing(world, server):
    await world.deploy("effects")
    assert "LookupError" in await world.agent("Shop").pay(server.url, "undeclared")
    assert [end.get("abandoned") for end in await world.oplog(world.id("Shop"), "operation-end")] == ["LookupError"]
    assert await can_replay(world)
    assert len(server.requests) == 1


@pytest.mark.rule("D5", "D6", "O6")
async def test_nested_operations_run_again_with_the_same_keys_after_any_crash(world, server):
    await world.deploy("effects")
    async for point in world.each_crash():
        server.requests.clear()
        urls = f"{server.url}/{world.name}/first", f"{server.url}/{world.name}/second"
        receipts = await world.retry_across_crashes(lambda urls=urls: world.agent("Shop").checkout.with_key("k")(*urls))
        sent = {(request.path, request.key) for request in server.requests if world.name in request.path}
        keys = {key for _, key in sent} | {receipt["key"] for receipt in receipts}
        assert (len(sent), len(keys)) == (3, 5), point
        count = len(server.requests)
        await world.retry_across_crashes(lambda: world.admin.crash(world.id("Shop")))
        assert await world.retry_across_crashes(lambda: world.agent("Shop").steps(1)) == 1
        assert len(server.requests) == count, point


@pytest.mark.rule("D5")
async def test_an_operation_that_is_abandoned_after_a_crash_replays_its_last_attempt(world, server):
    await world.deploy("effects")
    async for point in world.each_crash():
        url = f"{server.url}/{world.name}"
        assert "LookupError" in await world.retry_across_crashes(
            lambda url=url: world.agent("Shop").pay.with_key("k")(url, "undeclared")
        )
        count = len(server.seen(f"/{world.name}"))
        await world.retry_across_crashes(lambda: world.admin.crash(world.id("Shop")))
        assert await world.retry_across_crashes(lambda: world.agent("Shop").steps(1)) == 1
        assert len(server.seen(f"/{world.name}")) == count <= 2, point


@pytest.mark.rule("D6")
async def test_operations_among_other_tasks_replay(world, server):
    await world.deploy("effects")
    events = await world.agent("Shop").overlap(server.url + "/")
    assert (len(events), events.count("[200, 200]")) == (5, 2)
    await world.agent("Shop").leave_task(f"{server.url}/never")
    assert await world.agent("Shop").unrelated_timeout(server.url) == [200]
    assert await can_replay(world)
    assert (len(server.requests), server.seen("/never")) == (8, [])


@pytest.mark.rule("D6", "D10")
async def test_a_timeout_around_an_operation_cancels_its_body(world, server):
    await world.deploy("effects")
    released = threading.Event()
    server.routes["/"] = lambda request: released.wait(TIMEOUT_SECONDS) and None
    for through in ("await", "gather", "group"):
        assert await world.agent("Shop").time_out(server.url + "/", through) == "timed out"
    released.set()
    assert await can_replay(world)
    assert len(server.requests) <= 3


def build_trip(server, name, fails):
    for path in fails:
        server.routes[f"/{name}/{path}"] = lambda request: Reply(status=500)
    return [(f"{server.url}/{name}/{step}", f"{server.url}/{name}/undo-{step}") for step in ("flight", "hotel", "car")]


def list_effects(server, name):
    """What a peer that honours idempotency keys has done, in order."""
    first_seen = {request.key: request.path for request in server.requests if name in request.path}
    return [path.rpartition("/")[2] for path in first_seen.values()]


@pytest.mark.rule("D7")
@pytest.mark.parametrize("method", ["book", "book_async"])
async def test_a_saga_undoes_newest_first_and_tries_every_compensation(world, server, method):
    await world.deploy("effects")
    book = getattr(world.agent("Trip"), method)
    assert await book(build_trip(server, "good", [])) == "booked"
    assert list_effects(server, "good") == ["flight", "hotel", "car"]
    assert await book(build_trip(server, "bad", ["car", "undo-hotel"])) == "1 not undone"
    assert list_effects(server, "bad") == ["flight", "hotel", "car", "undo-hotel", "undo-flight"]


@pytest.mark.rule("D7")
@pytest.mark.parametrize("method", ["book", "book_async"])
async def test_a_saga_resumes_after_a_crash_at_any_point(world, server, method):
    await world.deploy("effects")
    async for point in world.each_crash():
        steps = build_trip(server, world.name, ["car"])
        outcome = await world.retry_across_crashes(
            lambda steps=steps: getattr(world.agent("Trip"), method).with_key("k")(steps)
        )
        assert outcome == "undone"
        assert list_effects(server, world.name) == ["flight", "hotel", "car", "undo-hotel", "undo-flight"], point
        assert sum(world.name in request.path for request in server.requests) <= 6, point
