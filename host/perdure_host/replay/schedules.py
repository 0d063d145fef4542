"""Decides whether a failed attempt is retried, and when.

Decisions are a function of the failures, their times and a seed. So passing the recorded attempts to a new `RetryState`
restores its state after a crash.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence

from . import retries as r

#: Takes each failure in order with its time, and returns the delay before the next attempt, or None to stop.
Schedule = Callable[[r.Failure, float], float | None]
DEFAULT = r.Rule(r.MaxRetries(r.Exponential(0.1, 2), 3))
#: For a 409 to a resent key, which a peer gives while it still processes the first request. About a minute in all.
_KEY_IN_USE = r.MaxRetries(r.Clamp(r.Exponential(0.25, 2), 0, 8), 12)


class RetryState:
    """One call's retries. Each rule counts only the failures that it was chosen for."""

    def __init__(self, rules: Sequence[r.Rule], seed: str) -> None:
        """Among rules of equal priority, the earlier one takes precedence."""
        draw = random.Random(seed).uniform
        ranked = [*sorted(rules, key=lambda rule: -rule.priority), DEFAULT]
        self._schedules = [(rule.when, build_schedule(rule.policy, draw)) for rule in ranked]
        self._key_in_use = build_schedule(_KEY_IN_USE, draw)

    def get_next_delay(self, failure: r.Failure, now: float) -> float | None:
        applies = r.matches_failure if failure.is_safe_to_retry else r.matches_explicitly
        chosen = next((each for when, each in self._schedules if applies(when, failure)), None)
        if chosen is None and failure.is_resent and failure.cause == 409:
            chosen = self._key_in_use
        return get_retry_delay(chosen, failure, now) if chosen else None


def get_retry_delay(schedule: Schedule, failure: r.Failure, now: float) -> float | None:
    """Returns the schedule's next delay, which the failure's Retry-After can only lengthen."""
    delay = schedule(failure, now)
    return None if delay is None else min(max(delay, failure.retry_after), r.LONGEST_SECONDS)


def build_schedule(policy: r.Policy, draw: Callable[[float, float], float]) -> Schedule:
    match policy:
        case r.Never():
            return lambda failure, now: None
        case r.Exponential(first, factor):
            return _build_series(first, first * factor, lambda _, last: last * factor)
        case r.Fibonacci(first, second):
            return _build_series(first, second, lambda before, last: before + last)
    inner = build_schedule(policy.of, draw)
    match policy:
        case r.MaxRetries(_, count):
            used = itertools.count()
            return lambda failure, now: inner(failure, now) if next(used) < count else None
        case r.Within(_, limit):
            return _limit_duration(inner, limit)
        case r.Clamp(_, low, high):
            return _adjust_delays(inner, lambda delay: min(max(delay, low), high))
        case r.AddDelay(_, added):
            return _adjust_delays(inner, lambda delay: delay + added)
        case r.Jitter(_, fraction):
            return _adjust_delays(inner, lambda delay: delay * draw(1 - fraction, 1 + fraction))
        case r.OnlyWhen(_, when):
            return lambda failure, now: inner(failure, now) if r.matches_failure(when, failure) else None
        case r.AndThen(_, other):
            return _chain_schedules([inner, build_schedule(other, draw)])
        case r.Union(_, other):
            return _combine_schedules([inner, build_schedule(other, draw)], lambda delays: min(delays, default=None))
        case r.Intersect(_, other):
            return _combine_schedules(
                [inner, build_schedule(other, draw)], lambda delays: max(delays) if len(delays) == 2 else None
            )


def _build_series(first: float, second: float, following: Callable[[float, float], float]) -> Schedule:
    def iterate_terms(this: float, then: float) -> Iterator[float]:
        while True:
            yield this
            this, then = min(then, r.LONGEST_SECONDS), following(this, then)

    delays = iterate_terms(first, second)
    return lambda failure, now: next(delays)


def _adjust_delays(inner: Schedule, adjust: Callable[[float], float]) -> Schedule:
    return lambda failure, now: None if (delay := inner(failure, now)) is None else adjust(delay)


def _limit_duration(inner: Schedule, limit: float) -> Schedule:
    end: float | None = None

    def get_delay(failure: r.Failure, now: float) -> float | None:
        nonlocal end
        end = now + limit if end is None else end
        delay = inner(failure, now)
        return None if delay is None or now + max(delay, failure.retry_after) > end else delay

    return get_delay


def _chain_schedules(left: list[Schedule]) -> Schedule:
    def get_delay(failure: r.Failure, now: float) -> float | None:
        while left:
            if (delay := left[0](failure, now)) is not None:
                return delay
            del left[0]
        return None

    return get_delay


def _combine_schedules(both: list[Schedule], choose: Callable[[list[float]], float | None]) -> Schedule:
    return lambda failure, now: choose([delay for each in both if (delay := each(failure, now)) is not None])
