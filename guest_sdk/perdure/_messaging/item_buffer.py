"""A subscriber's position in a stream of items, for agents and for the host's Python API."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from perdure.errors import StreamReset


class ItemBuffer:
    def __init__(self) -> None:
        #: The position after which the next page starts.
        self.position = 0
        self._unread_items: deque[str] = deque()
        self._taken_count = 0
        self._is_done = False

    @property
    def needs_page(self) -> bool:
        return not (self._unread_items or self._is_done)

    def add_page(self, items: Iterable[Sequence[Any]], position: int, is_done: bool, kept_count: int | None) -> None:
        """Add the ids and texts of a page. Raise StreamReset if `kept_count` withdraws an item that has been taken."""
        self._unread_items.extend(text for _, text in items)
        self.position, self._is_done = position, is_done
        if kept_count is not None and kept_count < self._taken_count:
            self._taken_count = kept_count
            raise StreamReset(kept_count)

    def take_item(self, end_of_items: type[Exception]) -> str:
        """Return the next item's JSON, or raise `end_of_items`."""
        if not self._unread_items:
            raise end_of_items
        self._taken_count += 1
        return self._unread_items.popleft()
