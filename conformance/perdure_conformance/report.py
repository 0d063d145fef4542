"""The table of results by rule."""

from collections import Counter

import pytest

from .rules import RULES

_OUTCOMES = ("passed", "failed", "skipped")


class RuleTable:
    """A pytest plugin that prints the table after the failures."""

    def __init__(self) -> None:
        self._outcomes: dict[str, str] = {}
        self._rules: dict[str, list[object]] = {}
        self._reasons: Counter[str] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._rules[report.nodeid] = [value for name, value in report.user_properties if name == "rule"]
        # A case has three phases, and the worst decides.
        if report.failed or self._outcomes.get(report.nodeid, "passed") == "passed":
            self._outcomes[report.nodeid] = report.outcome
        if report.skipped and isinstance(report.longrepr, tuple):
            self._reasons[report.longrepr[2].removeprefix("Skipped: ")] += 1

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        write = terminalreporter.write_line
        write(f"\n{'RULE':<39}{'RESULT':<12}{'PASSED':>6}{'FAILED':>8}{'SKIPPED':>9}")
        for rule, title in RULES.items():
            counts = Counter(outcome for case, outcome in self._outcomes.items() if rule in self._rules[case])
            if counts:
                passed, failed, skipped = (counts[outcome] for outcome in _OUTCOMES)
                result = "FAILED" if failed else "passed" if passed else "unchecked"
                row = f"{rule:<5}{title:<34}{result:<12}{passed:>6}{failed:>8}{skipped:>9}"
                write(row, red=bool(failed), yellow=not (failed or passed))
        if self._reasons:
            write("")
        for reason, count in self._reasons.most_common():
            write(f"{count:>4} skipped: {reason}")
