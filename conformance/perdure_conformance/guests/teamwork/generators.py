import asyncio
import datetime
import hmac
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure import (
    Effect,
    Future,
    Promise,
    RemoteError,
    StreamReset,
    WebhookRequest,
    agent,
    durable,
    http,
    oplog_commit,
    query,
    remote,
    saga,
    secret,
    start,
    webhook,
)


@dataclass
class Line:
    number: int
    day: datetime.date


@agent(snapshot="every(2)")
class Producer:
    """Streams its results."""

    events: list[str] = []

    def __init__(self, name: str) -> None: ...

    def count(self, limit: int, url: str = "") -> Iterator[int]:
        """Yields 0 to `limit` - 1, and before each POSTs to `url`/NUMBER. A negative `limit` is never reached."""
        number = 0
        try:
            while number != limit:
                if url:
                    http.post(f"{url}/{number}")
                yield number
                number += 1
        finally:
            self.events.append("closed")

    async def list_lines(self, limit: int, seconds: float = 0) -> AsyncIterator[Line]:
        """Yields lines, and sleeps after each."""
        for number in range(limit):
            yield Line(number, datetime.date(2030, 1, 1 + number))
            await asyncio.sleep(seconds)

    def echo(self, items: list[Any], error: str = "") -> Iterator[str]:
        """Yields `items`, and then raises a `ValueError` with `error` if that is given."""
        yield from items
        if error:
            raise ValueError(error)

    def repeat(self, size: int, count: int) -> Iterator[str]:
        """Returns an iterator of `count` strings of `size` letters."""
        return iter(["x" * size] * count)

    def ask(self) -> Iterator[str]:
        """Yields the id of a promise, and then its value."""
        promise = Promise[str]()
        yield promise.id
        yield promise.result()

    def relay(self, other: str, limit: int, url: str = "") -> Iterator[int]:
        """Yields ten times each item of another agent's `count`."""
        for number in remote(Producer)(other).count(limit, url):
            yield 10 * number

    async def collect_days(self, other: str, limit: int) -> list[int]:
        """Returns the day of each line of another agent."""
        return [line.day.day async for line in remote(Producer)(other).list_lines(limit)]

    def collect_echo(self, other: str, items: list[Any], error: str = "") -> list[str]:
        """Returns the items of another agent's `echo`, followed by its error, and then the result of a future."""
        received: list[str] = []
        try:
            for item in remote(Producer)(other).echo(items, error):
                received.append(item)
        except RemoteError as failure:
            received.append(str(failure))
        return received + start(remote(Producer)(other).echo, ["whole"]).result()

    def relay_download(self, others: list[str], url: str) -> Iterator[str]:
        """Yields the items of `download`, which the last of `others` runs and the rest relay."""
        other = remote(Producer)(others[0])
        yield from other.relay_download(others[1:], url) if others[1:] else other.download(url)

    async def merge_downloads(self, others: list[str], url: str) -> list[list[str]]:
        async def collect_lines(other: str) -> list[str]:
            lines = []
            async for line in remote(Producer)(other).download_async(f"{url}/{other}"):
                print(line)
                lines.append(line)
            return lines

        return await asyncio.gather(*map(collect_lines, others))

    async def download_async(self, url: str) -> AsyncIterator[str]:
        async with http.stream("POST", url) as response:
            async for line in response.iter_lines():
                yield line

    def collect_download(self, other: str, url: str) -> list[str]:
        """Returns the lines of another agent's `download`, without those that it withdraws. It writes after each."""
        lines, received = remote(Producer)(other).download(url), []
        while True:
            try:
                for line in lines:
                    received.append(line)
                    oplog_commit(1)
                    print(line)
                return received
            except StreamReset as reset:
                print("reset")
                del received[reset.kept_count :]

    def download(self, url: str) -> Iterator[str]:
        """Yields `start`, and then each line of the response to a POST of `url`."""
        yield "start"
        with http.stream("POST", url) as response:
            yield from response.iter_lines()

    @query
    def list_events(self) -> list[str]:
        return self.events


