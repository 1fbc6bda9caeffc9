"""The IQ1, IQ2 and IQ3 formats, in which one index stands for four or eight weights.

An index names an entry of a codebook. The entry is a word of four-bit codes, packed like any other, and each code
stands for a value of the format's table. So after one lookup a kernel goes on as it does for IQ4. The planes are:

    codes   the low byte of each index
    tops    the bits above that byte, for the indexes of 32 weights, the first index lowest
    signs   a word for 32 weights. Bit k of each nibble is the top bit of that nibble in the k-th word of codes

A subscale s counts as (2s + 1) / divisor.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

RUN = 32  # The weights that share an entry of `tops` and of `signs`.
LEVELS = 8  # At most, so that a code's fourth bit is free for the sign.


@dataclasses.dataclass(frozen=True)
class Grid:
    ggml_type: str  # Whose codebook this is.
    levels: tuple[int, ...]  # The values in the codebook, ascending.
    width: int  # The weights of one entry.
    top_bits: int
    divisor: int
    signed: bool = True

    @property
    def table(self) -> tuple[int, ...]:
        padded = self.levels + (0,) * (LEVELS - len(self.levels))
        return padded + tuple(-level for level in padded)

    def planes(self) -> dict[str, tuple[int, Any]]:
        planes: dict[str, tuple[int, Any]] = {"codes": (4 * self.width, np.uint32)}
        if self.top_bits:
            planes["tops"] = RUN, f"uint{RUN // self.width * self.top_bits}"
        if self.signed:
            planes["signs"] = RUN, np.uint32
        return planes


@functools.cache
def codebook(grid: Grid) -> np.ndarray:
    """A uint32 for every index that the planes can hold."""
    from gguf import quants  # Slow to import, and few models need it.

    source = getattr(quants, grid.ggml_type)
    source.init_grid()
    entries = source.grid.reshape(-1, grid.width)
    if not grid.signed:  # IQ1 moves an entry up or down by an eighth. Here the index's top bit says which way.
        entries = np.concatenate([8 * entries + 1, 8 * entries - 1])
    codes = np.searchsorted(grid.levels, entries)
    place = np.arange(grid.width)
    words = (codes << (place % 4 * 8 + place // 4 * 4)).sum(axis=1)
    return np.resize(words.astype(np.uint32), 256 << grid.top_bits)


def pack_signs(negative: np.ndarray) -> np.ndarray:
    """The `signs` plane, from uint8 [..., inputs] zeros and ones."""
    quads = np.ascontiguousarray(negative).view(np.uint32).reshape(*negative.shape[:-1], -1, RUN // 4)
    words = np.zeros(quads.shape[:-1], np.uint32)
    for quad in range(RUN // 4):
        words |= quads[..., quad] << np.uint32(quad % 2 * 4 + quad // 2)
    return words
