"""Validates the `@cron` declarations that the driver reports. A guest lacks the cron library and the time zones."""

from collections.abc import Iterable
from typing import Any

#: The expression, the time zone, and the guest's path and line of the declaration.
DeclaredSchedule = tuple[str, str, str, int]


def find_schedule_failure(schedules: Iterable[DeclaredSchedule]) -> dict[str, Any] | None:
    """Return a failure report, in the driver's format, for the first invalid schedule."""
    for expression, timezone, file, line in schedules:
        from perdure_host.replay.cron import check_schedule

        try:
            check_schedule(expression, timezone)
        except ValueError as error:
            return {"kind": "DefinitionError", "message": f"@cron: {error}", "module": None, "frames": [(file, line)]}
    return None
