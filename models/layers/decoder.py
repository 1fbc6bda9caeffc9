from flax import nnx

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.kernels.interface import Hidden, KernelContext
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata
from models.layers.attention import Attention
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
        attention: Attention,
        mlp: Mlp | ActOrderMlp | MixtureOfExperts,
        norm_offset: float = 0.0,
    ) -> None:
        epsilon = config.scales.stream_epsilon
        self.attention_norm = RmsNorm(weights / "input_layernorm", config.hidden_size, epsilon, norm_offset)
        self.attention = attention
        self.mlp_norm = RmsNorm(weights / "post_attention_layernorm", config.hidden_size, epsilon, norm_offset)
        self.mlp = mlp

    def __call__(
        self, x: Hidden, pool: Pool, layer: LayerIndex, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Hidden, Pool]:
        """`layer` is this layer's index in the pool."""
        x, pool = self.attention(x, self.attention_norm.weights, pool, layer, metadata, context)
        return self.mlp(x, self.mlp_norm.weights, context), pool
