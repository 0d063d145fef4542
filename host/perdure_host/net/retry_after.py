"""Parses the Retry-After header of RFC 9110."""

from collections.abc import Iterable
from datetime import UTC

# A daily quota may need this much. More is likely a mistake, such as a timestamp, and would stop an agent for years.
_MAX_SECONDS = 24 * 3600


def _parse_date(text: str) -> float | None:
    from email.utils import parsedate_to_datetime

    try:
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    except ValueError, OverflowError:
        return None


def parse_retry_after(headers: Iterable[tuple[str, str]], now: float) -> float:
    """Returns the seconds that a response asks to wait, up to a day, or 0 if it has no valid Retry-After.

    A date counts from the response's Date, since the peer's clock may differ, or else from `now` (seconds since 1970).
    """
    values = {name.lower(): value.strip() for name, value in headers}
    if not (text := values.get("retry-after")):
        return 0
    # Some APIs send fractions, which the RFC does not allow.
    if text.isascii() and text.replace(".", "", 1).isdigit():
        return min(float(text), _MAX_SECONDS)
    if (retry_at := _parse_date(text)) is None:
        return 0
    return min(max(0, retry_at - (_parse_date(values.get("date", "")) or now)), _MAX_SECONDS)
