"""What TCP adds to a link's delay and bandwidth: stalls for lost packets, and slow starts. All is in seconds."""

import math
from typing import NamedTuple

MEMORY = 0.99  # The weight that earlier trips keep at each new one.
PRIOR_ROWS = 16.0  # Taken to have crossed with no stall.
COLD_RATE = 0.25
TELLING_DOUBLINGS = 4  # A trip with fewer moves the estimate less.
LEAST_TIMEOUT = 0.2  # TCP halves an unused window once in this time and a round trip.


class LinkTrip(NamedTuple):
    """A window's trip, less its compute."""

    rows: int
    seconds: float
    others: float = 0.0  # Seconds of other windows' work that it may have queued behind.
    gap: float = math.inf  # Between the output before and its own.
    compute: float = 0.0  # Of all stages.
    doublings: float = 0.0  # As `ColdStarts` counted them when it was sent.
    is_queued_prompt: bool = False  # It held some of a prompt, and was sent behind another window.
    was_pruned: bool = False  # Then the later links carried fewer rows. Stalls show all the same.


class Stalls:
    """Any row may lose a packet, and its window then waits about a round trip, however many it has lost.

    So narrow windows teach the price of wide ones too, and the first rows of a window risk more than the last.
    """

    def __init__(self) -> None:
        self.hazard = 0.0  # For each row.
        self.seconds = 0.0  # Of a stall, on average.
        self._count = 0.0
        self._total_seconds = 0.0
        self._rows_at_risk = 0.0

    def probability(self, rows: int) -> float:
        return -math.expm1(-self.hazard * rows)

    def expected_seconds(self, rows: int) -> float:
        return self.seconds * self.probability(rows) if self.hazard else 0.0

    def observe(self, rows: int, stall: float) -> None:
        """`stall` is zero for a window that came on time."""
        self._count *= MEMORY
        self._total_seconds *= MEMORY
        self._rows_at_risk *= MEMORY
        if stall:
            self._count += 1
            self._total_seconds += stall
            self._rows_at_risk += self._rows_until_loss(rows)
            self.seconds = self._total_seconds / self._count
        else:
            self._rows_at_risk += rows
        self.hazard = self._count / (self._rows_at_risk + PRIOR_ROWS)

    def _rows_until_loss(self, rows: int) -> float:
        """On average, in a window that had one. The rows after it tell nothing."""
        if self.hazard * rows < 1e-3:
            return rows / 2
        probability = self.probability(rows)
        return 1 / self.hazard - rows * (1 - probability) / probability


class ColdStarts:
    """TCP lets out about twice the bytes that it has lately carried, and doubles that in each round trip.

    How much of this a link has is learnt: with BBR, or over a delay line, `seconds` stays near zero.
    """

    def __init__(self) -> None:
        self.seconds = 0.0  # For each doubling.
        self.open_rows = 1.0  # That can be in flight with no wait.
        self.flying_rows = 0
        self._updated = 0.0

    def doublings(self, rows: int) -> float:
        flying = self.flying_rows
        return math.log2(max((flying + rows) / max(self.open_rows, flying), 1.0))

    def expected_seconds(self, rows: int) -> float:
        return self.seconds * self.doublings(rows) if self.seconds else 0.0

    def advance(self, now: float, delay: float, flying_rows: int) -> None:
        """Before a window is built."""
        halvings = max(now - self._updated, 0.0) / (LEAST_TIMEOUT + delay)
        self.open_rows = max(self.open_rows * 0.5**halvings, 1.0)
        self.flying_rows = flying_rows
        self._updated = now

    def answered(self, now: float, delay: float, carried_rows: int) -> None:
        """`carried_rows` were in flight until this output came."""
        self.advance(now, delay, self.flying_rows)
        self.open_rows = max(self.open_rows, 2.0 * carried_rows)

    def observe(self, doublings: float, excess: float, delay: float) -> None:
        """`excess` is less the expected stall, and so may be negative. A stall can pass for a doubling or two."""
        each = min(excess / doublings, delay)
        rate = COLD_RATE * min(doublings / TELLING_DOUBLINGS, 1.0)
        self.seconds = max(self.seconds + rate * (each - self.seconds), 0.0)
