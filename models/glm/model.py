"""A few dense layers, then sigmoid-routed experts beside a shared one. Half of each head is rotated."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.kernels.operands import PLAIN_GATING, Gating
from models.layers.attention import GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.experts import Experts, MixtureOfExperts, load_router
from models.layers.mlp import Mlp


class GlmConfig(ModelConfig):
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: NonNegativeInt
    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: Literal[1] = 1  # No released GLM limits routing to groups of experts.

    @classmethod
    def rope_defaults(cls) -> dict[str, float]:
        return super().rope_defaults() | {"partial_rotary_factor": 0.5}

    @property
    def routing(self) -> tuple[int, int]:
        return self.num_experts_per_tok, self.n_routed_experts

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace


def build_layer(weights: Weights, config: GlmConfig, index: int) -> DecoderLayer:
    qk_norm: Literal["head"] | None = "head" if config.use_qk_norm else None
    attention = GroupedAttention(weights / "self_attn", config, qkv_bias=config.attention_bias, qk_norm=qk_norm)
    return DecoderLayer(weights, config, attention, build_mlp(weights / "mlp", config, index))


def build_mlp(weights: Weights, config: GlmConfig, index: int, gating: Gating = PLAIN_GATING) -> Mlp | MixtureOfExperts:
    hidden = config.hidden_size
    if not config.has_experts(index):
        return Mlp(weights, hidden, config.intermediate_size, gating=gating)
    width = config.moe_intermediate_size
    count = config.n_routed_experts
    router = load_router(
        weights,
        bias="gate.e_score_correction_bias",
        hidden=hidden,
        experts=count,
        top_k=config.num_experts_per_tok,
        normalise=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    experts = Experts(weights / "experts", count, hidden, width, gating=gating)
    shared_width = width * config.n_shared_experts
    shared = Mlp(weights / "shared_experts", hidden, shared_width, gating=gating) if shared_width else None
    return MixtureOfExperts(router, experts, shared)
