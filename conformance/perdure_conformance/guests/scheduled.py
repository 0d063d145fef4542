"""Agents with schedules, retried operations and traced calls. `state_next.py` has the next revision of `Alarm`."""

import asyncio
import contextlib
import os
import time
import zlib
from datetime import UTC, datetime

from perdure import (
    Effect,
    RemoteError,
    activity,
    agent,
    cron,
    durable,
    http,
    idempotency_key,
    remote,
    retry,
    send,
    start,
)


def format_now() -> str:
    return f"{datetime.now(UTC):%m-%d %H:%M}"


@agent
class Nightly:
    runs: list[str] = []

    @cron("30 2 * * *", timezone="Europe/Berlin")
    def run(self) -> None:
        self.runs.append(format_now())


@agent(snapshot="every(3)")
class Alarm:
    runs: list[str] = []
    behavior: str = ""

    def __init__(self, name: str) -> None:
        if name == "invalid":
            raise ValueError(name)

    def configure(self, behavior: str = "") -> None:
        self.behavior = behavior

    @cron("0 * * * *")
    def ring(self) -> None:
        self.runs.append(format_now())
        if self.behavior == "raise":
            raise RuntimeError("the run failed")
        if self.behavior == "trap":
            os._exit(1)
        if self.behavior == "slow":
            time.sleep(2.5 * 3600)

    @cron("0 12 * * *")
    @cron("0 0,12 * * *")
    def sweep(self) -> None:
        self.runs.append("sweep")


class Declined(Exception):
    pass


@durable(Effect.WRITE_REMOTE)
def reserve(url: str) -> None:
    http.post(f"{url}/reserve")


@durable(Effect.WRITE_REMOTE, retry=retry.periodic("1m").max_retries(2), errors=(Declined,))
def charge(url: str) -> int:
    reserve(url)
    http.post(f"{url}/reserve")
    response = http.post(f"{url}/charge", headers={"X-Key": idempotency_key()})
    if response.status == 402:
        raise Declined
    return response.raise_for_status().status


@durable(Effect.WRITE_REMOTE, retry=retry.periodic("1m").max_retries(2), retry_on=(http.Error,))
async def charge_async(url: str) -> int:
    response = await http.fetch(f"{url}/charge", method="POST")
    # A failed attempt leaves this activity running.
    start(double, 1)
    if response.status == 400:
        raise ValueError("the request is invalid")
    return response.raise_for_status().status


@durable(Effect.WRITE_REMOTE, retry=retry.immediate().max_retries(3), retry_on=(RemoteError,))
def call_flaky(name: str) -> int:
    callee = remote(Fetcher)(name)
    callee.count(0)
    return callee.count(3)


@activity
def double(number: int) -> int:
    return 2 * number


@agent
class Fetcher:
    call_count: int = 0

    def __init__(self, name: str) -> None: ...

    def count(self, at_least: int) -> int:
        self.call_count += 1
        if self.call_count < at_least:
            raise ValueError(f"only {self.call_count} calls")
        return self.call_count

    def charge(self, url: str) -> int:
        return charge(url)

    def charge_twice(self, url: str) -> list[int]:
        return [charge(url), charge(url)]

    async def charge_async(self, url: str, timeout: float | None = None) -> int:
        return await asyncio.wait_for(charge_async(url), timeout)

    def call_flaky(self, name: str) -> int:
        return call_flaky(name)

    async def fetch(self, url: str, count: int = 1, timeout: float = 60, within: str = "1d") -> list[int]:
        with retry.policy(retry.periodic("1ms").max_retries(2).within(within), when=retry.status_in(429)):
            requests = [http.fetch(url, timeout=timeout) for _ in range(count)]
            return [response.status for response in await asyncio.gather(*requests)]

    def stream(self, url: str, seconds: float = 0) -> int:
        with retry.policy(retry.immediate().max_retries(2), when=retry.status_in(429)), http.stream("GET", url) as body:
            time.sleep(seconds)
            return body.status

    def fetch_during_stream(self, url: str) -> int:
        with http.stream("GET", url) as response:
            http.get(url)
            return zlib.crc32(b"".join(response.iter_bytes()))

    def run_all(self, url: str, callee: str) -> int:
        http.get(url, headers={"Authorization": "Bearer header-credential"})
        time.sleep(3600)
        with contextlib.suppress(RemoteError):
            remote(Fetcher)(callee).count(100)
        send(remote(Fetcher)(callee).count, 0)
        return double(2)
