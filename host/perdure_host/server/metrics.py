"""Prometheus metrics.

Requests update plain counters, not `prometheus_client` objects: importing that library costs start-up time and idle
memory, so the first scrape imports it.
"""

import bisect
import itertools
import logging
import operator
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..agents.runtime import Runtime
from ..process_memory import read_private_bytes
from ..time_slices import import_on_thread
from .admission import AdmissionController
from .responses import NOSNIFF_HEADER, Response

if TYPE_CHECKING:
    from prometheus_client import Metric

_BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

# How the values of several workers are combined, where that is not their sum.
_COMBINERS: dict[str, Callable[[float, float], float]] = {
    "perdure_newest_revision": max,
    "process_start_time_seconds": min,
}


class Sample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


class Family(NamedTuple):
    """A metric as plain data, which can be sent to another process."""

    name: str
    documentation: str
    type: str
    samples: list[Sample]


def combine_families(families: Iterable[Family]) -> list[Family]:
    """Merges the families that have the same name, and their samples that have the same name and labels."""
    merged: dict[str, tuple[Family, dict[object, Sample]]] = {}
    for family in families:
        samples, combine = merged.setdefault(family.name, (family, {}))[1], _COMBINERS.get(family.name, operator.add)
        for sample in family.samples:
            earlier = samples.get(key := (sample.name, frozenset(sample.labels.items())))
            samples[key] = sample._replace(value=combine(earlier.value, sample.value)) if earlier else sample
    return [family._replace(samples=list(samples.values())) for family, samples in merged.values()]


class _FamilyCollector(NamedTuple):
    families: list[Family]

    def collect(self) -> Iterator[Metric]:
        from prometheus_client import Metric

        for family in self.families:
            metric = Metric(family.name, family.documentation, family.type)
            for sample in family.samples:
                metric.add_sample(*sample)
            yield metric


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BUCKET_SECONDS) + 1)
        self.seconds = 0.0


def _collect_process_metrics() -> Iterator[Metric]:
    from prometheus_client import ProcessCollector
    from prometheus_client.core import GaugeMetricFamily

    for metric in ProcessCollector(registry=None).collect():
        if metric.name == "process_resident_memory_bytes":
            # The kernel's figure counts each shared page of the initial heap once for every instance that has read it.
            yield GaugeMetricFamily(metric.name, "Resident private memory in bytes.", read_private_bytes())
        else:
            yield metric


class Metrics:
    """Collects the metrics. Labels come only from routes and deployed types and methods, so clients cannot add any."""

    def __init__(self, runtime: Runtime, admission: AdmissionController) -> None:
        self._runtime = runtime
        self._admission = admission
        self.request_counts = Counter[tuple[str, int]]()
        self._calls: dict[tuple[str, str, str], _Histogram] = {}
        #: In a worker of `serve --workers`, returns the metrics of all workers.
        self.fetch_combined_families: Callable[[], Awaitable[list[Family]]] | None = None

    def record_call(self, agent_type: str, method: str, outcome: str, seconds: float) -> None:
        key = agent_type, method, outcome
        histogram = self._calls.get(key) or self._calls.setdefault(key, _Histogram())
        histogram.counts[bisect.bisect_left(_BUCKET_SECONDS, seconds)] += 1
        histogram.seconds += seconds

    def list_families(self) -> list[Family]:
        return [
            Family(metric.name, metric.documentation, metric.type, [Sample(*sample[:3]) for sample in metric.samples])
            for metric in self.collect()
        ]

    async def build_response(self) -> Response:
        await import_on_thread("prometheus_client")
        from prometheus_client import generate_latest

        collector = _FamilyCollector(await self.fetch_combined_families()) if self.fetch_combined_families else self
        content_type = (b"content-type", b"text/plain; version=0.0.4; charset=utf-8")
        return Response(200, generate_latest(collector), (content_type, NOSNIFF_HEADER))

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        yield from _collect_process_metrics()
        requests = CounterMetricFamily("perdure_http_requests", "Requests answered.", labels=["route", "status"])
        for (route, status), count in self.request_counts.items():
            requests.add_metric([route, str(status)], count)
        yield requests
        calls = HistogramMetricFamily(
            "perdure_call_seconds", "Time from a call's request to its outcome.", labels=["type", "method", "outcome"]
        )
        bounds = [*map(str, _BUCKET_SECONDS), "+Inf"]
        for labels, histogram in self._calls.items():
            buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
            calls.add_metric(labels, buckets, histogram.seconds)
        yield calls
        stats = self._runtime.get_stats()
        failures = CounterMetricFamily(
            "perdure_background_call_failures", "Calls that failed while no caller waited.", labels=["type", "method"]
        )
        for type_and_method, count in stats.background_failure_counts.items():
            failures.add_metric(type_and_method, count)
        yield failures
        dropped_count = sum(getattr(handler, "dropped_count", 0) for handler in logging.getLogger().handlers)
        yield CounterMetricFamily("perdure_log_records_dropped", "Log records that stderr did not take.", dropped_count)
        admission = self._admission
        newest = max((revision.number for revision in self._runtime.catalog.list_revisions()), default=0)
        for name, summary, value in (
            ("http_requests_in_progress", "Requests being worked on.", admission.request_count),
            ("http_buffered_bytes", "Bytes held for clients.", admission.received_bytes + admission.unsent_bytes),
            ("instances", "Agents that have an instance in memory.", stats.instance_count),
            ("instance_memory_bytes", "Memory that instances and query replicas use.", stats.instance_bytes),
            (
                "instance_memory_budget_bytes",
                "The setting max_resident_bytes.",
                self._runtime.settings.max_resident_bytes,
            ),
            ("queued_calls", "Unfinished calls of the agents in memory.", stats.queued_invocation_count),
            ("newest_revision", "The number of the newest revision.", newest),
        ):
            yield GaugeMetricFamily(f"perdure_{name}", summary, value)
