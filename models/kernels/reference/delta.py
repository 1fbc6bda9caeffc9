"""The gated delta rule, one entry of the tape at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from models.cache import DeltaShape
from models.kernels.operands import DeltaInputs, DeltaWeights
from models.kernels.storage import narrow, widen
from models.kernels.tape import StatePool, Tape
from models.limits import FIRST_TEMPORARY, NO_PLACE, TEMPORARIES
from models.quant.matrix import LayerIndex

LENGTH_EPSILON = 1e-6
State = Float[Array, "heads state_size"]


def delta_rule(
    inputs: DeltaInputs, weights: DeltaWeights, pool: StatePool, layer: LayerIndex, tape: Tape
) -> tuple[Float[Array, "rows heads*value_size"], StatePool]:
    shape = weights.shape
    rows = len(inputs.qkv)
    channels = _channels_by_head(shape)
    own = jnp.concatenate(
        [inputs.qkv[:, channels], inputs.decays.reshape(rows, shape.heads, -1), inputs.betas[..., None]], axis=-1
    )
    own = narrow(jnp.pad(own, ((0, 0), (0, 0), (0, shape.record_size - own.shape[-1]))), pool.records.dtype)
    taps = weights.convolution.current.reshape(-1, shape.taps)[channels].swapaxes(1, 2)

    def run_entry(index: Int[Array, ""], carried: tuple[Array, ...]) -> tuple[Array, ...]:
        states, records, temporaries, outputs = carried
        row, record, source, target = tape.entries[index]
        record_line = layer * pool.record_count + jnp.maximum(record, 0)
        given = jnp.where(row >= 0, own[row], records[record_line])
        in_pool = states[layer * pool.state_count + jnp.maximum(source, 0)]
        before = jnp.where(source >= 0, in_pool, temporaries[jnp.maximum(FIRST_TEMPORARY - source, 0)])
        # The barrier keeps XLA from fusing these reads into the writes below, for which it would copy the pool.
        given, before = lax.optimization_barrier((given, jnp.where(source == NO_PLACE, 0, before)))
        output, after = _advance(before, widen(given), taps, weights)
        return (
            _set(states, layer * pool.state_count + target, after, target >= 0),
            _set(records, record_line, given, record >= 0),
            _set(temporaries, FIRST_TEMPORARY - target, after, target <= FIRST_TEMPORARY),
            _set(outputs, row, output, row >= 0),
        )

    temporaries = jnp.zeros((TEMPORARIES, shape.heads, shape.state_size))
    start = pool.states, pool.records, temporaries, jnp.zeros((rows, shape.heads, shape.value_size))
    states, records, _, y = lax.fori_loop(0, tape.live, run_entry, start)
    y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + weights.norm.epsilon) * weights.norm.gain.current
    gates = jax.nn.silu(inputs.gates) if weights.silu_gate else jax.nn.sigmoid(inputs.gates)
    return y.reshape(rows, -1) * gates, pool.holding([states, records])


def _advance(
    state: State,
    given: Float[Array, "heads record_size"],
    taps: Float[Array, "heads taps channels"],
    weights: DeltaWeights,
) -> tuple[Float[Array, "heads value_size"], State]:
    shape = weights.shape
    heads = shape.heads
    size = shape.key_size
    matrix, history = jnp.split(state, [size * shape.value_size], axis=1)
    newest, decays, beta, _ = jnp.split(given, np.cumsum([shape.channels, shape.decays, 1]), axis=1)
    recent = jnp.concatenate([history, newest], axis=1).reshape(heads, shape.taps, -1)
    q, k, v = jnp.split(jax.nn.silu((recent * taps).sum(axis=1)), [size, 2 * size], axis=1)
    q, k = (x * lax.rsqrt((x * x).sum(axis=1, keepdims=True) + LENGTH_EPSILON) for x in (q, k))

    rates = jnp.exp(weights.log_rates.current)[:, None]
    decays += weights.decay_bias.current.reshape(heads, -1)
    bound = weights.lower_bound
    logarithms = bound * jax.nn.sigmoid(rates * decays) if bound else -rates * jax.nn.softplus(decays)
    matrix = matrix.reshape(heads, size, -1) * jnp.exp(logarithms)[..., None]
    update = jax.nn.sigmoid(beta) * (v - (k[..., None] * matrix).sum(axis=1))
    matrix += k[..., None] * update[:, None]
    output = (q[..., None] * matrix).sum(axis=1) * size**-0.5
    return output, jnp.concatenate([matrix.reshape(heads, -1), recent[:, 1:].reshape(heads, -1)], axis=1)


def _channels_by_head(shape: DeltaShape) -> Int[np.ndarray, "heads channels"]:
    heads = np.arange(shape.heads)[:, None]
    key_heads = heads % shape.key_heads if shape.tiled else heads * shape.key_heads // shape.heads
    keys = shape.key_heads * shape.key_size
    queries = key_heads * shape.key_size + np.arange(shape.key_size)
    return np.hstack([queries, keys + queries, 2 * keys + heads * shape.value_size + np.arange(shape.value_size)])


def _set(lines: Array, index: Int[Array, ""], line: Array, is_wanted: Array) -> Array:
    return lines.at[jnp.where(is_wanted, index, len(lines))].set(line, mode="drop")
