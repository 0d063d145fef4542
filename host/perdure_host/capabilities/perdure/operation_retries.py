"""The functions of `perdure:agent/operations` with which a guest runs a body again. Each is recorded as a read."""

import random
from collections.abc import Sequence
from typing import Any

from ...errors import Trap
from ...hostcalls.keys import ATTEMPT_READ
from ...hostcalls.recorder import OpenOperation
from ...hostcalls.session import Session
from ...net.retry_after import parse_retry_after
from ...oplog import entries as e
from ...replay.retries import Failure, read_rule
from ...replay.schedules import build_schedule, get_retry_delay
from .operations import operations

_SCHEDULE_RETRY = operations.format_label("schedule-retry")
_MAX_REASON_CHARACTERS = 200


def _get_operation(session: Session) -> OpenOperation:
    if not session.operations:
        raise Trap("the guest retried an operation that it had not begun")
    session.step_count += 1
    return session.operations[-1]


@operations.declare_recorder("begin-attempt", effect=e.Effect.READ_LOCAL)
def begin_attempt(session: Session) -> None:
    if session.mode.is_unrecorded:
        return
    operation = _get_operation(session)
    operation.is_between_attempts = False
    if recorded := session.replay_read(ATTEMPT_READ, operation.start):
        operation.attempt_key = recorded.response
    else:
        operation.attempt_key = session.keys.begin_attempt(operation.start, session.journal.last)
        session.record_step(e.Read(session.services.clock.now(), ATTEMPT_READ, operation.start, operation.attempt_key))


@operations.declare_recorder("schedule-retry", effect=e.Effect.READ_LOCAL)
def schedule_retry(session: Session, rule: str, reason: str, headers: Sequence[tuple[str, str]]) -> float | None:
    if session.mode.is_unrecorded:
        return None
    operation = _get_operation(session)
    if not (step := session.replay_read(_SCHEDULE_RETRY, operation.start)):
        now = session.services.clock.now()
        failure = Failure("", "", reason[:_MAX_REASON_CHARACTERS], retry_after=parse_retry_after(headers, now / 1e6))
        response: list[Any] = [failure.cause, _compute_delay(operation, rule, failure, now), failure.retry_after]
        session.record_step(step := e.Read(now, _SCHEDULE_RETRY, operation.start, response))
    decision: tuple[str, float | None, float] = step.response
    cause, delay, retry_after = decision
    if operation.schedule is None:
        operation.replayed_failures += ((Failure("", "", cause, retry_after=retry_after), step.time),)
    if delay is not None:
        operation.is_between_attempts = True
        session.calls.cancel_after(operation.start)
    return delay


def _compute_delay(operation: OpenOperation, rule: str, failure: Failure, now: int) -> float | None:
    if operation.schedule is None:
        try:
            operation.schedule = build_schedule(read_rule(rule).policy, random.Random(operation.attempt_key).uniform)
        except ValueError as error:
            raise Trap(str(error)) from None
        for earlier, time in operation.replayed_failures:
            operation.schedule(earlier, time / 1e6)
    return get_retry_delay(operation.schedule, failure, now / 1e6)
