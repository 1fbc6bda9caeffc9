"""The few choices that a card's speed depends on. `bench.gpu` sweeps them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tuning:
    # These two set the order of sums, so they must not depend on the window.
    warps: int = 2048  # A product's inputs are split until it has this many warps at one row.
    attention_blocks: int = 256  # A context is cut into shares until one row has this many blocks.

    # These only choose between kernels that give the same bits.
    overlap: bool = True  # Whether a launch may begin before the one before it ends, on cards that allow it.
    fused_rows: int = 1  # 1 if a lone row has kernels of its own, which fold in the small launches.
    prefetched_mib: int = 0  # Of its weights, that a product asks L2 for while the launch before it runs.
    streamed_rows: int = 128  # Past this, a dense product is tiled.
    few_picks: int = 4  # Up to this many picks for each expert, on average, a tile has 8 lines;
    streamed_picks: int = 20  # and up to this many, 32.
    split_attention_rows: int = 64  # Past this, one block takes all the shares of a context.
