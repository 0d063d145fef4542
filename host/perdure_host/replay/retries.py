"""Retry rules as values: which failures a rule is for, and its policy. Durations are seconds."""

import fnmatch
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec

LONGEST_SECONDS = 100 * 366 * 24 * 3600
Seconds = Annotated[float, msgspec.Meta(ge=0, le=LONGEST_SECONDS)]
#: The kinds of error that are transient.
ErrorKind = Literal["connect", "tls", "timeout", "lost"]


class Failure(NamedTuple):
    method: str
    url: str
    #: The response's status, or the kind of error.
    cause: int | str
    #: Whether an earlier attempt with the same idempotency key may have reached the peer.
    is_resent: bool = False
    #: The least delay that the response asks for.
    retry_after: float = 0

    @property
    def is_safe_to_retry(self) -> bool:
        """Whether a retry cannot make the peer apply an effect twice."""
        return self.cause == "connect" or (self.method in ("GET", "HEAD") and self.cause in ("timeout", "lost"))


class _Node(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind", tag=True):
    pass


class Status(_Node, frozen=True):
    low: int
    high: int


class Error(_Node, frozen=True):
    error: ErrorKind


class Part(_Node, frozen=True):
    part: Literal["method", "scheme", "host", "port", "path"]
    pattern: str


class Every(_Node, frozen=True):
    of: list[Predicate]


class Some(_Node, frozen=True):
    of: list[Predicate]


class Not(_Node, frozen=True):
    of: Predicate


Predicate = Status | Error | Part | Every | Some | Not


def _get_url_part(failure: Failure, part: str) -> str:
    url = urlsplit(failure.url)
    port = url.port or (443 if url.scheme in ("https", "wss") else 80)
    parts = {
        "method": failure.method,
        "scheme": url.scheme,
        "host": url.hostname,
        "port": port,
        "path": url.path or "/",
    }
    return str(parts[part])


def matches_failure(predicate: Predicate, failure: Failure) -> bool:
    match predicate:
        case Status(low, high):
            return isinstance(failure.cause, int) and low <= failure.cause <= high
        case Error(error):
            return failure.cause == error
        case Part(part, pattern):
            return fnmatch.fnmatchcase(_get_url_part(failure, part), pattern)
        case Every(parts):
            return all(matches_failure(each, failure) for each in parts)
        case Some(parts):
            return any(matches_failure(each, failure) for each in parts)
        case Not(inner):
            return not matches_failure(inner, failure)


def matches_explicitly(predicate: Predicate, failure: Failure) -> bool:
    """Whether the predicate matches by naming this status or error, and not only by failing to exclude it."""
    if not matches_failure(predicate, failure):
        return False
    if isinstance(predicate, Every | Some):
        return any(matches_explicitly(each, failure) for each in predicate.of)
    return isinstance(predicate, Status | Error)


class Never(_Node, frozen=True):
    pass


class Exponential(_Node, frozen=True):
    """With a factor of 1 it is periodic, and with no first delay immediate."""

    first: Seconds
    factor: Annotated[float, msgspec.Meta(ge=1)]


class Fibonacci(_Node, frozen=True):
    first: Seconds
    second: Seconds


class MaxRetries(_Node, frozen=True):
    of: Policy
    count: Annotated[int, msgspec.Meta(ge=0)]


class Within(_Node, frozen=True):
    of: Policy
    limit: Seconds


class Clamp(_Node, frozen=True):
    of: Policy
    low: Seconds
    high: Seconds


class AddDelay(_Node, frozen=True):
    of: Policy
    delay: Seconds


class Jitter(_Node, frozen=True):
    of: Policy
    fraction: Annotated[float, msgspec.Meta(ge=0, le=1)]


class OnlyWhen(_Node, frozen=True):
    of: Policy
    when: Predicate


class AndThen(_Node, frozen=True):
    of: Policy
    other: Policy


class Union(_Node, frozen=True):
    of: Policy
    other: Policy


class Intersect(_Node, frozen=True):
    of: Policy
    other: Policy


Policy = (
    Never
    | Exponential
    | Fibonacci
    | MaxRetries
    | Within
    | Clamp
    | AddDelay
    | Jitter
    | OnlyWhen
    | AndThen
    | Union
    | Intersect
)


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    policy: Policy
    when: Predicate = Every([])
    priority: int = 0
    #: The source text of the policy and the predicate, for a rule that is configured at the host.
    source: tuple[str, str | None] = ("", None)


def read_rule(text: str) -> Rule:
    """Raises ValueError unless `text` is a rule's JSON."""
    try:
        return msgspec.json.decode(text, type=Rule)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"the retry rule is malformed: {error}") from None
