"""The products: with one matrix, with each pick's expert, and with each head's own."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from models.kernels import gpu_matmul, tpu_matmul
from models.kernels.backend import Backend, Live, floats
from models.kernels.formats import F32
from models.kernels.matrix import Matrix
from models.kernels.tiles import Groups, cut_runs

TILE = 128  # The most picks that the reference multiplies by an expert at once.
FEW_PICKS = 64


def matmul(x: Float[Array, "rows inputs"], matrix: Matrix, live: Live) -> Float[Array, "rows outputs"]:
    if live.library:
        operands = x, matrix.first, *matrix.ordered_planes
        return live.call("matmul", floats(len(x), matrix.outputs), *operands, matrix=matrix.description)
    if gpu_matmul.takes(matrix, live.backend):
        return gpu_matmul.dense(x, matrix, live)
    if matrix.format.quantised and tpu_matmul.takes(matrix, live.backend):
        return tpu_matmul.dense(x, matrix, live.backend)
    return _product(x, matrix, 0, live.backend)


def grouped_matmul(
    x: Float[Array, "rows #picks inputs"], matrix: Matrix, chosen: Int[Array, "rows picks"], live: Live
) -> Float[Array, "rows picks outputs"]:
    """Reads only the experts of live rows. A row's picks may share one input, and a negative pick gives zeros."""
    backend, shape = live.backend, (*chosen.shape, matrix.outputs)
    if live.library:
        operands = x, matrix.first, chosen, *matrix.ordered_planes
        return live.call("grouped_matmul", floats(*shape), *operands, matrix=matrix.description)
    chosen = jnp.where((jnp.arange(len(x)) < live.count)[:, None], chosen, -1)
    flat, sharing, groups = (
        x.reshape(-1, matrix.inputs),
        chosen.shape[1] // x.shape[1],
        Groups.of(chosen, matrix.members),
    )
    if gpu_matmul.takes(matrix, backend):
        y = gpu_matmul.grouped(flat, matrix, groups, sharing, len(x), backend)
    elif tpu_matmul.takes(matrix, backend):
        y = tpu_matmul.grouped(flat, matrix, groups, sharing, backend)
    elif backend.platform == "gpu" and chosen.size <= FEW_PICKS:
        # XLA fuses the gather, the dequantising and the sum into one pass, on any card.
        weights = jax.vmap(matrix.member)(jnp.maximum(chosen, 0).ravel())
        y = (jnp.repeat(flat, sharing, axis=0)[..., None] * weights).sum(axis=1)
    else:
        y = _by_tile(flat, matrix, groups, sharing, min(len(x), TILE), backend)
    return jnp.where(chosen[..., None] < 0, 0, y.reshape(shape))


def matmul_by_head(
    x: Float[Array, "rows heads inputs"], matrix: Matrix, live: Live
) -> Float[Array, "rows heads outputs"]:
    heads = jnp.arange(matrix.members)
    if live.library or gpu_matmul.takes(matrix, live.backend):
        return grouped_matmul(x, matrix, jnp.broadcast_to(heads, x.shape[:2]), live)
    return live.backend.product("rhi,hio->rho", x, jax.vmap(matrix.member)(heads))


def _product(x: Array, matrix: Matrix, member: Int[Array, ""] | int, backend: Backend) -> Array:
    # XLA's CPU back end is ten times slower on one row of a narrow product than on two.
    padded = jnp.pad(x, ((0, 1), (0, 0))) if len(x) == 1 and backend.platform == "cpu" else x
    return backend.product("ri,io->ro", padded, matrix.member(member), exact=matrix.format == F32)[: len(x)]


def _by_tile(x: Array, matrix: Matrix, groups: Groups, sharing: int, size: int, backend: Backend) -> Array:
    tiles, count = cut_runs(groups.experts, groups.live, size, matrix.members), len(groups.picks)
    order = jnp.pad(groups.picks, (0, size))

    def add_tile(tile: Array, y: Array) -> Array:
        picks = lax.dynamic_slice_in_dim(order, tiles.starts[tile], size)
        product = _product(x[picks // sharing], matrix, groups.experts[tiles.starts[tile]], backend)
        return y.at[jnp.where(jnp.arange(size) < tiles.sizes[tile], picks, count)].set(product, mode="drop")

    y: Array = lax.fori_loop(0, tiles.count, add_tile, jnp.zeros((count, matrix.outputs)))
    return y
