"""Finds the line of the app at which replay diverged, by replaying again with the guest reporting each line it runs."""

import asyncio
import contextlib

from ..errors import Divergence, PerdureError
from ..hostcalls.recorder import EndOfOplog
from ..oplog import entries as e
from ..replay.status import Status
from ..revisions.component import GUEST
from .execution import Execution

# Tracing slows an invocation that computes by orders of magnitude.
_MAX_TRACING_SECONDS = 20


async def locate_divergence(failed: Execution, error: Divergence, status: Status) -> Divergence:
    """Returns `error` with the source location at which `failed` raised it, or unchanged if that is unknown."""
    if not (failed.can_trace_locations and failed.session.invoked and error.index):
        return error
    journal, first = failed.journal, failed.origin or status.constructor_index - 1
    invoked_index = max(
        (
            index
            for index, entry in journal.read(first + 1, error.index, status)
            if isinstance(entry, e.Invoked) and entry == failed.session.invoked
        ),
        default=first + 1,
    )
    with contextlib.closing(failed.create_dry_run()) as execution:
        try:
            if failed.origin:
                snapshot = journal.read_entry(failed.origin)
                assert isinstance(snapshot, e.Snapshot)
                await execution.restore_snapshot(snapshot)
            else:
                await execution.start_fresh(status.constructor_revision)
            await execution.replay_oplog(first, invoked_index - 1, status)
            await execution.instance.call(GUEST + "trace-locations")
            async with asyncio.timeout(_MAX_TRACING_SECONDS):
                await execution.replay_oplog(invoked_index - 1, failed.end, status)
        except Divergence as repeated:
            if repeated.index == error.index and (location := execution.session.source_location):
                return Divergence(f"{str(error).rstrip('.')}. The guest was at {location}", error.index)
        except PerdureError, EndOfOplog, TimeoutError:
            pass
    return error
