import time

from perdure import agent


@agent(snapshot="every(100)")
class Counter:
    value: int = 0
    changed_at: float = 0.0

    def __init__(self, name: str) -> None:
        print("hello", name)

    def increment(self, by: int = 1) -> int:
        self.value += by
        self.changed_at = time.time()
        return self.value
