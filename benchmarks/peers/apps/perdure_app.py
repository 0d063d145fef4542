"""The agents that Perdure serves."""

import random
from collections.abc import Iterator

import probe

from perdure import Effect, Promise, activity, agent, durable


# A remote write is on disk before the agent continues, like a step in Restate or DBOS.
@durable(Effect.WRITE_REMOTE)
def draw() -> float:
    return random.random()


@durable(Effect.WRITE_REMOTE)
def blob(index: int) -> str:
    return probe.blob(index)


@activity
def draw_natively() -> float:
    return random.random()


@agent
class Counter:
    value: int = 0

    def __init__(self, name: str) -> None:
        pass

    def add(self, amount: int) -> int:
        self.value += amount
        return self.value


@agent
class Jobs:
    def __init__(self, name: str) -> None:
        pass

    def steps(self, count: int) -> float:
        return sum(draw() for _ in range(count))

    def activities(self, count: int) -> float:
        return sum(draw_natively() for _ in range(count))

    def items(self, count: int) -> Iterator[int]:
        yield from range(count)

    def payload(self, index: int) -> int:
        return len(blob(index))

    def parked(self, count: int) -> float:
        total, go = self.steps(count), Promise[bool]()
        print(go.id, total)
        go.result()
        return total
