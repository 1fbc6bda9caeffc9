"""The settings of an EAGLE-3 or DFlash head, whichever format they were read from."""

import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from models.config import ModelConfig, Rope


class HeadRope(Rope):
    """A head may have YaRN, which slows the rotations that its training context saw too few turns of."""

    rope_type: Literal["default", "llama3", "yarn"] = "default"  # type: ignore[assignment]
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    truncate: bool = True

    def frequencies(self, head_dim: int) -> np.ndarray:
        if self.rope_type != "yarn":
            return super().frequencies(head_dim)
        plain = Rope(rope_theta=self.rope_theta, partial_rotary_factor=1).frequencies(head_dim)
        low = self._pair_with(self.beta_fast, head_dim)
        high = self._pair_with(self.beta_slow, head_dim)
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, head_dim - 1)
        slowed = np.clip((np.arange(len(plain)) - low) / max(high - low, 1e-3), 0, 1)
        return (plain * (1 - slowed) + plain / self.factor * slowed).astype(np.float32)

    @property
    def score_factor(self) -> float:
        """YaRN lengthens both queries and keys."""
        if self.rope_type != "yarn":
            return 1.0
        length = self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))
        return length**2

    def _pair_with(self, turns: float, head_dim: int) -> float:
        """The pair that makes so many turns in the original context."""
        radians_per_position = turns * 2 * math.pi / self.original_max_position_embeddings
        return head_dim / 2 * math.log(radians_per_position) / -math.log(self.rope_theta)

    @model_validator(mode="after")
    def _check_yarn(self) -> Self:
        if self.rope_type == "yarn" and self.partial_rotary_factor != 1:
            raise ValueError("YaRN is supported only over the whole head")
        return self


class HeadConfig(ModelConfig):
    """The fields of its decoder layers, and how it meets the trunk."""

    rope_parameters: HeadRope
    max_position_embeddings: PositiveInt = 2048  # Only the trunk's limits the context.
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    qk_norm: bool = False
    target_hidden_size: PositiveInt
    boundaries: tuple[NonNegativeInt, ...]  # The layers of the trunk whose inputs it reads.
    sliding_windows: tuple[PositiveInt | None, ...]  # For each of its layers.

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"target_hidden_size": fields.get("hidden_size")} | fields

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.sliding_windows) != self.num_hidden_layers:
            raise ValueError("layer_types does not have an entry for each layer")
        return self


class Eagle3Config(HeadConfig):
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # One norm over all the states.
    fc_norm: bool = False  # A norm for each.
    norm_output: bool = False  # The next draft reads the normalised state.

    @model_validator(mode="after")
    def _check_norms(self) -> Self:
        if self.norm_before_fc and self.fc_norm:
            raise ValueError("norm_before_fc and fc_norm cannot go together")
        return self


class DFlashConfig(HeadConfig):
    block_size: PositiveInt = 16
    mask_token_id: NonNegativeInt
    causal_layers: tuple[bool, ...]  # In the others, a row sees its whole block.
    windows_end_at_anchor: bool = False  # Every row of a block sees the same context, as speculators trains them.
    sample_from_anchor: bool = False  # A row predicts the token after its own.
    input_embedding_scale: PositiveFloat = 1.0
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_block(self) -> Self:
        if self.block_size < 2:
            raise ValueError("a block of one row drafts nothing")
        if self.mask_token_id >= self.vocab_size:
            raise ValueError("mask_token_id is outside the vocabulary")
        if any(window and window < self.block_size for window in self.sliding_windows):
            raise ValueError("sliding_window is shorter than block_size")
        return self
