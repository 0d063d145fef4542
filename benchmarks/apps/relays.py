"""The agents that `streams.py` measures."""

from collections.abc import Iterator

from perdure import agent, http


@agent
class Relay:
    def __init__(self, name: str) -> None: ...

    def ping(self) -> bool:
        return True

    def relay(self, url: str) -> Iterator[str]:
        with http.stream("POST", url) as response:
            yield from response.iter_lines()

    def download(self, url: str) -> int:
        with http.stream("GET", url) as response:
            return sum(map(len, response.iter_bytes()))
