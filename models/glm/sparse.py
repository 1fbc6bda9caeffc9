"""GLM-5 to 5.3: Flash's layers, whose attention reads only the positions that an indexer selects.

From 5.2 on most layers have no indexer, and use the last selection again.
"""

from typing import Annotated, Any, Literal, Self

from flax import nnx
from pydantic import Field, PositiveInt, model_validator

from models.cache import KvShape, Sparsity
from models.checkpoint.weights import Weights
from models.glm.latent import FlashConfig, LatentAttention
from models.glm.model import build_mlp
from models.kernels.interface import Hidden, KernelContext
from models.kernels.operands import IndexWeights, Norm
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata
from models.layers.decoder import DecoderLayer
from models.layers.linear import Linear
from models.layers.norm import RmsNorm
from models.layers.sparse import IndexedPool
from models.quant.matrix import LayerIndex
from models.sharding import Shard

KEY_EPSILON = 1e-6  # transformers gives the index key's norm this, whatever the config says.


class Glm5Config(FlashConfig):
    index_n_heads: PositiveInt = 32
    index_head_dim: Annotated[PositiveInt, Field(multiple_of=2)] = 128
    index_topk: PositiveInt = 2048
    indexer_types: tuple[Literal["full", "shared"], ...]
    indexer_rope_interleave: Literal[True] = True
    moe_router_dtype: Literal["float32"] = "float32"

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        defaults = {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "indexer_types": _indexer_types(fields)}
        return super().respell(defaults | fields)

    @model_validator(mode="after")
    def _check_indexers(self) -> Self:
        if len(self.indexer_types) != self.num_hidden_layers or self.shares_selection(0):
            raise ValueError(f"indexer_types must list the {self.num_hidden_layers} layers, and start with a full one")
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("the rotated features do not fit in index_head_dim")
        return self

    def kv_shape(self, shard: Shard) -> KvShape:
        return super().kv_shape(shard)._replace(access="sparse")

    def sparsity(self, shard: Shard) -> Sparsity:
        """Every device has the whole indexer, and so makes the same selection."""
        return Sparsity(self.index_n_heads, self.index_head_dim, self.index_topk)

    def has_indexer(self, index: int) -> bool:
        return not self.shares_selection(index)

    def shares_selection(self, index: int) -> bool:
        return index < self.num_hidden_layers and self.indexer_types[index] == "shared"  # The MTP layer has an indexer.


def _indexer_types(fields: dict[str, Any]) -> Any:
    """A config may give a pattern of letters in their place, or a period after some first layers."""
    if isinstance(pattern := fields.get("index_topk_pattern"), str):
        return [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
    if pattern:
        return pattern
    layers = fields.get("num_hidden_layers")
    period = fields.get("index_topk_freq", 1)
    offset = fields.get("index_skip_topk_offset", 2)
    if not (isinstance(layers, int) and isinstance(period, int) and isinstance(offset, int)):
        return None
    return ["shared" if max(index + 1 - offset, 0) % max(period, 1) else "full" for index in range(layers)]


class Indexer(nnx.Module):
    def __init__(self, weights: Weights, config: Glm5Config) -> None:
        heads = config.index_n_heads
        size = config.index_head_dim
        self.queries = Linear(weights, config.q_lora_rank, {"wq_b": heads * size}, precision="high")
        sparsity = config.sparsity(weights.shard)
        is_pooled = sparsity.pool > 1
        outputs = {"wk": size, "weights_proj": heads} | ({"index_kpool_compress_gate": size} if is_pooled else {})
        self.key = Linear(weights, config.hidden_size, outputs, precision="as stored")
        self.weights = nnx.data(
            IndexWeights(
                query_norm=None,
                key_norm=RmsNorm(weights / "k_norm", size, KEY_EPSILON).weights,
                key_bias=weights.vector({"k_norm.bias": size}),
                sparsity=sparsity,
                interleaved=True,
                pool_bias=weights.vector({"index_kpool_compress_ape": sparsity.pool * size}) if is_pooled else None,
            )
        )


class SparseLatentAttention(LatentAttention):
    def __init__(self, weights: Weights, config: Glm5Config, index: int) -> None:
        super().__init__(weights, config)
        self.indexer = Indexer(weights / "indexer", config) if config.has_indexer(index) else None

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
        compressed = self.project(x, context, norm=norm)
        if (indexer := self.indexer) is not None:
            queries = indexer.queries(compressed, context, norm=self.weights.query_norm)  # Of the query's latent.
            key = indexer.key(x, context, norm=norm)
            pool = pool.selecting(queries, key, indexer.weights, metadata, context.kernels)
        attended, pool = self.attend(compressed, pool, layer, pool.narrowed(metadata), context)
        return self.out(attended, context, residual=residual), pool


def build_layer(weights: Weights, config: Glm5Config, index: int) -> DecoderLayer:
    attention = SparseLatentAttention(weights / "self_attn", config, index)
    return DecoderLayer(weights, config, attention, build_mlp(weights / "mlp", config, index))
