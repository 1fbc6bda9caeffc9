"""The engine's counts, read when Prometheus asks for them."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.loop import Loop
from engine.speculation.costs import WIDTHS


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
        yield CounterMetricFamily("farstage_rows_stale", "Rows that proved wrong while in flight.", tally.stale_rows)
        yield CounterMetricFamily(
            "farstage_rows_skipped", "Stale rows that the last stage did not run.", tally.skipped_rows
        )
        if scheduler := self._loop.scheduler:
            roster, costs = scheduler.roster, scheduler.costs
            compute = GaugeMetricFamily(
                "farstage_window_seconds", "The controller's estimate of all stages' compute.", labels=["model", "rows"]
            )
            for model, own in ("target", costs), ("draft", self._loop.draft_costs):
                for rows in WIDTHS if own else ():
                    compute.add_metric([model, str(rows)], own.compute(rows, 0) if own else 0)
            yield compute
            yield GaugeMetricFamily(
                "farstage_position_seconds",
                "What attention adds, for each row and position.",
                costs.scale * costs.per_context,
            )
            yield GaugeMetricFamily("farstage_link_seconds", "All of a trip that is not compute.", costs.link)
            yield GaugeMetricFamily("farstage_link_row_seconds", "What each row adds to that.", costs.link_per_row)
            yield GaugeMetricFamily("farstage_requests_running", "Requests that hold a lane.", len(roster.running))
            yield GaugeMetricFamily("farstage_requests_waiting", "Requests in the queue.", len(roster.waiting))
            yield GaugeMetricFamily(
                "farstage_pages_used", "KV pages held by requests.", roster.pages.count - roster.pages.free
            )
            yield GaugeMetricFamily("farstage_pages", "KV pages in the pool.", roster.pages.count)
            yield CounterMetricFamily(
                "farstage_preemptions", "Requests sent back to the queue for pages.", roster.preemptions
            )
