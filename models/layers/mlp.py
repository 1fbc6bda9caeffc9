from flax import nnx
from jaxtyping import Array, Float

from models.checkpoint.weights import Weights
from models.kernels.library import Live
from models.kernels.rowwise import swiglu
from models.layers.linear import Linear


class Mlp(nnx.Module):
    def __init__(self, weights: Weights, hidden: int, width: int) -> None:
        self.gate_and_up = Linear(weights, hidden, {"gate_proj": width, "up_proj": width})
        self.down = Linear(weights, width, {"down_proj": hidden})

    def __call__(self, x: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows hidden"]:
        return self.down(swiglu(self.gate_and_up(x, live), live), live)
