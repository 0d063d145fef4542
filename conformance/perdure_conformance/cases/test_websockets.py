"""WebSockets: recorded messages on connections that do not last."""

import asyncio

import pytest

from perdure_conformance.peers import SocketServer
from perdure_conformance.waiting import wait_until_async


@pytest.mark.rule("D11")
async def test_a_connection_outlives_its_agents_instance(world):
    await world.start(max_resident=0)
    await world.deploy("effects")
    talker = world.agent("Talker")
    async with SocketServer() as peer:
        assert await talker.connect(f"{peer.url}/echo") == "'chat'"
        for text in ("", "é\x00", "three"):
            await talker.send_text(text)
            assert await talker.hear() == repr(text)
        assert await talker.echo_bytes(5 << 20) == "True"
        assert await talker.hear(0.01) == "TimeoutError"
        await talker.hear.with_key("k").send()
        await world.wait_until_idle()
        [connection] = peer.connections
        await connection.socket.send_str("late")
        assert await talker.hear.with_key("k")() == "'late'"
        await talker.close()
        await wait_until_async(lambda: connection.ended)
        assert connection.socket.close_code == 4000


@pytest.mark.rule("D11", "O5")
async def test_after_a_crash_messages_replay_and_the_loss_is_reported(world):
    await world.deploy("effects")
    async with SocketServer() as peer:
        await world.agent("Talker").connect(f"{peer.url}/echo")
        assert await world.agent("Talker").echo_bytes(256) == "True"
        await world.crash()
        talker = world.agent("Talker")
        assert [await talker.send_text("again"), await talker.hear(), await talker.close()] == [
            *["SessionLost"] * 2,
            "None",
        ]
        assert [len(connection.messages) for connection in peer.connections] == [1]


@pytest.mark.rule("D11")
async def test_a_socket_may_reconnect_but_a_closed_one_stays_closed(world):
    await world.deploy("effects")
    async with SocketServer() as peer:
        await world.agent("Talker").connect(peer.url, "reconnect")
        await world.agent("Talker").send_text("one")
        await world.agent("Talker").hear.with_key("k").send()
        await world.wait_until_idle()
        await world.crash()
        await wait_until_async(lambda: len(peer.connections) == 2)
        await peer.connections[1].socket.send_str("welcome back")
        assert await world.agent("Talker").hear.with_key("k")() == "'welcome back'"

        await world.admin.crash(world.id("Talker"))
        await world.agent("Talker").send_text("two")
        assert await world.agent("Talker").connections() == 3
        await world.agent("Talker").close()
        await world.crash()
        assert await world.agent("Talker").send_text("three") == "Closed 4000 enough"
        await wait_until_async(lambda: all(connection.ended for connection in peer.connections))
        assert [connection.messages for connection in peer.connections] == [["one"], [], ["two"]]


@pytest.mark.rule("D11")
@pytest.mark.parametrize("on_loss", ["report", "reconnect"])
async def test_nothing_is_sent_twice_whenever_the_crash_comes(world, on_loss):
    await world.deploy("effects")
    async with SocketServer() as peer:
        async for point in world.each_crash():
            peer.connections.clear()
            words = ["one", "two"]
            outcomes = await world.retry_across_crashes(
                lambda words=words: world.agent("Talker").converse.with_key("k")(peer.url, on_loss, words)
            )
            await wait_until_async(lambda: all(connection.ended for connection in peer.connections))
            arrived = [message for connection in peer.connections for message in connection.messages]
            assert arrived == [word for word in words if word in arrived], point
            for word, outcome in zip(words, outcomes, strict=True):
                assert word in arrived or outcome == "SessionLost", point
            assert on_loss == "report" or outcomes.count("SessionLost") <= 1


