"""A DFlash head, which drafts a whole *block* in one pass: the newest token, called the anchor, and then mask tokens.

Its KV is not of its own rows. Every layer makes keys and values of one *context*, which is `fc` of the trunk's states.
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.heads.config import DFlashConfig
from models.heads.convolution import Convolutions
from models.heads.layers import build_layers
from models.heads.vocabulary import HeadVocabulary
from models.kernels.interface import Hidden, KernelContext
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata, Rows
from models.layers.mlp import Mlp
from models.layers.norm import RmsNorm
from models.limits import PAGE_SIZE
from models.sharding import MESH_AXIS
from models.trunk import Trunk

MASK_EMBEDDING = "mask_embedding"  # The vector of a head that has its own for the mask token.


class DFlashHead(nnx.Module):
    def __init__(self, weights: Weights, config: DFlashConfig, draft_size: int) -> None:
        self.config = config
        self.kv_shape = config.kv_shape(weights.shard)
        self.query_heads = config.query_heads(weights.shard)
        self.layer_count = config.num_hidden_layers
        self.block_size = min(config.block_size, PAGE_SIZE)  # A head also drafts shorter blocks than it was trained on.
        self.context_norm = RmsNorm(
            weights / "hidden_norm", config.hidden_size, config.rms_norm_eps, config.norm_offset
        )
        self.layers = build_layers(weights, config)
        self.final_norm = RmsNorm(weights / "norm", config.hidden_size, config.rms_norm_eps, config.norm_offset)
        self.vocabulary = HeadVocabulary(weights, config, draft_size=draft_size)
        has_mask = weights.has(MASK_EMBEDDING)
        self.mask = nnx.data(weights.vector({MASK_EMBEDDING: config.hidden_size}) if has_mask else None)
        convolved = [weights / f"layers.{index}" for index in range(self.layer_count) if config.conv_kernel_size]
        size = self.block_size
        self.around_attention = nnx.List([Convolutions(own / "attention_conv", config, size) for own in convolved])
        self.around_mlp = nnx.List([Convolutions(own / "mlp_conv", config, size) for own in convolved])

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
    ) -> tuple[Hidden, Pool]:
        """The rows are whole blocks, each a chain on a branch. A row's final state is for the position after it."""
        config = self.config
        whole_blocks = self._seeing_whole_blocks(metadata.rows)
        x = self.vocabulary.embed(tokens, trunk)
        if self.mask is not None:
            x = jnp.where((tokens == config.mask_token_id)[:, None], self.mask.current, x)
        x *= config.input_embedding_scale
        for index, layer in enumerate(self.layers):
            run = self._convolved_layer if config.conv_kernel_size else layer
            own = dataclasses.replace(
                metadata,
                rows=metadata.rows if config.causal_layers[index] else whole_blocks,
                first_visible=self._first_visible(metadata.rows, config.sliding_windows[index]),
            )
            x, pool = run(x, pool, index, own, context)

        x = self.final_norm(x, context)
        if not config.sample_from_anchor:  # Each mask predicts its own token, and a block's last row is left over.
            x = jnp.roll(x.reshape(-1, self.block_size, x.shape[1]), -1, axis=1).reshape(x.shape)
        return x, pool

    def draft_logits(self, states: Hidden, trunk: Trunk, context: KernelContext) -> Float[Array, "rows draft_vocab"]:
        logits = self.vocabulary.draft_logits(states, trunk, context) * self.config.output_multiplier
        cap = self.config.final_logit_softcapping
        return cap * jnp.tanh(logits / cap) if cap else logits

    def _convolved_layer(
        self, x: Hidden, pool: Pool, index: int, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Hidden, Pool]:
        """A convolution stands between each half and its norm, and another before the residual, so neither fuses."""
        layer = self.layers[index]
        attention = layer.attention
        inputs, finish = self.around_attention[index].prepare(layer.attention_norm(x, context), context)
        attended, pool = attention.attend(attention.project(inputs, context), pool, index, metadata, context)
        x += finish(attention.out(attended, context))

        assert isinstance(layer.mlp, Mlp)
        inputs, finish = self.around_mlp[index].prepare(layer.mlp_norm(x, context), context)
        outputs = context.kernels.mlp(inputs, layer.mlp.weights, context.live)
        return x + finish(lax.psum(outputs, MESH_AXIS) if layer.mlp.partial else outputs), pool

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
