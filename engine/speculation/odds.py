"""How often each kind of guess has lately been right, in one sequence."""

from collections.abc import Hashable

PRIOR_WEIGHT = 4.0  # The prior counts as this many results.
MEMORY = 0.98  # What is left of a kind's results after each new one.


class Odds:
    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[float, float]] = {}  # Hits, and trials.

    def chance(self, kind: Hashable, prior: float) -> float:
        hits, trials = self._results.get(kind, (0.0, 0.0))
        return (hits + PRIOR_WEIGHT * prior) / (trials + PRIOR_WEIGHT)

    def record(self, kind: Hashable, hit: bool) -> None:
        hits, trials = self._results.get(kind, (0.0, 0.0))
        self._results[kind] = hits * MEMORY + hit, trials * MEMORY + 1
