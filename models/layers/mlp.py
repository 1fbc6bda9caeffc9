from flax import nnx
from jax import lax

from models.checkpoint.weights import MatrixParts, Weights
from models.kernels.interface import Hidden, KernelContext
from models.kernels.operands import MlpWeights, Norm
from models.quant.formats import WORD
from models.sharding import MESH_AXIS, Cut


class Mlp(nnx.Module):
    def __init__(
        self, weights: Weights, hidden: int, width: int, *, fused: str | None = None, down: str = "down_proj"
    ) -> None:
        """`fused` names one tensor that holds the gate's rows and then the up projection's."""
        quantised = weights.format(f"{down}.weight", hidden, width).quantised
        own = weights.shard.cut("width", width, WORD if quantised else 1)
        parts: MatrixParts = {"gate_proj.weight": own, "up_proj.weight": own}
        if fused:
            parts = {f"{fused}.weight": [Cut(2 * width, first + own.start, first + own.stop) for first in (0, width)]}
        gate_up = weights.matrices([parts], hidden)
        (down_matrix,) = weights.matrices([{f"{down}.weight": hidden}], own)
        self.weights = nnx.data(MlpWeights(gate_up, down_matrix))
        self.partial = own.partial

    def __call__(self, x: Hidden, norm: Norm, context: KernelContext) -> Hidden:
        """x + mlp(norm(x))."""
        if not self.partial:
            return context.kernels.mlp(x, self.weights, context.live, norm=norm, residual=x)
        return x + lax.psum(self.device_share(x, norm, context), MESH_AXIS)

    def device_share(self, x: Hidden, norm: Norm, context: KernelContext) -> Hidden:
        return context.kernels.mlp(x, self.weights, context.live, norm=norm)
