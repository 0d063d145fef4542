import asyncio
import base64
import functools
import random

import httpx

from perdure import Effect, agent, durable, http


@durable(Effect.WRITE_REMOTE)
def draw() -> float:
    return random.random()


@functools.cache
def text(size: int) -> str:
    return base64.b64encode(random.Random(size).randbytes(size * 3 // 4)).decode()


@durable(Effect.WRITE_REMOTE)
def produce(size: int) -> str:
    return text(size)


@durable(Effect.READ_REMOTE)
def read(size: int) -> str:
    return text(size)


@agent
class Worker:
    def __init__(self, name: str) -> None: ...

    async def fetch(self, url: str, count: int) -> int:
        return len(await asyncio.gather(*(http.fetch(url) for _ in range(count))))

    async def fetch_with_httpx(self, url: str, count: int) -> int:
        async with httpx.AsyncClient() as client:
            return len(await asyncio.gather(*(client.get(url) for _ in range(count))))

    def steps(self, count: int) -> float:
        return sum(draw() for _ in range(count))

    def prepare(self, sizes: list[int]) -> None:
        for size in sizes:
            text(size)

    def result(self, size: int) -> int:
        return len(produce(size))

    def read_many(self, count: int, size: int) -> int:
        return sum(len(read(size)) for _ in range(count))
