"""An agent's promises. No waiter receives a value before it is committed."""

import asyncio

from ..capabilities.perdure.promises import format_promise_key
from ..errors import NotFound
from ..oplog import entries as e
from ..storage.journal import Journal
from ..time_slices import resolve_future


class Promises:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._waiters: dict[str, set[asyncio.Future[None]]] = {}

    @property
    def has_waiters(self) -> bool:
        return any(not waiter.done() for waiters in self._waiters.values() for waiter in waiters)

    def find_promise(self, token: str) -> tuple[e.Promised, e.Completed | None]:
        journal = self._journal
        created_index, completed_index = journal.find_key(format_promise_key(token)) or (0, 0)
        if not created_index or journal.status.is_reverted(created_index):
            raise NotFound("there is no such promise")
        promise = journal.read_entry(created_index)
        is_completed = completed_index and not journal.status.is_reverted(completed_index)
        value = journal.read_entry(completed_index) if is_completed else None
        assert isinstance(promise, e.Promised) and isinstance(value, e.Completed | None)
        return promise, value

    def complete_promise(self, token: str, now: int, value: str, attempt_id: str) -> None:
        """Records the value of a promise, which must exist and have no value yet."""
        journal, key = self._journal, format_promise_key(token)
        created_index, _ = journal.find_key(key) or (0, 0)
        journal.put_key(key, created_index, journal.append(e.Completed(now, created_index, value, attempt_id)))
        self.notify_waiters(token)

    async def wait_for_change(self, token: str) -> None:
        """Returns when the promise may have been completed or reverted."""
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(token, set()).add(waiter)
        try:
            await waiter
        finally:
            self._waiters[token].remove(waiter)
            if not self._waiters[token]:
                del self._waiters[token]

    def notify_waiters(self, token: str | None = None, error: Exception | None = None) -> None:
        """Wakes the waiters of the promise `token`, or of all promises. With `error`, fails them instead."""
        for waiters in self._waiters.values() if token is None else [self._waiters.get(token, set())]:
            for waiter in waiters:
                resolve_future(waiter, None, error)
