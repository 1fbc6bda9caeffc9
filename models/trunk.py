"""A run of a model's layers: the embedding too if it starts the model, and the head if it ends it."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.kernels.attention import rotary_turns
from models.kernels.backend import Live
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.layers.linear import Vocabulary
from models.layers.norm import RmsNorm
from models.layers.stack import Layers


class Trunk(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, layers: range, embeds: bool = False) -> None:
        """`embeds` asks for the embedding wherever the layers are, for an MTP head."""
        self.config = config
        self.first, self.last = layers.start == 0, layers.stop == config.num_hidden_layers
        hidden, vocab, tied = config.hidden_size, config.vocab_size, config.tie_word_embeddings
        is_head = self.last and tied
        has_embedding = embeds or self.first or is_head
        self.embedding = (
            Vocabulary(weights, "model.embed_tokens", vocab, hidden, is_head=is_head) if has_embedding else None
        )
        self.layers = Layers(weights, config, layers)
        self.final_norm = RmsNorm(weights / "model.norm", hidden, config.rms_norm_eps) if self.last else None
        self.head = Vocabulary(weights, "lm_head", vocab, hidden, is_head=True) if self.last and not tied else None

    def embed(self, tokens: Int[Array, "rows"]) -> Float[Array, "rows hidden"]:
        assert self.embedding is not None
        return self.embedding.embed(tokens)

    def turns(self, rows: Rows) -> Float[Array, "rows 2 pairs"]:
        return rotary_turns(jnp.asarray(self.config.rope_parameters.frequencies(self.config.head_dim)), rows)

    def __call__(
        self, x: Float[Array, "rows hidden"], pool: Pool, rows: Rows
    ) -> tuple[Float[Array, "rows hidden"], Pool]:
        """Returns the residual stream or, at the model's end, the normalised state that the head reads."""
        x, pool = self.layers(x, self.turns(rows), pool, rows)
        return x if self.final_norm is None else self.final_norm(x, rows.live), pool

    def logits(self, states: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows vocab"]:
        head = self.embedding if self.head is None else self.head
        assert head is not None
        return head.logits(states, live)
