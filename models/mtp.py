"""A multi-token-prediction head: one more layer that guesses the token after next.

Its row i pairs the trunk's state h[i-1] with token x[i], and gives a state g[i] that stands in for
h[i]. Fed its own g and its own guess, it guesses again. A row depends on no later token, so the head's
KV can use the trunk's pages and slots.
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.kernels.backend import Live
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.layers.decoder import DecoderLayer
from models.layers.linear import Linear
from models.layers.mlp import Mlp
from models.layers.norm import RmsNorm

NEVER = -1e30  # The logit of a token outside the draft vocabulary. The sampler takes -inf for a fault.


class MtpHead(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, width: int | None = None) -> None:
        """With no `width` the layer is the family's own, as GLM ships it; otherwise it has a dense MLP that wide."""
        hidden, epsilon = config.hidden_size, config.rms_norm_eps
        self.token_norm = RmsNorm(weights / "enorm", hidden, epsilon)
        self.state_norm = RmsNorm(weights / "hnorm", hidden, epsilon)
        self.join = Linear(weights, 2 * hidden, {"eh_proj": hidden})
        if width is None:
            self.layer = config.layer(weights, config.num_hidden_layers)
        else:
            attention = config.head_attention(weights / "self_attn")
            self.layer = DecoderLayer(weights, config, attention, Mlp(weights / "mlp", hidden, width))
        self.final_norm = RmsNorm(weights / "shared_head.norm", hidden, epsilon)

    def pair(
        self, embedded: Float[Array, "rows hidden"], before: Float[Array, "rows hidden"], live: Live
    ) -> Float[Array, "rows hidden"]:
        return self.join(
            jnp.concatenate([self.token_norm(embedded, live), self.state_norm(before, live)], axis=1), live
        )

    def __call__(
        self,
        embedded: Float[Array, "rows hidden"],
        before: Float[Array, "rows hidden"],
        turns: Float[Array, "rows 2 pairs"],
        pool: Pool,
        rows: Rows,
    ) -> tuple[Float[Array, "rows hidden"], Pool]:
        rows = dataclasses.replace(rows, skip_first=True)
        x, pool = self.layer(self.pair(embedded, before, rows.live), turns, pool, jnp.int32(0), rows)
        return self.final_norm(x, rows.live), pool


class DraftVocabulary(nnx.Module):
    """The trunk's head cut down to the likeliest tokens: reading all of it would be most of a guess's cost."""

    def __init__(self, weights: Weights, config: ModelConfig, size: int) -> None:
        self.head = Linear(weights, config.hidden_size, {"draft_head": size}, care="high")
        self.tokens, self.size = nnx.Variable(weights.vector({"draft_tokens": size})), config.vocab_size

    def __call__(self, states: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows vocab"]:
        return (
            jnp.full((len(states), self.size), NEVER).at[:, self.tokens[...].astype(int)].set(self.head(states, live))
        )
