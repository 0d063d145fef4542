"""The occurrences of a cron expression. Times are microseconds since 1970."""

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

# Any leap year from which a valid expression has an occurrence.
_VALIDATION_TIME = 1_704_067_200_000_000


def compute_next_occurrence(expression: str, timezone: str, after: int) -> int | None:
    """Returns the first occurrence later than `after`, or None if there is none within 50 years."""
    start = datetime.fromtimestamp(after // 60_000_000 * 60 - 1, ZoneInfo(timezone))
    seconds = sorted(CronSim(expression, start).seconds)
    # cronsim adjusts for daylight saving only with five fields. In a repeated hour it may return a time in the past.
    for minute in CronSim(" ".join(expression.split()[-5:]), start):
        for second in seconds:
            if (occurrence := (int(minute.timestamp()) + second) * 1_000_000) > after:
                return occurrence
    return None


def check_schedule(expression: str, timezone: str) -> None:
    """Raises ValueError unless the schedule is valid and has an occurrence."""
    try:
        # `localtime` is a file on some systems, and would differ between hosts.
        ZoneInfo("" if timezone == "localtime" else timezone)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError(f"{timezone!r} is not a time zone; use an IANA name, such as 'Europe/Berlin'") from None
    try:
        occurrence = compute_next_occurrence(expression, timezone, _VALIDATION_TIME)
    except (CronSimError, ValueError, TypeError, AssertionError) as error:
        raise ValueError(
            f"{expression!r} is not a cron expression ({str(error).lower() or 'bad field'}); "
            "its fields are minute, hour, day of month, month and day of week, as in '0 2 * * *'"
        ) from None
    if occurrence is None:
        raise ValueError(f"the cron expression {expression!r} matches no date")
