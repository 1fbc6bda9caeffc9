"""GLM-4.7-Flash: GLM's experts, with latent attention.

A position's keys and values are all linear in one small latent, so only that is cached, beside one
rotated key that the heads share. Each head's key matrix is applied to its query instead, and its
value matrix to the weighted latent.
"""

from typing import Annotated, Any, Literal

from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field, PositiveInt, model_validator

from models.cache import KvShape
from models.checkpoint.weights import Weights
from models.glm.model import GlmConfig, build_mlp
from models.kernels.interface import KernelContext
from models.kernels.operands import LatentWeights
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata
from models.layers.attention import Attention
from models.layers.decoder import DecoderLayer
from models.layers.linear import Linear
from models.layers.norm import RmsNorm
from models.quant.matrix import LayerIndex, Matrix
from models.sharding import Cut, Shard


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
        if self.rope_parameters.rope_type == "yarn":
            raise ValueError("YaRN is not supported with latent attention")
        return self

    @property
    def latent_epsilon(self) -> float:
        """transformers gives the two latent norms this, whatever the config says."""
        return 1e-6

    def kv_shape(self, shard: Shard) -> KvShape:
        return KvShape(1, self.qk_rope_head_dim + self.kv_lora_rank, self.kv_lora_rank)

    def query_heads(self, shard: Shard) -> int:
        return shard.heads(self.num_attention_heads, 1)[0].length


class LatentAttention(Attention):
    def __init__(self, weights: Weights, config: FlashConfig) -> None:
        heads, _ = weights.shard.heads(config.num_attention_heads, 1)
        query_rank = config.q_lora_rank
        rank = config.kv_lora_rank
        query_size = config.qk_nope_head_dim + config.qk_rope_head_dim
        self.scale = query_size**-0.5

        compressed = {"q_a_proj": query_rank, "kv_a_proj_with_mqa": rank + config.qk_rope_head_dim}
        self.project = Linear(weights, config.hidden_size, compressed)
        keys, values = _head_matrices(weights, config, heads)
        self.weights = nnx.data(
            LatentWeights(
                query_norm=RmsNorm(weights / "q_a_layernorm", query_rank, config.latent_epsilon).weights,
                queries=weights.matrices([{"q_b_proj.weight": heads.times(query_size)}], query_rank)[0],
                latent_norm=RmsNorm(weights / "kv_a_layernorm", rank, config.latent_epsilon).weights,
                keys=keys,
                values=values,
            )
        )
        self.out = Linear(weights, heads.times(config.v_head_dim), {"o_proj": config.hidden_size})

    def attend(
        self, projected: Array, pool: Pool, layer: LayerIndex, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Float[Array, "rows heads*value_size"], Pool]:
        return context.kernels.latent_attention(projected, self.weights, pool, layer, metadata, self.scale)


def _head_matrices(weights: Weights, config: FlashConfig, heads: Cut) -> tuple[Matrix, Matrix]:
    """Each head's key matrix, transposed, and its value matrix."""
    rank = config.kv_lora_rank
    plain = config.qk_nope_head_dim
    if weights.has("k_b_proj.0.weight"):  # GGUF keeps them apart, and the first already transposed.
        (keys,) = weights.matrices([{f"k_b_proj.{head}.weight": rank} for head in heads.span], plain)
        (values,) = weights.matrices([{f"v_b_proj.{head}.weight": config.v_head_dim} for head in heads.span], rank)
        return keys, values

    step = plain + config.v_head_dim

    def lines(start: int, stop: int) -> list[dict[str, Cut]]:
        cuts = (Cut(heads.size * step, head * step + start, head * step + stop) for head in heads.span)
        return [{"kv_b_proj.weight": cut} for cut in cuts]

    (keys,) = weights.matrices(lines(0, plain), rank, "as stored", transposed=True)
    (values,) = weights.matrices(lines(plain, step), rank, "as stored")
    return keys, values


def build_layer(weights: Weights, config: FlashConfig, index: int) -> DecoderLayer:
    attention = LatentAttention(weights / "self_attn", config)
    return DecoderLayer(weights, config, attention, build_mlp(weights / "mlp", config, index))
