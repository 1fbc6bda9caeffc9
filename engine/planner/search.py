"""The best way to cut layers into runs, one for each stage. Tables are by stage, first layer and end."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

# Partial splits kept for each layer that they end at. Up to four stages, the search is exhaustive to this depth.
BEAM = 128

Table = Float[np.ndarray, "stages starts ends columns"]  # Infinite where a stage cannot have that run.
Cost = Callable[[np.ndarray, np.ndarray], np.ndarray]  # Of sums and peaks. It must not fall when either rises.


class Partial(NamedTuple):
    """Splits of the first layers over the first stages."""

    cuts: Int[np.ndarray, "splits cuts"]
    sums: Float[np.ndarray, "splits columns"]
    peaks: Float[np.ndarray, "splits peaks"]


def possible_runs(stage: int, stages: int, cuts: Sequence[int]) -> Iterator[range]:
    """`cuts` has the layers that a stage may start with, and then the model's depth."""
    last_end = len(cuts) - (stages - stage)
    for start in range(stage, last_end) if stage else [0]:
        for end in [-1] if stage == stages - 1 else range(start + 1, last_end + 1):
            yield range(cuts[start], cuts[end])


def nearest_split(split: Sequence[int], cuts: Sequence[int]) -> list[int]:
    """The one that moves the stages' ends by the fewest layers."""
    moved = np.full((len(split), cuts[-1] + 1, cuts[-1] + 1, 1), np.inf)
    for stage, end in enumerate(np.cumsum(split)):
        for layers in possible_runs(stage, len(split), cuts):
            moved[stage, layers.start, layers.stop] = abs(layers.stop - end)
    return best_split(moved, moved, lambda sums, _: sums[:, 0])


def least_sum(table: Table) -> float:
    """Of the first column, over all splits."""
    return float(_best_of_rest(table, np.add)[0, 0, 0])


def best_split(summed: Table, peaked: Table, cost: Cost) -> list[int]:
    """The layers of each stage. `cost` gets the stages' sum of `summed`, and their greatest of `peaked`.

    It goes stage by stage, and ranks a partial split by what it would cost if the other stages were at their best in
    every column at once. Some split must be finite.
    """
    rest_sums = _best_of_rest(summed, np.add)
    rest_peaks = _best_of_rest(peaked, np.maximum)
    kept = Partial(np.zeros((1, 1), int), np.zeros((1, summed.shape[-1])), np.zeros((1, peaked.shape[-1])))
    for stage in range(len(summed)):
        possible = np.isfinite(summed[stage, :, :, 0] + rest_sums[stage + 1, :, 0])
        parents, ends = np.nonzero(possible[kept.cuts[:, -1]])
        starts = kept.cuts[parents, -1]
        sums = kept.sums[parents] + summed[stage, starts, ends]
        peaks = np.maximum(kept.peaks[parents], peaked[stage, starts, ends])
        bounds = cost(sums + rest_sums[stage + 1, ends], np.maximum(peaks, rest_peaks[stage + 1, ends]))

        order = np.lexsort((bounds, ends))
        ranks = np.arange(len(order)) - np.searchsorted(ends[order], ends[order])
        best = order[ranks < BEAM]
        kept = Partial(np.column_stack([kept.cuts[parents[best]], ends[best]]), sums[best], peaks[best])
    split: list[int] = np.diff(kept.cuts[0]).tolist()
    return split


def _best_of_rest(table: Table, combine: np.ufunc) -> Float[np.ndarray, "stages+1 starts columns"]:
    """In each column alone, the least that the stages from each on can reach with the layers from each on."""
    stages, starts, _, columns = table.shape
    rest = np.full((stages + 1, starts, columns), np.inf)
    rest[-1, -1] = 0
    for stage in reversed(range(stages)):
        rest[stage] = combine(table[stage], rest[stage + 1]).min(axis=1)
    return rest
