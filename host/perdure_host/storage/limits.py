"""The stored limits on outgoing requests, and the usage of each limit, which all hosts of a store share.

A limit's usage is one named value with a part for each host. A host replaces its own part by compare-and-swap, so
repeating an update whose reply was lost is harmless. Times are microseconds since 1970.
"""

from collections import Counter
from typing import NamedTuple

import msgspec

from .store import Store

#: The kind of the named values that are retry rules or limits. They share one, so that a request needs a single read.
REQUEST_POLICIES = "retry"
#: Precedes HOST or HOST:PORT in the name of a limit. A retry rule's name cannot contain it.
LIMIT_PREFIX = "limit:"
LIMIT_USAGE = "limit-usage"
_MAX_EXPIRY_TIMES = 100


class Limit(msgspec.Struct, frozen=True):
    #: The rate as it was typed, which allows `count` requests in any interval of `period`.
    rate: str | None = None
    count: int = 0
    period: int = 0
    concurrency: int | None = None

    def compute_expiry(self, arrival_time: int) -> int:
        """Returns when a request stops counting towards the rate. Rounding up bounds the size of the usage."""
        step = self.period // _MAX_EXPIRY_TIMES if self.count > _MAX_EXPIRY_TIMES else 1
        return -(-(arrival_time + self.period) // step) * step


class Usage(msgspec.Struct, array_like=True):
    """One host's use of a limit."""

    #: The permits that it holds, and those of them whose request is not yet sent.
    active_count: int = 0
    unsent_count: int = 0
    #: The number of sent requests, by the time at which they stop counting.
    expiries: dict[int, int] = {}
    waiting_count: int = 0
    #: Orders the hosts by their latest grant.
    turn: int = 0


class Grant(NamedTuple):
    #: None if the limit has been removed.
    limit: Limit | None
    permit_count: int
    #: The earliest time at which the rate allows more, if it is exhausted.
    retry_at: int | None = None


def decode_limit(text: str) -> Limit:
    return msgspec.json.decode(text, type=Limit)


def exchange_usage(store: Store, name: str, own_usage: Usage, now: int) -> Grant:
    """Stores this host's usage of the limit `name`, with as many new permits for its waiting requests as it allows."""
    while text := store.get_value(REQUEST_POLICIES, LIMIT_PREFIX + name):
        limit, stored = decode_limit(text), store.get_value(LIMIT_USAGE, name)
        usages = msgspec.json.decode(stored or "{}", type=dict[str, Usage])
        previous = usages.pop(store.host_name, Usage())
        # This follows the read of the usage, so a host that has just joined is not mistaken for a dead one.
        live_names = store.list_live_hosts() if usages else set()
        others = {
            host_name: _expire_usage(usage, limit, now, is_live=host_name in live_names)
            for host_name, usage in usages.items()
        }
        usage, grant = _grant_permits(limit, msgspec.structs.replace(own_usage, turn=previous.turn), others, now)
        kept = {host_name: other for host_name, other in others.items() if host_name in live_names or other.expiries}
        if usage == previous and kept == usages:
            return grant
        updated = msgspec.json.encode(kept | {store.host_name: usage}).decode()
        if store.replace_value(LIMIT_USAGE, name, stored, updated):
            return grant
    return Grant(None, own_usage.waiting_count)


def _expire_usage(usage: Usage, limit: Limit, now: int, *, is_live: bool) -> Usage:
    """A dead host's connections are closed, but it may have sent each request that it had a permit for."""
    if is_live:
        return usage
    expiries = Counter({expiry: count for expiry, count in usage.expiries.items() if expiry > now})
    if usage.unsent_count and limit.count:
        expiries[limit.compute_expiry(now)] += usage.unsent_count
    return Usage(expiries=dict(expiries))


def _grant_permits(limit: Limit, own: Usage, others: dict[str, Usage], now: int) -> tuple[Usage, Grant]:
    usages = [own, *others.values()]
    expiries = [(expiry, count) for usage in usages for expiry, count in usage.expiries.items() if expiry > now]
    # The capacity and the free part of each bound that is set.
    bounds = []
    if limit.count:
        used_count = sum(count for _, count in expiries) + sum(usage.unsent_count for usage in usages)
        bounds.append((limit.count, limit.count - used_count))
    if limit.concurrency:
        bounds.append((limit.concurrency, limit.concurrency - sum(usage.active_count for usage in usages)))
    # A host with a backlog would otherwise reuse each permit before another host could see it free.
    reserved_count = sum(usage.waiting_count for usage in others.values() if usage.turn < own.turn)
    permit_count = max(0, min(own.waiting_count, min(free for _, free in bounds) - reserved_count))
    max_reserved_count = (min(capacity for capacity, _ in bounds) + 1) // 2
    usage = Usage(
        own.active_count + permit_count,
        own.unsent_count + permit_count,
        own.expiries,
        min(own.waiting_count - permit_count, max_reserved_count),
        max(usage.turn for usage in usages) + 1 if permit_count else own.turn,
    )
    is_rate_exhausted = limit.count and bounds[0][1] <= permit_count
    retry_at = min((expiry for expiry, _ in expiries), default=now + limit.period) if is_rate_exhausted else None
    return usage, Grant(limit, permit_count, retry_at)
