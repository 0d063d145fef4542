"""The agent that `operating.py` measures."""

import time
from collections.abc import Iterator

from perdure import WebhookRequest, activity, agent, webhook


@activity
def measure_text(text: str) -> int:
    return len(text)


@agent(snapshot="every(100)")
class Account:
    value: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self) -> int:
        self.value += 1
        return self.value

    def fail(self) -> None:
        raise ValueError("the expected failure")

    def call_activity(self, size: int) -> int:
        return measure_text("x" * size)

    def generate_items(self, count: int) -> Iterator[int]:
        yield from range(count)

    def wait(self) -> None:
        time.sleep(3600)

    @webhook
    def receive_event(self, request: WebhookRequest) -> int:
        self.value += 1
        return len(request.body)
