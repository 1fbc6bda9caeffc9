"""The settings of an EAGLE-3 or DFlash head, whichever format they were read from."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from models.config import ModelConfig


class HeadConfig(ModelConfig):
    """The fields of its decoder layers, and how it meets the trunk."""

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
