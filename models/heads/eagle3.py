"""An EAGLE-3 head. The state that it reads is `fc` of the trunk's at three depths, which `projection.py` works out."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.heads.autoregressive import AutoregressiveHead, from_position_one
from models.heads.config import Eagle3Config
from models.heads.layers import build_layers
from models.heads.vocabulary import HeadVocabulary
from models.kernels.interface import Hidden, KernelContext
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata
from models.layers.norm import RmsNorm
from models.trunk import Trunk


class Eagle3Head(AutoregressiveHead):
    config: Eagle3Config

    def __init__(self, weights: Weights, config: Eagle3Config, draft_size: int) -> None:
        hidden = config.hidden_size
        self.config = config
        self.kv_shape = config.kv_shape(weights.shard)
        self.query_heads = config.query_heads(weights.shard)
        self.layer_count = config.num_hidden_layers
        self.state_norm = RmsNorm(weights / "layers.0.hidden_norm", hidden, config.rms_norm_eps)
        self.layers = build_layers(weights, config, first_inputs=2 * hidden)
        self.final_norm = RmsNorm(weights / "norm", hidden, config.rms_norm_eps)
        self.vocabulary = HeadVocabulary(weights, config, draft_size=draft_size)

    def embed(self, tokens: Int[Array, "rows"], trunk: Trunk) -> Hidden:
        return self.vocabulary.embed(tokens, trunk)

    def __call__(
        self, embedded: Hidden, before: Hidden, pool: Pool, metadata: AttentionMetadata, context: KernelContext
    ) -> tuple[Hidden, Pool]:
        config = self.config
        first, *others = self.layers
        visible = [from_position_one(metadata, window) for window in config.sliding_windows]

        # The token enters only through the first layer's attention. The residual stream starts as the state.
        normed = self.state_norm(before, context)
        both = jnp.concatenate([first.attention_norm(embedded, context), normed], axis=1)
        attended, pool = first.attention.attend(first.attention.project(both, context), pool, 0, visible[0], context)
        x = first.attention.out(attended, context, residual=normed if config.norm_before_residual else before)
        x = first.mlp(x, first.mlp_norm.weights, context, x)
        for index, layer in enumerate(others, 1):
            x, pool = layer(x, pool, index, visible[index], context)
        return self.final_norm(x, context) if config.norm_output else x, pool

    def logits(self, states: Hidden, trunk: Trunk, context: KernelContext) -> Float[Array, "rows vocab"]:
        if not self.config.norm_output:
            states = self.final_norm(states, context)
        return self.vocabulary.spread(self.vocabulary.draft_logits(states, trunk, context))
