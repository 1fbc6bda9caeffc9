"""Rotary positions, and attention over the paged KV pool."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from models.kernels import gpu_attention, tpu_attention
from models.kernels.backend import floats
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.kernels.softmax import Running, first_visible
from models.kernels.tiles import cut_runs
from models.limits import MAX_BRANCH, PAGE_SIZE

BLOCK_PAGES = {"cpu": 8, "gpu": 64, "tpu": 64}  # What the reference reads at a time.


def rotary_turns(frequencies: Float[Array, "pairs"], rows: Rows) -> Float[Array, "rows 2 pairs"]:
    """The cosine and the sine by which each row turns each pair."""
    if rows.live.library:
        result = floats(len(rows.positions), 2, len(frequencies))
        return rows.live.call("rotary_turns", result, rows.positions, frequencies)
    angles = rows.positions[:, None] * frequencies
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def attention(
    qkv: Float[Array, "rows all_heads*size"],
    turns: Float[Array, "rows 2 pairs"],
    pool: Pool,
    layer: Int[Array, ""],
    rows: Rows,
    scale: float,
) -> tuple[Float[Array, "rows heads*value_size"], Pool]:
    """Rotates queries and keys, stores each row's key and value in its slot, and attends.

    A row of `qkv` holds its query heads, then its key heads, then any value heads.
    """
    shape, first_page = pool.shape, layer * pool.pages
    count = qkv.shape[1] // shape.size - shape.entries
    if rows.live.library:
        y, *arrays = rows.live.call(
            "attention",
            (floats(len(qkv), count * shape.value_size), *pool.arrays),
            *(*rows.operands, qkv, turns, first_page, *pool.arrays),
            aliases={8 + index: 1 + index for index in range(len(pool.arrays))},
            latent=np.int64(shape.latent),
            scale=np.float32(scale),
            skip_first=rows.skip_first,
        )
        return y, dataclasses.replace(pool, arrays=tuple(arrays))
    q, k, v = jnp.split(qkv.reshape(len(qkv), -1, shape.size), [count, count + shape.heads], axis=1)
    q, k = rotate(q, turns) * scale, rotate(k, turns)
    entries = k if shape.latent else jnp.stack([k, v], axis=2).reshape(len(k), -1, shape.size)
    page, slot = divmod(rows.own_slots(len(pool.arrays[0]) * PAGE_SIZE), PAGE_SIZE)
    pool = pool.write(first_page + page, slot, entries)
    if gpu_attention.takes(pool, rows):
        y = gpu_attention.attend(q, pool, first_page, rows)
    elif tpu_attention.takes(pool, rows):
        branches = jnp.any(rows.real & (rows.paged <= rows.positions))
        y = lax.cond(branches, _attend, tpu_attention.attend_chains, q, pool, first_page, rows)
    else:
        y = _attend(q, pool, first_page, rows)
    return y.reshape(len(q), -1), pool


def rotate(x: Float[Array, "rows heads size"], turns: Array) -> Float[Array, "rows heads size"]:
    """Turns the pairs (j, j + pairs) of each head; any further features pass through."""
    pairs = turns.shape[-1]
    cos, sin = turns[:, None, 0], turns[:, None, 1]
    a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def _attend(q: Float[Array, "rows heads size"], pool: Pool, first_page: Int[Array, ""], rows: Rows) -> Array:
    """A tile of one lane's rows reads that lane's live pages once, and then each row reads its own branch."""
    backend, size, heads = rows.live.backend, min(len(q), 16 if len(q) <= 64 else 256), pool.shape.heads
    tiles, block = cut_runs(rows.lanes, rows.live.count, size, len(rows.page_table)), BLOCK_PAGES[backend.platform]
    columns = q.reshape(len(q), heads, -1, q.shape[-1]), rows.positions, rows.paged, rows.branch
    padded = [jnp.pad(column, [(0, size)] + [(0, 0)] * (column.ndim - 1)) for column in columns]

    def add_tile(tile: Array, y: Array) -> Array:
        start, index = tiles.starts[tile], jnp.arange(size)
        q, positions, paged, branch = (lax.dynamic_slice_in_dim(column, start, size) for column in padded)
        real, first = index < tiles.sizes[tile], first_visible(positions, rows.skip_first)[:, None]

        def add(running: Running, visible: Array, keys: Array, values: Array) -> Running:
            # What no row may see can be another sequence's NaN, which a weight of zero would not hide.
            values = jnp.where(visible.any(axis=0)[:, None, None], values, 0)
            scores = backend.product("rhgs,nhs->hrgn", q, keys)
            return running.add(scores, visible[:, None], lambda w: backend.product("hrgn,nhs->hrgs", w, values))

        def add_pages(at: Array, running: Running) -> Running:
            seen = at * block * PAGE_SIZE + jnp.arange(block * PAGE_SIZE)
            pages = rows.page_table.at[rows.lanes[start], at * block + jnp.arange(block)].get(mode="clip")
            return add(
                running, real[:, None] & (seen >= first) & (seen < paged[:, None]), *pool.read(first_page + pages)
            )

        def add_branch(row: Array, running: Running) -> Running:
            seen, (page, slot) = paged[row] + jnp.arange(MAX_BRANCH), divmod(branch[row], PAGE_SIZE)
            visible = (index == row)[:, None] & (seen >= first) & (seen <= positions[row])
            return add(running, visible, *pool.read(first_page + page, slot))

        running = Running.start(heads, size, q.shape[2], pool.shape.value_size)
        running = lax.fori_loop(0, -(-jnp.where(real, paged, 0).max() // (block * PAGE_SIZE)), add_pages, running)
        running = lax.fori_loop(0, jnp.where(real & (paged <= positions), index + 1, 0).max(), add_branch, running)
        return lax.dynamic_update_slice_in_dim(y, running.finish().swapaxes(0, 1), start, 0)

    y = lax.fori_loop(0, tiles.count, add_tile, jnp.zeros((*padded[0].shape[:-1], pool.shape.value_size)))
    return y[: len(q)].reshape(*q.shape[:2], -1)
