"""Llama's layers with four multipliers, which cost the kernels nothing.

Granite adds `residual_multiplier` times each half of a layer to the residual stream. Ours is that stream divided by
the multiplier, so the halves are added as they are. Only norms read the stream, and a norm gives the same result for
a scaled input once its epsilon is scaled to match.
"""

from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt, field_validator

from models.checkpoint.weights import Weights
from models.config import ModelConfig, Scales
from models.layers.attention import GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.experts import Experts, MixtureOfExperts, load_softmax_router
from models.layers.mlp import Mlp, build_dense_mlp

ATTENDING = "attention", "full_attention"


class GraniteConfig(ModelConfig):
    """What every Granite has, and all that the dense ones of version 3 have."""

    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0
    attention_bias: bool = False

    @property
    def scales(self) -> Scales:
        return Scales(
            embedding=self.embedding_multiplier / self.residual_multiplier,
            stream_epsilon=self.rms_norm_eps / self.residual_multiplier**2,
            boundary_state=self.residual_multiplier,
            final_state=1 / self.logits_scaling,
        )


class MixtureConfig(GraniteConfig):
    """Version 3 with experts in every layer, each `intermediate_size` wide."""

    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    scoring_func: Literal["softmax"] = "softmax"

    @property
    def routing(self) -> tuple[int, int]:
        return self.num_experts_per_tok, self.num_local_experts

    def has_experts(self, index: int) -> bool:
        return True


class HybridConfig(GraniteConfig):
    """Version 4 may have recurrent layers, experts, or no positions. An absent field means that it does."""

    layer_types: tuple[str, ...]
    num_local_experts: Literal[0]
    position_embedding_type: Literal["rope"]
    shared_intermediate_size: PositiveInt
    num_experts_per_tok: int = 0
    normalization_function: Literal["rmsnorm"] = "rmsnorm"

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"layer_types": fields.get("layers_block_type", ["mamba"])} | fields

    @field_validator("layer_types")
    @classmethod
    def _check_layers(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        for index, kind in enumerate(kinds):
            if kind not in ATTENDING:
                raise ValueError(f"layer {index} is {kind}, and recurrent layers are not supported")
        return ()  # They are all alike, however they were spelled.


def build_attention(weights: Weights, config: GraniteConfig) -> GroupedAttention:
    bias = config.attention_bias
    attention = GroupedAttention(weights, config, qkv_bias=bias, out_bias=bias)
    attention.scale = config.attention_multiplier * config.rope_parameters.score_factor
    return attention


def build_layer(weights: Weights, config: GraniteConfig, index: int) -> DecoderLayer:
    attention = build_attention(weights / "self_attn", config)
    mlp = build_dense_mlp(weights / "mlp", config.hidden_size, config.intermediate_size)
    return DecoderLayer(weights, config, attention, mlp)


def build_mixture_layer(weights: Weights, config: MixtureConfig, index: int) -> DecoderLayer:
    block = weights / "block_sparse_moe"
    hidden = config.hidden_size
    top_k, count = config.routing
    router = load_softmax_router(block / "router.layer", hidden=hidden, experts=count, top_k=top_k, normalise=True)
    mixture = MixtureOfExperts(router, Experts(block / "experts", count, hidden, config.intermediate_size))
    return DecoderLayer(weights, config, build_attention(weights / "self_attn", config), mixture)


def build_hybrid_layer(weights: Weights, config: HybridConfig, index: int) -> DecoderLayer:
    attention = build_attention(weights / "self_attn", config)
    mlp = Mlp(
        weights / "shared_mlp",
        config.hidden_size,
        config.shared_intermediate_size,
        fused="input_linear",
        down="output_linear",
    )
    return DecoderLayer(weights, config, attention, mlp)
