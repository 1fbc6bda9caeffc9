"""The norm and the gated activation."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from models.kernels.backend import Live, floats


def rms_norm(
    x: Float[Array, "rows ... size"], scale: Float[Array, "size"], epsilon: float, live: Live
) -> Float[Array, "rows ... size"]:
    if live.library:
        return live.call("rms_norm", floats(*x.shape), x, scale, epsilon=np.float32(epsilon))
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * scale


def swiglu(gate_and_up: Float[Array, "rows ... 2*size"], live: Live) -> Float[Array, "rows ... size"]:
    if live.library:
        return live.call("swiglu", floats(*gate_and_up.shape[:-1], gate_and_up.shape[-1] // 2), gate_and_up)
    gate, up = jnp.split(gate_and_up, 2, axis=-1)
    return jax.nn.silu(gate) * up
