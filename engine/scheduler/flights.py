"""The windows that have been sent and not answered."""

import collections
import dataclasses
import math

from engine.scheduler.sequence import Sequence
from engine.scheduler.tree import Node
from engine.speculation.cost_model import QUIET, CostModel, Traffic, WindowLoad
from engine.window import Segment, Window


@dataclasses.dataclass(slots=True)
class ScheduledSegment:
    """One sequence's rows in a window."""

    sequence: Sequence
    segment: Segment
    nodes: list[Node]  # Of its sampled rows.
    trips: int  # The length of the chain of decode windows that this one ends.
    scored: range = range(0)  # The positions of the rows that are sampled, ahead of the nodes, for a prompt's logprobs.


@dataclasses.dataclass(slots=True)
class WindowInFlight:
    window: Window
    scheduled: list[ScheduledSegment]
    load: WindowLoad
    sent_at: float
    due: float  # When its output is expected.
    latency: float  # Through an idle pipeline.
    busy: float  # For which it occupies the slowest machine or link.
    ahead: float  # Seconds of such work that the pipeline already had.
    work_before: float  # A running total of it, since the pipeline was last idle.
    rows_before: int  # Likewise.
    doublings: float  # How many times TCP's congestion window must double before this window fits in it.
    follows_load: bool = False  # Pages were being loaded ahead of it, so its trip says nothing of the link.


class WindowsInFlight(collections.deque[WindowInFlight]):
    """Oldest first, which is the order of their outputs."""

    @property
    def busy(self) -> float:
        return self[-1].work_before + self[-1].busy - self[0].work_before if self else 0.0

    @property
    def rows(self) -> int:
        return self[-1].rows_before + self[-1].load.rows - self[0].rows_before if self else 0

    @property
    def slack(self) -> float:
        """Seconds of work that the pipeline could take before the next window would have to queue."""
        return self[0].latency - self.busy if self else math.inf

    def launch(
        self, window: Window, scheduled: list[ScheduledSegment], load: WindowLoad, costs: CostModel, now: float
    ) -> WindowInFlight:
        latency = costs.latency(load.rows, load.context)
        busy = costs.occupancy(load.rows, load.context)
        due = now + latency
        work_before = 0.0
        if self:
            due = max(due, self[-1].due + busy)
            work_before = self[-1].work_before + self[-1].busy
        flight = WindowInFlight(
            window,
            scheduled,
            load,
            sent_at=now,
            due=due,
            latency=latency,
            busy=busy,
            ahead=self.busy,
            work_before=work_before,
            rows_before=self[-1].rows_before + self[-1].load.rows if self else 0,
            doublings=costs.cold_starts.doublings(load.rows),
        )
        self.append(flight)
        return flight

    def traffic(self) -> Traffic:
        count = rows = context = 0
        busy = tokens = latency = 0.0
        for flight in self:
            for entry in flight.scheduled:
                if flight.window.id in entry.sequence.tree.unanswered:
                    break
            else:
                continue  # Every row of it is stale.
            count += 1
            rows += flight.load.rows
            context += flight.load.context
            tokens += flight.load.tokens
            busy += flight.busy
            latency += flight.latency
        return Traffic(busy, tokens, latency / count, rows, context) if count else QUIET
