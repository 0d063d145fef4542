"""Reads the items of a generator's invocation from its oplog.

A subscriber is only a position in the oplog, so a slow or vanished one holds neither the agent nor any memory.
"""

import asyncio
import functools
from typing import Any

from ..errors import HistoryDropped, InvalidRequest
from ..hostcalls.keys import format_items_key
from ..hostcalls.messaging import ItemPage, Reset
from ..oplog import entries as e
from ..settings import Settings, format_setting_name
from ..storage.history import Page
from ..storage.journal import Journal
from ..time_slices import end_slice, resolve_future
from .agent import Agent
from .busy_counter import BusyCounter
from .mailbox import REVERTED, Outcome, unwrap_result

_MAX_PAGE_CHARACTERS = 1 << 20
_MAX_PAGE_ENTRIES = 1024
# A subscriber that is further behind waits for a turn, so that many of them do not fill one iteration of the loop.
_MAX_PROMPT_ENTRIES = 64


def discard_future(future: asyncio.Future[Any]) -> None:
    """Cancels `future`, or retrieves its exception so that asyncio does not log it."""
    if not (future.cancel() or future.cancelled()):
        future.exception()


async def read_items(agent: Agent, call: int, outcome_index: int, after: int, busy_counter: BusyCounter) -> ItemPage:
    """Waits for the committed items of the invocation queued at `call` that follow the position `after`.

    Raises the invocation's failure once no item is left. The caller has begun work on `busy_counter`.
    """
    journal = agent.journal
    if not 0 <= after <= journal.last_committed_index:
        raise InvalidRequest(f"{after} is not the id of an item of {agent.id}")
    outcome, new_entries = agent.wait_for_outcome(call, outcome_index), None
    try:
        if journal.last_committed_index - (after or call) > _MAX_PROMPT_ENTRIES:
            await end_slice()
        while True:
            last = min(outcome_index or journal.last, journal.last_committed_index)
            if outcome.done() and outcome.result().failure is REVERTED:
                raise REVERTED.as_error()
            if not after and (call == journal.status.running or outcome.done()):
                after = _find_invoked_index(journal, call) or last
            # Until a rewind is committed, a crash could restore the items that it withdraws.
            is_rewinding = any(rewind.index > journal.last_committed_index for rewind in journal.status.rewinds[-1:])
            if not is_rewinding and (reset := _find_reset(journal, call, after)):
                return ItemPage([], reset.id, False, reset)
            if not is_rewinding and 0 < after < last:
                items, after, finished = _scan_entries(journal, call, after, last, new_entries)
                if items or (finished and not finished.failure):
                    return ItemPage(items, after - bool(finished), bool(finished and not finished.failure))
                if finished:
                    outcome_index = last = after
                elif after < last:
                    await asyncio.sleep(0)
                    continue
            if outcome.done() and not is_rewinding:
                unwrap_result(outcome.result())
                return ItemPage([], after, True)
            change = journal.wait_for_entries()
            on_outcome = functools.partial(_end_wait, change)
            if not outcome.done():
                outcome.add_done_callback(on_outcome)
            with busy_counter.pause_work():
                new_entries = await change
            outcome.remove_done_callback(on_outcome)
    finally:
        discard_future(outcome)


def _end_wait(change: asyncio.Future[Page | None], outcome: asyncio.Future[Outcome]) -> None:
    resolve_future(change, None, None)


def _find_invoked_index(journal: Journal, call: int) -> int:
    """Returns the index of the Invoked entry of `call`, or 0 if it has finished with no item."""
    if call == journal.status.running:
        return journal.status.last_invocation_index
    return (journal.find_key(format_items_key(call)) or (0, 0))[1]


def _find_reset(journal: Journal, call: int, after: int) -> Reset | None:
    """Returns the reset for a subscriber whose position `after` lies in a range that has been rewound."""
    rewinds = [rewind for rewind in journal.status.rewinds if rewind.to < after < rewind.index]
    if not (rewinds and (first := _find_invoked_index(journal, call))):
        return None
    last = min(rewind.to for rewind in rewinds)
    kept_ids = [
        index for index, entry in journal.read(first, last, journal.status, allow_gaps=True) if type(entry) is e.Yielded
    ]
    return Reset(max(rewind.index for rewind in rewinds), kept_ids[-1] if kept_ids else 0, len(kept_ids))


def _scan_entries(
    journal: Journal, call: int, after: int, last: int, new_entries: Page | None = None
) -> tuple[list[tuple[int, str]], int, Outcome | None]:
    """Returns one page of items, the index of the last entry that was read, and that entry if it is the outcome.

    `new_entries` are the entries of the latest commit, which spare a subscriber that is up to date a query.
    """
    last, status = min(last, after + _MAX_PAGE_ENTRIES), journal.status
    if new_entries and new_entries[0] == after + 1 and not (status.rewinds and status.rewinds[-1].index > after):
        entries = enumerate(new_entries[1][: last - after], after + 1)
        last = min(last, after + len(new_entries[1]))
    else:
        entries = journal.read(after + 1, last, status, allow_gaps=True)  # type: ignore[assignment]
    items, size = [], 0
    for index, entry in entries:
        if type(entry) is e.Yielded and entry.call == call:
            items.append((index, entry.item))
            if (size := size + len(entry.item)) > _MAX_PAGE_CHARACTERS:
                return items, index, None
        elif isinstance(entry, Outcome) and entry.call == call:
            return items, index, entry
    return items, last, None


async def collect_items(journal: Journal, outcome: Outcome, settings: Settings) -> str:
    """Returns the JSON array of the items of a finished invocation."""
    texts: list[str] = []
    after, size, limit = _find_invoked_index(journal, outcome.call), 0, settings.max_payload_bytes
    while 0 < after < journal.last_committed_index:
        items, after, finished = _scan_entries(journal, outcome.call, after, journal.last_committed_index)
        texts += (item for _, item in items)
        if (size := size + sum(len(item.encode()) + 1 for _, item in items)) > limit:
            setting = format_setting_name("max_payload_bytes")
            message = f"the method ran, but its items exceed {limit:,} bytes ({setting}); read them as a stream"
            raise e.Failure("too-large", "", message).as_error()
        if finished:
            break
        await asyncio.sleep(0)
    if texts and not _find_invoked_index(journal, outcome.call):
        raise HistoryDropped(journal.agent_id, journal.status.compacted_index)
    return f"[{','.join(texts)}]"
