"""Retry policies for outgoing requests. The host does the retrying, and logs each attempt.

    with retry.policy(retry.exponential("100ms", 2).max_retries(5), when=retry.status_in(429, 503)):
        response = http.get(url)

A duration is a number of seconds, a `timedelta`, or text such as "100ms", "5s", "2m", "1h" or "7d".
"""

import contextlib
import json
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, get_args

from perdure._runtime.durations import Duration, parse_duration

__all__ = [
    "Policy",
    "Predicate",
    "error_in",
    "exponential",
    "fibonacci",
    "host_in",
    "immediate",
    "method_in",
    "never",
    "path_in",
    "periodic",
    "policy",
    "port_in",
    "scheme_in",
    "status_between",
    "status_in",
]

ErrorKind = Literal["connect", "tls", "timeout", "lost"]

#: The JSON of the rules of the blocks that the running task is in, innermost first.
active_rules: ContextVar[tuple[str, ...]] = ContextVar("retry rules", default=())


def _check_type[T](kind: type[T], value: object, description: str) -> T:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(f"{description} must be of type {kind.__name__}, not {value!r}")
    return value


def _check_range(low: float, high: float, value: Any, description: str) -> Any:
    if not low <= value <= high:
        raise ValueError(f"{description} must be from {low:g} to {high:g}, not {value!r}")
    return value


@dataclass(frozen=True)
class Predicate:
    """A condition on a failed attempt. Combine predicates with `&`, `|` and `~`."""

    form: dict[str, Any]

    def __and__(self, other: Predicate) -> Predicate:
        return Predicate({"kind": "Every", "of": [self.form, _check_type(Predicate, other, "each side").form]})

    def __or__(self, other: Predicate) -> Predicate:
        return Predicate({"kind": "Some", "of": [self.form, _check_type(Predicate, other, "each side").form]})

    def __invert__(self) -> Predicate:
        return Predicate({"kind": "Not", "of": self.form})

    def __bool__(self) -> bool:
        raise TypeError("combine predicates with &, | and ~, not with and, or and not")


def _match_any(forms: list[dict[str, Any]]) -> Predicate:
    if not forms:
        raise ValueError("name at least one value")
    return Predicate({"kind": "Some", "of": forms})


def _match_part(part: str, patterns: tuple[str, ...], normalize: Any = str) -> Predicate:
    return _match_any(
        [{"kind": "Part", "part": part, "pattern": normalize(_check_type(str, p, f"a {part}"))} for p in patterns]
    )


def status_between(low: int, high: int) -> Predicate:
    """Match a response whose status is from `low` to `high`, inclusive."""
    _check_range(100, 999, _check_type(int, low, "a status"), "a status")
    _check_range(low, 999, _check_type(int, high, "a status"), "the last status")
    return Predicate({"kind": "Status", "low": low, "high": high})


def status_in(*statuses: int) -> Predicate:
    """Match a response with one of `statuses`."""
    return _match_any([status_between(status, status).form for status in statuses])


def error_in(*kinds: ErrorKind) -> Predicate:
    """Match a request that failed with one of `kinds`. "timeout" and "lost" include writes of unknown outcome."""
    if unknown := [kind for kind in kinds if kind not in get_args(ErrorKind)]:
        raise ValueError(f"{unknown[0]!r} is not an error that can be retried: use {', '.join(get_args(ErrorKind))}")
    return _match_any([{"kind": "Error", "error": kind} for kind in kinds])


def method_in(*methods: str) -> Predicate:
    """Match a request with one of `methods`."""
    return _match_part("method", methods, str.upper)


def scheme_in(*schemes: str) -> Predicate:
    """Match a URL with one of `schemes`."""
    return _match_part("scheme", schemes, str.lower)


def host_in(*patterns: str) -> Predicate:
    """Match a URL whose host matches one of the glob `patterns`, such as "*.example.com"."""
    return _match_part("host", patterns, str.lower)


def port_in(*ports: int) -> Predicate:
    """Match a request to one of `ports`."""
    return _match_part("port", tuple(str(_check_type(int, port, "a port")) for port in ports))


def path_in(*patterns: str) -> Predicate:
    """Match a URL whose path, without its query, matches one of the glob `patterns`, such as "/v1/*"."""
    return _match_part("path", patterns)


