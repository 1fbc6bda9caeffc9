"""Attention is a projection, a kernel that stores each row's KV and attends, and a projection back."""

from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from models.checkpoint.weights import Extent, Weights
from models.config import ModelConfig
from models.kernels.interface import Hidden, KernelContext
from models.kernels.operands import Norm, QkNorms
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata
from models.layers.linear import Linear
from models.layers.norm import RmsNorm
from models.quant.matrix import LayerIndex


class Attention(nnx.Module):
    project: Linear
    out: Linear
    scale: float  # Of the scores.

    def __call__(
        self,
        x: Hidden,
        norm: Norm,
        pool: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
        context: KernelContext,
        residual: Hidden | None,
    ) -> tuple[Hidden, Pool]:
        """residual + attention(norm(x)). `layer` is this layer's index in the pool."""
        attended, pool = self.attend(self.project(x, context, norm=norm), pool, layer, metadata, context)
        return self.out(attended, context, residual=residual), pool

    def attend(
        self, projected: Array, pool: Pool, layer: LayerIndex, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Float[Array, "rows heads*value_size"], Pool]:
        raise NotImplementedError


class GroupedAttention(Attention):
    """Grouped-query attention. `qk_norm` normalises queries and keys, by head or whole, before they are rotated."""

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: Literal["head", "projection"] | None = None,
        norm_offset: float = 0.0,
        inputs: int | None = None,  # If not the hidden size.
        query_rows: Extent | None = None,  # Of `q_proj`, if it holds more than the queries.
    ) -> None:
        hidden = config.hidden_size
        size = config.head_dim
        query_heads, kv_heads = weights.shard.heads(config.num_attention_heads, config.num_key_value_heads)
        q = query_heads.times(size)
        kv = kv_heads.times(size)
        self.q_width = q.length
        self.kv_width = kv.length
        self.scale = size**-0.5 * config.rope_parameters.score_factor
        projections = {"q_proj": query_rows or q, "k_proj": kv, "v_proj": kv}
        self.project = Linear(weights, inputs or hidden, projections, bias=qkv_bias)
        self.out = Linear(weights, q, {"o_proj": hidden}, bias=out_bias)
        by_head = qk_norm == "head"
        epsilon = config.rms_norm_eps
        self.q_norm = RmsNorm(weights / "q_norm", size if by_head else q, epsilon, norm_offset) if qk_norm else None
        self.k_norm = RmsNorm(weights / "k_norm", size if by_head else kv, epsilon, norm_offset) if qk_norm else None

    @property
    def qk_norms(self) -> QkNorms | None:
        if self.q_norm is None or self.k_norm is None:
            return None
        return QkNorms(self.q_norm.weights, self.k_norm.weights)

    def attend(
        self, projected: Array, pool: Pool, layer: LayerIndex, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Float[Array, "rows heads*size"], Pool]:
        norms = self.qk_norms
        if self.q_norm is not None and self.k_norm is not None and self.q_norm.partial:
            # A norm over all heads needs a sum across devices, which no kernel can take in.
            q, k, v = jnp.split(projected, [self.q_width, self.q_width + self.kv_width], axis=1)
            projected = jnp.concatenate([self.q_norm(q, context), self.k_norm(k, context), v], axis=1)
            norms = None
        return context.kernels.grouped_attention(projected, norms, pool, layer, metadata, self.scale)