@pytest.mark.rule("D11")
async def test_the_peers_close_comes_after_its_messages_and_a_cut_is_a_loss(world):
    await world.deploy("effects")
    talker = world.agent("Talker")
    async with SocketServer() as peer:
        await talker.connect(peer.url, "reconnect")
        for text in ("a", "b"):
            await peer.connections[0].socket.send_str(text)
        await peer.connections[0].socket.close(code=4001, message=b"bye")
        assert await talker.read_remaining() == ["a", "b"]
        assert await talker.send_text("anyone?") == "Closed 4001 bye"

        await talker.connect(peer.url)
        peer.connections[1].abort_connection()
        assert await talker.hear() == "SessionLost"
        assert len(peer.connections) == 2


@pytest.mark.rule("D11", "D10")
async def test_a_cancelled_read_loses_no_message(world):
    await world.deploy("effects")
    texts = [str(number) for number in range(30)]
    async with SocketServer() as peer:
        await world.agent("Talker").connect(peer.url)
        hearing = asyncio.ensure_future(world.agent("Talker").impatiently(len(texts)))
        for text in texts:
            await peer.connections[0].socket.send_str(text)
            await asyncio.sleep(0.002)
        assert await hearing == texts
    await world.crash()
    assert await world.agent("Talker").connections() == 1


@pytest.mark.rule("D11", "U8")
async def test_a_fork_does_not_share_the_connection_and_deleting_drops_it(world):
    await world.deploy("effects")
    async with SocketServer() as peer:
        await world.agent("Talker").connect(peer.url)
        phantom = (await world.admin.fork(world.id("Talker")))["id"][-37:-1]
        assert await world.agent("Talker")[phantom].send_text("from the fork") == "SessionLost"
        assert await world.agent("Talker").send_text("from the source") == "None"
        await world.admin.delete(world.id("Talker"))
        await wait_until_async(lambda: peer.connections[0].ended)
        assert peer.connections[0].messages == ["from the source"]


@pytest.mark.rule("D11", "G1", "D4")
async def test_failures_are_typed(world, server):
    await world.start(max_payload_bytes=1 << 16)
    await world.deploy("effects")
    talker = world.agent("Talker")
    assert "Error invalid" in await talker.connect(server.url)
    assert "status 200" in await talker.connect(server.url.replace("http", "ws"))
    async with SocketServer() as peer:
        await talker.connect(f"{peer.url}/echo")
        assert await talker.echo_bytes(1 << 16) == "True"
        assert "Error too-large" in await talker.echo_bytes(256 + (1 << 16))
        await peer.connections[0].socket.send_bytes(bytes(1 + (1 << 16)))
        assert "max_payload_bytes" in await talker.hear()
        assert await talker.close_inside() == "OperationError"


@pytest.mark.rule("D11")
@pytest.mark.parametrize("max_file_bytes", [0, 1 << 20, 64 << 20])
async def test_every_message_to_an_idle_agent_arrives(world, monkeypatch, max_file_bytes):
    heartbeat_seconds = 1
    monkeypatch.setattr("perdure_host.net.handshake._HEARTBEAT_SECONDS", heartbeat_seconds)
    monkeypatch.setattr("perdure_host.net.sockets._MAX_FILE_BYTES", max_file_bytes)
    await world.deploy("effects")
    assert not world.host.runtime.services.http.sockets
    talker, messages = world.agent("Talker"), [b"%04d" % index * (16 << 10) for index in range(128)]
    messages[::3] = [message.decode() for message in messages[::3]]
    async with SocketServer() as peer:
        await talker.connect(f"{peer.url}/echo")
        socket = peer.connections[0].socket

        async def send_messages():
            for message in messages:
                await (socket.send_str(message) if isinstance(message, str) else socket.send_bytes(message))

        sending = asyncio.create_task(send_messages())
        await asyncio.sleep(3 * heartbeat_seconds)
        assert await talker.list_prefixes(len(messages)) == [repr(message[:4]) for message in messages]
        await sending
        assert await talker.echo_bytes(256) == "True"
