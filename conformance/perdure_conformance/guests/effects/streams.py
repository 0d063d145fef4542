"""Agents that read responses as they arrive. A line of the body can be a command to the agent."""

import asyncio
import contextlib
import hashlib
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

from perdure import Effect, Promise, agent, durable, http, query, secret


async def read_body(
    library: str, method: str, url: str, headers: dict[str, str], *, as_lines: bool, timeout: float = 60
) -> AsyncIterator[Any]:
    """Yields the lines of the body as text, or its chunks."""
    response: Any
    if library == "perdure":
        with http.stream(method, url, headers=headers, timeout=timeout) as response:
            for item in response.iter_lines() if as_lines else response.iter_bytes():
                yield item
    elif library == "perdure-async":
        async with http.stream(method, url, headers=headers, timeout=timeout) as response:
            async for item in response.iter_lines() if as_lines else response.iter_bytes():
                yield item
    elif library == "urllib":
        with urllib.request.urlopen(
            urllib.request.Request(url, None, headers, method=method), None, timeout
        ) as response:
            for item in response if as_lines else iter(lambda: response.read(1 << 16), b""):
                yield item.decode().rstrip("\n") if as_lines else item
    elif library == "requests":
        import requests

        with requests.request(method, url, headers=headers, stream=True, timeout=timeout) as response:
            for item in response.iter_lines() if as_lines else response.iter_content(1 << 16):
                yield item.decode() if as_lines else item
    elif library == "httpx":
        with httpx.stream(method, url, headers=headers, timeout=timeout) as response:
            for item in response.iter_lines() if as_lines else response.iter_bytes():
                yield item
    else:
        async with (
            httpx.AsyncClient(timeout=timeout) as client,
            client.stream(method, url, headers=headers) as response,
        ):
            async for item in response.aiter_lines() if as_lines else response.aiter_bytes():
                yield item


@durable(Effect.READ_REMOTE)
def read_in_operation(url: str) -> list[str]:
    lines = []
    with http.stream("POST", url) as response:
        for line in response.iter_lines():
            print(line)
            lines.append(line)
    return lines


@agent
class Reader:
    lines: list[str] = []
    promise: Promise[str] | None = None

    def __init__(self, name: str) -> None: ...

    async def read(
        self, library: str, url: str, headers: dict[str, str] | None = None, timeout: float = 60
    ) -> list[str]:
        """Prints and returns the lines, and then the type of any error."""
        self.lines = []
        filled = {name: value.replace("SECRET", secret("token")) for name, value in (headers or {}).items()}
        try:
            async with contextlib.aclosing(
                read_body(library, "POST", url, filled, as_lines=True, timeout=timeout)
            ) as lines:
                async for line in lines:
                    self.lines.append(line)
                    command, _, argument = line.partition(" ")
                    if command == "post":
                        http.post(argument)
                    elif command == "get":
                        http.get(argument)
                    print(line if command != "echo" else len(line))
                    if command == "sleep":
                        time.sleep(float(argument))
                    elif command == "stop":
                        break
        except Exception as error:
            self.lines.append(f"{type(error).__module__}.{type(error).__name__}")
        return self.lines

    @query
    def get_lines(self) -> list[str]:
        return self.lines

    async def compute_digest(self, library: str, url: str, headers: dict[str, str] | None = None) -> list[str]:
        """The hash of the body, and a hash of the sizes of its chunks."""
        body, sizes = hashlib.sha256(), hashlib.sha256()
        async for chunk in read_body(library, "GET", url, headers or {}, as_lines=False):
            body.update(chunk)
            sizes.update(b"%d " % len(chunk))
        return [body.hexdigest(), sizes.hexdigest()]

    def read_whole(self, url: str) -> str:
        try:
            return str(len(urllib.request.urlopen(url).read()))
        except Exception as error:
            return str(error)

    async def read_concurrently(self, urls: list[str]) -> list[list[str]]:
        async def read_lines(url: str) -> list[str]:
            lines = []
            async for line in read_body("perdure-async", "POST", url, {}, as_lines=True):
                print(line)
                lines.append(line)
            return lines

        return await asyncio.gather(*map(read_lines, urls))

    def read_across_operations(self, url: str) -> list[bytes]:
        with http.stream("GET", url) as response:

            @durable(Effect.READ_REMOTE)
            def read_chunk() -> bytes:
                return next(response.iter_bytes())

            print(first := read_chunk())
            return [first, *response.iter_bytes()]

    def create_promise(self) -> str:
        self.promise = Promise[str]()
        return self.promise.id

    def read_then_wait(self, url: str) -> list[str]:
        assert self.promise is not None
        return [*read_in_operation(url), self.promise.result()]

    async def time_out_read(self, url: str) -> str:
        async with http.stream("GET", url) as response:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(anext(response.iter_bytes()), 0.05)
            http.get(url)
            try:
                return str(await anext(response.iter_bytes()))
            except http.StreamLost as error:
                return str(error)

    async def read_until_cancelled(self, library: str, url: str) -> None:
        """Sends a request from its cleanup."""
        lines = read_body(library, "POST", url, {}, as_lines=True)
        try:
            async for line in lines:
                print(line)
        finally:
            http.post(f"{url}/cleanup")

    def relay_until_cancelled(self, url: str) -> Iterator[str]:
        with http.stream("POST", url) as response:
            try:
                yield from response.iter_lines()
            finally:
                http.post(f"{url}/cleanup")

    def read_after_request(self, url: str, other_url: str, should_read: bool) -> list[str]:
        import requests

        response = requests.get(url, stream=True)
        http.get(other_url)
        return [response.headers["X-Attempt"], response.text if should_read else ""]

    def count_unclosed(self, url: str, count: int, should_keep: bool) -> int:
        """Returns how many requests succeed although no response is closed."""
        import requests

        responses = []
        for number in range(count):
            try:
                responses = [*(responses if should_keep else ()), requests.get(url, stream=True)]
            except requests.ConnectionError:
                return number
        return count

    def leave_open(self, url: str) -> int:
        return http.stream("GET", url).__enter__().status
