"""Sparse attention: the indexer's selection, and attention over it. Both take the live rows a few at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from models.cache import Sparsity
from models.kernels.operands import IndexWeights
from models.kernels.pool import Pool
from models.kernels.reference.attention import Einsum, OnlineSoftmax, rotate
from models.kernels.reference.layouts import read_kv
from models.kernels.rows import AttentionMetadata, Rows, Selection
from models.limits import PAGE_SIZE
from models.quant.matrix import LayerIndex

TILE_ROWS = 8
SCORED_POSITIONS = 2048  # At a time.


def rotate_index(x: Float[Array, "rows heads size"], weights: IndexWeights, cos_sin: Array) -> Array:
    if weights.interleaved:  # A score does not depend on the order of the features.
        rotated = 2 * cos_sin.shape[-1]
        x = jnp.concatenate([x[..., 0:rotated:2], x[..., 1:rotated:2], x[..., rotated:]], axis=-1)
    return rotate(x, cos_sin)


def select(
    queries: Float[Array, "rows heads size"],
    head_weights: Float[Array, "rows weights"],
    keys: Pool,
    first_page: LayerIndex,
    metadata: AttentionMetadata,
    sparsity: Sparsity,
    einsum: Einsum,
) -> Selection:
    """It keeps the best blocks so far, and merges each further stretch of the context into them."""
    block = sparsity.block
    positions = metadata.rows.positions
    firsts = jnp.zeros_like(positions) if metadata.first_visible is None else metadata.first_visible
    blocks_at_once = -(-min(SCORED_POSITIONS, metadata.rows.block_tables.shape[1] * PAGE_SIZE) // block)
    stretch = blocks_at_once * block

    def select_tile(own: Int[Array, "rows"], rows: Rows) -> Array:
        def merge(step: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            seen = jnp.broadcast_to(step * stretch + jnp.arange(stretch), (len(own), stretch))
            page, slot = divmod(rows.slots(seen), PAGE_SIZE)
            lines = read_kv(keys, first_page + page, slot)[0].reshape(*seen.shape, -1)
            scores = einsum("rhs,rns->rhn", queries[own], lines)
            if not sparsity.by_head:
                scores = (head_weights[own][..., None] * jax.nn.relu(scores)).sum(axis=1, keepdims=True)
            scores = jnp.where(scores == 0, 0, scores)  # So that -0 ties with 0.
            is_local = seen // block > rows.positions[:, None] // block - sparsity.local
            visible = (seen >= firsts[own, None]) & (seen <= rows.positions[:, None])
            scores = jnp.where(visible[:, None], jnp.where(is_local[:, None], jnp.inf, scores), -jnp.inf)
            scores = scores.reshape(*scores.shape[:2], -1, block).max(axis=-1)
            numbers = jnp.broadcast_to(step * blocks_at_once + jnp.arange(blocks_at_once), scores.shape)
            # Of equal scores `top_k` takes the first, and the best so far are all earlier than these.
            top, places = lax.top_k(jnp.concatenate([best[0], scores], axis=-1), sparsity.top_k)
            return top, jnp.take_along_axis(jnp.concatenate([best[1], numbers], axis=-1), places, axis=-1)

        shape = len(own), sparsity.selections, sparsity.top_k
        nothing = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, jnp.iinfo(jnp.int32).max // block - 1)
        return jnp.sort(lax.fori_loop(0, rows.positions.max() // stretch + 1, merge, nothing)[1], axis=-1)

    blocks = by_tile(select_tile, metadata.rows, Selection.empty(len(positions), sparsity).blocks)
    whole_blocks = jnp.minimum(positions // block - firsts // block, sparsity.top_k - 1)
    return Selection(blocks, whole_blocks * block + positions % block + 1, block)


def attend_selected(
    q: Float[Array, "rows heads size"], pool: Pool, first_page: LayerIndex, metadata: AttentionMetadata, einsum: Einsum
) -> Float[Array, "rows heads value_size"]:
    selection = metadata.selection
    assert selection is not None
    shape = pool.shape
    by_kv_head = q.reshape(len(q), shape.heads, -1, shape.size)
    blocks = jnp.broadcast_to(selection.blocks, (len(q), shape.heads, selection.blocks.shape[-1]))
    ranks = jnp.arange(blocks.shape[-1] * selection.block)

    def attend_head(own: Int[Array, "rows"], rows: Rows, head: int) -> Array:
        visible = ranks < selection.lengths[own, None]
        positions = blocks[own, head][:, ranks // selection.block] * selection.block + ranks % selection.block
        page, slot = divmod(rows.slots(jnp.where(visible, positions, rows.positions[:, None])), PAGE_SIZE)
        keys, values = (x[:, head].reshape(*visible.shape, -1) for x in read_kv(pool, first_page + page, slot))
        scores = einsum("rgs,rns->rgn", by_kv_head[own, head], keys)
        softmax = OnlineSoftmax.start(*scores.shape[:2], shape.value_size)
        return softmax.add(scores, visible[:, None], lambda weights: einsum("rgn,rns->rgs", weights, values)).finish()

    def attend_tile(own: Int[Array, "rows"], rows: Rows) -> Array:
        return jnp.concatenate([attend_head(own, rows, head) for head in range(shape.heads)], axis=1)

    return by_tile(attend_tile, metadata.rows, jnp.zeros((*q.shape[:2], shape.value_size)))


def by_tile(compute: Callable[[Array, Rows], Array], rows: Rows, results: Array) -> Array:
    """`compute` gets some rows' indices, and those rows. The last tile repeats the last live row."""
    size = min(TILE_ROWS, len(results))

    def one_tile(tile: Array, results: Array) -> Array:
        own = jnp.minimum(tile * size + jnp.arange(size), rows.live - 1)
        return results.at[own].set(compute(own, rows.take(own, jnp.int32(size))))

    filled: Array = lax.fori_loop(0, -(-rows.live // size), one_tile, results)
    return filled
