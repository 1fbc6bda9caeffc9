"""A few dense layers, then sigmoid-routed experts beside a shared one. Half of each head is rotated."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.layers.attention import Attention, GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.experts import Experts, MixtureOfExperts, Router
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

    @model_validator(mode="after")
    def _check_picks(self) -> Self:
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok exceeds n_routed_experts")
        return self

    @property
    def routing(self) -> tuple[int, int]:
        return self.num_experts_per_tok, self.n_routed_experts

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace

    def attention(self, weights: Weights) -> Attention:
        return GroupedAttention(
            weights, self, qkv_bias=self.attention_bias, qk_norm="head" if self.use_qk_norm else None
        )

    def layer(self, weights: Weights, index: int) -> DecoderLayer:
        attention = self.attention(weights / "self_attn")
        if not self.has_experts(index):
            dense = Mlp(weights / "mlp", self.hidden_size, self.intermediate_size)
            return DecoderLayer(weights, self, attention, dense)
        return DecoderLayer(weights, self, attention, self._mixture(weights / "mlp"))

    def _mixture(self, weights: Weights) -> MixtureOfExperts:
        hidden, width, count = self.hidden_size, self.moe_intermediate_size, self.n_routed_experts
        router = Router(
            weights,
            bias="gate.e_score_correction_bias",
            hidden=hidden,
            experts=count,
            picks=self.num_experts_per_tok,
            normalise=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        experts = Experts(weights / "experts", count, hidden, width, gate="gate_proj", up="up_proj", down="down_proj")
        shared_width = width * self.n_shared_experts
        shared = Mlp(weights / "shared_experts", hidden, shared_width) if shared_width else None
        return MixtureOfExperts(router, experts, shared)
