import asyncio
import os
import random
import time
from pathlib import Path

from perdure import Effect, Promise, agent, durable, http, principal, query, remote, send

CALLS = []


@durable(Effect.WRITE_REMOTE)
def post(url: str) -> int:
    return http.post(url).status


@agent(snapshot="every(3)")
class Job:
    steps: list[str] = []
    draws: list[float] = []

    def __init__(self, name: str) -> None:
        if name.startswith("bad"):
            raise ValueError("a bad name")
        self.steps.append("made")

    def step(self, label: str) -> None:
        self.steps.append(label)
        self.draws.append(random.random())

    def work(self, url: str, seconds: float) -> None:
        self.step("request")
        http.get(f"{url}/request")
        self.step("operation")
        post(f"{url}/operation")
        self.step("sleep")
        time.sleep(seconds)
        self.step("done")

    async def work_async(self, url: str) -> None:
        ticking = asyncio.create_task(asyncio.sleep(3600))
        self.step("async")
        await asyncio.sleep(0.001)
        http.get(f"{url}/request")
        ticking.cancel()
        self.step("done")

    def ask(self, other: str) -> list[str]:
        self.step("asking")
        return remote(Job)(other).ask_back(self._name())

    def ask_back(self, caller: str) -> list[str]:
        return remote(Job)(caller).progress()

    def _name(self) -> str:
        from perdure import agent_id

        return agent_id()[5:-2]

    def all_draws(self) -> list[float]:
        return self.draws

    def abort(self) -> None:
        os.abort()

    @query
    def progress(self) -> list[str]:
        return self.steps

    @query
    def seen_draws(self) -> list[float]:
        return self.draws

    @query
    async def last(self, back: int = 1) -> str:
        await asyncio.sleep(0.001)
        return self.steps[-back]

    @query
    def meddle(self, how: str, url: str = "") -> object:
        return {
            "field": lambda: self.steps.append("meddled") or len(self.steps),
            "global": lambda: CALLS.append(1) or len(CALLS),
            "random": lambda: random.random() < 1,
            "who": lambda: principal().tag,
            "file": lambda: Path("/tmp/note").write_text("x"),
            "get": lambda: http.get(url).status,
            "operation": lambda: post(url),
            "send": lambda: send(self.step, "sent"),
            "promise": lambda: Promise[int]().id,
            "trap": os.abort,
        }[how]()
