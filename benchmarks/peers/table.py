"""Prints the medians of every system, and Perdure's ratio to the best peer."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

#: For each system, the figures of each of its runs.
Results = Mapping[str, Sequence[Mapping[str, float]]]


class Row(NamedTuple):
    title: str
    more_is_better: bool = False
    is_compared: bool = True


ROWS = {
    "latency": Row("latency of one durable call, ms"),
    "throughput": Row("throughput with 64 clients, calls/s", more_is_better=True),
    "new agents": Row("new agents/s, 32 clients", more_is_better=True),
    "evicted agents": Row("calls/s to evicted agents, 32 clients", more_is_better=True),
    "steps": Row("committed steps/s", more_is_better=True),
    "activities": Row("committed steps on native CPython (activities)/s", more_is_better=True),
    "items": Row("streamed items to one subscriber/s", more_is_better=True),
    "replay": Row("replay of 5,000 steps, s"),
    "restart": Row("restart to answer with those steps, s"),
    "payload": Row("a step with a 1 MiB result, ms"),
    "start": Row("start to first answer, build cached, s"),
    "memory": Row("idle memory (PSS), MiB"),
    "agent count": Row("agents created within the timeout", is_compared=False),
    "loaded agents": Row("agents in memory before their second call", is_compared=False),
    "call syncs": Row("syncs for each call", is_compared=False),
    "step syncs": Row("syncs for each step", is_compared=False),
    "activity syncs": Row("syncs for each activity", is_compared=False),
    "noise": Row("cores used by other programs", is_compared=False),
}


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _compare_with_peers(row: Row, medians: Mapping[str, float], subject: str) -> list[str]:
    peers = {system: value for system, value in medians.items() if not system.startswith("perdure")}
    if not row.is_compared or subject not in medians or not peers:
        return []
    best = (max if row.more_is_better else min)(peers, key=peers.__getitem__)
    ratio = medians[subject] / peers[best] if row.more_is_better else peers[best] / medians[subject]
    return [best, f"{ratio:.2f}x"]


def print_table(results: Results) -> None:
    subject = "perdure" if "perdure" in results else "perdure-postgres"
    table = Table("Workload", box=box.MARKDOWN)
    for heading in (*results, "Best peer", "Times better"):
        table.add_column(heading, justify="right")
    for name, row in ROWS.items():
        medians = {
            system: statistics.median(run[name] for run in runs) for system, runs in results.items() if name in runs[0]
        }
        if medians:
            cells = [_format_number(medians[system]) if system in medians else "" for system in results]
            table.add_row(row.title, *cells, *_compare_with_peers(row, medians, subject))
    Console(width=200).print(table)
