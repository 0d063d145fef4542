"""Crashes a host at a chosen commit.

Nothing leaves an agent before a commit, so a host whose store rejects all further commits is equivalent to a dead one.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from perdure_host.errors import StorageError
from perdure_host.storage.store import Store

#: The methods of a store that change an oplog.
_COMMITS = ("commit", "copy_batch", "copy_agent", "delete_agent", "delete_orphan_batch")


class CrashPoint(NamedTuple):
    #: Counts from 1.
    commit: int
    #: Whether that commit reaches the disk first.
    after: bool


class Faults:
    def __init__(self) -> None:
        self.commits = self.crashes = 0
        self.point: CrashPoint | None = None
        #: Set once the host has crashed, until it is started again.
        self.dead = asyncio.Event()
        #: Unless None, each commit fails after this long, and the host lives on.
        self.fail_after_seconds: float | None = None

    def attach_store(self, store: Store) -> None:
        """To the store of a host that has just started."""
        self.dead = asyncio.Event()
        for name in _COMMITS:
            setattr(store, name, self._wrap_commit(getattr(store, name), self.dead))

    def _wrap_commit(self, real: Callable[..., Any], dead: asyncio.Event) -> Callable[..., Any]:
        def commit(*arguments: Any) -> Any:
            if self.fail_after_seconds is not None:
                time.sleep(self.fail_after_seconds)
                raise StorageError("an injected storage error")
            if not dead.is_set():
                self.commits += 1
                if self.point is None or self.point.commit != self.commits:
                    return real(*arguments)
                self.crashes += 1
                dead.set()
                if self.point.after:
                    real(*arguments)
            raise StorageError("an injected crash")

        return commit
