import asyncio

from perdure import Promise, agent, as_completed, query, race, remote, start


@agent
class Square:
    def __init__(self, name: str) -> None: ...

    def compute(self, number: int) -> int:
        return number * number

    async def compute_async(self, number: int) -> int:
        return number * number


@agent(snapshot="every(2)")
class Collector:
    """Waits for many results at once."""

    name: str
    promises: list[Promise[int]] = []
    received: list[int] = []

    def __init__(self, name: str) -> None:
        self.name = name

    def _start_calls(self, count: int) -> list:
        return [start(remote(Square)(f"{self.name}-{number % 3}").compute, number) for number in range(count)]

    def sum_by_race(self, count: int) -> int:
        """Returns the sum of the squares below `count`, as do the next two."""
        futures, total = self._start_calls(count), 0
        while futures:
            futures.remove(finished := race(futures))
            total += finished.result()
        return total

    def sum_as_completed(self, count: int) -> int:
        return sum(future.result() for future in as_completed(self._start_calls(count)))

    async def sum_by_gather(self, count: int) -> int:
        square = remote(Square)(self.name)
        return sum(await asyncio.gather(*(square.compute_async(number) for number in range(count))))

    def create_promises(self, count: int) -> list[str]:
        self.promises = [Promise[int]() for _ in range(count)]
        return [promise.id for promise in self.promises]

    def collect(self, count: int, timeout: float | None = None) -> list[int]:
        """Returns the values of the first `count` promises that are completed, in that order."""
        self.received = []
        for promise in as_completed(self.promises, timeout):
            self.received.append(promise.result())
            if len(self.received) == count:
                break
        return self.received

    async def collect_async(self) -> list[int]:
        """Like `collect`, for all promises, with a task for each."""
        self.received = []

        async def receive(promise: Promise[int]) -> None:
            self.received.append(await promise)

        await asyncio.gather(*map(receive, self.promises))
        return self.received

    @query
    def list_received(self) -> list[int]:
        return self.received
