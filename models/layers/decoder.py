from flax import nnx
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.kernels.attention import attention
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.layers.attention import Attention
from models.layers.experts import MixtureOfExperts
from models.layers.mlp import Mlp
from models.layers.norm import RmsNorm


class DecoderLayer(nnx.Module):
    def __init__(
        self, weights: Weights, config: ModelConfig, attention: Attention, mlp: Mlp | MixtureOfExperts
    ) -> None:
        self.attention_norm = RmsNorm(weights / "input_layernorm", config.hidden_size, config.rms_norm_eps)
        self.attention = attention
        self.mlp_norm = RmsNorm(weights / "post_attention_layernorm", config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def __call__(
        self,
        x: Float[Array, "rows hidden"],
        turns: Float[Array, "rows 2 pairs"],
        pool: Pool,
        layer: Int[Array, ""],
        rows: Rows,
    ) -> tuple[Float[Array, "rows hidden"], Pool]:
        """`layer` is this layer's index in the pool."""
        qkv = self.attention.project(self.attention_norm(x, rows.live), rows.live)
        attended, pool = attention(qkv, turns, pool, layer, rows, self.attention.scale)
        x = x + self.attention.finish(attended, rows.live)
        return x + self.mlp(self.mlp_norm(x, rows.live), rows.live), pool
