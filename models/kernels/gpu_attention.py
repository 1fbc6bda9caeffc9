"""Paged attention on a CUDA card, for rows that may branch.

A program takes one KV head, a tile of one lane's rows with all their query heads, and a share of that
lane's live pages. The first share also reads the rows' branches. XLA then merges the shares.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from models.kernels.backend import floats
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.kernels.softmax import LOWEST, Running, first_visible
from models.kernels.tiles import cut_runs
from models.limits import MAX_BRANCH, PAGE_SIZE

BLOCK = 64  # Positions read at a time.
SHORTEST_SHARE = 256  # Of positions. Below this, merging would cost more than sharing gains.


def takes(pool: Pool, rows: Rows) -> bool:
    sizes = {pool.shape.value_size, pool.shape.size - pool.shape.latent}
    fits = all(size >= 16 and size == pl.next_power_of_2(size) for size in sizes)
    return fits and rows.live.backend.uses("gpu", "attention")


def attend(
    q: Float[Array, "rows heads size"], pool: Pool, first_page: Int[Array, ""], rows: Rows
) -> Float[Array, "rows heads value_size"]:
    shape, count, lane_pages = pool.shape, len(q), rows.page_table.shape[1]
    group = q.shape[1] // shape.heads
    most = 32 if shape.latent else 16 if count == 1 else 64 if count <= 64 else 128
    queries = max(pl.next_power_of_2(group), most)
    tiles = cut_runs(rows.lanes, rows.live.count, queries // group, len(rows.page_table))
    shares = 32 if count == 1 else 16 if count <= 8 else 8 if count <= 64 else 1
    # Sides must be powers of two, so a latent key is scored in two parts.
    parts = [(0, shape.size - shape.latent), (shape.size - shape.latent, shape.latent)][: 2 if shape.latent else 1]
    block, skip_first = BLOCK // 2 if shape.latent else BLOCK, rows.skip_first

    # Every row of a tile needs to know how its tile's positions were shared out.
    tile_of = jnp.searchsorted(tiles.starts, jnp.arange(count), "right", method="compare_all") - 1
    lengths = jnp.zeros_like(tiles.starts).at[tile_of].max(jnp.where(rows.real, rows.paged, 0))
    spans = jnp.maximum(-(-lengths // (shares * block)) * block, SHORTEST_SHARE)

    def kernel(q: Any, arrays: Any, first_page: Any, operands: Any, tiles: Any, y: Any, levels: Any) -> None:
        (positions, lanes, paged, branch, table), (starts, sizes, lengths, spans) = operands, tiles
        tile, head, share = pl.program_id(0), pl.program_id(1), pl.program_id(2)
        start, begin = starts[tile], share * spans[tile]

        @pl.when((sizes[tile] > 0) & ((share == 0) | (begin < lengths[tile])))
        def _() -> None:
            real = jnp.arange(queries) < sizes[tile] * group
            row = start + jnp.where(real, lax.div(jnp.arange(queries), group), 0)
            line = (row * shape.heads + head) * group + lax.rem(jnp.arange(queries), group)
            own, first = [q[line, pl.ds(*part)] for part in parts], first_visible(positions[row], skip_first)
            end, limit = jnp.minimum(begin + spans[tile], lengths[tile]), paged[row]

            def read(slots: Array, entry: Array, start: int, size: int) -> Array:
                if not pool.scaled:
                    return arrays[0][slots, entry, pl.ds(start, size)]
                words = arrays[0][slots, entry, pl.ds(start // 4, size // 4)][..., None]
                codes = (words << (24 - 8 * jnp.arange(4))[None, None]) >> 24
                return codes.reshape(len(slots), size).astype(jnp.float32).astype(jnp.bfloat16)

            def add(running: Running, slots: Array, visible: Array) -> Running:
                slots += first_page[0] * PAGE_SIZE
                key, value = (head, head) if shape.latent else (2 * head, 2 * head + 1)
                keys = [read(slots, key, *part) for part in parts]
                values = keys[-1] if shape.latent else read(slots, value, 0, shape.size)
                scores = functools.reduce(jnp.add, map(_dot, own, [part.T for part in keys]))
                if pool.scaled:
                    scales = arrays[1][slots, value][None]
                    return running.add(
                        scores * arrays[1][slots, key][None], visible, lambda w: _dot(w * scales, values)
                    )
                return running.add(scores, visible, lambda weights: _dot(weights, values))

            # Past the end both loops reread the last live slot, so that no other sequence's NaN reaches the sums.
            def add_pages(step: Array, running: Running) -> Running:
                seen = begin + step * block + jnp.arange(block)
                live = jnp.minimum(seen, end - 1)
                pages = table[lanes[start] * lane_pages + lax.div(live, PAGE_SIZE)]
                visible = (seen[None] >= first[:, None]) & (seen[None] < limit[:, None])
                return add(running, pages * PAGE_SIZE + lax.rem(live, PAGE_SIZE), visible)

            def add_branch(at: Array, running: Running) -> Running:
                def with_branch() -> Running:
                    depths, deepest = jnp.arange(MAX_BRANCH), positions[at] - paged[at]
                    visible = (row == at)[:, None] & (depths <= deepest)[None]
                    visible &= (paged[at] + depths)[None] >= first[:, None]
                    return add(running, branch[at * MAX_BRANCH + jnp.minimum(depths, deepest)], visible)

                return lax.cond(paged[at] <= positions[at], with_branch, lambda: running)

            steps = lax.div(end - begin + block - 1, block)
            running = lax.fori_loop(0, steps, add_pages, Running.start(queries, shape.value_size))
            running = lax.fori_loop(start, start + jnp.where(share == 0, sizes[tile], 0), add_branch, running)
            line = jnp.where(real, line, count * shape.heads * group)
            triton.store(
                y.at[share, line[:, None], jnp.arange(shape.value_size)[None]], running.finish(), mask=real[:, None]
            )
            triton.store(levels.at[share, line], running.top + jnp.log(jnp.maximum(running.total, 1e-30)), mask=real)

    lines, arrays = count * q.shape[1], [array.reshape(-1, *array.shape[2:]) for array in pool.arrays]
    if pool.scaled:  # As words: Pallas's offsets overflow in an array of 2 to 4 GiB of single bytes.
        arrays[0] = lax.bitcast_convert_type(arrays[0].reshape(-1, shape.entries, shape.size // 4, 4), jnp.int32)
    y, levels = pl.pallas_call(
        kernel,
        (floats(shares, lines + 1, shape.value_size), floats(shares, lines + 1)),  # Masked lines point at the last.
        grid=(len(tiles.starts), shape.heads, shares),
        compiler_params=triton.CompilerParams(num_warps=8 if queries > 64 or shape.latent else 4, num_stages=2),
        interpret=rows.live.backend.interpret,
        name="paged_attention",
    )(
        q.reshape(lines, -1).astype(jnp.bfloat16),
        arrays,
        first_page[None],
        [operand.ravel() for operand in rows.operands],
        (*tiles, lengths, spans),
    )
    ran = (jnp.arange(shares)[:, None] * spans[tile_of] < jnp.maximum(lengths[tile_of], 1)) & rows.real
    levels = jnp.where(ran[..., None], levels[:, :lines].reshape(shares, count, -1), LOWEST)
    weights = jnp.exp(levels - levels.max(axis=0))[..., None]
    y = jnp.where(ran[..., None, None], y[:, :lines].reshape(*levels.shape, -1), 0)
    return (y * weights).sum(axis=0) / weights.sum(axis=0)


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a.astype(jnp.bfloat16), b, preferred_element_type=jnp.float32)
