"""The products on a TPU: JAX's grouped matmul for bfloat16 experts, and a kernel that dequantises in vector memory.

XLA's own product serves dense bfloat16 matrices. Given a quantised one, it would write out a float copy first.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jaxtyping import Array, Float

from models.kernels.reference.tiles import Groups, cut_runs
from models.kernels.storage import floats
from models.quant.dequantise import dequantise
from models.quant.formats import BF16
from models.quant.matrix import Matrix

LANES = 128  # Of a vector register.
VECTOR_MEMORY = 96 << 20


def takes(matrix: Matrix) -> bool:
    if matrix.format.grid:  # Pallas cannot gather from a codebook.
        return False
    fits = matrix.format.quantised or (matrix.format == BF16 and matrix.members > 1)
    return fits and matrix.inputs % LANES == 0


def dense(x: Float[Array, "rows inputs"], matrix: Matrix, interpret: bool) -> Float[Array, "rows outputs"]:
    every = jnp.arange(len(x))
    return _quantised(_padded(x), matrix, Groups(every, 0 * every, jnp.int32(len(x))), interpret)[: len(x)]


def grouped(x: Array, matrix: Matrix, groups: Groups, sharing: int, interpret: bool) -> Float[Array, "picks outputs"]:
    ordered = _padded(x[groups.picks // sharing])
    stack = matrix.planes["codes"]
    if matrix.format.quantised:
        return _quantised(ordered, matrix, groups, interpret)[jnp.argsort(groups.picks)]
    members = jnp.where(groups.experts < matrix.members, matrix.first + groups.experts, len(stack))
    sizes = jnp.zeros(len(stack), jnp.int32).at[members].add(1, mode="drop")
    tiling = _block(len(ordered)), math.gcd(matrix.inputs, 1024), max(math.gcd(matrix.outputs, 1024), LANES)
    return gmm(ordered, stack, sizes, jnp.float32, tiling, interpret=interpret)[jnp.argsort(groups.picks)]


def _block(rows: int) -> int:
    return min(-(-rows // 16) * 16, LANES)


def _padded(x: Array) -> Array:
    return jnp.pad(x.astype(jnp.bfloat16), ((0, -len(x) % _block(len(x))), (0, 0)))


def _quantised(x: Array, matrix: Matrix, groups: Groups, interpret: bool) -> Array:
    """A step multiplies a block of rows by one member's block of outputs, and keeps the rows that chose it."""
    form = matrix.format
    size = _block(len(x))
    depth = math.gcd(matrix.inputs, 1024)
    covers = {name: n for name, (n, _) in form.planes().items()}
    while any(n % depth and depth % n for n in covers.values()):
        depth //= 2
    width = min(matrix.outputs, 4 * LANES if matrix.inputs <= 2048 else 2 * LANES)
    blocks = len(x) // size
    keys = groups.experts * blocks + jnp.arange(len(groups.experts)) // size
    tiles = cut_runs(keys, groups.live, size, matrix.members + blocks)
    members = matrix.first + jnp.minimum(groups.experts.at[tiles.starts].get(mode="clip"), matrix.members - 1)

    def kernel(starts: Any, sizes: Any, _: Any, x: Any, planes: dict[str, Any], y: Any) -> None:
        # Narrow planes can be sliced only once they are words.
        wide = {
            name: plane[...].astype(jnp.int32) if plane.dtype.itemsize < 4 else plane for name, plane in planes.items()
        }
        sums = jnp.zeros(y.shape, jnp.float32)
        tile = pl.program_id(1)
        for first in range(0, matrix.inputs, depth):
            part = {name: wide[name][first // n : first // n + max(depth // n, 1)] for name, n in covers.items()}
            weights = dequantise(form, part, jnp).astype(jnp.bfloat16)
            sums += jnp.dot(x[:, first : first + depth], weights, preferred_element_type=jnp.float32)
        row = lax.broadcasted_iota(jnp.int32, y.shape, 0) - lax.rem(starts[tile], size)
        y[...] = jnp.where((row >= 0) & (row < sizes[tile]), sums, y[...])

    def rows_of(tile: Array, starts: Any) -> Array:
        return lax.div(starts[tile], size)

    def plane_block(plane: Array) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, plane.shape[1], width), lambda n, tile, starts, sizes, members: (members[tile], 0, n)
        )

    grid = tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=3,
        grid=(-(-matrix.outputs // width), tiles.count),
        in_specs=[
            pl.BlockSpec((size, matrix.inputs), lambda n, tile, starts, *_: (rows_of(tile, starts), 0)),
            {name: plane_block(plane) for name, plane in matrix.planes.items()},
        ],
        out_specs=pl.BlockSpec((size, width), lambda n, tile, starts, *_: (rows_of(tile, starts), n)),
    )
    y: Array = pl.pallas_call(
        kernel,
        floats(len(x), matrix.outputs),
        grid_spec=grid,
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=VECTOR_MEMORY
        ),
        interpret=interpret,
        name=f"matmul_{form.name}",
    )(*tiles, members, x, dict(matrix.planes))
    return y
