"""JAX's own ragged paged attention, on our pool. It cannot branch, so a window with a tree takes the reference."""

import logging

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jaxtyping import Array, Float, Int

from models.kernels.pool import Pool
from models.kernels.reference.tiles import cut_runs
from models.kernels.rows import AttentionMetadata
from models.kernels.tpu.products import VECTOR_MEMORY

log = logging.getLogger(__name__)

TABLE_BYTES = 900 << 10  # The attention kernel keeps the window's page tables in a scalar memory of 1 MiB.


def takes(pool: Pool, metadata: AttentionMetadata) -> bool:
    rows = metadata.rows
    lanes, lane_pages = rows.block_tables.shape
    fits = pool.arrays[0].ndim == 4 and pool.arrays[0].dtype == jnp.bfloat16 and metadata.first_visible is None
    if fits and 4 * min(lanes, len(rows.lanes)) * lane_pages > TABLE_BYTES:
        cure = "lower --max-context or --max-batch"
        log.warning("windows of %d rows have too many pages for the TPU's attention kernel; %s", len(rows.lanes), cure)
        return False
    return fits


def attend_chains(
    q: Float[Array, "rows heads size"], pool: Pool, first_page: Int[Array, ""], metadata: AttentionMetadata
) -> Float[Array, "rows heads size"]:
    """Each lane's rows must be a chain in its home slots."""
    rows = metadata.rows
    runs = cut_runs(rows.lanes, rows.live, len(q), len(rows.block_tables))
    ends = runs.starts + runs.sizes
    y: Array = ragged_paged_attention(
        q.astype(jnp.bfloat16),
        pool.arrays[0],
        rows.positions[jnp.maximum(ends - 1, 0)] + 1,
        first_page + rows.block_tables[rows.lanes.at[runs.starts].get(mode="clip")],
        jnp.concatenate([runs.starts[:1], ends]),
        runs.count[None],
        num_kv_pages_per_block=min(32, rows.block_tables.shape[1]),
        num_queries_per_block=min(32, len(q)),
        vmem_limit_bytes=VECTOR_MEMORY,
    )
    return jnp.where(rows.real[:, None, None], y, 0).astype(jnp.float32)
