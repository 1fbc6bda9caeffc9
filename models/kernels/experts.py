"""Choosing each row's experts, and mixing what they give."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from models.kernels.backend import Live, floats, integers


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


def mix(x: Float[Array, "rows picks hidden"], weights: Float[Array, "rows picks"], live: Live) -> Array:
    if live.library:
        return live.call("mix", floats(len(x), x.shape[2]), x, weights)
    return (x * weights[..., None]).sum(axis=1)
