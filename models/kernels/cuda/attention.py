"""Adds paged attention to a call."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from models.cache import KvShape
from models.kernels.cuda import layouts
from models.kernels.cuda.call import Argument, Call, byte_offset
from models.kernels.cuda.plan import Pointer
from models.kernels.cuda.products import Arguments, Lines, Products
from models.kernels.operands import LatentWeights, QkNorms
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata, Rows
from models.quant.matrix import LayerIndex

MOST_SHARES = 128  # `MergeShares` has a thread for each.
SPAN = 32  # `kSpan` in the CUDA.
TILE_WORDS = 4  # `QueryTile` in the CUDA.
WARP_FEATURES = 128  # Of a head, that one warp has room for when it attends.
WIDE_TILE_ROWS = 1024  # From here on there are enough tiles to fill a card, even if each is twice as wide.


def describe_rows(rows: Rows) -> Arguments:
    return {
        **rows._asdict(),
        "bucket": len(rows.positions),
        "most_ancestors": rows.ancestors.shape[1],
        "lane_pages": rows.block_tables.shape[1],
    }


def plan_attention(call: Call, rows: Rows, frequencies: np.ndarray, shape: KvShape, heads: int) -> AttentionMetadata:
    bucket = len(rows.positions)
    group = heads // shape.heads
    tile_queries = _tile_queries(shape, bucket)
    # A lane's rows are neighbours, and only their last tile is not full.
    tile_count = min(bucket, len(rows.block_tables)) + bucket * group // tile_queries
    cos_sin = call.new(np.float32, bucket, 2, len(frequencies)) if len(frequencies) else None
    tiles = call.new(np.int32, tile_count, TILE_WORDS)
    call.launch(
        "plan_attention",
        **describe_rows(rows),
        frequencies=frequencies,
        pairs=len(frequencies),
        cos_sin=cos_sin,
        group=group,
        tile_queries=tile_queries,
        tile_count=tile_count,
        tiles=tiles,
    )
    # Kernels read these before they await the launch before.
    results = call.run(tiles, *([cos_sin] if cos_sin else []), merges=False)
    return AttentionMetadata(rows, cos_sin=results[1] if cos_sin else jnp.zeros((bucket, 2, 0)), tiles=results[0])


class LayerAttention:
    """One layer's. It stores the window's KV in the pool, in place, and then attends."""

    def __init__(
        self, products: Products, pool: Pool, layer: LayerIndex, metadata: AttentionMetadata, scale: float
    ) -> None:
        self._products = products
        self._call = products.call
        self._pool = pool
        self._metadata = metadata
        self._scale = scale
        self._arrays = [self._call.update(array).plus(byte_offset(array, layer * pool.pages)) for array in pool.arrays]
        self._context: Arguments = {
            **describe_rows(metadata.rows),
            "kv": self._arrays[0],
            "kv_scales": self._arrays[1] if pool.scaled else None,
            "kv_heads": pool.shape.heads,
        }

    def grouped(self, qkv: Array, norms: QkNorms | None) -> tuple[Array, Pool]:
        shape = self._pool.shape
        heads = qkv.shape[1] // shape.size - shape.entries
        gains: Arguments = {}
        if norms:
            gains = {
                "query_gain": self._products.vector(norms.queries.gain),
                "key_gain": self._products.vector(norms.keys.gain),
                "query_norm_size": norms.queries.gain.size,
                "key_norm_size": norms.keys.gain.size,
                "epsilon": norms.queries.epsilon,
            }
        kernel = "store_grouped_wide" if shape.size > WARP_FEATURES else "store_grouped"
        queries = self._store(kernel, heads, qkv=qkv, size=shape.size, **gains)
        return self._finish(self._attend(queries, heads))

    def latent(self, compressed: Array, weights: LatentWeights) -> tuple[Array, Pool]:
        products = self._products
        heads = weights.keys.members
        rank = weights.keys.outputs
        plain = weights.keys.inputs
        query_rank = weights.queries.inputs
        by_head = products.dense(heads)

        query_latents = Lines(compressed, size=query_rank, row_stride=compressed.shape[1], norm=weights.query_norm)
        projected = products.linear(products.inputs(query_latents), [weights.queries], products.dense())
        plain_parts = Lines.side_by_side(projected, count=heads, stride=weights.queries.outputs // heads, size=plain)
        queries = self._store(
            "store_latent",
            heads,
            absorbed=products.linear(products.inputs(plain_parts), [weights.keys], by_head),
            projected=projected if self._metadata.cos_sin.size else None,  # Otherwise its scratch is free by now.
            plain=plain,
            compressed=self._call.read(compressed).plus(query_rank * compressed.dtype.itemsize),
            compressed_stride=compressed.shape[1],
            rank=rank,
            gain=products.vector(weights.latent_norm.gain),
            epsilon=weights.latent_norm.epsilon,
        )
        attended = Lines.side_by_side(self._attend(queries, heads), count=heads, stride=rank, size=rank)
        return self._finish(products.linear(products.inputs(attended), [weights.values], by_head))

    def _store(self, kernel: str, heads: int, **own: Argument) -> Pointer:
        """Returns the queries, ready to attend."""
        cos_sin = self._metadata.cos_sin
        padded = layouts.key_size(self._pool.shape)
        queries = self._call.new(np.uint16, self._products.rows, heads, padded)
        self._call.launch(
            kernel,
            **self._context,
            cos_sin=cos_sin,
            pairs=cos_sin.shape[2],
            heads=heads,
            padded=padded,
            scale=self._scale,
            queries=queries,
            **own,
        )
        return queries

    def _attend(self, queries: Pointer, heads: int) -> Pointer:
        call = self._call
        shape = self._pool.shape
        rows = self._products.rows
        tuning = self._products.tuning
        selection = self._metadata.selection

        shares = min(layouts.ceil_div(tuning.attention_blocks, shape.heads), MOST_SHARES)
        if selection:
            shares = min(shares, layouts.ceil_div(selection.blocks.shape[2] * selection.block, SPAN))
        padded_values = layouts.value_size(shape)
        y = call.new(np.float32, rows, heads * shape.value_size)
        common: dict[str, Argument] = {"shares": shares, "value_size": shape.value_size, "y": y}
        common["selected_lengths"] = selection.lengths if selection else None
        is_split = rows <= tuning.split_attention_rows
        if is_split:
            common["partial_sums"] = call.new(np.float32, rows, heads, shares, padded_values)
            common["partial_softmaxes"] = call.new(np.float32, rows, heads, shares, 2)
            common["padded_values"] = padded_values
        call.launch(
            f"attend{'_share' if is_split else ''}_{layouts.key_size(shape)}",
            **self._context,
            **common,
            queries=queries,
            group=heads // shape.heads,
            **self._tiling(heads // shape.heads),
        )
        if is_split:
            call.launch("merge_shares", **describe_rows(self._metadata.rows), **common, heads=heads)
        return y

    def _tiling(self, group: int) -> Arguments:
        metadata = self._metadata
        rows = self._products.rows
        if (selection := metadata.selection) is None:
            assert metadata.tiles is not None
            return {
                "tiles": metadata.tiles,
                "tile_count": len(metadata.tiles),
                "tile_queries": _tile_queries(self._pool.shape, rows),
                "first_visible": metadata.first_visible,
            }
        tile_queries = _tile_queries(self._pool.shape, rows=1)  # Each row has tiles of its own.
        return {
            "tile_count": rows * layouts.ceil_div(group, tile_queries),
            "tile_queries": tile_queries,
            "selected_blocks": selection.blocks,
            "selections": selection.blocks.shape[1],
            "top_k": selection.blocks.shape[2],
            "block": selection.block,
        }

    def _finish(self, y: Pointer) -> tuple[Array, Pool]:
        result, *arrays = self._call.run(y, *self._arrays)
        return result, self._pool.holding(arrays)


def _tile_queries(shape: KvShape, rows: int) -> int:
    if shape.latent:
        return 32
    return 128 if rows >= WIDE_TILE_ROWS and shape.size <= WARP_FEATURES else 64
