"""Grouped-query attention and a dense MLP in every layer."""

from typing import Literal

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.layers.attention import GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.mlp import Mlp


class LlamaConfig(ModelConfig):
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False

    def layer(self, weights: Weights, index: int) -> DecoderLayer:
        attention = GroupedAttention(
            weights / "self_attn", self, qkv_bias=self.attention_bias, out_bias=self.attention_bias
        )
        return DecoderLayer(weights, self, attention, Mlp(weights / "mlp", self.hidden_size, self.intermediate_size))
