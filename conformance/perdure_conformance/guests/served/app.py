"""Agents for the cases that go through a server."""

import enum
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

from perdure import Promise, agent, agent_id, http, principal


@agent(snapshot="every(50)")
class Ledger:
    """Holds a number and a list of notes."""

    value: int = 0
    notes: list[str] = []

    def __init__(self, name: str) -> None:
        pass

    def add(self, by: int = 1) -> int:
        """Adds `by` and returns the number."""
        self.value += by
        return self.value

    def note(self, text: str) -> str:
        """Prints, keeps and returns `text`."""
        print(text)
        self.notes.append(text)
        return text

    def refuse(self, text: str) -> None:
        """Raises a `ValueError` with `text`."""
        raise ValueError(text)

    def echo(self, whole: int = 0, real: float = 0.0, price: Decimal = Decimal(0)) -> tuple[int, float, Decimal]:
        """Returns its arguments."""
        return whole, real, price

    def same(self, value: Any) -> Any:
        """Returns `value`."""
        return value

    def caller(self) -> dict[str, Any]:
        """Returns the principal, as `tag` and `val`."""
        return principal().to_json()


@agent
class Courier:
    """Counts the errands that it has finished."""

    done: int = 0

    def __init__(self, name: str) -> None:
        pass

    def post(self, url: str, body: str = "") -> int:
        """Prints `posting`, POSTs `body` to `url`, and returns the status."""
        print("posting")
        status = http.post(url, body=body).status
        self.done += 1
        return status

    def nap(self, seconds: float) -> int:
        """Sleeps, and returns the count."""
        time.sleep(seconds)
        self.done += 1
        return self.done

    def fill(self, size: int) -> str:
        """Returns `size` letters."""
        return "x" * size


@agent
class Approval:
    """Holds one promise of an int."""

    promise: Promise[int] | None = None

    def __init__(self, name: str) -> None:
        pass

    def ask(self) -> str:
        """Makes the promise and returns its id."""
        self.promise = Promise[int]()
        return self.promise.id

    def wait(self) -> int:
        """Returns the promise's value."""
        assert self.promise
        return self.promise.result()


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass(frozen=True)
class Place:
    row: int
    label: str = ""


@agent
class Crate:
    """Has a constructor with many kinds of parameter."""

    def __init__(self, number: int, colour: Colour, place: Place, tag: int | str | None = None) -> None:
        pass

    def name(self) -> str:
        """Returns the agent's id."""
        return agent_id()

    def pack(self, places: list[Place], when: date | None = None, data: bytes = b"") -> dict[str, Place]:
        """Returns the places by label."""
        return {place.label: place for place in places}
