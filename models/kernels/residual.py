"""`--residual-dtype`: rounds the residual stream after every layer, so that a narrow type carries it over any cut."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from models.kernels.interface import Hidden
from models.limits import RESIDUAL_GROUP


def round_residual(x: Hidden, dtype: str) -> Hidden:
    """The result is float32 still, and `engine/activations.py` writes it in `dtype` without loss."""
    if dtype == "bfloat16":
        return _to_bfloat16(x)
    rows, hidden = x.shape
    groups = jnp.pad(x, ((0, 0), (0, -hidden % RESIDUAL_GROUP))).reshape(rows, -1, RESIDUAL_GROUP)
    scales = _to_bfloat16(jnp.abs(groups).max(axis=-1, keepdims=True) / 127)
    # A group's largest value gets the code 127, from which the link works out the same scale again.
    codes = jnp.clip(jnp.rint(groups / jnp.where(scales == 0, 1, scales)), -127, 127)
    return (jnp.where(codes == 0, 0, codes) * scales).reshape(rows, -1)[:, :hidden]  # An integer has no -0.


def _to_bfloat16(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """XLA may drop a conversion there and back, and never drops this."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
