"""The decoder layers of a published head, which have the shape of Llama's or Qwen3's whatever the trunk's family."""

from flax import nnx

from models.checkpoint.weights import Weights
from models.heads.config import HeadConfig
from models.kernels.operands import PLAIN_GATING, Gating
from models.layers.attention import GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.mlp import Mlp


def build_layers(weights: Weights, config: HeadConfig, first_inputs: int | None = None) -> nnx.List[DecoderLayer]:
    """`first_inputs` is the width that the first layer's attention reads, if that is not the hidden size."""
    gating = Gating(config.swiglu_alpha, config.swiglu_limit, up_offset=1.0) if config.clamped_swiglu else PLAIN_GATING
    layers = []
    for index in range(config.num_hidden_layers):
        own = weights / f"layers.{index}"
        attention = GroupedAttention(
            own / "self_attn",
            config,
            qkv_bias=config.attention_bias,
            out_bias=own.has("self_attn.o_proj.bias"),
            qk_norm="head" if config.qk_norm else None,
            norm_offset=config.norm_offset,
            inputs=None if index else first_inputs,
        )
        mlp = Mlp(own / "mlp", config.hidden_size, config.intermediate_size, gating=gating)
        layers.append(DecoderLayer(own, config, attention, mlp, config.norm_offset))
    return nnx.List(layers)
