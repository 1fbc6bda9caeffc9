"""The cost model's first values, from windows sent through an idle pipeline at start-up."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from engine.speculation.cost_model import DENSE, CostModel, Selectivity, busiest_share, knots_through
from engine.window import NO_ROW, LaneSettings, Segment, TapeEntry, Window, WindowOutput, pages_for

REPEATS = 2
SLOPE_WIDTHS = 3  # The widest few show the link's bandwidth.
FAR_ROWS = 16  # The probe that prices attention has so many rows,
FAR_POSITION = 2048  # from this position if the context allows,
NEAREST_FAR_POSITION = 256  # and is left out if it does not allow this.

Trip = Callable[[Window], tuple[WindowOutput, float]]  # Gives the output, and the seconds until it came.


class Timing(NamedTuple):
    stages: Sequence[float]
    link: float


def measure(
    trip: Trip,
    machines: Sequence[str],
    vocabulary: int,
    max_context: int,
    decode_rows: int,
    selectivity: Selectivity = DENSE,
    records: int = 0,
) -> CostModel:
    """It overwrites the pipeline's first pages. `machines` names each stage's cores, and `records` is as in
    `Assignment`.
    """
    tokens = random.Random(0)  # Random ones share experts as a text's neighbouring rows do: see `bench.experts`.

    def probe(rows: int, start: int, repeats: int = REPEATS) -> Timing:
        table = range(pages_for(start + rows))
        timings = []
        for _ in range(repeats):
            chain = [tokens.randrange(vocabulary) for _ in range(rows)]
            segment = Segment.chain(0, chain, start, table, sampled=rows, pages=table, settings=LaneSettings())
            output, seconds = trip(Window(0, [segment]))
            timings.append(Timing(output.seconds, link=max(seconds - sum(output.seconds), 0.0)))
        # Noise only ever adds.
        return Timing(min((each.stages for each in timings), key=sum), min(each.link for each in timings))

    widths = [1 << power for power in range(min(decode_rows, max_context).bit_length())]
    # The widest goes first, and once for nothing: TCP's first bytes are slow, and would pass for the link's own speed.
    probe(widths[-1], start=0, repeats=1)
    timings = [probe(rows, start=0) for rows in reversed(widths)][::-1]
    totals = np.maximum([sum(timing.stages) for timing in timings], 1e-6)
    totals = np.minimum.accumulate(totals[::-1])[::-1]  # Fewer rows never cost more.
    by_width = dict(zip(widths, totals.tolist(), strict=True))

    per_context = 0.0
    far = min(FAR_POSITION, max_context - FAR_ROWS)
    if far >= NEAREST_FAR_POSITION:
        attending = max(sum(probe(FAR_ROWS, start=far).stages) - by_width[FAR_ROWS], 0.0)
        per_context = attending / selectivity.attended(FAR_ROWS, FAR_ROWS * far)

    per_replay = 0.0
    if records:
        replays = Window(0, [], folds=[TapeEntry(NO_ROW, 0, 0, 0)] * records)
        per_replay = min(sum(trip(replays)[0].seconds) for _ in range(REPEATS)) / records

    link = min(timing.link for timing in timings)
    # A wide window seldom escapes a stall on a link that loses packets, so the narrower ones have a say too.
    slopes = [(timing.link - link) / rows for rows, timing in zip(widths, timings, strict=True)]
    return CostModel(
        knots_through(by_width),
        decode_rows,
        per_context=per_context,
        selectivity=selectivity,
        link=link,
        link_per_row=min(slopes[-SLOPE_WIDTHS:]),
        busiest=busiest_share(machines, np.sum([timing.stages for timing in timings], axis=0).tolist()),
        machines=machines,
        per_replay=per_replay,
    )
