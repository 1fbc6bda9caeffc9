"""What MTP and EAGLE-3 heads have in common: each drafts one token at a time, from a state and the token after it.

Row i pairs the trunk's state at i - 1 with token i, and gives a state that stands in for the trunk's at i. Fed that and
its own guess, the head guesses again. A row depends on no later token, so its KV can use the trunk's pages and slots.
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from models.cache import KvShape, Sparsity
from models.config import ModelConfig
from models.kernels.interface import Hidden, KernelContext
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata
from models.trunk import Trunk


class AutoregressiveHead(nnx.Module):
    config: ModelConfig  # For its hidden size and its RoPE.
    kv_shape: KvShape
    query_heads: int
    layer_count: int
    sparsity: Sparsity | None = None  # If its layers have indexers.

    def embed(self, tokens: Int[Array, "rows"], trunk: Trunk) -> Hidden:
        raise NotImplementedError

    def __call__(
        self, embedded: Hidden, before: Hidden, pool: Pool, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Hidden, Pool]:
        """Returns the states that stand for `before` one position on."""
        raise NotImplementedError

    def logits(self, states: Hidden, trunk: Trunk, context: KernelContext) -> Float[Array, "rows vocab"]:
        raise NotImplementedError


def from_position_one(metadata: AttentionMetadata, window: int | None = None) -> AttentionMetadata:
    """Position 0 has no state before it, so later rows must not attend there."""
    positions = metadata.rows.positions  # All zero, if the rows are only being stored.
    first_visible = jnp.minimum(positions, 1)
    if window:
        first_visible = jnp.maximum(first_visible, positions + 1 - window)
    return dataclasses.replace(metadata, first_visible=first_visible)
