"""What a window costs on this pipeline, and what it is worth. Probes set the costs, and every output corrects them."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from engine.speculation.link_costs import ColdStarts, LinkTrip, Stalls
from engine.window import NO_HEAD, HeadCosts

KNOTS = 13  # Compute is known at 1, 2, 4, … 4,096 rows, and is linear between those.
WIDEST = 1 << (KNOTS - 1)
LEARNING_RATE = 0.2
SHAPE_RATE = 0.05  # Slower for one width's own cost than for all together, which is where a machine's noise shows.
PROMPT_RATE = 0.5  # Faster for wide prompt windows, which are few and are not probed.
LATEST_TRIPS = 3  # The link's delay is the median of these,
LATEST_SLOPES = 7  # and its cost for a row must lie among these.
LATEST_PACES = 4  # So many outputs in a row must come at another pace, for that cost to follow them.
SLOWER = 1.5
# A trip is late by more than these shares of what the link should take, and by this many seconds.
LATE_SHARE_OF_DELAY = 0.5
LATE_SHARE_OF_SENDING = 0.2
LEAST_LATENESS = 0.02
LONGEST_STALL_TRIPS = 4  # An outage counts as a stall of no more.
UNLIKELY = 0.002
MOST_LATE_TRIPS = 24  # In a row, after which the link has changed however likely stalls are.
COLD_DOUBLINGS = 1.0  # A window that needs so many shows what a cold start costs, and nothing about stalls.
NARROW_ROWS = 2  # Stage 0's time for so narrow a window is all overhead.
WAITING_GAIN = 1.05  # The least that is worth a wait.


class WindowLoad(NamedTuple):
    """A window, as far as its price goes."""

    rows: int = 0
    context: int = 0  # The sum of its rows' positions, which is what attention costs.
    tokens: float = 0.0  # That it is expected to commit.
    replayed: int = 0  # The records that recurrent layers fold or replay, besides the rows.


class Traffic(NamedTuple):
    """The windows in flight that may still be right."""

    busy: float = 0.0  # Seconds of the slowest machine or link.
    tokens: float = 0.0
    latency: float = 1.0  # Theirs, on average.
    rows: int = 0
    context: int = 0


QUIET = Traffic()


class Selectivity(NamedTuple):
    """Past so many positions, sparse attention skips this share of what a position costs. Its indexer is the rest."""

    positions: int = 0
    skipped: float = 0.0

    def attended(self, rows: int, context: int) -> float:
        """The context that would cost dense attention as much."""
        return context - self.skipped * max(context - rows * self.positions, 0)


DENSE = Selectivity()


@dataclasses.dataclass
class CostModel:
    """All in seconds. `csrc/pricing.h` has the formulas too, for the loop over candidates."""

    knots: list[float]  # All stages' compute, with no context.
    decode_rows: int  # A wider window is mostly a prompt, whose rows are not sampled.
    per_context: float = 0.0
    selectivity: Selectivity = DENSE
    link: float = 0.0  # All of a punctual trip that is neither compute nor stage 0's own work.
    link_per_row: float = 0.0
    host: float = 0.0  # Stage 0's own work: building a window, and committing its output.
    host_per_row: float = 0.0
    busiest: float = 1.0  # The share of the compute that falls on the busiest machine.
    head: HeadCosts = NO_HEAD  # As the last stage has timed them.
    scale: float = 1.0  # Compute lately, over compute at start-up.
    machines: Sequence[str] = ()  # Each stage's cores.
    per_replay: float = 0.0  # All stages' compute for one of `WindowLoad.replayed`.

    def __post_init__(self) -> None:
        self.prompt_per_context = self.per_context
        self._has_several_machines = len(set(self.machines)) > 1
        self._trips: collections.deque[tuple[int, float]] = collections.deque(maxlen=LATEST_TRIPS)
        self._slopes: collections.deque[float] = collections.deque(maxlen=LATEST_SLOPES)
        self._last_lone_trip: tuple[int, float] | None = None
        self._late_trips: list[tuple[LinkTrip, float]] = []  # Since the last punctual one, each with its own stall.
        self._paces: list[float] = []  # Seconds between outputs, for each row.
        self.stalls = Stalls()
        self.cold_starts = ColdStarts()

    def compute(self, rows: int, context: int) -> float:
        if not rows:
            return 0.0
        knot = rows.bit_length() - 1 if rows < WIDEST else KNOTS - 2
        low = self.knots[knot]
        products = low + (rows / (1 << knot) - 1) * (self.knots[knot + 1] - low)
        per_context = self.per_context if rows <= self.decode_rows else self.prompt_per_context
        return self.scale * (products + per_context * self.selectivity.attended(rows, context))

    def latency(self, rows: int, context: int) -> float:
        """A trip through an idle pipeline."""
        punctual = self.compute(rows, context) + self.link + self.host + (self.link_per_row + self.host_per_row) * rows
        return punctual + self.stalls.expected_seconds(rows) + self.cold_starts.expected_seconds(rows)

    def occupancy(self, rows: int, context: int) -> float:
        """How long a window keeps the next one waiting."""
        on_machine = self.busiest * self.compute(rows, context) + self.host + self.host_per_row * rows
        return max(on_machine, self.link_per_row * rows)

    def rate(self, load: WindowLoad, traffic: Traffic = QUIET) -> float:
        """The pipeline's tokens per second, if windows like this one and those in flight went round for ever.

        A window's cycle is its own trip or, once the bottleneck is full, the time that all of them take there.
        """
        latency = self.latency(load.rows, load.context)
        if not traffic.busy:
            return load.tokens / latency
        busy = self.occupancy(load.rows, load.context)
        cycle = latency + _soft_max(latency, busy + traffic.busy) - _soft_max(latency, busy)
        return load.tokens / cycle + traffic.tokens / _soft_max(traffic.latency, busy + traffic.busy)

    def gains_by_waiting(self, load: WindowLoad, traffic: Traffic) -> bool:
        """Whether to wait for those in flight and share a window with them, which reads the weights only once."""
        if not traffic.tokens or load.rows + traffic.rows > self.decode_rows:
            return False
        merged = WindowLoad(load.rows + traffic.rows, load.context + traffic.context, load.tokens + traffic.tokens)
        return self.rate(merged) > WAITING_GAIN * self.rate(load, traffic)

    def break_even(self, load: WindowLoad, position: int, seconds: float) -> float:
        """The acceptance probability that one more draft needs, if guessing it takes `seconds`."""
        latency = self.latency(load.rows, load.context)
        if load.rows < self.decode_rows:
            seconds += self.latency(load.rows + 1, load.context + position) - latency
        return load.tokens / latency * seconds

    def observe_compute(self, load: WindowLoad, seconds: Sequence[float], *, all_sampled: bool) -> None:
        """From each stage's time for a window of which no row was skipped."""
        expected = self.compute(load.rows, load.context) + self.scale * self.per_replay * load.replayed
        surprise = min(sum(seconds) / expected, 3.0) - 1  # One stall must not look like a slower pipeline.
        if load.rows > self.decode_rows:
            attended = self.selectivity.attended(load.rows, load.context)
            of_attention = self.scale * self.prompt_per_context * attended / expected
            self.prompt_per_context *= 1 + PROMPT_RATE * surprise * of_attention
            self._reshape(load.rows, PROMPT_RATE * surprise * (1 - of_attention))
        elif all_sampled:
            self.scale *= 1 + LEARNING_RATE * surprise
            self._reshape(load.rows, SHAPE_RATE * surprise)
            if self._has_several_machines:
                self.busiest = _nudged(self.busiest, busiest_share(self.machines, seconds))

    def observe_host(self, rows: int, seconds: float) -> None:
        if rows <= NARROW_ROWS:
            self.host = _nudged(self.host, seconds - self.host_per_row * rows)
        elif rows <= self.decode_rows:
            self.host_per_row = _nudged(self.host_per_row, (seconds - self.host) / rows)

    def observe_link(self, trip: LinkTrip) -> None:
        """A late trip is put down to the window before it, a cold start, a stall or a slower link."""
        sending = self.link_per_row * trip.rows
        excess = trip.seconds - self.link - sending
        tolerance = max(LATE_SHARE_OF_DELAY * self.link + LATE_SHARE_OF_SENDING * sending, LEAST_LATENESS)
        is_late = excess > tolerance
        own_excess = min(excess, trip.gap - max(trip.compute, sending))  # Less any wait for the window before it.
        stall = own_excess if own_excess > tolerance else 0.0
        is_cold = trip.doublings >= COLD_DOUBLINGS

        if is_cold and trip.gap > trip.seconds:
            self.cold_starts.observe(trip.doublings, stall - self.stalls.expected_seconds(trip.rows), self.link)
        if self._observe_spacing(trip, is_late=is_late) or (is_cold and is_late):
            return
        if not trip.others and not trip.was_pruned:
            self._observe_slope(trip.rows, trip.seconds)
        if not is_late:
            self._observe_punctual(trip)
        elif stall or self._late_trips:
            self._observe_late(trip, stall)
        elif trip.gap > SLOWER * self.occupancy(trip.rows, 0):  # It met no queue.
            self._observe_delay(trip)

    def _observe_punctual(self, trip: LinkTrip) -> None:
        """The link is as it was, so the late trips before this one were stalls."""
        for late, stall in self._late_trips:
            if stall:
                self.stalls.observe(late.rows, min(stall, LONGEST_STALL_TRIPS * self.link + LEAST_LATENESS))
        self._late_trips.clear()
        self.stalls.observe(trip.rows, stall=0.0)
        self._observe_delay(trip)

    def _observe_late(self, trip: LinkTrip, stall: float) -> None:
        """The link has changed once so many trips in a row are late that chance will not explain them."""
        self._late_trips.append((trip, stall))
        chances = [self.stalls.probability(late.rows) for late, own in self._late_trips if own]
        is_beyond_chance = len(chances) > 1 and math.prod(chances) < UNLIKELY
        if is_beyond_chance or len(self._late_trips) >= MOST_LATE_TRIPS:
            for late, _ in self._late_trips:
                self._observe_delay(late)
            self._late_trips.clear()

    def _observe_delay(self, trip: LinkTrip) -> None:
        if trip.was_pruned:
            return
        seconds = trip.seconds
        if trip.others:  # The trip then only bounds the link.
            expected = self.link + self.link_per_row * trip.rows
            if seconds - trip.others <= expected <= seconds:
                return
            seconds = min(max(expected, seconds - trip.others), seconds)
        # A median, so that one odd trip changes nothing and a new link is known after two.
        self._trips.append((trip.rows, seconds))
        delays = [seconds - self.link_per_row * rows for rows, seconds in self._trips]
        delays += [self.link] * (LATEST_TRIPS - len(delays))
        self.link = max(sorted(delays)[LATEST_TRIPS // 2], 0.0)

    def _observe_spacing(self, trip: LinkTrip, *, is_late: bool) -> bool:
        """A prompt keeps the pipeline full, so its outputs come at the pace of the slowest part, and no trip is alone.

        Returns whether this one came as if the link had become thinner.
        """
        pace = trip.gap / trip.rows
        is_slower = is_late and trip.gap > SLOWER * max(trip.compute + self.host, self.occupancy(trip.rows, 0))
        is_faster = not is_late and pace < self.link_per_row  # Late outputs bunch up behind a stall.
        if not (trip.is_queued_prompt and (is_slower or is_faster)):
            self._paces.clear()
            return False
        self._paces.append(pace)
        if len(self._paces) == LATEST_PACES:
            self.link_per_row = min(max(self.link_per_row, min(self._paces)), max(self._paces))
            self._paces.clear()
            self._slopes.clear()
        return is_slower

    def _observe_slope(self, rows: int, seconds: float) -> None:
        """Between neighbouring trips, so that a change of delay is not taken for one of bandwidth."""
        last = self._last_lone_trip
        self._last_lone_trip = rows, seconds
        if last is None or abs(rows - last[0]) < 2:
            return
        self._slopes.append((seconds - last[1]) / (rows - last[0]))
        if len(self._slopes) >= LATEST_TRIPS:  # It moves only when nearly all of them disagree with it.
            slopes = sorted(self._slopes)
            self.link_per_row = max(min(max(self.link_per_row, slopes[1]), slopes[-2]), 0.0)

    def _reshape(self, rows: int, change: float) -> None:
        """Moves the knots on either side of a width. A prompt's window leaves those of decoding alone."""
        knots = self.knots
        knot = rows.bit_length() - 1 if rows < WIDEST else KNOTS - 2
        along = rows / (1 << knot) - 1
        decode_knots = self.decode_rows.bit_length()
        knots[knot + 1] *= 1 + change * along
        if rows <= self.decode_rows or knot >= decode_knots:
            knots[knot] *= 1 + change * (1 - along)

        narrow = knots[:decode_knots]
        if narrow != sorted(narrow):  # More rows never cost less.
            floors = itertools.accumulate(narrow, max)
            ceilings = reversed(list(itertools.accumulate(reversed(narrow), min)))
            knots[:decode_knots] = [(floor + ceiling) / 2 for floor, ceiling in zip(floors, ceilings, strict=True)]


def knots_through(seconds: Mapping[int, float]) -> list[float]:
    """From the compute at some widths. Past the widest, it is taken to grow with the rows."""
    widest = max(seconds)
    widths = 2 ** np.arange(KNOTS)
    within = np.interp(widths, sorted(seconds), [seconds[rows] for rows in sorted(seconds)])
    knots: list[float] = (within * np.maximum(widths / widest, 1)).tolist()
    return knots


def busiest_share(machines: Sequence[str], seconds: Sequence[float]) -> float:
    loads = dict.fromkeys(machines, 0.0)
    for machine, own in zip(machines, seconds, strict=True):
        loads[machine] += own
    return max(loads.values()) / max(sum(seconds), 1e-9)


def _nudged(estimate: float, sample: float) -> float:
    """Moves toward a sample. One stall must not look like a slower pipeline, so its pull is capped."""
    if not estimate:
        return max(sample, 0.0)
    if sample > 3 * estimate:
        sample = 3 * estimate
    elif sample < 0:
        sample = 0.0
    return estimate + LEARNING_RATE * (sample - estimate)


def _soft_max(a: float, b: float) -> float:
    """Windows begin to meet before the bottleneck is quite full."""
    return float((a**6 + b**6) ** (1 / 6))
