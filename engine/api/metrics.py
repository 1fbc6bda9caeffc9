"""Every metric, each defined once. The engine's counts are read when Prometheus asks for them."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.core.service import Service
from engine.core.snapshot import SchedulerSnapshot, Snapshot
from engine.scheduler.stats import Stats
from engine.speculation.cost_model import CostModel
from engine.text.generation import Timings

WIDTHS = (1, 2, 4, 8, 16, 32, 64)
SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]
Values = float | Mapping[Any, float]  # By one label's value, or by a tuple of several.


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self.registry = CollectorRegistry()
        self.registry.register(self)
        own: dict[str, Any] = {"namespace": "farstage", "registry": self.registry}
        self.first_token = Histogram("first_token_seconds", "From a request's arrival.", buckets=SECONDS, **own)
        self._per_token = Histogram("token_seconds", "Each reply's mean, after its first.", buckets=SECONDS, **own)
        self._per_trip = Histogram("trip_tokens", "Each reply's mean.", buckets=(1, 1.25, 1.5, *WIDTHS[1:]), **own)
        self.requests = Counter("requests", "By how they ended.", ["outcome"], **own)

    def finished(self, timings: Timings) -> None:
        decoded = timings.predicted_n - 1  # The first token belongs to the prefill.
        if timings.round_trips and decoded:
            self._per_token.observe(timings.predicted_ms / 1000 / decoded)
            self._per_trip.observe(decoded / timings.round_trips)

    def collect(self) -> Iterator[Metric]:
        snapshot = self._service.snapshot()
        yield from self._counts(snapshot.stats)
        yield from self._links(snapshot)
        yield _gauge("up", "Whether a token can cross the stages.", snapshot.trouble is None)
        if snapshot.scheduler:
            yield from self._state(snapshot.scheduler, snapshot.draft_costs)

    def _links(self, snapshot: Snapshot) -> Iterator[Metric]:
        round_trips = {}
        sent_bytes = {}
        for stage, hop in enumerate(snapshot.hops):
            next_stage = (stage + 1) % len(snapshot.hops)
            round_trips[f"{stage}-{next_stage}"] = hop.round_trip
            sent_bytes[f"{stage}-{next_stage}"] = hop.sent_bytes
        yield _gauge("link_round_trip_seconds", "The least of the last few.", round_trips, "link")
        yield _counter("link_bytes", "Sent since the stages last joined.", sent_bytes, "link")

    def _counts(self, stats: Stats) -> Iterator[Metric]:
        yield _counter("tokens", "Committed.", stats.tokens)
        yield _counter("prompt_tokens", "Of prompts that have been prefilled.", stats.prompt_tokens)
        yield _counter("prefix_hit_tokens", "Those of them that the prefix cache held.", stats.cached_tokens)
        yield _counter("prefix_disk_tokens", "Those of the hits that came from disk.", stats.disk_tokens)
        yield _counter("drafts_proposed", "Draft tokens sent.", stats.proposed, "source", "depth")
        yield _counter("drafts_accepted", "Draft tokens that were right.", stats.accepted, "source", "depth")
        yield _counter("full_accepts", "Paths of drafts that were right to their end.", stats.full_accepts)
        yield _counter("early_rejects", "Tokens for which drafts were sent, and none was right.", stats.early_rejects)
        yield _counter(
            "reject_seconds", "The compute that those drafts and their descendants took.", stats.reject_seconds
        )
        yield _counter("conflicts", "Times that a match and a model differed.", stats.conflicts, "match", "right")
        yield _counter("anchors_verified", "First MTP drafts that were right.", stats.anchors_verified)
        yield _counter("anchors_rejected", "First MTP drafts that were wrong.", stats.anchors_rejected)
        yield _counter("windows", "Sent.", stats.windows)
        yield _counter("window_grows", "Trips on which a request sent more drafts than on its last.", stats.grows)
        yield _counter("window_shrinks", "Trips on which it sent fewer.", stats.shrinks)
        yield _histogram("window_rows", "Of windows with a decoding request.", stats.widths.copy())
        yield _counter("rows_stale", "Rows that proved wrong while in flight.", stats.stale_rows)
        yield _counter("rows_skipped", "Stale rows that the last stage did not run.", stats.skipped_rows)
        yield _counter("stage_seconds", "Each stage's compute.", stats.stage_seconds, "stage")
        yield _counter("preemptions", "Requests sent back to the queue for pages or a lane.", stats.preemptions)
        yield _counter("recoveries", "From a lost stage or link.", stats.recoveries, "kind")

    def _state(self, scheduler: SchedulerSnapshot, draft_costs: CostModel | None) -> Iterator[Metric]:
        costs = scheduler.costs
        models = {"target": costs, "draft": draft_costs}
        compute = {(name, rows): own.compute(rows, 0) for name, own in models.items() if own for rows in WIDTHS}
        yield _gauge("window_seconds", "The cost model's estimate of all stages' compute.", compute, "model", "rows")
        yield _gauge("position_seconds", "What attention adds, by row and position.", costs.scale * costs.per_context)
        yield _gauge("link_seconds", "All of a trip that is neither compute nor stage 0's own work.", costs.link)
        yield _gauge("link_row_seconds", "What each row adds to that.", costs.link_per_row)
        yield _gauge("link_stall_probability", "That a row loses a packet.", costs.stalls.probability(1))
        yield _gauge("link_stall_seconds", "For which its window then waits.", costs.stalls.seconds)
        yield _gauge("link_cold_seconds", "For each doubling of TCP's window.", costs.cold_starts.seconds)
        yield _gauge("host_seconds", "The scheduler's own work for a window.", costs.host)
        yield _gauge("host_row_seconds", "What each row adds to that.", costs.host_per_row)
        yield _gauge("windows_in_flight", "Sent and not answered.", scheduler.windows_in_flight)
        yield _gauge("requests_running", "Requests that hold a lane.", scheduler.requests_running)
        yield _gauge("requests_waiting", "Requests in the queue.", scheduler.requests_waiting)
        yield _gauge("pages", "KV pages in the pool.", scheduler.pages)
        yield _gauge("pages_used", "Those that requests hold.", scheduler.pages_used)
        yield _gauge("pages_cached", "Those that only the prefix cache holds.", scheduler.pages_cached)


def _counter(name: str, text: str, values: Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"farstage_{name}", text, labels=labels), values)


def _gauge(name: str, text: str, values: Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"farstage_{name}", text, labels=labels), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> Metric:
    # A copy, because the engine's thread may add a key meanwhile.
    series = dict(values) if isinstance(values, Mapping) else {(): values}
    for key, value in sorted(series.items()):
        labels = key if isinstance(key, tuple) else (key,)
        family.add_metric([str(label) for label in labels], value)
    return family


def _histogram(name: str, text: str, counts: Mapping[int, int]) -> Metric:
    within = [0] * (len(WIDTHS) + 1)
    for value, count in counts.items():
        within[bisect.bisect_left(WIDTHS, value)] += count
    buckets = list(zip([*map(str, WIDTHS), "+Inf"], itertools.accumulate(within), strict=True))
    return HistogramMetricFamily(f"farstage_{name}", text, buckets, sum(value * n for value, n in counts.items()))
