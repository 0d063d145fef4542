"""The agents that `calls.py` measures."""

import time

from perdure import Effect, agent, durable, query, remote


@durable(Effect.WRITE_REMOTE)
def step(number: int) -> int:
    return number


@agent(snapshot="default")
class Counter:
    value: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self, by: int = 1) -> int:
        self.value += by
        return self.value

    def echo(self, text: str) -> str:
        return text

    @query
    def read(self) -> int:
        return self.value


@agent
class Worker:
    def __init__(self, name: str) -> None: ...

    def read_clock(self, times: int) -> None:
        now = time.time
        for _ in range(times):
            now()

    def steps(self, count: int) -> int:
        return sum(map(step, range(count)))

    def call(self, name: str, times: int) -> None:
        counter = remote(Counter)(name)
        for _ in range(times):
            counter.add(1)

    def sleep_until(self, moment: float) -> None:
        time.sleep(max(0, moment - time.time()))
