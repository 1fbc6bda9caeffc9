"""SwiGLU in plain JAX."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from models.kernels.operands import PLAIN_GATING, Gating


def swiglu(gate_up: Float[Array, "rows ... 2*size"], gating: Gating) -> Float[Array, "rows ... size"]:
    gate, up = jnp.split(gate_up, 2, axis=-1)
    if gating == PLAIN_GATING:
        return jax.nn.silu(gate) * up
    gate = jnp.minimum(gate, gating.limit)
    return gate * jax.nn.sigmoid(gating.alpha * gate) * (jnp.clip(up, -gating.limit, gating.limit) + gating.up_offset)
