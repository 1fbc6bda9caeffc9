"""Qwen3.5 and 3.6: Gated DeltaNet in three layers of four, and in the fourth attention whose output is gated.

Norms scale by one plus their weights, but for the delta rule's own. A mixture's shared expert has a gate too.
"""

from typing import Any, Literal, Self

from flax import nnx
from pydantic import Field, PositiveInt, model_validator

from models.cache import DeltaShape
from models.checkpoint.weights import Weights
from models.config import ModelConfig, Scales
from models.kernels.interface import Hidden, KernelContext
from models.kernels.operands import DeltaInputs, DeltaWeights, Norm
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata
from models.layers.attention import GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.delta import DeltaAttention, DeltaHeadSize, DeltaTaps
from models.layers.experts import Experts, MixtureOfExperts, load_softmax_router
from models.layers.linear import Linear
from models.layers.mlp import Mlp, build_dense_mlp
from models.layers.norm import RmsNorm
from models.quant.matrix import LayerIndex
from models.sharding import Cut, Shard

GAIN_OFFSET = 1.0


class Qwen35Config(ModelConfig):
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...]
    linear_conv_kernel_dim: DeltaTaps = 4
    linear_key_head_dim: DeltaHeadSize = 128
    linear_value_head_dim: DeltaHeadSize = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish"] = "swish"
    mlp_only_layers: tuple[()] = ()  # The dense models' configs have it too.
    # Ours, for a GGUF, which has a layer's heads in another order. The maths is the same, and so is the fingerprint.
    tiled_value_heads: bool = Field(default=False, exclude=True)

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {"head_dim": 256} | fields
        layers = fields.get("num_hidden_layers")
        period = fields.get("full_attention_interval", 4)
        if isinstance(layers, int) and isinstance(period, int) and period > 0:
            kinds = ["linear_attention" if (index + 1) % period else "full_attention" for index in range(layers)]
            fields.setdefault("layer_types", kinds)
        for name in "rope_parameters", "rope_scaling":  # Text has the same position on each of M-RoPE's three axes.
            if isinstance(rope := fields.get(name), dict):
                fields[name] = {key: value for key, value in rope.items() if not key.startswith("mrope_")}
        return fields

    @classmethod
    def rope_defaults(cls) -> dict[str, float]:
        return super().rope_defaults() | {"partial_rotary_factor": 0.25}

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must list the {self.num_hidden_layers} layers")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        return self

    @property
    def scales(self) -> Scales:
        return Scales(stream_epsilon=self.rms_norm_eps, final_gain_offset=GAIN_OFFSET)

    def is_recurrent(self, index: int) -> bool:
        return index < self.num_hidden_layers and self.layer_types[index] == "linear_attention"

    def attention_output(self, index: int) -> str:
        if self.is_recurrent(index):
            return f"model.layers.{index}.linear_attn.out_proj.weight"
        return super().attention_output(index)

    def delta_heads(self, shard: Shard) -> tuple[Cut, Cut]:
        """A device's heads, and the key heads that they read."""
        count = self.linear_num_key_heads
        if not self.tiled_value_heads:
            return shard.heads(self.linear_num_value_heads, count)
        heads = shard.cut("heads", self.linear_num_value_heads)
        if count % heads.length == 0:
            return heads, Cut(count, heads.start % count, heads.start % count + heads.length)
        return Cut.of(heads.size) if heads.length % count else heads, Cut.of(count)

    def delta_shape(self, shard: Shard) -> DeltaShape:
        heads, key_heads = self.delta_heads(shard)
        return DeltaShape(
            heads=heads.length,
            key_heads=key_heads.length,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            by_channel=False,
            tiled=self.tiled_value_heads,
        )


class Qwen35MoeConfig(Qwen35Config):
    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: PositiveInt
    scoring_func: Literal["softmax"] = "softmax"
    norm_topk_prob: Literal[True] = True

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return super().respell(fields | {"intermediate_size": fields.get("moe_intermediate_size")})

    @property
    def routing(self) -> tuple[int, int]:
        return self.num_experts_per_tok, self.num_experts

    def has_experts(self, index: int) -> bool:
        return True


