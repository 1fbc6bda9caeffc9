"""The engine's counts, read when Prometheus asks for them."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.loop import Loop


class Metrics(Collector):
    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def collect(self) -> Iterator[Metric]:
        tally = self._loop.tally
        for name, counts in ("proposed", tally.proposed), ("accepted", tally.accepted):
            drafts = CounterMetricFamily(f"farstage_drafts_{name}", f"Draft tokens {name}.", labels=["source", "depth"])
            for (source, depth), count in sorted(counts.copy().items()):
                drafts.add_metric([source, str(depth)], count)
            yield drafts
        conflicts = CounterMetricFamily(
            "farstage_conflicts", "Times that a match and a model's first guess differed.", labels=["match", "right"]
        )
        for (length, right), count in sorted(tally.conflicts.copy().items()):
            conflicts.add_metric([str(length), right], count)
        yield conflicts
        yield CounterMetricFamily("farstage_windows", "Windows sent.", tally.windows)
        yield CounterMetricFamily(
            "farstage_anchors_verified", "First MTP drafts that were right.", tally.anchors_verified
        )
        yield CounterMetricFamily(
            "farstage_anchors_rejected", "First MTP drafts that were wrong.", tally.anchors_rejected
        )
        if scheduler := self._loop.scheduler:
            roster = scheduler.roster
            yield GaugeMetricFamily("farstage_requests_running", "Requests that hold a lane.", len(roster.running))
            yield GaugeMetricFamily("farstage_requests_waiting", "Requests in the queue.", len(roster.waiting))
            yield GaugeMetricFamily(
                "farstage_pages_used", "KV pages held by requests.", roster.pages - len(roster.free_pages)
            )
            yield GaugeMetricFamily("farstage_pages", "KV pages in the pool.", roster.pages)
            yield CounterMetricFamily(
                "farstage_preemptions", "Requests sent back to the queue for pages.", roster.preemptions
            )
