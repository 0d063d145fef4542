"""Rewinds the running invocation to before it got data that is no longer valid, if it has made no write since.

That data is a streamed response that was cut off, or items that another agent has withdrawn.
"""

from typing import NoReturn

from ...errors import InvocationRewound
from ...hostcalls.session import Session
from ...oplog import entries as e
from ...replay.cursor import WAIT
from ...replay.rewinds import is_irreversible
from .http import OPEN_STREAM
from .stream_state import StreamState


def rewind_cut_off_streams(session: Session) -> None:
    """Rewinds a live `session` if a stream that it is using has lost its connection. Raises InvocationRewound."""
    streams = _list_open_streams(session)
    if not any(state.is_in_use for state in streams):
        return
    indexes = {
        state: index
        for state in streams
        if _is_cut_off(session, state)
        and (index := _find_rewind_index(session, state.start, state.head_position or session.journal.last))
    }
    if to := min((index for state, index in indexes.items() if state.is_in_use), default=None):
        _rewind_invocation(session, to, [state.start for state, index in indexes.items() if index >= to])


def rewind_call(session: Session, start: int, end: int) -> None:
    """Makes the call with these Start and End indexes again, if that is possible. Raises InvocationRewound."""
    if index := _find_rewind_index(session, start, end - 1):
        _rewind_invocation(session, index, [start])


def _list_open_streams(session: Session) -> list[StreamState]:
    return [
        state
        for call, state in session.calls.resources.items()
        if isinstance(state, StreamState) and call == state.start and not state.is_closed
    ]


def _is_cut_off(session: Session, state: StreamState) -> bool:
    journal = session.journal
    for _, entry in journal.read(state.start + 1, journal.last, journal.status):
        if isinstance(entry, e.End) and entry.start == state.start:
            return bool(entry.outcome) and entry.outcome[0] == OPEN_STREAM and not state.is_connected(entry.outcome[1])
    return False


def _find_rewind_index(session: Session, start: int, max_index: int) -> int | None:
    """Returns `max_index`, or the index before a recorded wait that reported the call at `start` earlier.

    Returns None if the guest has made a write since then.
    """
    journal, rewind_index = session.journal, max_index
    if journal.status.is_cancel_requested:
        # The call would be made again only to be cancelled.
        return None
    for index, entry in journal.read(start + 1, journal.last, journal.status):
        if isinstance(entry, e.Read) and entry.function == WAIT and entry.response == start:
            rewind_index = min(rewind_index, index - 1)
        elif index > rewind_index and is_irreversible(entry):
            return None
    return rewind_index


def _rewind_invocation(session: Session, to: int, calls: list[int]) -> NoReturn:
    """Drops the steps after `to`, and the outcomes of `calls`. Earlier calls stay in flight."""
    session.calls.pending.abandon_calls(lambda start: start > to or start in calls)
    for state in _list_open_streams(session):
        if state.last_call > to:
            state.close_connection()
    session.journal.append(e.Rewound(session.services.clock.now(), to, calls))
    session.journal.flush()
    raise InvocationRewound
