"""A bystander, agents whose methods each use much of some resource, and agents with retention."""

import asyncio
import datetime
import time
import urllib.request
from collections.abc import Iterator

from perdure import activity, agent, as_completed, http, query, race, remote, schedule, start


@activity
async def increment(number: int) -> int:
    return number + 1


@agent(snapshot="every(1000)")
class Bystander:
    value: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self) -> int:
        self.value += 1
        return self.value

    @query
    def read(self) -> int:
        return self.value


@agent
class Hog:
    value: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self) -> int:
        self.value += 1
        return self.value

    @query
    def read(self) -> int:
        return self.value

    def echo(self, text: str) -> int:
        return len(text)

    def download(self, url: str) -> int:
        return len(http.get(url).body)

    def stream_download(self, url: str) -> int:
        with urllib.request.urlopen(url) as response:
            return sum(map(len, iter(lambda: response.read(1 << 20), b"")))

    async def run_activities(self, count: int) -> int:
        return sum(await asyncio.gather(*map(increment, range(count))))

    def write_lines(self, count: int) -> None:
        for _ in range(count):
            print("x" * 99)

    def set_timers(self, count: int, timestamp: float) -> None:
        for _ in range(count):
            schedule(datetime.datetime.fromtimestamp(timestamp, datetime.UTC), self.add)

    async def fetch_all(self, url: str, count: int) -> int:
        return len(await asyncio.gather(*(http.fetch(url) for _ in range(count))))

    def call_children(self, count: int) -> int:
        futures = [start(remote(Hog)(f"child {number}").add) for number in range(count)]
        return sum(future.result() for future in futures)

    def iterate_completed(self, count: int) -> int:
        futures = [start(remote(Hog)("child").add) for _ in range(count)]
        return sum(future.result() for future in as_completed(futures))

    def race_calls(self, count: int) -> None:
        pending = [start(remote(Hog)("child").add) for _ in range(count)]
        while pending:
            pending.remove(race(pending))

    def fail(self) -> None:
        raise ValueError("on purpose")

    def allocate(self, size: int) -> int:
        """Allocates `size` bytes at once, and frees them."""
        return len(b"x" * size)

    def accumulate(self, size: int) -> int:
        """Allocates `size` bytes in small parts, and frees them."""
        return len([number.to_bytes(4) * 256 for number in range(size // 1024)])

    def poll(self, url: str, count: int) -> None:
        for _ in range(count):
            http.get(url)
            time.sleep(15)

    def generate(self, count: int) -> Iterator[int]:
        yield from range(count)


@agent
class Chat:
    messages: list[dict[str, str]] = []

    def __init__(self, name: str) -> None: ...

    def append(self, count: int) -> None:
        self.messages += [{"role": "user", "content": f"message {number}"} for number in range(count)]

    @query
    def count_messages(self) -> int:
        return len(self.messages)

    @query
    def list_latest(self, count: int) -> list[dict[str, str]]:
        return self.messages[-count:]


@agent(retention="1h")
class Visit:
    def __init__(self, name: str) -> None: ...

    def echo(self, text: str) -> int:
        return len(text)


@agent(snapshot="every(20)", history_retention="1d")
class Account:
    def __init__(self, name: str) -> None: ...

    def echo(self, text: str) -> int:
        return len(text)
