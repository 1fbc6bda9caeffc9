"""Rotary positions, the paged KV pool, and attention over it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from models.kernels.library import floats
from models.kernels.rows import Rows
from models.kernels.storage import narrow, widen
from models.limits import PAGE_SIZE

BLOCK = 128  # Positions that the reference reads at a time.


class Pool(NamedTuple):
    """A stage's KV. Keys keep a page's slots last, so that one vector scores many positions."""

    keys: Shaped[Array, "layers pages heads size page"]
    values: Shaped[Array, "layers pages heads page size"]

    @staticmethod
    def empty(layers: int, pages: int, heads: int, size: int, storage: np.dtype) -> "Pool":
        shape = (layers, pages, heads)
        return Pool(jnp.zeros((*shape, size, PAGE_SIZE), storage), jnp.zeros((*shape, PAGE_SIZE, size), storage))

    def move(self, source: Int[Array, ""], target: Int[Array, ""]) -> "Pool":
        """Copies one slot to another, in every layer."""
        (page, slot), (to_page, to_slot) = divmod(source, PAGE_SIZE), divmod(target, PAGE_SIZE)
        return Pool(
            self.keys.at[:, to_page, :, :, to_slot].set(self.keys[:, page, :, :, slot]),
            self.values.at[:, to_page, :, to_slot].set(self.values[:, page, :, slot]),
        )


def rotary_turns(frequencies: Float[Array, "pairs"], rows: Rows) -> Float[Array, "rows 2 pairs"]:
    """The cosine and the sine by which each row turns each pair."""
    if rows.live.library:
        result = floats(len(rows.positions), 2, len(frequencies))
        return rows.live.call("rotary_turns", result, rows.positions, frequencies)
    angles = rows.positions[:, None] * frequencies
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def attention(
    qkv: Float[Array, "rows all_heads*size"], turns: Float[Array, "rows 2 pairs"], pool: Pool, layer: int, rows: Rows
) -> tuple[Float[Array, "rows heads*size"], Pool]:
    """Rotates queries and keys, stores each row's key and value in its slot, and attends.

    A row of `qkv` holds its query heads, then its key heads, then its value heads.
    """
    _, pages, kv_heads, size, _ = pool.keys.shape
    if rows.live.library:
        results = floats(len(qkv), qkv.shape[1] - 2 * kv_heads * size), *pool
        operands = *rows.operands, qkv, turns, *pool
        y, keys, values = rows.live.call(
            "attention", results, *operands, aliases={7: 1, 8: 2}, layer=np.int64(layer), skip_first=rows.skip_first
        )
        return y, Pool(keys, values)
    heads = qkv.reshape(len(qkv), -1, size)
    q, k, v = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
    page, slot = divmod(rows.own_slots(pages * PAGE_SIZE), PAGE_SIZE)
    pool = Pool(
        pool.keys.at[layer, page, :, :, slot].set(narrow(rotate(k, turns), pool.keys.dtype), mode="drop"),
        pool.values.at[layer, page, :, slot].set(narrow(v, pool.values.dtype), mode="drop"),
    )
    grouped = rotate(q, turns).reshape(len(q), kv_heads, -1, size)
    return _attend(grouped * size**-0.5, pool, layer, rows).reshape(len(q), -1), pool


def rotate(x: Float[Array, "rows heads size"], turns: Array) -> Float[Array, "rows heads size"]:
    """Turns the pairs (j, j + pairs) of each head; any further features pass through."""
    pairs = turns.shape[-1]
    cos, sin = turns[:, None, 0], turns[:, None, 1]
    a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def _attend(q: Float[Array, "rows heads group size"], pool: Pool, layer: int, rows: Rows) -> Array:
    """A running softmax over blocks of positions, as far as the longest live row."""

    def add_block(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, total, y = state
        positions = block * BLOCK + jnp.arange(BLOCK)
        # Past its end a row rereads its own slot, so that no other sequence's values reach its sums.
        page, slot = divmod(rows.slots(jnp.minimum(positions, rows.positions[:, None])), PAGE_SIZE)
        keys, values = widen(pool.keys[layer, page, :, :, slot]), widen(pool.values[layer, page, :, slot])
        scores = jnp.einsum("rhgs,rnhs->rhgn", q, keys, precision=lax.Precision.HIGHEST)
        own = rows.positions[:, None]
        visible = (positions <= own) & (positions >= jnp.minimum(own, int(rows.skip_first)))
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        weighted = jnp.einsum("rhgn,rnhs->rhgs", weights, values, precision=lax.Precision.HIGHEST)
        return new_top, total * fade + weights.sum(axis=-1, keepdims=True), y * fade + weighted

    blocks = jnp.max(jnp.where(rows.real, rows.positions, 0)) // BLOCK + 1
    zeros = jnp.zeros((*q.shape[:-1], 1))
    _, total, y = lax.fori_loop(0, blocks, add_block, (zeros - jnp.inf, zeros, jnp.zeros_like(q)))
    return y / total
