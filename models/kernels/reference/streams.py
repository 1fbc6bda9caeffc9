"""Hyper-connections, which read the input of half a layer from several residual streams, and write its output back."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from models.kernels.interface import Hidden, Mixing, Streams
from models.kernels.operands import StreamWeights


def read_streams(x: Streams, logits: Float[Array, "rows logits"], weights: StreamWeights) -> tuple[Hidden, Mixing]:
    count = weights.streams
    epsilon = weights.epsilon
    logits *= lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + weights.norm_epsilon)
    logits = logits * weights.scales.current[np.repeat([0, 1, 2], [count, count, count * count])] + weights.bias.current
    reading, writing, matrix = jnp.split(logits, [count, 2 * count], axis=1)

    def normalised(matrix: Array, axis: int) -> Array:
        return matrix / (matrix.sum(axis=axis, keepdims=True) + epsilon)

    matrix = normalised(jax.nn.softmax(matrix.reshape(-1, count, count)) + epsilon, axis=1)
    matrix = lax.fori_loop(1, weights.iterations, lambda _, last: normalised(normalised(last, 2), 1), matrix)
    collapsed = ((jax.nn.sigmoid(reading) + epsilon)[..., None] * x.reshape(len(x), count, -1)).sum(axis=1)
    return collapsed, jnp.concatenate([2 * jax.nn.sigmoid(writing), matrix.reshape(len(x), -1)], axis=1)


def write_streams(x: Streams, y: Hidden, mixing: Mixing) -> Streams:
    rows, hidden = y.shape
    sources = jnp.concatenate([y, x], axis=1).reshape(rows, -1, 1, hidden)
    return (mixing.reshape(rows, sources.shape[1], -1, 1) * sources).sum(axis=1).reshape(x.shape)
