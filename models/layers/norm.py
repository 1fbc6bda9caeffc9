import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from models.checkpoint.weights import Weights
from models.kernels.interface import KernelContext
from models.kernels.operands import Norm
from models.sharding import MESH_AXIS, Cut


class RmsNorm(nnx.Module):
    """Normalises each run of `size` features of a row. Most are not called, but given to the next operation."""

    def __init__(self, weights: Weights, size: int | Cut, epsilon: float, offset: float = 0.0) -> None:
        """The gain is `offset` plus the stored weight."""
        self.weights = nnx.data(Norm(weights.vector({"weight": size}, offset), epsilon))
        self.partial = Cut.of(size).partial

    def __call__(self, x: Float[Array, "rows n*size"], context: KernelContext) -> Float[Array, "rows n*size"]:
        if not self.partial:
            return context.kernels.rms_norm(x, self.weights, context.live)
        # A mean of means, so a KV head that several devices hold is still counted once.
        mean_square = lax.pmean(jnp.mean(x * x, axis=1, keepdims=True), MESH_AXIS)
        return x * lax.rsqrt(mean_square + self.weights.epsilon) * self.weights.gain.current
