"""A run of a model's layers: the embedding too if it starts the model, and the head if it ends it."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.errors import ModelError
from models.families import family_of
from models.kernels.interface import Hidden, KernelContext, Kernels
from models.kernels.rows import AttentionMetadata, Rows, Selection
from models.layers.linear import Vocabulary
from models.layers.norm import RmsNorm
from models.layers.pools import Pools
from models.layers.sparse import IndexedPool
from models.layers.stack import Layers


class Trunk(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, layers: range, embeds: bool = False) -> None:
        """`embeds` asks for the embedding wherever the layers are, for a draft head."""
        if config.shares_selection(layers.start):
            raise ModelError(f"a stage cannot start with layer {layers.start}, which uses an earlier layer's selection")
        self.config = config
        self.first_layer = layers.start
        self.first = layers.start == 0
        self.last = layers.stop == config.num_hidden_layers
        self.kv_shape = config.kv_shape(weights.shard)
        self.sparsity = config.sparsity(weights.shard)
        self.caches = tuple(config.caches(layers, weights.shard))
        self.query_heads = config.query_heads(weights.shard)

        def vocabulary(name: str, is_head: bool) -> Vocabulary:
            return Vocabulary(weights, name, config.vocab_size, config.hidden_size, is_head=is_head)

        embedding_is_head = self.last and config.tie_word_embeddings
        has_embedding = embeds or self.first or embedding_is_head
        self.embedding = vocabulary("model.embed_tokens", embedding_is_head) if has_embedding else None
        self.layers = Layers(weights, config, layers, family_of(config).build_layer)
        norm = config.hidden_size, config.scales.stream_epsilon, config.scales.final_gain_offset
        self.final_norm = RmsNorm(weights / "model.norm", *norm) if self.last else None
        self.head = vocabulary("lm_head", True) if self.last and not embedding_is_head else None

    def embed(self, tokens: Int[Array, "rows"]) -> Hidden:
        assert self.embedding is not None
        return _scaled(self.embedding.embed(tokens), self.config.scales.embedding)

    def residual_of(self, tokens: Int[Array, "rows"]) -> Hidden:
        """What enters the first layer."""
        return jnp.tile(self.embed(tokens), (1, self.config.streams))

    def attention_metadata(self, rows: Rows, kernels: Kernels) -> AttentionMetadata:
        frequencies = self.config.rope_parameters.frequencies(self.config.head_dim)
        return kernels.attention_metadata(rows, frequencies, self.kv_shape, self.query_heads)

    def __call__(
        self,
        x: Hidden,
        pools: Pools,
        metadata: AttentionMetadata,
        context: KernelContext,
        residual_dtype: str = "float32",
    ) -> tuple[Hidden, Pools]:
        """Returns the residual stream or, at the model's end, the normalised state that the head reads."""
        x, pools, _ = self.with_states(x, pools, metadata, context, boundaries=(), residual_dtype=residual_dtype)
        return x, pools

    def with_states(
        self,
        x: Hidden,
        pools: Pools,
        metadata: AttentionMetadata,
        context: KernelContext,
        boundaries: Sequence[int],
        residual_dtype: str = "float32",
        normed_end: bool = True,
    ) -> tuple[Hidden, Pools, list[Hidden]]:
        """Also the state at each of these boundaries, which ascend: transformers' `hidden_states[boundary]`.

        Without `normed_end`, the state after the last layer is the residual stream too.
        """
        depth = self.config.num_hidden_layers
        tapped = [boundary - self.first_layer for boundary in boundaries if boundary < depth]
        if self.sparsity and isinstance(pool := pools.attention, IndexedPool):  # The loop carries one from its start.
            pools = pools._replace(
                attention=dataclasses.replace(pool, selection=Selection.empty(len(x), self.sparsity))
            )
        x, pools, taps = self.layers(x, pools, metadata, context, tapped, residual_dtype)
        scales = self.config.scales
        states = [] if taps is None else [_scaled(self._merged(tap), scales.boundary_state) for tap in taps[:-1]]
        if self.final_norm is None:
            return x, pools, states
        x = self._merged(x)
        normed = self.final_norm(x, context)
        if depth in boundaries:
            states.append(normed if normed_end else _scaled(x, scales.boundary_state))
        return _scaled(normed, scales.final_state), pools, states

    def logits(self, states: Hidden, context: KernelContext) -> Float[Array, "rows vocab"]:
        head = self.embedding if self.head is None else self.head
        assert head is not None
        return head.logits(states, context)

    def _merged(self, x: Hidden) -> Hidden:
        """The mean of the residual's streams, added in order."""
        first, *others = jnp.split(x, self.config.streams, axis=1)
        return _scaled(sum(others, first), 1 / self.config.streams)


def _scaled(x: Hidden, factor: float) -> Hidden:
    return x if factor == 1 else x * factor