class GatedDeltaNet(DeltaAttention):
    def __init__(self, weights: Weights, config: Qwen35Config) -> None:
        hidden = config.hidden_size
        shape = config.delta_shape(weights.shard)
        heads, key_heads = config.delta_heads(weights.shard)
        keys = key_heads.times(shape.key_size)
        values = heads.times(shape.value_size)
        size = 2 * keys.size + values.size
        parts = (0, keys), (keys.size, keys), (2 * keys.size, values)
        channels = [Cut(size, first + own.start, first + own.stop) for first, own in parts]
        self.qkv = Linear(weights, hidden, {"in_proj_qkv": channels})
        self.decays = Linear(weights, hidden, {"in_proj_a": heads}, precision="as stored")
        self.betas = Linear(weights, hidden, {"in_proj_b": heads}, precision="as stored")
        self.gates = Linear(weights, hidden, {"in_proj_z": values})
        self.weights = nnx.data(
            DeltaWeights(
                convolution=weights.vector({"conv1d.weight": [own.times(shape.taps) for own in channels]}),
                log_rates=weights.vector({"A_log": heads}),
                decay_bias=weights.vector({"dt_bias": heads}),
                norm=RmsNorm(weights / "norm", shape.value_size, config.rms_norm_eps).weights,
                shape=shape,
                silu_gate=True,
            )
        )
        self.out = Linear(weights, values, {"out_proj": hidden})

    def project(self, normed: Hidden, context: KernelContext) -> DeltaInputs:
        return DeltaInputs(*(linear(normed, context) for linear in (self.qkv, self.decays, self.betas, self.gates)))


class GatedAttention(GroupedAttention):
    """`q_proj` has each head's query and then its gate."""

    def __init__(self, weights: Weights, config: Qwen35Config) -> None:
        heads, _ = weights.shard.heads(config.num_attention_heads, config.num_key_value_heads)
        queries, gates = (
            [Cut(2 * heads.size, 2 * head + half, 2 * head + half + 1).times(config.head_dim) for head in heads.span]
            for half in (0, 1)
        )
        super().__init__(weights, config, qk_norm="head", norm_offset=GAIN_OFFSET, query_rows=queries)
        self.gates = Linear(weights, config.hidden_size, {"q_proj": gates})

    def __call__(
        self,
        x: Hidden,
        norm: Norm,
        pool: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
        context: KernelContext,
        residual: Hidden | None,
    ) -> tuple[Hidden, Pool]:
        attended, pool = self.attend(self.project(x, context, norm=norm), pool, layer, metadata, context)
        return self.out(self.gated(attended, x, norm, context), context, residual=residual), pool

    def gated(self, attended: Hidden, x: Hidden, norm: Norm, context: KernelContext) -> Hidden:
        return context.kernels.gate(attended, self.gates(x, context, norm=norm), context.live)


class GatedMixture(MixtureOfExperts):
    def __init__(self, weights: Weights, config: Qwen35MoeConfig) -> None:
        hidden = config.hidden_size
        top_k, count = config.routing
        router = load_softmax_router(weights / "gate", hidden=hidden, experts=count, top_k=top_k, normalise=True)
        super().__init__(router, Experts(weights / "experts", count, hidden, config.moe_intermediate_size))
        self.shared_expert = Mlp(weights / "shared_expert", hidden, config.shared_expert_intermediate_size)
        self.shared_gate = Linear(weights, hidden, {"shared_expert_gate": 1}, precision="as stored")

    def __call__(self, x: Hidden, norm: Norm, context: KernelContext, residual: Hidden | None) -> Hidden:
        return super().__call__(x, norm, context, self.gated_shared(x, norm, context, residual))

    def gated_shared(self, x: Hidden, norm: Norm, context: KernelContext, residual: Hidden | None) -> Hidden:
        shared = self.shared_expert(x, norm, context, None)
        return context.kernels.gate(shared, self.shared_gate(x, context, norm=norm), context.live, residual)


def build_layer(weights: Weights, config: Qwen35Config, index: int) -> DecoderLayer:
    attention = (
        GatedDeltaNet(weights / "linear_attn", config)
        if config.is_recurrent(index)
        else GatedAttention(weights / "self_attn", config)
    )
    mlp = (
        GatedMixture(weights / "mlp", config)
        if isinstance(config, Qwen35MoeConfig)
        else build_dense_mlp(weights / "mlp", config.hidden_size, config.intermediate_size)
    )
    return DecoderLayer(weights, config, attention, mlp, norm_offset=GAIN_OFFSET)
