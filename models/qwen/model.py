"""Llama's layers. Qwen2 adds biases to queries, keys and values; Qwen3 normalises each query and key head instead."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.layers.attention import GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.experts import Experts, MixtureOfExperts, load_softmax_router
from models.layers.mlp import build_dense_mlp


class Qwen2Config(ModelConfig):
    attention_bias: Literal[True] = True


class Qwen3Config(ModelConfig):
    attention_bias: bool = False
    use_qk_norm: Literal[True] = True

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"head_dim": 128} | fields


class Qwen3MoeConfig(ModelConfig):
    attention_bias: bool = False
    use_qk_norm: Literal[True] = True
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    scoring_func: Literal["softmax"] = "softmax"
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[NonNegativeInt, ...] = ()

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"num_local_experts": fields.get("num_experts")} | fields

    @property
    def routing(self) -> tuple[int, int]:
        return self.num_experts_per_tok, self.num_local_experts

    def has_experts(self, index: int) -> bool:
        return (index + 1) % self.decoder_sparse_step == 0 and index not in self.mlp_only_layers


def build_qwen2_layer(weights: Weights, config: Qwen2Config, index: int) -> DecoderLayer:
    attention = GroupedAttention(weights / "self_attn", config, qkv_bias=True)
    mlp = build_dense_mlp(weights / "mlp", config.hidden_size, config.intermediate_size)
    return DecoderLayer(weights, config, attention, mlp)


def build_qwen3_layer(weights: Weights, config: Qwen3Config | Qwen3MoeConfig, index: int) -> DecoderLayer:
    bias = config.attention_bias
    attention = GroupedAttention(weights / "self_attn", config, qkv_bias=bias, out_bias=bias, qk_norm="head")
    if isinstance(config, Qwen3MoeConfig) and config.has_experts(index):
        return DecoderLayer(weights, config, attention, _build_mixture(weights / "mlp", config))
    mlp = build_dense_mlp(weights / "mlp", config.hidden_size, config.intermediate_size)
    return DecoderLayer(weights, config, attention, mlp)


def _build_mixture(weights: Weights, config: Qwen3MoeConfig) -> MixtureOfExperts:
    hidden = config.hidden_size
    top_k, count = config.routing
    router = load_softmax_router(
        weights / "gate", hidden=hidden, experts=count, top_k=top_k, normalise=config.norm_topk_prob
    )
    return MixtureOfExperts(router, Experts(weights / "experts", count, hidden, config.moe_intermediate_size))
