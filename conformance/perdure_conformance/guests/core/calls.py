"""Agents for the rules about calls."""

import time

from perdure import agent, agent_id, http


@agent
class Counter:
    """Holds a number, at first 0. The constructor prints `created`."""

    value: int = 0

    def __init__(self, name: str) -> None:
        print("created")

    def increment(self, by: int = 1) -> int:
        """Adds `by` and returns the number."""
        self.value += by
        return self.value

    def append_digit(self, digit: int, seconds: float) -> int:
        """Reads the number, sleeps, then stores and returns ten times what it read, plus `digit`."""
        before = self.value
        time.sleep(seconds)
        self.value = 10 * before + digit
        return self.value

    def add_rows(self, rows: list[dict[str, int]]) -> int:
        """Adds every value of every row, and returns the number."""
        return self.increment(sum(sum(row.values()) for row in rows))

    def fail(self, message: str) -> None:
        """Adds 1, then raises a `ValueError` with `message`."""
        self.value += 1
        raise ValueError(message)

    def whoami(self) -> str:
        """Returns the agent's id."""
        return agent_id()

    def _reset(self) -> None:
        self.value = 0


@agent
class Sleeper:
    """The constructor sleeps for 20 ms."""

    naps: int = 0
    steps: int = 0

    def __init__(self, name: str) -> None:
        time.sleep(0.02)

    def nap(self, seconds: float) -> int:
        """Sleeps, and returns how many naps it has finished."""
        time.sleep(seconds)
        self.naps += 1
        return self.naps

    def poll(self, url: str, seconds: float, count: int) -> None:
        """GETs `url` and sleeps, `count` times."""
        for _ in range(count):
            http.get(url)
            time.sleep(seconds)

    def walk(self, steps: int, url: str) -> int:
        """Sleeps for 10 ms `steps` times, and returns its steps so far. A `finally` block POSTs those to `url`."""
        try:
            for _ in range(steps):
                time.sleep(0.01)
                self.steps += 1
        finally:
            http.post(url, body=str(self.steps))
        return self.steps


@agent
class Fragile:
    """The constructor POSTs to `url`, and raises a `ValueError` unless the status is 200."""

    calls: int = 0

    def __init__(self, url: str) -> None:
        if http.post(url).status != 200:
            raise ValueError("not ready")

    def count(self) -> int:
        """Returns how often it has been called."""
        self.calls += 1
        return self.calls


@agent(ephemeral=True)
class Visitor:
    """The constructor POSTs to `url`."""

    calls: int = 0

    def __init__(self, url: str) -> None:
        http.post(url)

    def visit(self, url: str) -> int:
        """POSTs to `url`, and returns how often this instance has been called."""
        http.post(url)
        self.calls += 1
        return self.calls
