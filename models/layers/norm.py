from flax import nnx
from jaxtyping import Array, Float

from models.checkpoint.weights import Weights
from models.kernels.library import Live
from models.kernels.rowwise import rms_norm


class RmsNorm(nnx.Module):
    """Normalises each run of `size` features of a row."""

    def __init__(self, weights: Weights, size: int, epsilon: float) -> None:
        self.scale = nnx.Param(weights.vector({"weight": size}))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "rows n*size"], live: Live) -> Float[Array, "rows n*size"]:
        scale = self.scale[...]
        return rms_norm(x.reshape(len(x), -1, len(scale)), scale, self.epsilon, live).reshape(x.shape)
