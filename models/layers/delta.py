"""Linear attention by the gated delta rule: Qwen's Gated DeltaNet, and Kimi Delta Attention."""

from typing import Annotated

from flax import nnx
from pydantic import Field, PositiveInt

from models.kernels.interface import Hidden, KernelContext
from models.kernels.operands import DeltaInputs, DeltaWeights, Norm
from models.kernels.rows import AttentionMetadata
from models.kernels.tape import StatePool
from models.layers.linear import Linear
from models.quant.matrix import LayerIndex

# What the kernels take.
DeltaHeadSize = Annotated[PositiveInt, Field(multiple_of=16, le=128)]
DeltaTaps = Annotated[int, Field(ge=2, le=4)]


class DeltaAttention(nnx.Module):
    weights: DeltaWeights
    out: Linear

    def __call__(
        self,
        x: Hidden,
        norm: Norm,
        pool: StatePool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
        context: KernelContext,
        residual: Hidden | None,
    ) -> tuple[Hidden, StatePool]:
        assert metadata.tape is not None
        kernels = context.kernels
        inputs = self.project(kernels.rms_norm(x, norm, context.live), context)
        y, pool = kernels.delta_rule(inputs, self.weights, pool, layer, metadata.tape)
        return self.out(y, context, residual=residual), pool

    def project(self, normed: Hidden, context: KernelContext) -> DeltaInputs:
        raise NotImplementedError
