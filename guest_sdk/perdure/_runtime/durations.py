"""Parses durations: seconds, a `timedelta`, or text such as "5s"."""

import re
from datetime import timedelta

# A deadline must fit in 63 bits, which is 292 years, whatever the clock reads now.
MAX_DURATION_SECONDS = 100 * 366 * 24 * 3600

Duration = float | timedelta | str

_DURATION_PATTERN = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*")
_MILLISECONDS_BY_UNIT = {
    unit: milliseconds
    for milliseconds, units in {
        1: ("ms", "milli", "millis", "millisecond", "milliseconds"),
        1000: ("", "s", "sec", "secs", "second", "seconds"),
        60_000: ("m", "min", "mins", "minute", "minutes"),
        3_600_000: ("h", "hour", "hours"),
        86_400_000: ("d", "day", "days"),
    }.items()
    for unit in units
}


def parse_duration(duration: Duration) -> float:
    """Return `duration` in seconds. Raise ValueError unless it is a duration from 0 to 100 years."""
    value: object = duration
    if isinstance(duration, timedelta):
        value = duration.total_seconds()
    elif (
        isinstance(duration, str)
        and (text := _DURATION_PATTERN.fullmatch(duration))
        and text[2] in _MILLISECONDS_BY_UNIT
    ):
        value = float(text[1]) * _MILLISECONDS_BY_UNIT[text[2]] / 1000
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= MAX_DURATION_SECONDS:
        return float(value)
    raise ValueError(
        f'{duration!r} is not a duration from 0 to 100 years: give seconds, a timedelta, or text like "5s"'
    )
