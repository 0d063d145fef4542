"""Tells the user why a call has not returned, if its agent waits for long or runs an earlier call."""

import contextlib
import shlex
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from ..errors import PerdureError
from .context import Context

if TYPE_CHECKING:
    from ..agents.references import Target
    from ..api.models import AgentInfo

_FIRST_CHECK_SECONDS, _MAX_CHECK_SECONDS = 2, 30
_LONG_WAIT = timedelta(minutes=1)


@contextlib.asynccontextmanager
async def explain_long_wait(context: Context, target: Target, key: str) -> AsyncIterator[None]:
    """Prints at most one note during the block, about the call with `key`."""
    import asyncio

    async def print_notice() -> None:
        delay_seconds, notice = _FIRST_CHECK_SECONDS, None
        while notice is None:
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_CHECK_SECONDS)
            with contextlib.suppress(PerdureError):
                notice = _describe_wait(await context.admin.get(await context.admin.identify(target)), key)
        context.terminal.print_note(notice)

    notice_task = asyncio.create_task(print_notice())
    try:
        yield
    finally:
        notice_task.cancel()


def _describe_wait(agent: AgentInfo, key: str) -> str | None:
    running = next((call for call in agent["calls"] if call["running"]), None)
    # A query is never queued.
    if running is None or not any(call["key"] == key for call in agent["calls"]):
        return None
    name, wake_at = f"{agent['id']}.{running['method']}", agent["wake_at"]
    command = shlex.join(["perdure", "agent", "cancel", agent["id"], running["key"] or "", "--running"])
    remedy = f"; `{command}` cancels it" if running["key"] else ""
    if running["key"] != key:
        return f"This call is queued behind {name}{remedy}"
    if agent["status"] != "sleeping" or (wake_at and datetime.fromisoformat(wake_at) < datetime.now(UTC) + _LONG_WAIT):
        return None
    return f"{name} is waiting{f', at most until {wake_at}' if wake_at else ''}. Ctrl-C leaves it pending{remedy}"
