"""GLM-5.3-Flash: Kimi Delta Attention in three layers of four, and in the fourth GLM-5's sparse latent attention.

That has no RoPE here, and its indexer scores groups of positions. The residual is several streams, which
hyper-connections mix around each half of a layer. The MTP layer has one stream.
"""

from typing import Any, Literal, Self

from flax import nnx
from pydantic import Field, NegativeFloat, PositiveFloat, PositiveInt, model_validator

from models.cache import DeltaShape, Sparsity
from models.checkpoint.weights import Weights
from models.glm.model import build_mlp
from models.glm.sparse import Glm5Config, SparseLatentAttention
from models.kernels.interface import Hidden, KernelContext, Mixing, Streams
from models.kernels.operands import DeltaInputs, DeltaWeights, Gating, StreamWeights
from models.kernels.rows import AttentionMetadata
from models.layers.decoder import DecoderLayer
from models.layers.delta import DeltaAttention, DeltaHeadSize, DeltaTaps
from models.layers.linear import Linear
from models.layers.norm import RmsNorm
from models.quant.matrix import LayerIndex
from models.sharding import Shard

# The keys of the released config's `linear_attn_config`, by transformers' names for them.
RELEASED_NAMES = {
    "linear_head_dim": "head_dim",
    "linear_num_heads": "num_heads",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
    "linear_lower_bound": "gate_lower_bound",
}


class Glm5NextConfig(Glm5Config):
    head_dim: Literal[0] = 0
    qk_rope_head_dim: Literal[0] = 0
    layer_types: tuple[Literal["linear_attention", "indexed_attention"], ...]
    linear_head_dim: DeltaHeadSize = 128
    linear_num_heads: PositiveInt = 64
    linear_conv_kernel_dim: DeltaTaps = 4
    linear_lower_bound: NegativeFloat = -5.0
    swiglu_limit: PositiveFloat = 10.0
    hc_mult: Literal[2, 4] = 4
    hc_eps: PositiveFloat = 1e-6
    hc_sinkhorn_iters: PositiveInt = 20
    index_kpool: Literal[2, 4, 8, 16] = 16
    # Switches in the released config, of which only these values have been released.
    index_kpool_always_select_tail: Literal[True] = True
    index_kpool_compress: Literal[True] = True
    mhc: Literal[True] = True
    mla_use_nope: Literal[True] = True
    linear_attn_config: Any = Field(default=None, exclude=True)  # `respell` has read it.

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        released = fields.get("linear_attn_config", {})
        if not isinstance(released, dict):
            raise ValueError("linear_attn_config is not an object")
        if released.get("safe_gate", True) is not True:
            raise ValueError("linear_attn_config turns safe_gate off, which is not supported")
        own = {ours: released[theirs] for ours, theirs in RELEASED_NAMES.items() if released.get(theirs) is not None}
        layers = fields["num_hidden_layers"] if isinstance(fields.get("num_hidden_layers"), int) else 0
        kinds = fields.get(
            "layer_types", ["linear_attention" if (n + 1) % 4 else "full_attention" for n in range(layers)]
        )
        if isinstance(kinds, list):
            own["layer_types"] = ["indexed_attention" if kind == "full_attention" else kind for kind in kinds]
        if isinstance(mlps := fields.get("mlp_layer_types"), list):  # transformers goes by these alone.
            own["first_k_dense_replace"] = mlps.count("dense")
        return super().respell(fields | own) | {"head_dim": 0}

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must list the {self.num_hidden_layers} layers")
        if any(kind == "shared" and self.has_indexer(index) for index, kind in enumerate(self.indexer_types)):
            raise ValueError("indexer_types shares a selection between layers, which is not supported")
        if self.index_topk % self.index_kpool:
            raise ValueError("index_topk is not a multiple of index_kpool")
        return self

    @property
    def streams(self) -> int:
        return self.hc_mult

    @property
    def latent_epsilon(self) -> float:
        return self.rms_norm_eps

    def is_recurrent(self, index: int) -> bool:
        return index < self.num_hidden_layers and self.layer_types[index] == "linear_attention"

    def has_indexer(self, index: int) -> bool:
        return not self.is_recurrent(index)

    def shares_selection(self, index: int) -> bool:
        return False

    def sparsity(self, shard: Shard) -> Sparsity:
        return super().sparsity(shard)._replace(pool=self.index_kpool)

    def delta_shape(self, shard: Shard) -> DeltaShape:
        heads = shard.cut("heads", self.linear_num_heads).length
        size = self.linear_head_dim
        return DeltaShape(heads, heads, size, size, taps=self.linear_conv_kernel_dim, by_channel=True)


