"""GLM-4.7-Flash: GLM's experts, with latent attention.

A position's keys and values are all linear in one small latent, so only that is cached, beside one
rotated key that the heads share. Each head's key matrix is applied to its query instead, and its
value matrix to the weighted latent.
"""

from typing import Annotated, Any, Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field, PositiveInt, model_validator

from models.checkpoint.weights import Weights
from models.glm.model import GlmConfig
from models.kernels.backend import Live
from models.kernels.matmul import matmul_by_head
from models.kernels.pool import KvShape
from models.layers.attention import Attention
from models.layers.linear import Linear
from models.layers.norm import RmsNorm
from models.sharding import Cut, Shard

LATENT_EPSILON = 1e-6  # transformers gives the two latent norms this, whatever the config says.


class FlashConfig(GlmConfig):
    """`head_dim` is the rotated part of a head, as in transformers."""

    q_lora_rank: PositiveInt
    kv_lora_rank: Annotated[PositiveInt, Field(multiple_of=4)]
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: Annotated[PositiveInt, Field(multiple_of=2)]
    v_head_dim: PositiveInt
    rope_interleave: Literal[True] = True
    attention_bias: Literal[False] = False
    use_qk_norm: Literal[False] = False

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        own = {"head_dim": fields.get("qk_rope_head_dim"), "num_key_value_heads": fields.get("num_attention_heads")}
        return {"first_k_dense_replace": 1} | fields | {name: value for name, value in own.items() if value}

    @classmethod
    def rope_defaults(cls) -> dict[str, float]:
        return super().rope_defaults() | {"partial_rotary_factor": 1.0}

    @model_validator(mode="after")
    def _check_rotation(self) -> "FlashConfig":
        if self.rope_parameters.partial_rotary_factor != 1:
            raise ValueError("partial_rotary_factor must be 1 with latent attention")
        return self

    def kv_shape(self, shard: Shard) -> KvShape:
        return KvShape(1, self.qk_rope_head_dim + self.kv_lora_rank, self.kv_lora_rank)

    def attention(self, weights: Weights) -> Attention:
        return LatentAttention(weights, self)

    def head_attention(self, weights: Weights) -> Attention:
        return LatentAttention(weights, self)


class LatentAttention(Attention):
    def __init__(self, weights: Weights, config: FlashConfig) -> None:
        hidden, rank, heads = (
            config.hidden_size,
            config.kv_lora_rank,
            weights.shard.heads(config.num_attention_heads, 1)[0],
        )
        plain, rotated, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.q_rank, self.rank, self.plain, self.rotated = config.q_lora_rank, rank, plain, rotated
        self.scale = (plain + rotated) ** -0.5
        self.compress = Linear(weights, hidden, {"q_a_proj": self.q_rank, "kv_a_proj_with_mqa": rank + rotated})
        self.q_norm = RmsNorm(weights / "q_a_layernorm", self.q_rank, LATENT_EPSILON)
        self.latent_norm = RmsNorm(weights / "kv_a_layernorm", rank, LATENT_EPSILON)
        self.queries = Linear(weights, self.q_rank, {"q_b_proj": heads.times(plain + rotated)})
        if weights.has("k_b_proj.0.weight"):  # GGUF keeps each head's two matrices apart, the first transposed.
            keys = weights.matrices([{f"k_b_proj.{head}.weight": rank} for head in heads.span], plain)
            values = weights.matrices([{f"v_b_proj.{head}.weight": value} for head in heads.span], rank)
        else:
            step = plain + value

            def lines(first: int, last: int) -> list[dict[str, Cut]]:
                return [
                    {"kv_b_proj.weight": Cut(heads.size * step, n * step + first, n * step + last)} for n in heads.span
                ]

            keys = weights.matrices(lines(0, plain), rank, "as stored", transposed=True)
            values = weights.matrices(lines(plain, step), rank, "as stored")
        self.keys, self.values = nnx.data(keys[0]), nnx.data(values[0])
        self.out = Linear(weights, heads.times(value), {"o_proj": hidden})

    def project(self, x: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows all_heads*size"]:
        q, latent, key = jnp.split(self.compress(x, live), [self.q_rank, self.q_rank + self.rank], axis=1)
        q = self.queries(self.q_norm(q, live), live).reshape(len(x), -1, self.plain + self.rotated)
        absorbed = matmul_by_head(q[..., : self.plain], self.keys, live)
        latents = jnp.concatenate([absorbed, self.latent_norm(latent, live)[:, None]], axis=1)
        turning = jnp.concatenate([q[..., self.plain :], key[:, None]], axis=1)
        # The checkpoint pairs neighbours, and the kernel pairs halves. Scores do not depend on the order.
        return jnp.concatenate([turning[..., 0::2], turning[..., 1::2], latents], axis=2).reshape(len(x), -1)

    def finish(self, y: Float[Array, "rows heads*rank"], live: Live) -> Float[Array, "rows hidden"]:
        return self.out(matmul_by_head(y.reshape(len(y), -1, self.rank), self.values, live).reshape(len(y), -1), live)
