"""MiniMax-M3 and M3.1: grouped attention over the blocks of positions that an indexer selects for each KV head.

Its norms scale by one plus their weights, its SwiGLU is clamped, and it has a shared expert and a few dense layers.
"""

from typing import Annotated, Any, Literal, Self

from flax import nnx
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from models.cache import KvShape, Sparsity
from models.checkpoint.weights import Weights
from models.config import ModelConfig, Scales
from models.kernels.interface import Hidden, KernelContext
from models.kernels.operands import Gating, IndexWeights, Norm
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata
from models.layers.attention import GroupedAttention
from models.layers.decoder import DecoderLayer
from models.layers.experts import Experts, MixtureOfExperts, load_router
from models.layers.linear import Linear
from models.layers.mlp import Mlp
from models.layers.norm import RmsNorm
from models.layers.sparse import IndexedPool
from models.limits import PAGE_SIZE
from models.quant.matrix import LayerIndex
from models.sharding import Shard

GAIN_OFFSET = 1.0
# The keys of the released configs' `sparse_attention_config`, by transformers' names for them.
RELEASED_NAMES = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_local_blocks": "sparse_local_block",
    "index_score_type": "sparse_score_type",
    "index_init_blocks": "sparse_init_block",
    "use_sparse_attention": "use_sparse_attention",
}
NO_INDEX_VALUES = "sparse_disable_index_value"
Even = Annotated[PositiveInt, Field(multiple_of=2)]


class MiniMax3Config(ModelConfig):
    head_dim: Even
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    dense_intermediate_size: PositiveInt = 12288
    shared_intermediate_size: PositiveInt = 3072
    routed_scaling_factor: float = 2.0
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...]
    layer_types: tuple[Literal["full_attention", "indexed_attention"], ...]
    index_n_heads: PositiveInt = 4
    index_head_dim: Even = 128
    index_block_size: Annotated[PositiveInt, Field(multiple_of=PAGE_SIZE)] = 128
    index_topk_blocks: PositiveInt = 16
    index_local_blocks: PositiveInt = 1
    # Switches in the released configs, of which only these values have been released.
    index_score_type: Literal["max"] = "max"
    index_init_blocks: Literal[0] = 0
    use_sparse_attention: Literal[True] = True
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_head"] = "per_head"
    use_gemma_norm: Literal[True] = True
    use_routing_bias: Literal[True] = True
    attention_output_gate: Literal[False] = False
    n_shared_experts: Literal[1] = 1
    # `respell` has read these. They are here for their types, and are no part of the fingerprint.
    moe_layer_freq: tuple[NonNegativeInt, ...] = Field(default=(), exclude=True)
    sparse_attention_config: Any = Field(default=None, exclude=True)

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = dict(fields)
        released = fields.pop("sparse_attention_config", {})
        if not isinstance(released, dict):
            raise ValueError("sparse_attention_config is not an object")
        layers = fields["num_hidden_layers"] if isinstance(fields.get("num_hidden_layers"), int) else 0
        indexed = released.get("sparse_attention_freq", [0] * layers)
        routed = fields.get("moe_layer_freq", [1] * layers)
        if not isinstance(indexed, list) or not isinstance(routed, list):
            raise ValueError("sparse_attention_freq and moe_layer_freq must be lists, with an entry for each layer")
        if unknown := released.keys() - {*RELEASED_NAMES.values(), "sparse_attention_freq", NO_INDEX_VALUES}:
            raise ValueError(f"sparse_attention_config has {', '.join(sorted(unknown))}, which is not supported")
        without_values = released.get(NO_INDEX_VALUES, indexed)
        if not isinstance(without_values, list) or any(
            own and not off for own, off in zip(indexed, without_values, strict=False)
        ):
            raise ValueError(f"{NO_INDEX_VALUES} must be set for every sparse layer")
        fields.setdefault("layer_types", ["indexed_attention" if own else "full_attention" for own in indexed])
        fields.setdefault("mlp_layer_types", ["sparse" if own else "dense" for own in routed])
        if fields.get("hidden_act") == "swigluoai":  # It names the clamped SwiGLU, which every layer has.
            del fields["hidden_act"]
        return fields | {ours: released[theirs] for ours, theirs in RELEASED_NAMES.items() if theirs in released}

    @classmethod
    def rope_defaults(cls) -> dict[str, float]:
        return super().rope_defaults() | {"rope_theta": 5e6}

    @model_validator(mode="after")
    def _check_indexers(self) -> Self:
        if not len(self.layer_types) == len(self.mlp_layer_types) == self.num_hidden_layers:
            raise ValueError(f"the lists of attention and MLP types must each have the {self.num_hidden_layers} layers")
        if self.index_n_heads != self.num_key_value_heads:
            raise ValueError("there must be one index head for each KV head")
        if self.index_local_blocks > self.index_topk_blocks:
            raise ValueError("there are more local blocks than selected ones")
        if 2 * len(self.rope_parameters.frequencies(self.head_dim)) > self.index_head_dim:
            raise ValueError("the rotated features do not fit in an index head")
        return self

    @property
    def routing(self) -> tuple[int, int]:
        return self.num_experts_per_tok, self.num_local_experts

    @property
    def scales(self) -> Scales:
        return Scales(stream_epsilon=self.rms_norm_eps, final_gain_offset=GAIN_OFFSET)

    def has_experts(self, index: int) -> bool:
        return self.mlp_layer_types[min(index, self.num_hidden_layers - 1)] == "sparse"

    def has_indexer(self, index: int) -> bool:
        return index < self.num_hidden_layers and self.layer_types[index] == "indexed_attention"

    def kv_shape(self, shard: Shard) -> KvShape:
        return super().kv_shape(shard)._replace(access="sparse")

    def sparsity(self, shard: Shard) -> Sparsity:
        return Sparsity(
            heads=self.kv_shape(shard).heads,
            size=self.index_head_dim,
            top_k=self.index_topk_blocks,
            block=self.index_block_size,
            local=self.index_local_blocks,
            by_head=True,
        )


