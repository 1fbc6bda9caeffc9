"""Sigmoid-routed experts in every layer, and one norm over all of a row's query heads or key heads."""

from typing import Literal

from pydantic import PositiveInt

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.layers.attention import GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.experts import Experts, MixtureOfExperts, load_router


class MiniMaxConfig(ModelConfig):
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    # Switches in the released configs, of which only these values have been released.
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0
    attn_type_list: tuple[Literal[1], ...] = ()

    @classmethod
    def rope_defaults(cls) -> dict[str, float]:
        return super().rope_defaults() | {"rope_theta": 5e6}

    @property
    def routing(self) -> tuple[int, int]:
        return self.num_experts_per_tok, self.num_local_experts

    def has_experts(self, index: int) -> bool:
        return True


def build_layer(weights: Weights, config: MiniMaxConfig, index: int) -> DecoderLayer:
    block = weights / "block_sparse_moe"
    hidden = config.hidden_size
    count = config.num_local_experts
    router = load_router(
        block, bias="e_score_correction_bias", hidden=hidden, experts=count, top_k=config.num_experts_per_tok
    )
    experts = Experts(block / "experts", count, hidden, config.intermediate_size, gate="w1", up="w3", down="w2")
    attention = GroupedAttention(weights / "self_attn", config, qk_norm="projection")
    return DecoderLayer(weights, config, attention, MixtureOfExperts(router, experts))
