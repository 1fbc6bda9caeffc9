"""Grouped-query attention and a dense MLP in every layer."""

from typing import Literal

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.layers.attention import GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.mlp import build_dense_mlp


class LlamaConfig(ModelConfig):
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False


def build_layer(weights: Weights, config: LlamaConfig, index: int) -> DecoderLayer:
    bias = config.attention_bias
    attention = GroupedAttention(weights / "self_attn", config, qkv_bias=bias, out_bias=bias)
    mlp = build_dense_mlp(weights / "mlp", config.hidden_size, config.intermediate_size)
    return DecoderLayer(weights, config, attention, mlp)