class KimiDeltaAttention(DeltaAttention):
    """Its decays and its gates each come through a projection of low rank."""

    def __init__(self, weights: Weights, config: Glm5NextConfig) -> None:
        hidden = config.hidden_size
        size = config.linear_head_dim
        shape = config.delta_shape(weights.shard)
        heads = weights.shard.cut("heads", config.linear_num_heads)
        channels = heads.times(size)
        self.qkv = Linear(weights, hidden, {f"{name}_proj": channels for name in "qkv"})
        self.betas = Linear(weights, hidden, {"b_proj": heads}, precision="as stored")
        self.decay_latent = Linear(weights, hidden, {"f_a_proj": size}, precision="high")
        self.decays = Linear(weights, size, {"f_b_proj": channels}, precision="high")
        self.gate_latent = Linear(weights, hidden, {"g_a_proj": size}, precision="high")
        self.gates = Linear(weights, size, {"g_b_proj": channels}, precision="high")
        self.weights = nnx.data(
            DeltaWeights(
                convolution=weights.vector({f"{name}_conv1d.weight": channels.times(shape.taps) for name in "qkv"}),
                log_rates=weights.vector({"A_log": heads}),
                decay_bias=weights.vector({"dt_bias": channels}),
                norm=RmsNorm(weights / "o_norm", size, config.rms_norm_eps).weights,
                shape=shape,
                lower_bound=config.linear_lower_bound,
            )
        )
        self.out = Linear(weights, channels, {"o_proj": hidden})

    def project(self, normed: Hidden, context: KernelContext) -> DeltaInputs:
        return DeltaInputs(
            qkv=self.qkv(normed, context),
            decays=self.decays(self.decay_latent(normed, context), context),
            betas=self.betas(normed, context),
            gates=self.gates(self.gate_latent(normed, context), context),
        )


class HyperConnection(nnx.Module):
    def __init__(self, weights: Weights, config: Glm5NextConfig, name: str) -> None:
        count = config.streams * (2 + config.streams)
        self.logits = Linear(weights, config.residual_size, {f"{name}_fn": count}, precision="as stored")
        self.weights = nnx.data(
            StreamWeights(
                bias=weights.vector({f"{name}_base": count}),
                scales=weights.vector({f"{name}_scale": 3}),
                streams=config.streams,
                iterations=config.hc_sinkhorn_iters,
                epsilon=config.hc_eps,
                norm_epsilon=config.rms_norm_eps,
            )
        )

    def __call__(self, x: Streams, context: KernelContext) -> tuple[Hidden, Mixing]:
        return context.kernels.read_streams(x, self.logits(x, context), self.weights, context.live)


class HyperLayer(DecoderLayer):
    def __init__(self, weights: Weights, config: Glm5NextConfig, index: int) -> None:
        super().__init__(weights, config, *_halves(weights, config, index))
        self.around_attention = HyperConnection(weights, config, "hc_attn")
        self.around_mlp = HyperConnection(weights, config, "hc_ffn")

    def __call__(
        self, x: Streams, pool: Any, layer: LayerIndex, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Streams, Any]:
        write_streams = context.kernels.write_streams
        inputs, mixing = self.around_attention(x, context)
        y, pool = self.attention(inputs, self.attention_norm.weights, pool, layer, metadata, context, None)
        x = write_streams(x, y, mixing, context.live)
        inputs, mixing = self.around_mlp(x, context)
        return write_streams(x, self.mlp(inputs, self.mlp_norm.weights, context, None), mixing, context.live), pool


def build_layer(weights: Weights, config: Glm5NextConfig, index: int) -> DecoderLayer:
    if index < config.num_hidden_layers:
        return HyperLayer(weights, config, index)
    return DecoderLayer(weights, config, *_halves(weights, config, index))


def _halves(weights: Weights, config: Glm5NextConfig, index: int) -> tuple[Any, Any]:
    own = weights / "self_attn"
    attention = (
        KimiDeltaAttention(own, config) if config.is_recurrent(index) else SparseLatentAttention(own, config, index)
    )
    return attention, build_mlp(weights / "mlp", config, index, Gating(limit=config.swiglu_limit))
