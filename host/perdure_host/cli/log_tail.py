"""Tails an agent's output by subscribing to its oplog."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING

from ..errors import NotFound, PerdureError
from .context import Context

if TYPE_CHECKING:
    from ..agents.references import Target
    from ..api.models import EntryInfo, LogPage

POLL_SECONDS = 0.1


class LogReader:
    def __init__(self, context: Context, agent_id: str, first: int, print_entry: Callable[[EntryInfo], None]) -> None:
        self._context = context
        self._agent_id = agent_id
        self._next_index = first
        self._print_entry = print_entry

    def _print_page(self, page: LogPage) -> None:
        for entry in page["output"]:
            # Two requests may overlap.
            if entry["index"] >= self._next_index:
                self._print_entry(entry)
        self._next_index = max(self._next_index, page["next"])

    async def print_new_output(self) -> None:
        while True:
            self._print_page(page := await self._context.admin.logs(self._agent_id, self._next_index))
            if page["done"]:
                return

    async def follow_output(self) -> None:
        """Prints new output until it is cancelled, also of an agent that is deleted and created again."""
        import asyncio

        while True:
            try:
                if self._context.host:
                    # Another process runs the agent, and has no server that could notify this one.
                    await asyncio.sleep(POLL_SECONDS)
                    await self.print_new_output()
                else:
                    self._print_page(await self._context.admin.follow_logs(self._agent_id, self._next_index))
            except NotFound:
                self._next_index = 1
                await asyncio.sleep(POLL_SECONDS)


@contextlib.asynccontextmanager
async def stream_output(context: Context, target: Target) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Prints the output of an agent on a server during the block. A host in this process prints it directly.

    Yields a function that prints the output so far.
    """
    import asyncio

    if context.host:
        yield lambda: asyncio.sleep(0)
        return

    agent_id, first = await context.admin.identify(target), 1
    with contextlib.suppress(NotFound):
        first += (await context.admin.get(agent_id))["entries"]
    reader = LogReader(context, agent_id, first, lambda entry: context.terminal.print_note(entry["text"], end=""))
    follow_task = asyncio.create_task(reader.follow_output())

    async def print_new_output() -> None:
        with contextlib.suppress(PerdureError):
            await reader.print_new_output()

    try:
        yield print_new_output
    finally:
        follow_task.cancel()
        await asyncio.gather(follow_task, return_exceptions=True)
        await print_new_output()
