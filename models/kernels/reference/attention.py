"""Rotary positions, and attention over the paged KV pool."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from models.kernels.pool import Pool
from models.kernels.reference.layouts import read_kv
from models.kernels.reference.tiles import cut_runs
from models.kernels.rows import AttentionMetadata
from models.limits import MAX_BRANCH, PAGE_SIZE
from models.quant.matrix import LayerIndex

Einsum = Callable[[str, Array, Array], Array]
LOWEST = -1e30  # Finite, so that a query that has seen nothing yet makes no NaN.


def cos_sin(positions: Int[Array, "rows"], frequencies: Float[Array, "pairs"]) -> Float[Array, "rows 2 pairs"]:
    angles = positions[:, None] * frequencies
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def rotate(x: Float[Array, "rows heads size"], cos_sin: Array) -> Float[Array, "rows heads size"]:
    """Rotates the pairs (j, j + pairs) of each head; any further features pass through."""
    pairs = cos_sin.shape[-1]
    cos = cos_sin[:, None, 0]
    sin = cos_sin[:, None, 1]
    a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


class OnlineSoftmax(NamedTuple):
    """A softmax-weighted sum that takes in its positions a block at a time."""

    top: Float[Array, "..."]
    total: Float[Array, "..."]
    y: Float[Array, "... size"]

    @staticmethod
    def start(*shape: int) -> "OnlineSoftmax":
        return OnlineSoftmax(jnp.full(shape[:-1], LOWEST, jnp.float32), jnp.zeros(shape[:-1]), jnp.zeros(shape))

    def add(
        self, scores: Float[Array, "... n"], visible: Bool[Array, "... n"], weigh: Callable[[Array], Array]
    ) -> "OnlineSoftmax":
        scores = jnp.where(visible, scores, LOWEST)
        top = jnp.maximum(self.top, scores.max(axis=-1))
        weights = jnp.where(visible, jnp.exp(scores - top[..., None]), 0)
        fade = jnp.exp(self.top - top)
        return OnlineSoftmax(top, self.total * fade + weights.sum(axis=-1), self.y * fade[..., None] + weigh(weights))

    def finish(self) -> Float[Array, "... size"]:
        return self.y / jnp.where(self.total == 0, 1, self.total)[..., None]


def attend(
    q: Float[Array, "rows heads size"],
    pool: Pool,
    first_page: LayerIndex,
    metadata: AttentionMetadata,
    *,
    einsum: Einsum,
    block_pages: int,
) -> Float[Array, "rows heads value_size"]:
    """A tile of one lane's rows reads that lane's live pages once, and then each row reads its own ancestors."""
    rows = metadata.rows
    size = min(len(q), 16 if len(q) <= 64 else 256)
    kv_heads = pool.shape.heads
    block = block_pages * PAGE_SIZE
    tiles = cut_runs(rows.lanes, rows.live, size, len(rows.block_tables))
    firsts = jnp.zeros_like(rows.positions) if metadata.first_visible is None else metadata.first_visible
    columns = q.reshape(len(q), kv_heads, -1, q.shape[-1]), rows.positions, rows.paged, rows.ancestors, firsts[:, None]
    padded = [jnp.pad(column, [(0, size)] + [(0, 0)] * (column.ndim - 1)) for column in columns]

    def add_tile(tile: Array, y: Array) -> Array:
        start = tiles.starts[tile]
        index = jnp.arange(size)
        own = [lax.dynamic_slice_in_dim(column, start, size) for column in padded]
        q, positions, paged, ancestors, first_visible = own
        real = index < tiles.sizes[tile]

        def add(softmax: OnlineSoftmax, visible: Array, keys: Array, values: Array) -> OnlineSoftmax:
            # What no row may see can be another sequence's NaN, which a weight of zero would not hide.
            values = jnp.where(visible.any(axis=0)[:, None, None], values, 0)
            scores = einsum("rhgs,nhs->hrgn", q, keys)
            return softmax.add(scores, visible[:, None], lambda weights: einsum("hrgn,nhs->hrgs", weights, values))

        def add_pages(at: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            seen = at * block + jnp.arange(block)
            pages = rows.block_tables.at[rows.lanes[start], at * block_pages + jnp.arange(block_pages)].get(mode="clip")
            visible = real[:, None] & (seen >= first_visible) & (seen < paged[:, None])
            return add(softmax, visible, *read_kv(pool, first_page + pages))

        def add_ancestors(row: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            seen = paged[row] + jnp.arange(MAX_BRANCH)
            page, slot = divmod(ancestors[row], PAGE_SIZE)
            visible = (index == row)[:, None] & (seen >= first_visible) & (seen <= positions[row])
            return add(softmax, visible, *read_kv(pool, first_page + page, slot))

        blocks = -(-jnp.where(real, paged, 0).max() // block)
        branching_rows = jnp.where(real & (paged <= positions), index + 1, 0).max()
        softmax = OnlineSoftmax.start(kv_heads, size, q.shape[2], pool.shape.value_size)
        softmax = lax.fori_loop(0, blocks, add_pages, softmax)
        softmax = lax.fori_loop(0, branching_rows, add_ancestors, softmax)
        return lax.dynamic_update_slice_in_dim(y, softmax.finish().swapaxes(0, 1), start, 0)

    y = lax.fori_loop(0, tiles.count, add_tile, jnp.zeros((*padded[0].shape[:-1], pool.shape.value_size)))
    return y[: len(q)].reshape(*q.shape[:2], -1)
