from flax import nnx
from jaxtyping import Array, Float

from models.checkpoint.weights import Weights
from models.kernels.backend import Live
from models.kernels.formats import WORD
from models.kernels.rowwise import swiglu
from models.layers.linear import Linear


class Mlp(nnx.Module):
    def __init__(self, weights: Weights, hidden: int, width: int) -> None:
        own = weights.shard.cut(
            "width", width, WORD if weights.format("down_proj.weight", hidden, width).quantised else 1
        )
        self.gate_and_up = Linear(weights, hidden, {"gate_proj": own, "up_proj": own})
        self.down = Linear(weights, own, {"down_proj": hidden})

    def __call__(self, x: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows hidden"]:
        return self.down(swiglu(self.gate_and_up(x, live), live), live)

    def share(self, x: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows hidden"]:
        return self.down.share(swiglu(self.gate_and_up(x, live), live), live)
