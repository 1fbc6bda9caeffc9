"""A multi-token-prediction head: one more layer of the trunk's own kind, which reads the trunk's final states."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from models.cache import Sparsity
from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.families import family_of
from models.heads.autoregressive import AutoregressiveHead, from_position_one
from models.heads.vocabulary import HeadVocabulary
from models.kernels.interface import Hidden, KernelContext
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata
from models.layers.decoder import DecoderLayer
from models.layers.linear import Linear
from models.layers.mlp import Mlp
from models.layers.norm import RmsNorm
from models.sharding import Shard
from models.trunk import Trunk


def mtp_sparsity(config: ModelConfig, shard: Shard) -> Sparsity | None:
    """Of a head whose layer is the family's own."""
    return config.sparsity(shard) if config.has_indexer(config.num_hidden_layers) else None


class MtpHead(AutoregressiveHead):
    def __init__(self, weights: Weights, config: ModelConfig, width: int | None = None, draft_size: int = 0) -> None:
        """With no `width` the layer is the family's own, as GLM ships it; otherwise it has a dense MLP that wide.

        With no `draft_size`, the trunk's output matrix gives the logits.
        """
        hidden = config.hidden_size
        family = family_of(config)
        self.config = config
        self.kv_shape = config.kv_shape(weights.shard)
        self.query_heads = config.query_heads(weights.shard)
        self.layer_count = 1
        self.sparsity = mtp_sparsity(config, weights.shard) if width is None else None
        norm = hidden, config.rms_norm_eps, config.scales.final_gain_offset if width is None else 0.0
        self.token_norm = RmsNorm(weights / "enorm", *norm)
        self.state_norm = RmsNorm(weights / "hnorm", *norm)
        self.join = Linear(weights, 2 * hidden, {"eh_proj": hidden})
        if width is None:
            self.layer = family.build_layer(weights, config, config.num_hidden_layers)
        else:
            attention = family.build_head_attention(weights / "self_attn", config)
            self.layer = DecoderLayer(weights, config, attention, Mlp(weights / "mlp", hidden, width))
        self.final_norm = RmsNorm(weights / "shared_head.norm", *norm)
        self.vocabulary = HeadVocabulary(weights, config, "draft_head", draft_size) if draft_size else None

    def embed(self, tokens: Int[Array, "rows"], trunk: Trunk) -> Hidden:
        return trunk.embed(tokens)

    def pair(self, embedded: Hidden, before: Hidden, context: KernelContext) -> Hidden:
        both = jnp.concatenate([self.token_norm(embedded, context), self.state_norm(before, context)], axis=1)
        return self.join(both, context)

    def __call__(
        self, embedded: Hidden, before: Hidden, pool: Pool, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Hidden, Pool]:
        x, pool = self.layer(self.pair(embedded, before, context), pool, 0, from_position_one(metadata), context)
        return self.final_norm(x, context), pool

    def logits(self, states: Hidden, trunk: Trunk, context: KernelContext) -> Float[Array, "rows vocab"]:
        if self.vocabulary is None:
            return trunk.logits(states, context)
        return self.vocabulary.spread(self.vocabulary.draft_logits(states, trunk, context))
