from flax import nnx
from jax import lax

from models.checkpoint.weights import Parts, Weights
from models.kernels.interface import Hidden, KernelContext
from models.kernels.operands import PLAIN_GATING, Gating, MlpWeights, Norm
from models.layers.linear import Linear
from models.quant.formats import WORD
from models.sharding import MESH_AXIS, Cut


class Mlp(nnx.Module):
    def __init__(
        self,
        weights: Weights,
        hidden: int,
        width: int,
        *,
        fused: str | None = None,
        down: str = "down_proj",
        gating: Gating = PLAIN_GATING,
    ) -> None:
        """`fused` names one tensor that holds the gate's rows and then the up projection's."""
        own = weights.shard.cut("width", width, weights.format(f"{down}.weight", hidden, width).unit)
        parts: Parts = {"gate_proj.weight": own, "up_proj.weight": own}
        if fused:
            parts = {f"{fused}.weight": [Cut(2 * width, first + own.start, first + own.stop) for first in (0, width)]}
        gate_up = weights.matrices([parts], hidden)
        (down_matrix,) = weights.matrices([{f"{down}.weight": hidden}], own)
        self.weights = nnx.data(MlpWeights(gate_up, down_matrix, gating))
        self.partial = own.partial

    def __call__(self, x: Hidden, norm: Norm, context: KernelContext, residual: Hidden | None) -> Hidden:
        """residual + mlp(norm(x))."""
        if not self.partial:
            return context.kernels.mlp(x, self.weights, context.live, norm=norm, residual=residual)
        y: Hidden = lax.psum(context.kernels.mlp(x, self.weights, context.live, norm=norm), MESH_AXIS)
        return y if residual is None else residual + y


class ActOrderMlp(nnx.Module):
    """Its inputs are reordered before each product, so the kernels cannot fuse them."""

    def __init__(self, weights: Weights, hidden: int, width: int) -> None:
        own = weights.shard.cut("width", width, WORD)
        self.gate_up = Linear(weights, hidden, {"gate_proj": own, "up_proj": own})
        self.down = Linear(weights, own, {"down_proj": hidden})

    def __call__(self, x: Hidden, norm: Norm, context: KernelContext, residual: Hidden | None) -> Hidden:
        """residual + mlp(norm(x))."""
        activated = context.kernels.swiglu(self.gate_up(x, context, norm=norm), context.live)
        return self.down(activated, context, residual=residual)


def build_dense_mlp(weights: Weights, hidden: int, width: int) -> Mlp | ActOrderMlp:
    if any(map(weights.has_act_order, ("gate_proj", "up_proj", "down_proj"))):
        return ActOrderMlp(weights, hidden, width)
    return Mlp(weights, hidden, width)
