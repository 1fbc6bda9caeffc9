"""The sampler, as `kernels.sampling` defines it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from models.kernels.rows import Rows
from models.kernels.sampling import SETTINGS, Forbidden, Lanes, Sampled
from models.limits import MAX_TOP_LOGPROBS, NUM_ALTERNATIVES


def sample(
    logits: Float[Array, "rows vocab"],
    lanes: Lanes,
    history: Int[Array, "slots"],
    rows: Rows,
    forbidden: Forbidden | None = None,
) -> Sampled:
    count = len(logits)
    top = min(MAX_TOP_LOGPROBS, logits.shape[1])
    words = lanes.settings[rows.lanes]
    settings = {
        name: lax.bitcast_convert_type(words[:, index, None], SETTINGS[name])
        for index, name in enumerate(SETTINGS.names or ())
    }
    each = jnp.arange(count)

    def wanted(needed: Array) -> Array:
        return jnp.any(needed[:, 0] & rows.real)

    biases = jnp.where(jnp.arange(lanes.bias_tokens.shape[1]) < settings["biases"], lanes.bias_values[rows.lanes], 0)
    scores = logits.at[each[:, None], lanes.bias_tokens[rows.lanes]].add(biases)
    penalised = (settings["repetition_penalty"] != 1) | (settings["presence_penalty"] != 0)
    penalised |= settings["frequency_penalty"] != 0
    scores = lax.cond(wanted(penalised), lambda: _penalise(scores, settings, history, rows), lambda: scores)
    if forbidden is not None:
        bits = (forbidden[:, :, None] >> jnp.arange(32)) & 1
        scores = jnp.where(bits.reshape(count, -1)[:, : scores.shape[1]] != 0, -jnp.inf, scores)
    warm = settings["temperature"] > 0
    scores = lax.cond(
        wanted(warm), lambda: jnp.where(warm, _filter_and_perturb(scores, settings, rows), scores), lambda: scores
    )
    tokens = jnp.argmax(scores, axis=1)

    logprobs = jax.nn.log_softmax(logits)
    top_logprobs, top_tokens, ranks = lax.cond(
        wanted(settings["logprobs"] != 0),
        lambda: (*lax.top_k(logprobs, top), 1 + jnp.sum(logits > logits[each, tokens, None], axis=1, dtype=jnp.int32)),
        lambda: (jnp.zeros((count, top)), jnp.zeros((count, top), jnp.int32), jnp.zeros(count, jnp.int32)),
    )
    chosen = jnp.where(jnp.isfinite(logits).all(axis=1), logprobs[each, tokens], jnp.nan)
    shares, best = lax.top_k(jax.nn.softmax(scores), 1 + NUM_ALTERNATIVES)
    return Sampled(tokens, chosen, top_tokens, top_logprobs, shares[:, 0], best[:, 1:], shares[:, 1:], ranks)


def _penalise(logits: Array, settings: dict[str, Array], history: Array, rows: Rows) -> Array:
    """Repetition counts the prompt too; presence and frequency count the output alone."""
    block = 512
    each = jnp.arange(len(logits))[:, None]

    def count_block(index: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
        positions = jnp.broadcast_to(index * block + jnp.arange(block), (len(logits), block))
        tokens = history[rows.slots(positions)]
        before = positions <= rows.positions[:, None]
        output = before & (positions >= settings["prompt_length"])
        return counts[0].at[each, tokens].max(before), counts[1].at[each, tokens].add(output.astype(jnp.float32))

    start = jnp.zeros(logits.shape, bool), jnp.zeros_like(logits)
    seen, counts = lax.fori_loop(0, rows.positions.max() // block + 1, count_block, start)
    penalty = settings["repetition_penalty"]
    logits = jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    return logits - jnp.where(counts > 0, settings["presence_penalty"] + settings["frequency_penalty"] * counts, 0)


def _filter_and_perturb(logits: Array, settings: dict[str, Array], rows: Rows) -> Array:
    scores = (logits - logits.max(axis=1, keepdims=True)) / settings["temperature"]
    top_k = settings["top_k"]
    top_p = settings["top_p"]
    floor = jnp.where(top_k > 0, _floor_keeping(scores, jnp.ones_like(scores), top_k), -jnp.inf)
    masses = jnp.where(scores >= floor, jnp.exp(scores), 0)
    nucleus = _floor_keeping(scores, masses, top_p * masses.sum(axis=1, keepdims=True))
    floor = jnp.maximum(floor, jnp.where(top_p < 1, nucleus, -jnp.inf))
    floor = jnp.maximum(floor, jnp.log(settings["min_p"]))

    first = scramble(settings["key_low"] ^ scramble(rows.positions[:, None].astype(jnp.uint32) + 1))
    second = scramble(settings["key_high"] + scramble(first))
    bits = scramble(scramble(jnp.arange(scores.shape[1], dtype=jnp.uint32) + first) ^ second) >> 9
    uniform = (bits.astype(jnp.float32) + 0.5) * 2.0**-23
    return jnp.where(scores >= floor, scores - jnp.log(-jnp.log(uniform)), -jnp.inf)


def _floor_keeping(scores: Array, weights: Array, enough: Array) -> Array:
    """The highest floor that keeps `enough` weight. Scores are at most zero, so -floor's bits can be bisected."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        kept = jnp.where(scores >= -lax.bitcast_convert_type(middle, jnp.float32), weights, 0)
        keeps = kept.sum(axis=1, keepdims=True) >= enough
        return jnp.where(keeps, low, jnp.minimum(middle + 1, high)), jnp.where(keeps, middle, high)

    zeros = jnp.zeros((len(scores), 1), jnp.int32)
    low, _ = lax.fori_loop(0, 31, halve, (zeros, zeros + 0x7F800000))
    return -lax.bitcast_convert_type(low, jnp.float32)


def scramble(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)
