"""`perdure:agent/calls` and `wasi:io/poll`: all blocking functions of a guest."""

from collections.abc import Sequence
from types import CoroutineType
from typing import Any, NamedTuple

from ..errors import Trap
from ..hostcalls.registry import TABLE, Interface
from ..hostcalls.session import Session
from ..oplog.entries import Effect

calls = Interface("perdure:agent/calls@1")
poll = Interface("wasi:io/poll@0.2")


class Pollable(NamedTuple):
    #: On the monotonic clock. None for a stream, which is always ready.
    deadline: int | None = None


@calls.declare_recorder("wait", effect=Effect.READ_LOCAL, waits=True)
def wait(session: Session, open_calls: Sequence[int], deadline: int | None) -> object:
    return session.calls.wait_or_query(open_calls, deadline)


@calls.declare_recorder("wait-set", effect=Effect.READ_LOCAL, waits=True)
def wait_for_set(
    session: Session, set_id: int, added: Sequence[int], removed: Sequence[int], deadline: int | None
) -> object:
    return session.calls.wait_for_set(set_id, added, removed, deadline)


@calls.declare_recorder("cancel", effect=Effect.WRITE_LOCAL)
def cancel(session: Session, call: int) -> None:
    session.calls.cancel(call)


@calls.declare_deterministic("outcome")
def outcome(session: Session, call: int) -> object:
    return session.calls.take_outcome(call)


@calls.declare_deterministic("answer")
def answer(session: Session, outcome: tuple[str, Any], changed: bool) -> None:
    session.calls.answer_query(outcome, changed)


@poll.declare_recorder("poll", effect=Effect.READ_LOCAL, waits=True)
def poll_list(session: Session, pollables: Sequence[Pollable]) -> object:
    if not pollables:
        raise Trap("the guest polled an empty list")
    deadlines = [pollable.deadline for pollable in pollables]
    timers = [deadline for deadline in deadlines if deadline is not None]
    first = min(timers) if len(timers) == len(deadlines) else None
    ready = [i for i, deadline in enumerate(deadlines) if deadline == first]
    wake = None if first is None else session.calls.wait((), first, is_cancellable=False)
    return _await_result(wake, ready) if isinstance(wake, CoroutineType) else ready


async def _await_result(waiting: Any, answer: object) -> object:
    await waiting
    return answer


@poll.declare_recorder("[method]pollable.block", effect=Effect.READ_LOCAL, waits=True)
def block(session: Session, pollable: Pollable) -> object:
    return poll_list(session, [pollable])


@poll.declare_recorder("[method]pollable.ready", effect=Effect.READ_LOCAL)
def ready(session: Session, pollable: Pollable) -> bool:
    now = TABLE["wasi:clocks/monotonic-clock@0.2#now"].binding.handler
    return pollable.deadline is None or bool(now(session) >= pollable.deadline)
