"""How many drafts are worth sending. A row goes when it raises the expected tokens per second.

A *leading* window starts with a sequence's last committed token, and its drafts only lengthen a trip
that is made anyway. A *following* window holds drafts alone, and is wasted unless all before it are right.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine.speculation.costs import Costs
from engine.window import MAX_ROWS


class Load(NamedTuple):
    """A window being built."""

    rows: int = 0
    context: int = 0
    tokens: float = 0.0  # That it is expected to commit.

    def plus(self, position: int, chance: float) -> "Load":
        return Load(self.rows + 1, self.context + position, self.tokens + chance)

    def extended(self, position: int, chances: Iterable[float]) -> "Load":
        """With a whole chain of drafts added."""
        reaches = list(itertools.accumulate(chances, operator.mul))
        return Load(self.rows + len(reaches), self.context + position * len(reaches), self.tokens + sum(reaches))


def rate(costs: Costs, load: Load) -> float:
    return load.tokens / costs.latency(load.rows, load.context)


def lead(costs: Costs, load: Load, position: int, chances: Sequence[float]) -> Load:
    """The window with the best number of these drafts added."""
    best, best_rate, reach = load, rate(costs, load), 1.0
    for chance in chances[: MAX_ROWS - load.rows]:
        reach *= chance
        load = load.plus(position, reach)
        if (now := rate(costs, load)) > best_rate:
            best, best_rate = load, now
    return best


def follow(costs: Costs, position: int, chances: Sequence[float], reach: float, slack: float, crowd: int) -> int:
    """How many of these drafts to send behind those in flight, which are all right with chance `reach`.

    The first `slack` seconds of the pipeline's time would be idle; any more delays the correction.
    Time is priced at the rate that waiting for the reply would give each of the `crowd` decoding sequences.
    """
    if not chances:
        return 0
    price = crowd * rate(costs, lead(costs, Load().plus(position, 1), position, chances[1:]))
    useful, load, best, best_gain = reach * chances[0], Load(), 0, 0.0
    for chance in chances:
        reach *= chance
        load = load.plus(position, reach)
        busy = costs.occupancy(load.rows, load.context)
        # Slack is an estimate, so even time within it is charged a little.
        wasted = max(busy - slack, 0.25 * busy)
        gain = load.tokens - price * (useful * busy + (1 - useful) * wasted)
        if gain > best_gain:
            best, best_gain = load.rows, gain
    return best


def break_even(costs: Costs, load: Load, position: int, seconds: float) -> float:
    """The chance that one more draft needs, if guessing it takes `seconds`."""
    more = load.plus(position, 0) if load.rows < MAX_ROWS else load
    return rate(costs, load) * (
        seconds + costs.latency(more.rows, more.context) - costs.latency(load.rows, load.context)
    )
