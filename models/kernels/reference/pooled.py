"""An indexer that scores groups of positions. Groups count from a row's first visible position, which is 0 or 1."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from models.cache import Sparsity
from models.kernels.operands import IndexWeights
from models.kernels.pool import Pool
from models.kernels.reference.attention import Einsum
from models.kernels.reference.layouts import read_kv
from models.kernels.reference.sparse import SCORED_POSITIONS, by_tile
from models.kernels.rows import AttentionMetadata, Rows, Selection
from models.limits import PAGE_SIZE
from models.quant.matrix import LayerIndex


def entries(
    keys: Pool, first_page: LayerIndex, metadata: AttentionMetadata, weights: IndexWeights
) -> Float[Array, "rows 2 size"]:
    """Each row's key and gate as they are stored, but with the group's key for a row that ends a group."""
    assert weights.pool_bias is not None
    pool = weights.sparsity.pool
    rows = metadata.rows
    members = _read(keys, first_page, rows, jnp.maximum(rows.positions[:, None] + jnp.arange(1 - pool, 1), 0))
    shares = jax.nn.softmax(members[:, :, 1] + weights.pool_bias.current.reshape(pool, -1), axis=1)
    ends_group = (rows.positions + 1 - _firsts(metadata)) % pool == 0
    own = members[:, -1]
    return own.at[:, 0].set(jnp.where(ends_group[:, None], (shares * members[:, :, 0]).sum(axis=1), own[:, 0]))


def select(
    queries: Float[Array, "rows heads size"],
    head_weights: Float[Array, "rows heads"],
    keys: Pool,
    first_page: LayerIndex,
    metadata: AttentionMetadata,
    sparsity: Sparsity,
    einsum: Einsum,
) -> Selection:
    """It keeps the best groups so far, and merges each further stretch of the context into them."""
    pool = sparsity.pool
    wanted = sparsity.top_k // pool
    firsts = _firsts(metadata)
    whole, unfinished = divmod(metadata.rows.positions + 1 - firsts, pool)
    stretch = min(SCORED_POSITIONS, metadata.rows.block_tables.shape[1] * PAGE_SIZE // pool)

    def select_tile(own: Int[Array, "rows"], rows: Rows) -> Array:
        def merge(step: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            groups = jnp.broadcast_to(step * stretch + jnp.arange(stretch), (len(own), stretch))
            lines = _read(keys, first_page, rows, firsts[own, None] + groups * pool + pool - 1)[:, :, 0]
            scores = (head_weights[own][..., None] * jax.nn.relu(einsum("rhs,rns->rhn", queries[own], lines))).sum(1)
            scores = jnp.where(groups < whole[own, None], jnp.where(scores == 0, 0, scores), -jnp.inf)
            top, places = lax.top_k(jnp.concatenate([best[0], scores], axis=1), wanted)
            return top, jnp.take_along_axis(jnp.concatenate([best[1], groups], axis=1), places, axis=1)

        unfinished_group = jnp.broadcast_to(whole[own, None], (len(own), wanted))
        nothing = jnp.full((len(own), wanted), -jnp.inf, jnp.float32), unfinished_group
        groups = jnp.sort(lax.fori_loop(0, whole[own].max() // stretch + 1, merge, nothing)[1], axis=1)
        groups = jnp.column_stack([groups, whole[own]])
        positions = firsts[own, None, None] + groups[..., None] * pool + jnp.arange(pool)
        return positions.reshape(len(own), 1, -1)[..., : sparsity.listed]

    positions = by_tile(select_tile, metadata.rows, Selection.empty(len(firsts), sparsity).blocks)
    return Selection(positions, jnp.minimum(whole, wanted) * pool + unfinished, block=1)


def _firsts(metadata: AttentionMetadata) -> Int[Array, "rows"]:
    return jnp.zeros_like(metadata.rows.positions) if metadata.first_visible is None else metadata.first_visible


def _read(
    keys: Pool, first_page: LayerIndex, rows: Rows, positions: Int[Array, "rows n"]
) -> Float[Array, "rows n 2 size"]:
    page, slot = divmod(rows.slots(positions), PAGE_SIZE)
    return read_kv(keys, first_page + page, slot)[0].reshape(*positions.shape, 2, -1)
