"""One counter under each policy."""

from perdure import agent


class Counting:
    count: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self) -> int:
        self.count += 1
        return self.count

    def refuse(self) -> None:
        raise ValueError("refused")

    def compute(self, rounds: int) -> None:
        sum(range(rounds))


@agent
class Unsaved(Counting): ...


@agent(snapshot="default")
class Scheduled(Counting): ...


@agent(snapshot="every(3)")
class EveryThird(Counting): ...


@agent(snapshot="periodic(300ms)")
class Often(Counting): ...


@agent(snapshot="periodic(60m)")
class Hourly(Counting): ...
