"""A subscriber to a call's server-sent events, over a plain HTTP connection."""

import http.client
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from .waiting import TIMEOUT_SECONDS


class Event(NamedTuple):
    name: str
    id: str | None
    data: Any


class EventReader:
    def __init__(self, port: int, path: str, arguments: object, headers: Mapping[str, str] = {}) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
        self._connection.request("POST", path, json.dumps(arguments), {"Accept": "text/event-stream", **headers})
        self.response = self._connection.getresponse()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        fields: dict[str, str] = {}
        while line := self.response.readline().decode():
            if line == "\n" and "data" in fields:
                return Event(fields.get("event", "message"), fields.get("id"), json.loads(fields["data"]))
            name, _, value = line.removesuffix("\n").partition(": ")
            fields[name] = value
        raise StopIteration
