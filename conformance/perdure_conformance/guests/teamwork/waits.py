import datetime
import time
from dataclasses import dataclass

from perdure import Promise, Scheduled, agent, http, idempotency_key, query, race, remote, schedule


@dataclass
class Verdict:
    approved: bool
    day: datetime.date


@agent(snapshot="every(2)")
class Alarm:
    fired: list[str] = []
    timers: dict[str, Scheduled] = {}

    def __init__(self, name: str) -> None: ...

    def set(self, delays: dict[str, float], url: str = "", on: str = "") -> None:
        """Schedules `ring` for each label, on this agent or on another."""
        for label, delay in delays.items():
            self.timers[label] = schedule(delay, (remote(Alarm)(on) if on else self).ring, label, url)

    def set_at(self, label: str, when: datetime.datetime) -> None:
        schedule(when, self.ring, label)

    def cancel(self, label: str) -> bool:
        return self.timers[label].cancel()

    def ring(self, label: str, url: str = "") -> None:
        self.fired.append(label)
        if url:
            http.post(f"{url}/{label}")

    def nap(self, seconds: float, url: str = "") -> float:
        began = time.monotonic()
        time.sleep(seconds)
        self.ring("awake", url)
        return time.monotonic() - began

    @query
    def rung(self) -> list[str]:
        return self.fired


@agent(snapshot="every(1)")
class Approval:
    promises: list[Promise[Verdict]] = []

    def __init__(self, name: str) -> None: ...

    def make(self) -> str:
        self.promises.append(Promise[Verdict]())
        return self.promises[-1].id

    def key(self) -> str:
        return idempotency_key()

    def wait(self, timeout: float | None = None, url: str = "") -> str:
        verdict = self.promises[-1].result(timeout)
        if url:
            http.post(url)
        return repr(verdict)

    async def wait_for(self, promise: Promise[Verdict]) -> bool:
        return (await promise).approved

    def first(self) -> int:
        return self.promises.index(race(self.promises))

    def decide(self, promise: str, approved: bool) -> bool:
        return Promise.complete(promise, Verdict(approved, datetime.date(2030, 1, 2)))

    @query
    def ids(self) -> list[str]:
        return [promise.id for promise in self.promises]
