"""Sets of calls that a guest waits for repeatedly, and changes by differences, so that an event costs constant time."""

from collections import OrderedDict
from collections.abc import Container, Iterable


class WaitSet:
    def __init__(self) -> None:
        self.members: set[int] = set()
        #: The members that are no longer open, oldest first.
        self._closed: OrderedDict[int, None] = OrderedDict()

    def apply_changes(self, added: Iterable[int], removed: Iterable[int], open_calls: Container[int]) -> None:
        for call in removed:
            self.members.discard(call)
            self._closed.pop(call, None)
        for call in added:
            self.members.add(call)
            if call not in open_calls:
                self._closed[call] = None

    def mark_closed(self, call: int) -> None:
        if call in self.members:
            self._closed[call] = None

    def find_closed_call(self) -> int | None:
        return next(iter(self._closed), None)
