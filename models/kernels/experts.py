"""Routing and the grouped expert product. Both paths read only the experts that a live row chose."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from models.kernels import matmul
from models.kernels.library import Live, floats, integers


def route(
    logits: Float[Array, "rows experts"],
    bias: Float[Array, "experts"],
    picks: int,
    normalise: bool,
    scale: float,
    live: Live,
) -> tuple[Int[Array, "rows picks"], Float[Array, "rows picks"]]:
    """Each row's experts and their weights. The bias steers the choice, and not the weights."""
    if live.library:
        results = integers(len(logits), picks), floats(len(logits), picks)
        return live.call("route", results, logits, bias, normalise=normalise, scale=np.float32(scale))
    scores = jax.nn.sigmoid(logits)
    _, chosen = lax.top_k(scores + bias, picks)
    weights = jnp.take_along_axis(scores, chosen, axis=1)
    if normalise:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return chosen, weights * scale


def grouped_matmul(
    x: Float[Array, "rows #picks inputs"], weight: Array, chosen: Int[Array, "rows picks"], outputs: int, live: Live
) -> Float[Array, "rows picks outputs"]:
    """Multiplies each pick by its expert's matrix. A row's picks may share one input."""
    if live.library:
        return live.call("grouped_matmul", floats(*chosen.shape, outputs), x, weight, chosen)
    rows = jnp.arange(len(x))
    used = jnp.zeros(len(weight), bool).at[chosen].max((rows < live.count)[:, None])
    in_use = jnp.argsort(~used)

    def add_expert(index: Array, y: Array) -> Array:
        picked = chosen == in_use[index]
        inputs = x[rows, jnp.argmax(picked, axis=1) % x.shape[1]]
        return jnp.where(picked[..., None], matmul.reference(inputs, weight[in_use[index]])[:, None], y)

    return lax.fori_loop(0, used.sum(), add_expert, jnp.zeros((*chosen.shape, outputs)))


def mix(x: Float[Array, "rows picks hidden"], weights: Float[Array, "rows picks"], live: Live) -> Array:
    if live.library:
        return live.call("mix", floats(len(x), x.shape[2]), x, weights)
    return (x * weights[..., None]).sum(axis=1)
