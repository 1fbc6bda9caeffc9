"""A head's two ends: its own embedding and output matrix where it has them, and otherwise the trunk's."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.kernels.interface import Hidden, KernelContext
from models.layers.linear import Linear, Vocabulary
from models.trunk import Trunk

NEVER = -1e30  # The logit of a token outside the draft vocabulary. The sampler takes -inf for a fault.
DRAFT_TOKENS = "draft_tokens"  # The tensor that has the trunk's id for each row of a reduced output matrix.


class HeadVocabulary(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, output: str = "lm_head", draft_size: int = 0) -> None:
        """With a `draft_size`, the output matrix has only the likeliest tokens: all would be most of a draft's cost."""
        self.size = config.vocab_size
        hidden = config.hidden_size
        has_embedding = weights.has("embed_tokens.weight")
        has_output = weights.has(f"{output}.weight")
        self.embedding = (
            Vocabulary(weights, "embed_tokens", self.size, hidden, is_head=False) if has_embedding else None
        )
        self.output = (
            Linear(weights, hidden, {output: draft_size or self.size}, precision="high") if has_output else None
        )
        self.tokens = nnx.data(weights.vector({DRAFT_TOKENS: draft_size}) if draft_size else None)

    def embed(self, tokens: Int[Array, "rows"], trunk: Trunk) -> Hidden:
        """As the matrix has them, without any multiplier of the trunk's."""
        embedding = trunk.embedding if self.embedding is None else self.embedding
        assert embedding is not None
        return embedding.embed(tokens)

    def draft_logits(self, states: Hidden, trunk: Trunk, context: KernelContext) -> Float[Array, "rows draft_vocab"]:
        return trunk.logits(states, context) if self.output is None else self.output(states, context)

    def spread(self, logits: Float[Array, "rows draft_vocab"]) -> Float[Array, "rows vocab"]:
        """Each logit under the trunk's id for its token, where it meets the trunk's noise and penalties."""
        if self.tokens is None:
            return logits
        nothing = jnp.full((len(logits), self.size), NEVER)
        return nothing.at[:, self.tokens.current.astype(int)].set(logits)
