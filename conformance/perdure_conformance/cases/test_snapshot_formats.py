"""Payloads as they are stored, and managed databases."""

import email
import email.policy
import json
import random
import sqlite3

import pytest

from perdure_conformance.components import write_saving

ANONYMOUS = {"tag": "anonymous"}


async def read_newest_snapshot(world, agent_id):
    await world.wait_until_idle()
    return await world.admin.snapshot(agent_id)


def parse_parts(mime_type, payload):
    message = email.message_from_bytes(
        f"Content-Type: {mime_type}\r\n\r\n".encode() + payload, policy=email.policy.HTTP
    )
    assert message.get_content_type() == "multipart/mixed" and not message.defects
    return {
        part.get_param("name", header="Content-Disposition"): (part.get_content_type(), part.get_payload(decode=True))
        for part in message.iter_parts()
    }


def rows(image, table):
    database = sqlite3.connect(":memory:")
    database.deserialize(image)
    return database.execute(f"select * from {table}").fetchall()


@pytest.mark.rule("S12", "S17")
async def test_a_typed_payload_is_json_that_the_oplog_shows(world):
    await world.deploy("state")
    await world.agent("Ledger").add(2)
    mime_type, payload = await read_newest_snapshot(world, world.id("Ledger"))
    assert mime_type == "application/json"
    assert json.loads(payload) == {"version": 1, "principal": ANONYMOUS, "state": {"entries": [0, 2]}}
    [entry] = await world.oplog(world.id("Ledger"), "snapshot")
    assert (entry["mime_type"], entry["state"]) == (mime_type, {"entries": [0, 2]})


@pytest.mark.rule("S12", "S5")
async def test_a_bytes_payload_has_the_principal_and_then_the_bytes_of_async_hooks(world):
    await world.deploy("state")
    await world.agent("Blob").fill(3_000_000)
    mime_type, payload = await read_newest_snapshot(world, world.id("Blob"))
    end = 5 + int.from_bytes(payload[1:5])
    assert (mime_type, payload[0], json.loads(payload[5:end])) == ("application/octet-stream", 2, ANONYMOUS)
    assert payload[end:] == random.Random(3_000_000).randbytes(3_000_000)
    assert "state" not in (await world.oplog(world.id("Blob"), "snapshot"))[0]
    await world.crash()
    assert await world.agent("Blob").size() == 3_000_000


@pytest.mark.rule("S13", "S14", "S16")
async def test_the_email_parser_reads_a_multipart_payload(world):
    await world.deploy("state")
    await world.agent("Index").add("one")
    parts = parse_parts(*await read_newest_snapshot(world, world.id("Index")))
    assert list(parts) == ["state", "part:empty", "part:index", "db:db"]
    assert parts["state"][0] == "application/json"
    assert json.loads(parts["state"][1]) == {"version": 1, "principal": ANONYMOUS, "state": {"revision": 1}}
    assert parts["part:empty"] == ("application/octet-stream", b"")
    assert parts["part:index"] == ("text/plain", b"one\r\n")
    assert (parts["db:db"][0], rows(parts["db:db"][1], "words")) == ("application/x-sqlite3", [("one",)])
    assert (await world.oplog(world.id("Index"), "snapshot"))[0]["state"] == {"revision": 1}
    await world.crash()
    assert await world.agent("Index").add("two") == [2, "one\r\ntwo\r\n", 2]
    assert (await world.admin.get(world.id("Index")))["recovery"]["replayed"] == 0


@pytest.mark.rule("S13")
async def test_a_body_may_hold_the_boundary_of_an_earlier_payload(world):
    await world.deploy("state")
    await world.agent("Index").add("one")
    delimiter = "--" + (await read_newest_snapshot(world, world.id("Index")))[0].partition("boundary=")[2]
    await world.agent("Index").add(delimiter)
    parts = parse_parts(*await read_newest_snapshot(world, world.id("Index")))
    assert parts["part:index"][1] == f"one\r\n{delimiter}\r\n".encode()


