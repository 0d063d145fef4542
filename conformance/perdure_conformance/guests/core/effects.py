"""Agents for the rules about recording and replay."""

import asyncio
import os
import random
import time
import uuid
from pathlib import Path

from perdure import Effect, agent, durable, http, idempotency_key


def draw() -> str:
    return f"{time.time()} {random.random()} {uuid.uuid4()}"


@durable(Effect.WRITE_REMOTE)
def order(url: str, token: str) -> int:
    http.post(f"{url}/reserve", body=token)
    return http.post(f"{url}/confirm", body=token).status


@agent
class Payer:
    """Keeps a list of notes. A draw is a text made of the time, a random number and a random UUID."""

    notes: list[str] = []

    def __init__(self, name: str) -> None:
        pass

    def history(self) -> list[str]:
        """Returns the notes."""
        return self.notes

    def draw(self) -> str:
        """Notes a draw and returns it."""
        self.notes.append(draw())
        return self.notes[-1]

    def key(self) -> str:
        """Notes a new idempotency key and returns it."""
        self.notes.append(idempotency_key())
        return self.notes[-1]

    def pay(self, url: str, count: int = 1) -> int:
        """For each `i` below `count`, notes a draw, prints `paying <i>` and POSTs the draw to `<url>/<i>`.

        Returns the number of notes.
        """
        for i in range(count):
            body = self.draw()
            print("paying", i)
            http.post(f"{url}/{i}", body=body)
        return len(self.notes)

    async def pay_at_once(self, url: str, count: int) -> int:
        """Like `pay`, with all requests in flight together and nothing printed."""
        await asyncio.gather(*(http.fetch(f"{url}/{i}", method="POST", body=self.draw()) for i in range(count)))
        return len(self.notes)

    def order(self, url: str) -> int:
        """Notes a draw, and POSTs it to `<url>/reserve` and `<url>/confirm` in one custom remote write.

        Returns the number of notes.
        """
        order(url, self.draw())
        return len(self.notes)

    def request(self, method: str, url: str) -> str:
        """Notes and returns the response's body or, if there is none, `error: ` and the error's message."""
        try:
            self.notes.append(http.request(method, url).text)
        except http.Error as error:
            self.notes.append(f"error: {error}")
        return self.notes[-1]

    def pay_and_spin(self, url: str) -> None:
        """POSTs to `url`, then computes forever."""
        http.post(url)
        while True:
            pass

    def read_clock_between(self, url: str, count: int) -> int:
        """POSTs to `<url>/before`, reads the wall clock `count` times, POSTs to `<url>/after`, and returns `count`."""
        http.post(f"{url}/before")
        for _ in range(count):
            time.time()
        http.post(f"{url}/after")
        return count

    def write(self, line: str) -> str:
        """Appends `line` to the file `/notes.txt`, and returns the file's text."""
        with open("/notes.txt", "a") as file:
            file.write(line)
        return Path("/notes.txt").read_text()

    def monotonic(self) -> int:
        """Returns the monotonic clock, in nanoseconds."""
        return time.monotonic_ns()


@agent(snapshot="every(2)")
class SavedPayer(Payer):
    """A `Payer` that takes snapshots."""


@agent
class Drifter:
    """Its code changes with the environment variable `DRIFT`."""

    def __init__(self, name: str) -> None:
        pass

    def act(self, url: str) -> int:
        """Reads the wall clock, POSTs `a` to `url`, reads the clock again, and returns 1.

        With `DRIFT=function` it first draws random bytes, with `request` it POSTs `b`, with `result` it
        returns 2, and with `fewer` it leaves out the second reading.
        """
        drift = os.environ.get("DRIFT")
        if drift == "function":
            os.urandom(8)
        time.time()
        http.post(url, body="b" if drift == "request" else "a")
        if drift != "fewer":
            time.time()
        return 2 if drift == "result" else 1
