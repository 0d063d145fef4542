from collections.abc import Iterator
from pathlib import Path

from perdure import Promise, Transient, agent, http, query, schedule, send


@agent(retention="7d")
class Expiring:
    value: int = 0

    def __init__(self, name: str) -> None: ...

    def add(self) -> int:
        self.value += 1
        return self.value

    def add_later(self, delay: str) -> None:
        schedule(delay, self.add)

    @query
    def read(self) -> int:
        return self.value


@agent(ephemeral=True, history_retention="1h")
class Stateless:
    def __init__(self, name: str) -> None: ...

    def echo(self, text: str) -> str:
        return text


@agent(snapshot="every(2)", history_retention="30d")
class Archive:
    """Holds a list of lengths."""

    sizes: list[int] = []
    promises: list[Promise[int]] = []
    unsaved_count: Transient[int] = 0

    def __init__(self, name: str) -> None: ...

    def append(self, text: str = "") -> list[int]:
        """Adds the length of `text`, also to the file /sizes, and returns the list."""
        self.sizes.append(len(text))
        Path("/sizes").write_text(str(self.sizes))
        return self.sizes

    @query
    def count_sizes(self) -> int:
        return len(self.sizes)

    def append_later(self, delay: str, url: str) -> None:
        """Schedules `post`."""
        schedule(delay, self.post, url)

    def post(self, url: str) -> None:
        http.post(url)

    def count_unsaved(self) -> int:
        """Returns how often this instance has run this method."""
        self.unsaved_count += 1
        return self.unsaved_count

    def generate(self, count: int) -> Iterator[int]:
        yield from range(count)

    def create_promise(self, is_kept: bool) -> str:
        promise = Promise[int]()
        self.promises += [promise] * is_kept
        return promise.id

    def wait_for_promises(self) -> list[int]:
        return [promise.result() for promise in self.promises]

    def fail(self, message: str) -> None:
        raise ValueError(message)

    def fail_later(self) -> None:
        """Sends `fail` with `sent`, and schedules it with `scheduled` in an hour."""
        send(self.fail, "sent")
        schedule("1h", self.fail, "scheduled")
