"""Handlers of the operations on the rate and concurrency limits of outgoing requests."""

import contextlib
import re
from typing import TypedDict

import msgspec

from perdure._runtime.durations import parse_duration

from ..agents.runtime import Runtime
from ..errors import InvalidRequest, NotFound
from ..net.guard import format_host_port, parse_host_port
from ..storage.limits import LIMIT_PREFIX, LIMIT_USAGE, REQUEST_POLICIES, Limit, decode_limit
from .syntax import require_text

_MAX_COUNT = 10**9
_MIN_PERIOD_SECONDS = 0.001
_UNIT_ALIASES = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hour": "h", "day": "d"}


class LimitInfo(TypedDict):
    host: str
    rate: str | None
    concurrency: int | None


def _parse_name(host: str) -> str:
    require_text(host)
    name, port = parse_host_port(host, "a limit")
    return name if port is None else format_host_port(name, port)


def _parse_rate(rate: str) -> tuple[int, int]:
    """Returns the count and the period in microseconds of a rate such as `5/s` or `100/15m`."""
    if found := re.fullmatch(r"([1-9][0-9]{0,8})/([0-9.]*)([a-z]+)", rate):
        count, length, unit = found.groups()
        with contextlib.suppress(ValueError):
            if (seconds := parse_duration((length or "1") + _UNIT_ALIASES.get(unit, unit))) >= _MIN_PERIOD_SECONDS:
                return int(count), round(seconds * 1e6)
    raise InvalidRequest(f"a rate is a whole number of requests and a period, such as 5/s or 100/15m, not {rate!r}")


async def set_limit(runtime: Runtime, host: str, rate: str | None = None, concurrency: int | None = None) -> None:
    """Limits the requests of all agents to `host`, which is HOST or HOST:PORT. It replaces that host's limit."""
    name = _parse_name(host)
    if rate is None and concurrency is None:
        raise InvalidRequest(f"the limit for {name} needs a rate, a concurrency or both")
    if concurrency is not None and not (type(concurrency) is int and 1 <= concurrency <= _MAX_COUNT):
        raise InvalidRequest(f"concurrency must be a whole number from 1 to {_MAX_COUNT:,}, not {concurrency!r}")
    count, period = (0, 0) if rate is None else _parse_rate(rate)
    text = msgspec.json.encode(Limit(rate, count, period, concurrency)).decode()
    await runtime.limiter.committer.run_write(
        lambda: runtime.store.set_value(REQUEST_POLICIES, LIMIT_PREFIX + name, text)
    )
    runtime.limiter.reload_limit(name)


async def unset_limit(runtime: Runtime, host: str) -> None:
    """Removes the limit for `host`. The requests that wait for it are sent."""
    name, store = _parse_name(host), runtime.store

    def remove_limit() -> None:
        if store.get_value(REQUEST_POLICIES, LIMIT_PREFIX + name) is None:
            raise NotFound(f"there is no limit for {name}")
        store.set_value(REQUEST_POLICIES, LIMIT_PREFIX + name, None)
        store.set_value(LIMIT_USAGE, name, None)

    await runtime.limiter.committer.run_write(remove_limit)
    runtime.limiter.reload_limit(name)


async def list_limits(runtime: Runtime) -> list[LimitInfo]:
    """Returns the limits, ordered by host."""
    limits = {
        name.removeprefix(LIMIT_PREFIX): decode_limit(text)
        for name, text in sorted(runtime.store.list_values(REQUEST_POLICIES).items())
        if name.startswith(LIMIT_PREFIX)
    }
    return [{"host": name, "rate": limit.rate, "concurrency": limit.concurrency} for name, limit in limits.items()]
