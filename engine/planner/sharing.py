"""How many of a layer's experts a window reads. Rows of a trained model choose alike, so they share many."""

import math

# So many rows read as many experts as `rows ** exponent` would if each chose evenly. `python -m bench.experts` fits
# these on Granite's mixture, which picks 8 of 32; that larger models share as it does is assumed.
REQUESTS = 0.76  # Rows of different requests.
NEIGHBOURS = 0.63  # Of one request, at consecutive positions.
SIBLINGS = 0.42  # At one position.

Routing = tuple[int, int]  # The experts that a row picks, and how many there are.


def touched(routing: Routing, rows: float, requests: float = 1, positions: float | None = None) -> float:
    """The share of a layer's experts that a window reads. `positions` counts each request's; chains have one a row."""
    positions = positions or rows
    even_rows = requests**REQUESTS * (positions / requests) ** NEIGHBOURS * (rows / positions) ** SIBLINGS
    return touched_evenly(routing, even_rows)


def touched_evenly(routing: Routing, rows: float) -> float:
    """The same if every row chooses at random, as it does with random weights."""
    top_k, experts = routing
    return 1 - math.pow(1 - top_k / experts, rows)
