"""The occurrences of cron expressions, and the definitions that are rejected."""

import json
from datetime import UTC, datetime

import pytest

from perdure import DefinitionError, agent, cron, query
from perdure.definitions.declaration import declarations
from perdure.definitions.definition import Definition
from perdure_host.errors import InvalidComponent
from perdure_host.replay.cron import compute_next_occurrence
from perdure_host.revisions.manifest import parse_manifest


@pytest.mark.parametrize(
    ("expression", "timezone", "after", "expected"),
    [
        ("0 * * * *", "UTC", "01-01 10:00:00", ["01-01 11:00:00"]),
        ("*/20 * * * * *", "UTC", "01-01 10:00:30", ["01-01 10:00:40", "01-01 10:01:00"]),
        # In Berlin, 02:00 to 03:00 is skipped on 31 March and repeated on 27 October.
        ("15,30 2 * * *", "Europe/Berlin", "03-31 00:00:00", ["03-31 01:00:00", "04-01 00:15:00"]),
        ("5 30 2 * * *", "Europe/Berlin", "03-31 00:00:00", ["03-31 01:00:05", "04-01 00:30:05"]),
        ("5 30 2 * * *", "Europe/Berlin", "10-27 00:00:00", ["10-27 00:30:05", "10-28 01:30:05"]),
        ("30 2 * * *", "Europe/Berlin", "10-27 01:15:00", ["10-28 01:30:00"]),
        ("30 * * * *", "Europe/Berlin", "10-27 00:00:00", ["10-27 00:30:00", "10-27 01:30:00", "10-27 02:30:00"]),
        ("30 * * * *", "Europe/Berlin", "03-31 00:00:00", ["03-31 00:30:00", "03-31 01:30:00"]),
        # Cairo skips midnight on 26 April.
        ("0 0 * * *", "Africa/Cairo", "04-25 12:00:00", ["04-25 22:00:00", "04-26 21:00:00"]),
    ],
)
def test_occurrences(expression, timezone, after, expected):
    time, actual = int(datetime.fromisoformat(f"2030-{after}Z").timestamp()) * 10**6, []
    for _ in expected:
        time = compute_next_occurrence(expression, timezone, time)
        actual.append(f"{datetime.fromtimestamp(time / 1e6, UTC):%m-%d %H:%M:%S}")
    assert actual == expected


@pytest.mark.parametrize(
    ("expression", "timezone", "message"),
    [
        ("61 * * * *", "UTC", "bad minute"),
        ("@daily", "UTC", "number of fields"),
        ("0 0 30 2 *", "UTC", "bad day-of-month"),
        ("0 0 * * 1#2/2", "UTC", "not a cron expression"),
        ("0 0 */20 * 1#2", "UTC", "matches no date"),
        *(("* * * * *", name, "not a time zone") for name in ("Mars/Base", "Europe", "", "../UTC", "localtime")),
    ],
)
def test_a_manifest_with_an_invalid_schedule_is_rejected(expression, timezone, message):
    method = {"name": "run", "schedules": [{"expression": expression, "timezone": timezone}]}
    with pytest.raises(InvalidComponent, match=f"Job.run: .*{message}"):
        parse_manifest(json.dumps({"agents": [{"name": "Job", "methods": [method]}]}))


def test_a_schedule_needs_a_public_method_that_takes_no_arguments():
    @agent
    class Required:
        @cron("* * * * *")
        def run(self, count: int) -> None: ...

    with pytest.raises(DefinitionError, match="give 'count' a default"):
        Definition(declarations.pop())

    @agent
    class ReadOnly:
        @query
        @cron("* * * * *")
        def run(self) -> None: ...

    with pytest.raises(DefinitionError, match="remove @query or @cron"):
        Definition(declarations.pop())
    with pytest.raises(DefinitionError, match="public method"):
        cron("* * * * *")(json.dumps)
    with pytest.raises(DefinitionError, match="takes strings"):
        cron(Required.run)