@agent(snapshot="every(2)")
class Cancellable:
    """Each method waits, and then cleans up with a POST to `url`/cleanup."""

    events: list[str] = []
    child: Future[None] | None = None

    def __init__(self, name: str) -> None: ...

    def block(self, url: str, wait: str) -> None:
        """Waits in a sync method: for `sleep`, `promise`, `operation`, or else a POST to `url`/held."""
        with saga() as undo:
            undo(http.post, f"{url}/undo")
            try:
                self._block(url, wait)
            finally:
                http.post(f"{url}/cleanup")
                self.events.append("cleaned")

    def _block(self, url: str, wait: str) -> None:
        self.events.append("waiting")
        if wait == "sleep":
            time.sleep(3600)
        elif wait == "promise":
            Promise[int]().result()
        elif wait == "operation":
            _post_in_operation(url)
        else:
            http.post(f"{url}/held")

    async def wait_in_tasks(self, url: str, wait: str) -> None:
        """Waits in a task group: for `await`, `async operation`, or as `block` does. Both of its tasks clean up."""

        async def run_task(name: str) -> None:
            try:
                if name == "sibling" or wait == "await":
                    self.events.append("waiting")
                    await asyncio.sleep(3600)
                elif wait == "async operation":
                    await _fetch_in_operation(url)
                else:
                    self._block(url, wait)
            finally:
                await asyncio.sleep(0.001)
                await http.fetch(f"{url}/cleanup", method="POST")
                self.events.append(f"{name} cleaned")

        async with asyncio.TaskGroup() as group:
            group.create_task(run_task("sibling"))
            group.create_task(run_task("waiter"))

    def ignore(self, url: str) -> str:
        """Handles the cancellation inside an operation, and returns after a POST to `url`/after."""
        result = _handle_in_operation(url)
        http.post(f"{url}/after")
        self.events.append(result)
        return result

    def start_child(self, other: str, url: str) -> None:
        self.child = start(remote(Cancellable)(other).block, url, "request")

    def cancel_child(self, running: bool) -> list[Any]:
        """Returns the result of `cancel` and, if that is true, the code of the child's error."""
        assert self.child
        if not self.child.cancel(running=running):
            return [False]
        try:
            self.child.result()
        except RemoteError as error:
            return [True, error.code]
        return [True]

    @query
    def list_events(self) -> list[str]:
        return self.events


@durable(Effect.WRITE_REMOTE)
def _post_in_operation(url: str) -> int:
    return http.post(f"{url}/held").status


@durable(Effect.WRITE_REMOTE)
async def _fetch_in_operation(url: str) -> int:
    return (await http.fetch(f"{url}/held", method="POST")).status


@durable(Effect.WRITE_REMOTE)
def _handle_in_operation(url: str) -> str:
    try:
        http.post(f"{url}/held")
    except asyncio.CancelledError:
        return "handled"
    return "finished"


def _is_signed(request: WebhookRequest) -> bool:
    expected = hmac.new(secret("signing").encode(), request.body, "sha256").hexdigest()
    return hmac.compare_digest(expected, request.headers.get("X-Signature", ""))


@agent
class Receiver:
    """Takes requests whose X-Signature is the HMAC-SHA256 of the body, with the secret `signing`."""

    requests: list[WebhookRequest] = []

    def __init__(self, name: str) -> None: ...

    @webhook
    def on_event(self, request: WebhookRequest) -> int:
        """Keeps the request and returns their count. Raises `PermissionError` for a forgery."""
        if not _is_signed(request):
            raise PermissionError("a private explanation")
        self.requests.append(request)
        return len(self.requests)

    @webhook
    def on_file(self, request: WebhookRequest) -> bool:
        """Writes the body to a file and returns true, or returns false for a forgery."""
        if is_signed := _is_signed(request):
            Path("body").write_bytes(request.body)
        return is_signed

    @webhook
    def on_lookup(self, request: WebhookRequest) -> None:
        """POSTs to the query's `url`, ignoring errors, before it verifies the request."""
        try:  # noqa: SIM105
            http.post(request.query["url"])
        except Exception:
            pass
        if not _is_signed(request):
            raise PermissionError("a private explanation")

    def wait(self) -> None:
        Promise[int]().result()

    def list_requests(self) -> list[WebhookRequest]:
        return self.requests