class BlockSparseAttention(GroupedAttention):
    """An index head goes to the device that has its KV head."""

    def __init__(self, weights: Weights, config: MiniMax3Config) -> None:
        super().__init__(weights, config, qk_norm="head", norm_offset=GAIN_OFFSET)
        size = config.index_head_dim
        _, heads = weights.shard.heads(config.num_attention_heads, config.num_key_value_heads)
        self.index_queries = Linear(weights, config.hidden_size, {"index_q_proj": heads.times(size)}, precision="high")
        self.index_key = Linear(weights, config.hidden_size, {"index_k_proj": size}, precision="as stored")
        query_norm, key_norm = (
            RmsNorm(weights / f"index_{name}_norm", size, config.rms_norm_eps, GAIN_OFFSET).weights for name in "qk"
        )
        sparsity = config.sparsity(weights.shard)
        self.index_weights = nnx.data(IndexWeights(query_norm, key_norm, None, sparsity, interleaved=False))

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
        assert isinstance(pool, IndexedPool)
        queries = self.index_queries(x, context, norm=norm)
        key = self.index_key(x, context, norm=norm)
        pool = pool.selecting(queries, key, self.index_weights, metadata, context.kernels)
        return super().__call__(x, norm, pool, layer, pool.narrowed(metadata), context, residual)


def build_layer(weights: Weights, config: MiniMax3Config, index: int) -> DecoderLayer:
    attention: GroupedAttention
    if config.has_indexer(index):
        attention = BlockSparseAttention(weights / "self_attn", config)
    else:
        attention = GroupedAttention(weights / "self_attn", config, qk_norm="head", norm_offset=GAIN_OFFSET)
    return DecoderLayer(weights, config, attention, _build_mlp(weights, config, index), norm_offset=GAIN_OFFSET)


def _build_mlp(weights: Weights, config: MiniMax3Config, index: int) -> Mlp | MixtureOfExperts:
    hidden = config.hidden_size
    gating = Gating(config.swiglu_alpha, config.swiglu_limit, up_offset=1.0)
    if not config.has_experts(index):
        return Mlp(weights / "mlp", hidden, config.dense_intermediate_size, gating=gating)
    block = weights / "block_sparse_moe"
    top_k, count = config.routing
    scale = config.routed_scaling_factor
    router = load_router(block, bias="e_score_correction_bias", hidden=hidden, experts=count, top_k=top_k, scale=scale)
    width = config.intermediate_size
    experts = Experts(block / "experts", count, hidden, width, gate="w1", up="w3", down="w2", gating=gating)
    shared = Mlp(block / "shared_experts", hidden, config.shared_intermediate_size, gating=gating)
    return MixtureOfExperts(router, experts, shared)
