"""Dates, times and durations as ISO 8601 text. What ISO leaves out follows in RFC 9557's brackets."""

import re
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Any

from ._errors import CodecError, format_value

# Digits past the microsecond, which .NET, Go and Java write, are truncated, as `fromisoformat` does.
_CLOCK = r"\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?"
_OFFSET = rf"(?:[Zz]|[+-](?:{_CLOCK}|\d\d|\d{{4}}))?"
_TIME = _CLOCK + _OFFSET
_BASIC_DATETIME = rf"\d{{8}}[Tt]\d{{4}}(?:\d\d(?:[.,]\d+)?)?{_OFFSET}"
_SUFFIXES = r"(?:\[([^\]=]+)\])?(\[_fold=1\])?(\[_zone=pydantic\])?(?:\[_name=(?s:(.*))\])?"
_DURATION = r"(-?)P(?=.)(?:(\d+)W)?(?:(\d+)D)?(?:T(?=.)(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(?:[.,](\d{1,6})\d*)?S)?)?"
_PYDANTIC_ZONE = "[_zone=pydantic]"


class OffsetConflict(CodecError):
    def __init__(self, wall_time: datetime | time) -> None:
        super().__init__(f"{wall_time.tzinfo} has another UTC offset at that time; correct it or leave it out")
        self.wall_time = wall_time


def _is_pydantic_zone(zone: object) -> bool:
    """Return whether `zone` is the fixed offset that pydantic gives each time that it parses."""
    return (type(zone).__module__, type(zone).__name__) == ("pydantic_core._pydantic_core", "TzInfo")


def get_state_suffix(value: object) -> str:
    """Return what state adds to the text of `value`, so that its time zone keeps its class."""
    return _PYDANTIC_ZONE if _is_pydantic_zone(getattr(value, "tzinfo", None)) else ""


def _format_time(value: datetime | time) -> str:
    zone = value.tzinfo
    text = value.isoformat()
    fold = "[_fold=1]" if value.fold else ""
    if zone is None or _is_pydantic_zone(zone):
        return text + fold
    if type(zone) is timezone:
        name = zone.tzname(None)
        is_named = name != timezone(zone.utcoffset(None)).tzname(None)
        return text + fold + (f"[_name={name}]" if is_named else "")
    from zoneinfo import ZoneInfo

    if type(zone) is not ZoneInfo or zone.key is None:
        raise CodecError(
            f"this {type(zone).__name__} time zone cannot be kept; use ZoneInfo(name) or datetime.timezone"
        )
    return f"{text}[{zone.key}]{fold}"


def _load_zone(key: str) -> tzinfo:
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(key)
    except KeyError, ValueError, OSError, ImportError, TypeError:
        raise CodecError(f'unknown time zone {format_value(key)}; use an IANA name such as "Europe/Paris"') from None


def _create_time_parser(cls: type[datetime] | type[time], iso_pattern: str) -> Callable[[str], datetime | time]:
    pattern = f"({iso_pattern}){_SUFFIXES}"

    def parse(text: str) -> datetime | time:
        iso, key, fold, pydantic_zone, name = _match_groups(pattern, text)
        iso = iso.upper()
        value = cls.fromisoformat(iso)
        if len(iso) == len(text):
            return value
        value = value.replace(fold=1 if fold else 0)
        offset = value.utcoffset()
        if pydantic_zone:
            if offset is None or key or name is not None:
                raise ValueError(text)
            # A revision that no longer uses pydantic gets the standard class.
            core = sys.modules.get("pydantic_core")
            return value.replace(tzinfo=core.TzInfo(offset.total_seconds())) if core else value
        if name is not None:
            if offset is None or key:
                raise ValueError(text)
            return value.replace(tzinfo=timezone(offset, name))
        if key is None:
            return value
        if isinstance(value, datetime) and iso.endswith("Z"):
            return value.astimezone(_load_zone(key))
        value = value.replace(tzinfo=_load_zone(key))
        for candidate in (value, value.replace(fold=1)):
            if offset is None or candidate.utcoffset() == offset:
                return candidate
        raise OffsetConflict(value)

    return parse


def _format_duration(value: timedelta) -> str:
    size = abs(value)
    minutes, seconds = divmod(size.seconds, 60)
    hours, minutes = divmod(minutes, 60)
    clock = (f"{hours}H" if hours else "") + (f"{minutes}M" if minutes else "")
    if seconds or size.microseconds or not size:
        clock += f"{seconds}.{size.microseconds:06}".rstrip("0").rstrip(".") + "S"
    return ("-P" if value.days < 0 else "P") + (f"{size.days}D" if size.days else "") + (clock and f"T{clock}")


def _parse_duration(text: str) -> timedelta:
    minus, *counts, fraction = _match_groups(_DURATION, text)
    weeks, days, hours, minutes, seconds = (int(count or 0) for count in counts)
    size = timedelta(days, seconds, int((fraction or "").ljust(6, "0")), 0, minutes, hours, weeks)
    return -size if minus else size


def _match_groups(pattern: str, text: str) -> tuple[Any, ...]:
    match = re.fullmatch(pattern, text, re.ASCII)
    if match is None:
        raise ValueError(text)
    return match.groups()


def _parse_date(text: str) -> date:
    # Only the extended form: `fromisoformat` also reads a week, which is no single day.
    if len(text) != 10 or text[7] != "-":
        raise ValueError(text)
    return date.fromisoformat(text)


_parse_datetime = _create_time_parser(datetime, rf"\d{{4}}-\d\d-\d\d[Tt ]{_TIME}|{_BASIC_DATETIME}")

# For each type: its class, writer and parser, an example, and its format in JSON Schema.
FORMS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any], str, str]] = {
    "date": (date, date.isoformat, _parse_date, "2030-01-31", "date"),
    "time": (time, _format_time, _create_time_parser(time, _TIME), "09:30:00", "time"),
    "datetime": (datetime, _format_time, _parse_datetime, "2030-01-31T09:30:00Z", "date-time"),
    "timedelta": (timedelta, _format_duration, _parse_duration, "P1DT2H30M", "duration"),
}
