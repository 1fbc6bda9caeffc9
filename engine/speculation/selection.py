"""Asks `csrc/selection.h` which guesses should go in a window."""

import struct
from array import array
from collections.abc import Sequence

from engine.speculation.cost_model import KNOTS, CostModel, Traffic, WindowLoad
from engine.speculation.guesses import GuessTree
from engine.speculation.library import LOAD, Guess

PRICES = struct.Struct(f"{KNOTS}d 15d")
OCCASION = struct.Struct(f"{LOAD.format} 3d 2d 3i 0d")


def select(
    trees: Sequence[GuessTree],
    costs: CostModel,
    load: WindowLoad,
    *,
    traffic: Traffic,
    slack: float,
    now: float,
    most_rows: int,
    decoding: int,
    may_shorten: bool,
) -> tuple[list[list[Guess]], WindowLoad]:
    """Each tree's guesses, parents first, or no lists if there are none; and the load with them.

    `Occasion` in the C++ explains the arguments.
    """
    prices = PRICES.pack(
        *costs.knots,
        costs.scale,
        costs.per_context,
        *costs.selectivity,
        costs.link,
        costs.link_per_row,
        costs.host,
        costs.host_per_row,
        costs.busiest,
        costs.stalls.hazard,
        costs.stalls.seconds,
        costs.cold_starts.seconds,
        costs.cold_starts.open_rows,
        costs.cold_starts.flying_rows,
        costs.per_replay,
    )
    occasion = OCCASION.pack(
        *load, traffic.busy, traffic.tokens, traffic.latency, slack, now, most_rows, decoding, may_shorten
    )
    handles = array("Q", [tree.handle for tree in trees]).tobytes()
    out = trees[0].out
    if not trees[0].library.select_guesses(handles, len(trees), prices, occasion, out.address):
        return [], load

    return out.read_guesses(len(trees))
