"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

import dataclasses
from typing import Any, Literal, Self

import jax.numpy as jnp
from jaxtyping import Array
from pydantic import PositiveInt, model_validator

from models.checkpoint.weights import Weights
from models.kernels.interface import KernelContext
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata
from models.layers.attention import GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.mlp import build_dense_mlp
from models.llama.model import LlamaConfig
from models.quant.matrix import LayerIndex


class SmolLm3Config(LlamaConfig):
    attention_bias: Literal[False] = False
    no_rope_layers: tuple[Literal[0, 1], ...]  # Despite the name, 1 marks a layer that has RoPE.
    no_rope_layer_interval: PositiveInt = 4

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        layers = fields.get("num_hidden_layers")
        interval = fields.get("no_rope_layer_interval", 4)
        if isinstance(layers, int) and isinstance(interval, int) and interval > 0:
            fields = {"no_rope_layers": [int((index + 1) % interval != 0) for index in range(layers)]} | fields
        return {"tie_word_embeddings": True} | fields

    @classmethod
    def rope_defaults(cls) -> dict[str, float]:
        return super().rope_defaults() | {"rope_theta": 2e6}

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(f"no_rope_layers does not cover the {self.num_hidden_layers} layers")
        return self


class NopeAttention(GroupedAttention):
    """It rotates by an angle of zero, which changes no value, and so needs no kernel of its own."""

    def __init__(self, weights: Weights, config: SmolLm3Config) -> None:
        super().__init__(weights, config)
        self.scale = config.head_dim**-0.5  # YaRN's factor is part of the rotation.

    def attend(
        self, projected: Array, pool: Pool, layer: LayerIndex, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Array, Pool]:
        unturned = jnp.zeros_like(metadata.cos_sin).at[:, 0].set(1)
        return super().attend(projected, pool, layer, dataclasses.replace(metadata, cos_sin=unturned), context)


def build_layer(weights: Weights, config: SmolLm3Config, index: int) -> DecoderLayer:
    has_rope = index >= config.num_hidden_layers or config.no_rope_layers[index]
    attention = (GroupedAttention if has_rope else NopeAttention)(weights / "self_attn", config)
    mlp = build_dense_mlp(weights / "mlp", config.hidden_size, config.intermediate_size)
    return DecoderLayer(weights, config, attention, mlp)