@dataclass(frozen=True)
class Policy:
    """Determines the delay before each retry, and when to stop retrying. Each method returns a new policy."""

    form: dict[str, Any]

    def _wrap_policy(self, kind: str, **fields: object) -> Policy:
        return Policy({"kind": kind, "of": self.form, **fields})

    def max_retries(self, count: int) -> Policy:
        """Stop after `count` retries, which is `count + 1` attempts."""
        return self._wrap_policy("MaxRetries", count=_check_range(0, 2**62, _check_type(int, count, "count"), "count"))

    def within(self, limit: Duration) -> Policy:
        """Stop if a retry would begin more than `limit` after the first failure."""
        return self._wrap_policy("Within", limit=parse_duration(limit))

    def clamp(self, low: Duration, high: Duration) -> Policy:
        """Limit each delay to the range from `low` to `high`."""
        if parse_duration(low) > parse_duration(high):
            raise ValueError(f"the shortest delay, {low!r}, is above the longest, {high!r}")
        return self._wrap_policy("Clamp", low=parse_duration(low), high=parse_duration(high))

    def add_delay(self, delay: Duration) -> Policy:
        """Add `delay` to each delay."""
        return self._wrap_policy("AddDelay", delay=parse_duration(delay))

    def jitter(self, fraction: float = 0.5) -> Policy:
        """Lengthen or shorten each delay at random, by up to `fraction` of it."""
        return self._wrap_policy("Jitter", fraction=float(_check_range(0, 1, fraction, "fraction")))

    def only_when(self, predicate: Predicate) -> Policy:
        """Stop at a failure that `predicate` does not match."""
        return self._wrap_policy("OnlyWhen", when=_check_type(Predicate, predicate, "the filter").form)

    def and_then(self, other: Policy) -> Policy:
        """Continue with `other`, from its first delay, once this policy stops."""
        return self._wrap_policy("AndThen", other=_check_type(Policy, other, "the other policy").form)

    def union(self, other: Policy) -> Policy:
        """Retry while either policy would, after the shorter delay."""
        return self._wrap_policy("Union", other=_check_type(Policy, other, "the other policy").form)

    def intersect(self, other: Policy) -> Policy:
        """Retry while both policies would, after the longer delay."""
        return self._wrap_policy("Intersect", other=_check_type(Policy, other, "the other policy").form)


def never() -> Policy:
    """Return a policy that does not retry."""
    return Policy({"kind": "Never"})


def immediate() -> Policy:
    """Return a policy that retries without delay, indefinitely."""
    return periodic(0)


def periodic(delay: Duration) -> Policy:
    """Return a policy that retries after `delay` each time, indefinitely."""
    return exponential(delay, 1)


def exponential(first: Duration, factor: float = 2) -> Policy:
    """Return a policy that retries after `first` and multiplies the delay by `factor` each time, indefinitely."""
    if not 1 <= factor < math.inf:
        raise ValueError(f"factor must be at least 1, not {factor!r}")
    return Policy({"kind": "Exponential", "first": parse_duration(first), "factor": float(factor)})


def fibonacci(first: Duration, second: Duration | None = None) -> Policy:
    """Return a policy that retries after `first`, then `second`, then the sum of the last two delays, indefinitely."""
    return Policy(
        {
            "kind": "Fibonacci",
            "first": parse_duration(first),
            "second": parse_duration(first if second is None else second),
        }
    )


def encode_rule(policy: Policy, when: Predicate | None, priority: int) -> str:
    """Return a retry rule as the JSON that the host reads."""
    form: dict[str, Any] = {"policy": _check_type(Policy, policy, "the policy").form}
    if when is not None:
        form["when"] = _check_type(Predicate, when, "when").form
    return json.dumps(
        form | {"priority": _check_range(-(2**31), 2**31, _check_type(int, priority, "priority"), "priority")}
    )


@contextlib.contextmanager
def policy(policy: Policy, /, when: Predicate | None = None, *, priority: int = 0) -> Iterator[None]:
    """Apply `policy` to the requests of this block, and of the tasks that it starts, whose failure matches `when`.

    A status, or a write whose outcome is unknown, is retried only if `when` names it.
    """
    token = active_rules.set((encode_rule(policy, when, priority), *active_rules.get()))
    try:
        yield
    finally:
        active_rules.reset(token)
