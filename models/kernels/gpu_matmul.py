"""The products on a CUDA card: one Pallas kernel, which dequantises in registers and multiplies on the tensor cores.

A program takes one tile of rows that share a matrix, a block of outputs, and a share of the inputs.
The grid is fixed by the bucket, and a tile with no rows reads nothing.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from models.kernels.backend import Backend, Live, floats
from models.kernels.formats import BF16, F32, dequantise
from models.kernels.matrix import Matrix
from models.kernels.tiles import Groups, Tiles, cut_runs

SMALLEST = 16  # Of any side of a product on the tensor cores.
LIBRARY_ROWS = 256  # From here on a dense product is bound by arithmetic, at which cuBLAS is best.
PROGRAMS = 512  # Inputs are shared out until there are this many, to keep every multiprocessor loading.


def takes(matrix: Matrix, backend: Backend) -> bool:
    fits = matrix.format != F32 and matrix.inputs % 32 == 0 and matrix.outputs % SMALLEST == 0
    return fits and backend.uses("gpu", f"matmul {matrix.format.name}")


def addressable(layer: object, count: int, backend: Backend) -> bool:
    """Whether so many of a layer can be one stack. Pallas gives arrays of up to 4 GiB signed 32-bit offsets."""
    sizes = (leaf.size for leaf in jax.tree.leaves(layer) if leaf.dtype.itemsize == 1)
    return backend.platform != "gpu" or count * max(sizes, default=0) < 2**31


def dense(x: Float[Array, "rows inputs"], matrix: Matrix, live: Live) -> Float[Array, "rows outputs"]:
    if len(x) >= LIBRARY_ROWS:
        return live.backend.product("ri,io->ro", x, matrix.member(0))
    size = max(SMALLEST, min(pl.next_power_of_2(len(x)), 64))
    starts = jnp.arange(0, len(x), size)
    tiles = Tiles(starts, jnp.clip(live.count - starts, 0, size))
    y = _multiply(x, matrix, tiles, jnp.zeros_like(starts), jnp.arange(len(x)), 1, size, live.backend)
    return jnp.where((jnp.arange(len(x)) < live.count)[:, None], y, 0)


def grouped(x: Array, matrix: Matrix, groups: Groups, sharing: int, rows: int, backend: Backend) -> Array:
    typical = -(-len(groups.picks) // matrix.members)
    size = max(SMALLEST, min(pl.next_power_of_2(min(2 * typical, rows)), 128))
    tiles = cut_runs(groups.experts, groups.live, size, matrix.members)
    members = groups.experts.at[tiles.starts].get(mode="clip")
    return _multiply(x, matrix, tiles, members, groups.picks, sharing, size, backend)


def _multiply(
    x: Array,
    matrix: Matrix,
    tiles: Tiles,
    members: Int[Array, "tiles"],
    order: Int[Array, "picks"],
    sharing: int,
    size: int,
    backend: Backend,
) -> Float[Array, "picks outputs"]:
    form, picks, covers = matrix.format, len(order), {name: n for name, (n, _) in matrix.format.planes().items()}
    depth = math.gcd(matrix.inputs, 64 if size > 32 else 128)
    while any(n % depth and depth % n for n in covers.values()):
        depth //= 2
    width = math.gcd(matrix.outputs, 128 if size > 32 else 64)
    steps, shares = matrix.inputs // depth, 1
    while len(members) * matrix.outputs // width * shares < PROGRAMS and steps % (2 * shares) == 0 and shares < 16:
        shares *= 2

    def kernel(x: Any, order: Any, starts: Any, sizes: Any, members: Any, planes: dict[str, Any], y: Any) -> None:
        tile, share, columns = pl.program_id(1), pl.program_id(2), pl.ds(pl.program_id(0) * width, width)

        @pl.when(sizes[tile] > 0)
        def _() -> None:
            member, real = members[tile], jnp.arange(size) < sizes[tile]
            own = order[starts[tile] + jnp.where(real, jnp.arange(size), 0)]
            sources = lax.div(own, sharing)

            def add(step: Array, sums: Array) -> Array:
                first = (share * (steps // shares) + step) * depth
                tile = {
                    name: plane[member, pl.ds(lax.div(first, covers[name]), max(depth // covers[name], 1)), columns]
                    for name, plane in planes.items()
                }
                weights = tile["codes"] if form == BF16 else dequantise(form, tile, jnp).astype(jnp.bfloat16)
                return sums + jnp.dot(x[sources, pl.ds(first, depth)], weights, preferred_element_type=jnp.float32)

            sums = lax.fori_loop(0, steps // shares, add, jnp.zeros((size, width), jnp.float32))
            places = jnp.where(real, own, picks)[:, None], columns.start + jnp.arange(width)[None]
            triton.store(y.at[share, *places], sums, mask=real[:, None])

    partial: Array = pl.pallas_call(
        kernel,
        floats(shares, picks + 1, matrix.outputs),  # Masked rows point at the extra one.
        grid=(matrix.outputs // width, len(members), shares),
        compiler_params=triton.CompilerParams(num_warps=8 if size > 64 else 4, num_stages=3),
        interpret=backend.interpret,
        name=f"matmul_{form.name}",
    )(x.astype(jnp.bfloat16), order, *tiles, matrix.first + members, dict(matrix.planes))
    return partial[:, :picks].sum(axis=0)
