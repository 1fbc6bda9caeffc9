"""A DFlash head, which drafts a whole *block* in one pass: the newest token, called the anchor, and then mask tokens.

Its KV is not of its own rows. Every layer makes keys and values of one *context*, which is `fc` of the trunk's states.
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.heads.config import DFlashConfig
from models.heads.layers import build_layers
from models.heads.vocabulary import HeadVocabulary
from models.kernels.interface import Hidden, KernelContext
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata, Rows
from models.layers.norm import RmsNorm
from models.limits import PAGE_SIZE
from models.trunk import Trunk


class DFlashHead(nnx.Module):
    def __init__(self, weights: Weights, config: DFlashConfig, draft_size: int) -> None:
        self.config = config
        self.kv_shape = config.kv_shape(weights.shard)
        self.query_heads = config.query_heads(weights.shard)
        self.layer_count = config.num_hidden_layers
        self.block_size = min(config.block_size, PAGE_SIZE)  # A head also drafts shorter blocks than it was trained on.
        self.context_norm = RmsNorm(weights / "hidden_norm", config.hidden_size, config.rms_norm_eps)
        self.layers = build_layers(weights, config)
        self.final_norm = RmsNorm(weights / "norm", config.hidden_size, config.rms_norm_eps)
        self.vocabulary = HeadVocabulary(weights, config, draft_size=draft_size)

    def store_context(self, states: Hidden, pool: Pool, metadata: AttentionMetadata, context: KernelContext) -> Pool:
        normed = self.context_norm(states, context)
        metadata = metadata.storing_only()
        for index, layer in enumerate(self.layers):
            _, pool = layer.attention.attend(layer.attention.project(normed, context), pool, index, metadata, context)
        return pool

    def block_tokens(self, anchors: Int[Array, "blocks"]) -> Int[Array, "blocks*block_size"]:
        masks = jnp.full((len(anchors), self.block_size), self.config.mask_token_id)
        return masks.at[:, 0].set(anchors).ravel()

    def __call__(
        self, tokens: Int[Array, "rows"], pool: Pool, metadata: AttentionMetadata, trunk: Trunk, context: KernelContext
    ) -> tuple[Float[Array, "rows vocab"], Pool]:
        """The rows are whole blocks, each a chain on a branch. A row's logits are for the position after it."""
        config = self.config
        whole_blocks = self._seeing_whole_blocks(metadata.rows)
        x = self.vocabulary.embed(tokens, trunk) * config.input_embedding_scale
        for index, layer in enumerate(self.layers):
            own = dataclasses.replace(
                metadata,
                rows=metadata.rows if config.causal_layers[index] else whole_blocks,
                first_visible=self._first_visible(metadata.rows, config.sliding_windows[index]),
            )
            x, pool = layer(x, pool, index, own, context)

        x = self.final_norm(x, context)
        if not config.sample_from_anchor:  # Each mask predicts its own token, and a block's last row is left over.
            x = jnp.roll(x.reshape(-1, self.block_size, x.shape[1]), -1, axis=1).reshape(x.shape)
        logits = self.vocabulary.draft_logits(x, trunk, context) * config.output_multiplier
        if cap := config.final_logit_softcapping:
            logits = cap * jnp.tanh(logits / cap)
        return self.vocabulary.spread(logits), pool

    def _offsets(self, rows: Rows) -> Int[Array, "rows"]:
        return jnp.arange(len(rows.positions)) % self.block_size

    def _seeing_whole_blocks(self, rows: Rows) -> Rows:
        """Attention in both directions, from causal kernels.

        A kernel stores all rows before any attends, and attention does not depend on the order of its keys. So each
        row poses as its block's last, with the two slots swapped in its ancestors. RoPE keeps the true positions.
        """
        last_positions = rows.positions + self.block_size - 1 - self._offsets(rows)
        own = (rows.positions - rows.paged)[:, None]
        last = (last_positions - rows.paged)[:, None]
        places = jnp.arange(rows.ancestors.shape[1])
        swapped = jnp.where(places == own, last, jnp.where(places == last, own, places))
        ancestors = jnp.take_along_axis(rows.ancestors, swapped, axis=1, mode="clip")
        return rows._replace(positions=last_positions, ancestors=ancestors)

    def _first_visible(self, rows: Rows, window: int | None) -> Int[Array, "rows"] | None:
        if window is None:
            return None
        ends = rows.positions - self._offsets(rows) if self.config.windows_end_at_anchor else rows.positions + 1
        return jnp.maximum(ends - window, 0)
