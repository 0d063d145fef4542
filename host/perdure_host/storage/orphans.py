"""Runs the batches of large forks and deletions, and deletes what an unfinished one has left."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

from .committer import Committer
from .store import StagedCopy


class Orphans:
    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._store = committer.store
        self._operation_count = 0

    @contextlib.contextmanager
    def _count_operation(self) -> Iterator[None]:
        self._operation_count += 1
        try:
            yield
        finally:
            self._operation_count -= 1

    @contextlib.asynccontextmanager
    async def stage_copy(self, number: int) -> AsyncIterator[StagedCopy | None]:
        """Copies most of the agent `number`, if it is large. The copy is deleted later unless the block commits it."""
        with self._count_operation():
            if staged := await self._committer.run_write(partial(self._store.begin_copy, number)):
                await self._committer.run_batches(partial(self._store.copy_batch, staged))
            yield staged

    async def delete_agent(self, agent_id: str, number: int, prepare: Callable[[], object]) -> None:
        """Runs `prepare` and removes the agent in one job of the writer, and then deletes its remaining data."""

        def remove_agent() -> bool:
            prepare()
            return self._store.delete_agent(number)

        with self._count_operation():
            if await self._committer.run_write(remove_agent, agent_id):
                await self._committer.run_batches(partial(self._store.delete_orphan_batch, number))

    async def delete_abandoned(self) -> None:
        # This host's markers do not show whether an operation still uses them.
        orphans = await self._committer.run_read(lambda: {} if self._operation_count else self._store.list_orphans())
        for number, owner_id in orphans.items():
            if await self._committer.run_write(partial(self._store.claim_orphan, number, owner_id)):
                await self._committer.run_batches(partial(self._store.delete_orphan_batch, number))
