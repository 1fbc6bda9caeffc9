from typing import Any

from flax import nnx

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.kernels.interface import Hidden, KernelContext
from models.kernels.rows import AttentionMetadata
from models.layers.attention import Attention
from models.layers.delta import DeltaAttention
from models.layers.experts import MixtureOfExperts
from models.layers.mlp import ActOrderMlp, Mlp
from models.layers.norm import RmsNorm
from models.quant.matrix import LayerIndex


class DecoderLayer(nnx.Module):
    """Each half takes its norm and adds to the residual stream itself, so that the kernels can fuse both."""

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        attention: Attention | DeltaAttention,
        mlp: Mlp | ActOrderMlp | MixtureOfExperts,
        norm_offset: float = 0.0,
    ) -> None:
        epsilon = config.scales.stream_epsilon
        self.attention_norm = RmsNorm(weights / "input_layernorm", config.hidden_size, epsilon, norm_offset)
        self.attention: Any = attention
        self.mlp_norm = RmsNorm(weights / "post_attention_layernorm", config.hidden_size, epsilon, norm_offset)
        self.mlp = mlp

    @property
    def is_recurrent(self) -> bool:
        return isinstance(self.attention, DeltaAttention)

    def __call__(
        self, x: Hidden, pool: Any, layer: LayerIndex, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Hidden, Any]:
        """`pool` is a `StatePool` for a recurrent layer, and a `Pool` for any other. `layer` is its index there."""
        x, pool = self.attention(x, self.attention_norm.weights, pool, layer, metadata, context, x)
        return self.mlp(x, self.mlp_norm.weights, context, x), pool