@pytest.mark.rule("S14")
async def test_part_names_and_content_types_are_checked(world):
    await world.deploy("state")
    check = world.agent("Index").check
    for name in ("state", "__proto__", "A.b-c"):
        assert await check(name, "Text/Plain", name, "text/plain") is None
    assert "part name" in await check(".a", "text/plain", ".a", "text/plain")
    assert "content type" in await check("a", "text/plain; charset=utf-8", "a", "text/plain")
    assert "no part 'A'" in await check("a", "text/plain", "A", "text/plain")
    assert "not text/html" in await check("a", "text/plain", "a", "text/html")


@pytest.mark.rule("S16")
@pytest.mark.parametrize("path", [":memory:", "", "/notes.db"])
async def test_a_database_is_an_image_or_a_listed_file(world, path):
    await world.deploy("state")
    notes = f'Notes("{world.name}", "{path}")'
    await world.agent("Notes", world.name, path).add("one")
    mime_type, payload = await read_newest_snapshot(world, notes)
    if path.startswith("/"):
        assert json.loads(payload)["fileDatabases"] == {"db": path}
    else:
        parts = parse_parts(mime_type, payload)
        assert rows(parts["db:db"][1], "notes") == [("one",)]
        assert "fileDatabases" not in json.loads(parts["state"][1])
    await world.crash()
    assert await world.agent("Notes", world.name, path).add("two") == [["one", "two"], 1]
    await world.wait_until_idle()
    assert (await world.admin.get(notes))["recovery"]["replayed"] == 0
    assert await world.admin.verify(notes) == []


@pytest.mark.rule("S16")
async def test_a_database_that_would_not_are_restored_fails_the_save(world):
    await world.deploy("state")
    spoilers = {
        "transaction": lambda notes: notes.add("one", commit=False),
        "attached": lambda notes: notes.run("attach ':memory:' as other"),
        "closed": lambda notes: notes.close(),
        "cursor": lambda notes: notes.keep_cursor(),
    }
    for number, (reason, spoil) in enumerate(spoilers.items()):
        await spoil(world.agent("Notes", f"{world.name}-{number}", ":memory:"))
        await world.wait_until_idle()
        snapshots = (await world.admin.get(f'Notes("{world.name}-{number}", ":memory:")'))["snapshots"]
        assert snapshots["usable"] == [] and reason in snapshots["skipped"]


MALFORMED = {
    "no closing boundary": (b"--B--\r\n", b""),
    "bytes after the end": (b"--B--\r\n", b"--B--\r\nmore"),
    "bare line feeds": (b"\r\n", b"\n"),
    "an unknown header": (b"Content-Type: text/plain", b"Content-Type: text/plain\r\nExpires: 0"),
    "a repeated header": (b"Content-Type: text/plain", b"Content-Type: text/plain\r\nContent-Type: text/plain"),
    "a repeated part": (b"part:empty", b"part:index"),
    "a repeated key": (b'"version": 1', b'"version": 1, "version": 1'),
    "an unknown namespace": (b"part:empty", b"file:empty"),
    "no state": (b'name="state"', b'name="part:state"'),
    "another version": (b'"version": 1', b'"version": 2'),
}


@pytest.mark.rule("S15", "U5")
async def test_a_malformed_payload_does_not_reach_the_loader(world, tmp_path):
    envelope = json.dumps({"version": 1, "principal": ANONYMOUS, "state": {"revision": 7}})
    parts = [("state", "application/json", envelope), ("part:empty", "a/b", ""), ("part:index", "text/plain", "word")]
    parts.append(("db:db", "application/x-sqlite3", ""))
    framing = '--B\r\nContent-Disposition: attachment; name="{}"\r\nContent-Type: {}\r\n\r\n{}\r\n'
    whole = "".join(framing.format(*part) for part in parts).encode() + b"--B--\r\n"
    loader = await world.deploy("state")

    async def hand_over(name, payload):
        await world.deploy(write_saving(tmp_path, "Index", "multipart/mixed; boundary=B", payload))
        await world.agent("Index", f"{world.name} {name}").loaded()
        return await world.admin.update(world.id("Index", f"{world.name} {name}"), loader, "manual")

    for name, change in MALFORMED.items():
        result = await hand_over(name, whole.replace(*change))
        assert result["status"] == "failed" and "malformed" in result["details"], (name, result)
    assert (await hand_over("whole", whole))["details"] is None
    assert (await world.admin.state(world.id("Index", f"{world.name} whole")))["revision"] == 7
