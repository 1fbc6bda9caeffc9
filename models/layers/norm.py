import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from models.checkpoint.weights import Weights
from models.kernels.backend import Live
from models.kernels.rowwise import rms_norm
from models.sharding import MESH_AXIS, Cut


class RmsNorm(nnx.Module):
    """Normalises each run of `size` features of a row."""

    def __init__(self, weights: Weights, size: int | Cut, epsilon: float) -> None:
        self.scale = nnx.Param(weights.vector({"weight": size}))
        self.epsilon, self.partial = epsilon, Cut.of(size).partial

    def __call__(self, x: Float[Array, "rows n*size"], live: Live) -> Float[Array, "rows n*size"]:
        scale = self.scale[...]
        if self.partial:
            # A mean of means, so a KV head that several devices hold is still counted once.
            return x * lax.rsqrt(lax.pmean(jnp.mean(x * x, axis=1, keepdims=True), MESH_AXIS) + self.epsilon) * scale
        return rms_norm(x.reshape(len(x), -1, len(scale)), scale, self.epsilon, live).reshape(x.shape)
