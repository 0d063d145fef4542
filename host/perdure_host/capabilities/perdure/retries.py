"""Retries an outgoing request as the retry rules direct. The retry state survives evictions and crashes."""

from collections.abc import Awaitable, Callable, Mapping

from ...hostcalls.in_flight import InFlightCall
from ...hostcalls.services import Services
from ...net.messages import HttpError, Request, Response
from ...net.retry_after import parse_retry_after
from ...oplog.entries import Attempt
from ...replay.retries import Failure, read_rule
from ...replay.schedules import RetryState
from ...storage.limits import LIMIT_PREFIX, REQUEST_POLICIES

_STATUS_PREFIX = "status "
_FINAL_ERROR_KINDS = ("invalid", "denied", "too-large")


def _get_cause(attempt: Attempt) -> int | str:
    """Returns the status or error kind of a failed attempt. Format 1 has it only as the beginning of `reason`."""
    if attempt.cause is not None:
        return attempt.cause
    reason = attempt.reason
    return int(reason.removeprefix(_STATUS_PREFIX)) if reason.startswith(_STATUS_PREFIX) else reason.partition(":")[0]


class Delivery:
    """Tracks whether any attempt of a write may have reached the peer, across evictions and crashes.

    A resumed call counts as sent, unless its last Attempt says that it is not. After such an Attempt, another is
    committed before the first byte is written.
    """

    def __init__(self, in_flight_call: InFlightCall) -> None:
        self._in_flight_call = in_flight_call
        is_unsent = bool(in_flight_call.attempts) and not in_flight_call.attempts[-1].may_be_sent
        self.may_be_sent = in_flight_call.is_resumed and not is_unsent

    async def mark_sent(self) -> None:
        if not self.may_be_sent and self._in_flight_call.attempts:
            await self._in_flight_call.record_retry("connected; sending for the first time")
        self.may_be_sent = True


async def run_with_retries[T](
    services: Services,
    in_flight_call: InFlightCall,
    request: Request,
    attempt: Callable[[Mapping[str, str]], Awaitable[T]],
    get_head: Callable[[T], Response | None],
    delivery: Delivery | None = None,
    close_response: Callable[[], None] = lambda: None,
) -> T:
    """Returns the last attempt's response, or raises its HttpError. `delivery` is given for a write.

    `attempt` gets the stored policies, for `send_attempt`. `close_response` is called before each retry.
    """
    policies = await services.fetch_values(REQUEST_POLICIES)
    named = (policies[name] for name in sorted(policies) if not name.startswith(LIMIT_PREFIX))
    try:
        rules = [read_rule(text) for text in (*request.rules, *named)]
    except ValueError as error:
        raise HttpError("invalid", str(error)) from None
    retry_state = RetryState(rules, in_flight_call.key)

    def get_next_delay(cause: int | str, time: int, is_resent: bool, retry_after: float) -> float | None:
        failure = Failure(request.method, request.url, cause, is_resent, retry_after)
        return retry_state.get_next_delay(failure, time / 1e6)

    async def schedule_retry(
        cause: int | str, reason: str, is_resent: bool = False, head: Response | None = None
    ) -> int | None:
        now = services.clock.now()
        retry_after = parse_retry_after(head.headers, now / 1e6) if head else 0
        if (delay := get_next_delay(cause, now, is_resent, retry_after)) is None:
            return None
        close_response()
        retry_at, may_be_sent = now + round(delay * 1e6), delivery is None or delivery.may_be_sent
        await in_flight_call.record_retry(reason, retry_at, cause, may_be_sent, retry_after)
        return retry_at

    until = None
    for earlier in in_flight_call.attempts:
        if cause := _get_cause(earlier):
            get_next_delay(cause, earlier.time, delivery is not None, earlier.retry_after)
        until = earlier.until
    while True:
        if until:
            await in_flight_call.sleep_until(until)
            # A limit may have been set during the delay.
            policies = await services.fetch_values(REQUEST_POLICIES)
        is_resent = delivery is not None and delivery.may_be_sent
        try:
            response = await attempt(policies)
        except HttpError as error:
            if error.kind in _FINAL_ERROR_KINDS or not (
                until := await schedule_retry(error.kind, f"{error.kind}: {error}")
            ):
                raise
        else:
            if (head := get_head(response)) is None or not (
                until := await schedule_retry(head.status, f"{_STATUS_PREFIX}{head.status}", is_resent, head)
            ):
                return response
            # Frees a possibly large body before the delay.
            del response, head
