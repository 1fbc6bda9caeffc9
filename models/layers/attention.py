"""Attention is a projection to heads, the kernel, and a projection back. Families differ in the two projections."""

from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.kernels.backend import Live
from models.layers.linear import Linear
from models.layers.norm import RmsNorm


class Attention(nnx.Module):
    scale: float  # Of the scores.

    def project(self, x: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows all_heads*size"]:
        """Query heads, then key heads, then any value heads, each with the features to rotate first."""
        raise NotImplementedError

    def finish(self, y: Float[Array, "rows heads*value_size"], live: Live) -> Float[Array, "rows hidden"]:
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
    ) -> None:
        hidden, size, epsilon = config.hidden_size, config.head_dim, config.rms_norm_eps
        q, kv = (cut.times(size) for cut in weights.shard.heads(config.num_attention_heads, config.num_key_value_heads))
        self.q_width, self.kv_width, self.scale = q.length, kv.length, size**-0.5
        self.qkv = Linear(weights, hidden, {"q_proj": q, "k_proj": kv, "v_proj": kv}, bias=qkv_bias)
        self.out = Linear(weights, q, {"o_proj": hidden}, bias=out_bias)
        self.q_norm = RmsNorm(weights / "q_norm", size if qk_norm == "head" else q, epsilon) if qk_norm else None
        self.k_norm = RmsNorm(weights / "k_norm", size if qk_norm == "head" else kv, epsilon) if qk_norm else None

    def project(self, x: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows all_heads*size"]:
        qkv = self.qkv(x, live)
        if self.q_norm is None or self.k_norm is None:
            return qkv
        q, k, v = jnp.split(qkv, [self.q_width, self.q_width + self.kv_width], axis=1)
        return jnp.concatenate([self.q_norm(q, live), self.k_norm(k, live), v], axis=1)

    def finish(self, y: Float[Array, "rows heads*size"], live: Live) -> Float[Array, "rows hidden"]:
        return self.out(y, live)
