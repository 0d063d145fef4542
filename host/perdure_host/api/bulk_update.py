"""Updates all agents, for `perdure agent update --all` and `perdure serve --watch`.

It runs on the caller's side of `Operations`, so that it can report each result as it arrives.
"""

import asyncio
from collections.abc import Awaitable, Callable

from ..errors import PerdureError
from ..ids import AgentId
from .operations import Operations


async def list_update_candidates(admin: Operations, revision: int | None, *, skip_current: bool = False) -> list[str]:
    """Returns the ids of the agents whose type `revision` defines. `skip_current` omits those that are on it.

    If `revision` is None or unknown, returns every id. An unknown revision then fails each update.
    """
    types = next((info["types"] for info in await admin.revisions() if info["revision"] == revision), None)
    agent_ids: list[str] = []
    after = ""
    while page := await admin.agents(after):
        after = page[-1]["id"]
        agent_ids += [
            agent["id"]
            for agent in page
            if (types is None or AgentId.parse(agent["id"]).agent_type in types)
            and not (skip_current and agent["revision"] == revision)
        ]
    return agent_ids


async def update_agents[T](
    agent_ids: list[str],
    update: Callable[[str], Awaitable[T]],
    report: Callable[[str, T | PerdureError], None],
    *,
    concurrency: int,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Calls `update` for each id, and then `report` with the id and the result or error."""
    remaining = iter(agent_ids)

    async def run_worker() -> None:
        for agent_id in remaining:
            if should_stop():
                return
            try:
                result = await update(agent_id)
            except PerdureError as error:
                report(agent_id, error)
            else:
                report(agent_id, result)

    await asyncio.gather(*(run_worker() for _ in range(concurrency)))
