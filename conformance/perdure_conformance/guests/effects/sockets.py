"""An agent that keeps a WebSocket between invocations."""

import asyncio
from collections.abc import Callable
from typing import Literal

from perdure import Effect, OperationError, agent, durable, secret, websocket


def attempt(use: Callable[[], object]) -> str:
    try:
        return repr(use())
    except websocket.Closed as closed:
        return f"Closed {closed.code} {closed.reason}"
    except websocket.Error as error:
        return f"Error {error.kind}: {error}"
    except (websocket.SessionLost, TimeoutError, OperationError) as error:
        return type(error).__name__


@agent(snapshot="every(3)")
class Talker:
    socket: websocket.WebSocket | None = None

    def __init__(self, name: str) -> None: ...

    def connect(self, url: str, on_loss: Literal["report", "reconnect"] = "report", key: str = "") -> str:
        def connect() -> str | None:
            headers = {"X-Key": secret(key)} if key else {}
            self.socket = websocket.connect(url, on_loss=on_loss, protocols=["chat"], headers=headers)
            return self.socket.protocol

        return attempt(connect)

    def send_text(self, text: str) -> str:
        return attempt(lambda: self.socket.send(text))

    def hear(self, timeout: float | None = None) -> str:
        return attempt(lambda: self.socket.receive(timeout))

    def close(self) -> str:
        return attempt(lambda: self.socket.close(4000, "enough"))

    def read_remaining(self) -> list[str]:
        return list(self.socket)

    def list_prefixes(self, count: int) -> list[str]:
        return [repr(self.socket.receive()[:4]) for _ in range(count)]

    def connections(self) -> int:
        return self.socket.connections

    def echo_bytes(self, size: int) -> str:
        data = bytes(range(256)) * (size // 256)
        return attempt(lambda: self.socket.send(data) or self.socket.receive() == data)

    def converse(self, url: str, on_loss: Literal["report", "reconnect"], words: list[str]) -> list[str]:
        with websocket.connect(url, on_loss=on_loss) as socket:
            return [attempt(lambda word=word: socket.send(word)) for word in words]

    async def impatiently(self, count: int) -> list[str]:
        """Cancels reads at every moment, also after their message has arrived."""
        heard: list[str] = []
        delay_step = 0
        while len(heard) < count:
            reading = asyncio.create_task(self.socket.receive_async())
            await asyncio.sleep(0)
            delay_step = (delay_step + 1) % 4
            await asyncio.sleep(delay_step * delay_step * 0.001)
            reading.cancel()
            await asyncio.wait([reading])
            if not reading.cancelled():
                heard.append(reading.result())
        return heard

    @durable(Effect.WRITE_REMOTE)
    def _close_inside(self) -> None:
        self.socket.close()

    def close_inside(self) -> str:
        return attempt(self._close_inside)
