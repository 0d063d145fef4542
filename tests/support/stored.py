"""Writes fixtures/stored/<format version>, once for each version: cd tests && python -m support.stored

Components are too large to keep, so the directory lacks them. It has the text of one that needs no build.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import sqlite3
import tempfile
import uuid
from pathlib import Path

from perdure_conformance.components import RAW, write_raw
from perdure_conformance.server import Reply, Server
from perdure_conformance.stream_server import StreamServer
from perdure_conformance.waiting import wait_until_async
from perdure_conformance.world import HostFixture
from perdure_host.api.views import KINDS
from perdure_host.errors import InvocationError
from perdure_host.storage.store import FORMAT_VERSION
from support import FIXTURES

STORED = FIXTURES / "stored"
SECRET_KEY = "the key of the stored folders"
FORK = uuid.UUID(int=1)
LARGE = "l" * 70_000
VERDICT = json.dumps({"approved": True, "day": "2030-01-02"})
_LONGEST_SHOWN = 200
_CENTURY_SECONDS = 100 * 365 * 86_400


def _truncate_value(value):
    text = json.dumps(value)
    return value if len(text) <= _LONGEST_SHOWN else f"sha256:{hashlib.sha256(text.encode()).hexdigest()[:16]}"


async def all_entries(world):
    """Each agent's oplog as it is shown, with a hash for each long value."""
    oplogs = {agent["id"]: await world.oplog(agent["id"]) for agent in await world.admin.agents()}
    return [
        {"agent": agent} | {name: _truncate_value(value) for name, value in entry.items()}
        for agent, entries in oplogs.items()
        for entry in entries
    ]


async def _write_core_agents(world, server):
    admin, ledger = world.admin, world.id("Ledger")
    await world.deploy("core")
    server.routes["/large"] = lambda request: Reply(LARGE.encode())
    server.hold("/flaky", answer=False).set()
    await world.agent("Payer").order(server.url)
    for path in ("large", "flaky"):
        await world.agent("Payer").request("GET", f"{server.url}/{path}")
    await world.agent("Counter").increment.with_key("first")(5)
    for failing in (world.agent("Counter").fail("on purpose"), world.agent("Glutton").trap("exit")):
        with contextlib.suppress(InvocationError):
            await failing
    await admin.interrupt(world.id("Counter"))
    await admin.resume(world.id("Counter"))
    await admin.interrupt(world.id("Counter"))
    await world.agent("Counter").increment.with_key("queued").send(10)

    await admin.set_config(world.name, "spoil")
    for number in (1, 2):
        await world.agent("Ledger").add(number, server.url)
    await world.wait_until_idle()
    await admin.set_config(world.name, None)
    await admin.crash(ledger)
    await world.agent("Ledger").add(3, server.url)
    await admin.update(ledger, 99)
    await admin.update(ledger, await world.deploy("core", env={"UNUSED": "1"}), "manual")
    for number in (4, 5):
        await world.agent("Ledger").add(number, server.url)
    await world.wait_until_idle()
    await admin.fork(ledger, None, str(FORK))
    await admin.revert(ledger)


async def _write_state_agents(world):
    await world.deploy("state")
    await world.agent("Values").keep(await world.agent("Values").sample())
    await world.agent("Blob").fill(2000)
    await world.agent("Index").add("one")
    on_disk = world.agent("Notes", world.name, "/notes.db")
    await on_disk.add("saved")
    await on_disk.add("uncommitted", commit=False)


async def _write_messaging_agents(world):
    await world.deploy("teamwork")
    await world.agent("Alarm").set({"soon": 0.001, "cancelled": _CENTURY_SECONDS, "late": _CENTURY_SECONDS})
    await wait_until_async(world.agent("Alarm").rung)
    await world.agent("Alarm").cancel("cancelled")
    await world.admin.complete_promise(await world.agent("Approval").make(), VERDICT)
    await world.agent("Approval").make()
    await world.agent("Approval").wait.with_key("waiting").send()


async def _write_streaming_agents(world, server):
    await world.deploy("effects", env={"VERSION": "patched"})
    await world.agent("Refunds").refund(server.url, 5, False)
    async with StreamServer() as peer:
        read = world.agent("Reader").read.with_key("rewound")
        await read.send("perdure", peer.url)
        await (await peer.accept_request()).send(b"first\n")
        await wait_until_async(world.agent("Reader").get_lines)
        await world.admin.crash(world.id("Reader"))
        await (await peer.accept_request()).send(b"second\n", is_last=True)
        await read("perdure", peer.url)


async def _write_compacted_agent(world):
    archive = world.agent("Archive")
    await archive.append("dropped")
    await archive.generate.with_key("items")(3)
    await archive.create_promise(True)
    await archive.append("")
    await world.wait_until_idle()
    assert (await world.admin.compact(world.id("Archive")))["reason"] is None
    await archive.wait_for_promises.with_key("cancelled").send()
    await world.wait_until_idle()
    await world.admin.cancel(world.id("Archive"), "cancelled", running=True)
    await world.wait_until_idle()


async def _write_file_agents(world, server, scratch):
    (scratch / "shipped").write_text("shipped\n")
    await world.deploy("files/app.py", files=[f"{scratch / 'shipped'}:/shipped"])
    server.routes["/report"] = lambda request: Reply(b"report")
    await world.agent("Replayed").download(f"{server.url}/report", "/got/it")
    await world.agent("Snapshotted").write("/folder/written", "written")


async def _write(directory, scratch, server):
    world = HostFixture({"data": scratch / "data", "allow_net": ["127.0.0.1"]})
    world.name = "a"
    await world.deploy(write_raw(scratch), env={"url": server.url})
    await world.agent("Raw").act()
    await _write_state_agents(world)
    await _write_streaming_agents(world, server)
    await _write_messaging_agents(world)
    await _write_compacted_agent(world)
    await _write_file_agents(world, server, scratch)
    await _write_core_agents(world, server)
    await world.admin.set_config("greeting", "héllo")
    await world.admin.set_secret("payments", "not-a-real-secret", ["127.0.0.1"])
    await world.admin.set_retry_rule("busy", "exponential('100ms').max_retries(5)", "status_in(503)")
    await world.admin.create_token("reader")
    await world.wait_until_idle()
    entries = await all_entries(world)
    components = {revision.record.component for revision in world.host.runtime.catalog.list_revisions()}
    await world.stop()
    missing = set(KINDS) - {entry["kind"] for entry in entries}
    assert not missing, f"nothing here makes entries of these kinds: {missing}"

    shutil.copytree(scratch / "data/content", directory / "data/content", ignore=lambda *_: components)
    with contextlib.closing(sqlite3.connect(scratch / "data/perdure.db")) as database:
        database.execute("VACUUM")
    for name in "perdure.db", "watermarks":
        shutil.copy(scratch / "data" / name, directory / "data")
    (directory / "raw.wat").write_text(RAW, encoding="utf-8")
    (directory / "entries.jsonl").write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))


if __name__ == "__main__":
    os.environ["PERDURE_SECRET_KEY"] = SECRET_KEY
    if (target := STORED / str(FORMAT_VERSION)).exists():
        raise SystemExit(f"{target} exists, and a stored directory never changes")
    with tempfile.TemporaryDirectory() as temporary, Server() as peer:
        asyncio.run(_write(target, Path(temporary), peer))
