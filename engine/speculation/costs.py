"""What a window costs on this pipeline: measured by probes at start-up, and corrected by every reply."""

import collections
import dataclasses
import random
from collections.abc import Callable, Sequence

import numpy as np

from engine.window import MAX_ROWS, LaneSettings, Reply, Segment, Window, pages_for

WIDTHS = (1, 4, 8, 16, 32, MAX_ROWS)
FAR_WIDTH, FAR_POSITION = 16, 2048  # The probe that prices attention.
REPEATS = 2
LEARNING_RATE = 0.2


@dataclasses.dataclass
class Costs:
    """All in seconds. `context` is the sum of a window's positions."""

    by_rows: Sequence[float]  # All stages' compute with no context, indexed by rows.
    per_context: float = 0.0
    link: float = 0.0  # All of a trip that is not compute.
    link_per_row: float = 0.0
    busiest: float = 1.0  # The share of the compute that falls on the busiest machine.
    mtp_step: float = 0.0
    scale: float = 1.0  # Compute lately, over compute at start-up.

    def compute(self, rows: int, context: int) -> float:
        by_rows = self.by_rows[rows] if rows <= MAX_ROWS else self.by_rows[MAX_ROWS] * rows / MAX_ROWS
        return self.scale * (by_rows + self.per_context * context)

    def latency(self, rows: int, context: int) -> float:
        """A trip through an idle pipeline."""
        return self.compute(rows, context) + self.link + self.link_per_row * rows

    def occupancy(self, rows: int, context: int) -> float:
        """How long a window keeps the next one waiting."""
        return max(self.busiest * self.compute(rows, context), self.link_per_row * rows)

    def observe(self, window: Window, reply: Reply, trip: float | None) -> None:
        """`trip` is given if the window had the pipeline to itself."""
        rows, compute = window.rows, sum(reply.seconds)
        if all(segment.sampled == len(segment.tokens) for segment in window.segments):
            self.scale = _nudged(self.scale, self.scale * compute / self.compute(rows, window.context))
        if trip is not None:
            self.link = _nudged(self.link, trip - compute - reply.draft_seconds - self.link_per_row * rows)
        if steps := max(len(answer.drafts) for answer in reply.answers):
            self.mtp_step = _nudged(self.mtp_step, reply.draft_seconds / steps)


def measure(
    trip: Callable[[Window], tuple[Reply, float]], machines: Sequence[str], vocabulary: int, max_context: int
) -> Costs:
    """Probes an idle pipeline, whose pages it overwrites. `machines` names each stage's cores."""
    tokens = random.Random(0)  # Distinct tokens choose distinct experts, as real ones do.

    def probe(rows: int, start: int) -> tuple[Sequence[float], float]:
        table = range(pages_for(start + rows))
        results = []
        for _ in range(REPEATS):
            chain = [tokens.randrange(vocabulary) for _ in range(rows)]
            segment = Segment.chain(0, chain, start, table, sampled=rows, pages=table, settings=LaneSettings())
            reply, seconds = trip(Window(0, [segment]))
            results.append((reply.seconds, seconds - sum(reply.seconds)))
        return min((stages for stages, _ in results), key=sum), max(0.0, min(link for _, link in results))

    widths = [rows for rows in WIDTHS if rows <= max_context]
    probes = [probe(rows, 0) for rows in widths]
    # Noise only ever adds, and fewer rows never cost more.
    totals = np.minimum.accumulate([sum(stages) for stages, _ in reversed(probes)])[::-1]
    by_rows = np.interp(range(MAX_ROWS + 1), widths, np.maximum(totals, 1e-6)).tolist()
    far = min(FAR_POSITION, max_context - FAR_WIDTH)
    per_context = (sum(probe(FAR_WIDTH, far)[0]) - by_rows[FAR_WIDTH]) / (FAR_WIDTH * far) if far >= 256 else 0.0
    loads: collections.defaultdict[str, float] = collections.defaultdict(float)
    for stages, _ in probes:
        for machine, seconds in zip(machines, stages, strict=True):
            loads[machine] += seconds
    link = min(link for _, link in probes)
    link_per_row = (probes[-1][1] - link) / widths[-1]
    return Costs(by_rows, max(per_context, 0.0), link, link_per_row, max(loads.values()) / sum(loads.values()))


def _nudged(estimate: float, sample: float) -> float:
    """Moves toward a sample. One stall must not look like a slower pipeline, so its pull is capped."""
    if not estimate:
        return max(sample, 0.0)
    return estimate + LEARNING_RATE * (min(max(sample, 0.0), 3 * estimate + 1e-3) - estimate)
