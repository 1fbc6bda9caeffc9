"""Between float32 and the stored form of weights and KV: float32, or the uint16 bits of bfloat16."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

STORAGE: dict[str, np.dtype] = {"float32": np.dtype(np.float32), "bfloat16": np.dtype(np.uint16)}


def widen(stored: Array) -> Array:
    if stored.dtype == jnp.uint16:
        return lax.bitcast_convert_type(stored, jnp.bfloat16).astype(jnp.float32)
    return stored


def narrow(x: Array, storage: np.dtype) -> Array:
    if storage == jnp.uint16:
        return lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)
    return x
