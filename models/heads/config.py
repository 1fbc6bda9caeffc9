"""The settings of a published head, whichever format they were read from. DSpark and DFlash 2 are DFlash with more."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from models.config import ModelConfig

# A head's identity names its KV on disk. These settings are newer than some such KV, and count only where they are set.
NEWER_SETTINGS = ("use_gemma_norm", "clamped_swiglu", "swiglu_", "conv_", "selector_", "markov_")


class HeadConfig(ModelConfig):
    """The fields of its decoder layers, and how it meets the trunk."""

    max_position_embeddings: PositiveInt = 2048  # Only the trunk's limits the context.
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    qk_norm: bool = False
    target_hidden_size: PositiveInt
    boundaries: tuple[NonNegativeInt, ...]  # The layers of the trunk whose inputs it reads.
    sliding_windows: tuple[PositiveInt | None, ...]  # For each of its layers.
    # As MiniMax-M3's own layers have them: norms that scale by 1 + w, and a clamped SwiGLU.
    use_gemma_norm: bool = False
    clamped_swiglu: bool = False
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    @property
    def norm_offset(self) -> float:
        return 1.0 if self.use_gemma_norm else 0.0

    def settings(self) -> str:
        """All that decides its maths."""
        fields = type(self).model_fields
        newer = [name for name in fields if name.startswith(NEWER_SETTINGS)]
        unset = {name for name in newer if getattr(self, name) == fields[name].default}
        return self.model_dump_json(exclude={"dtype", *unset})

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("hidden_act") == "swigluoai":
            fields = fields | {"hidden_act": "silu", "clamped_swiglu": True}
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

    @property
    def kind(self) -> str:
        return "EAGLE-3"

    @model_validator(mode="after")
    def _check_norms(self) -> Self:
        if self.norm_before_fc and self.fc_norm:
            raise ValueError("norm_before_fc and fc_norm cannot go together")
        if self.use_gemma_norm:
            raise ValueError("an EAGLE-3 head with use_gemma_norm is not supported")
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
    # DFlash 2's convolutions and its selector.
    conv_kernel_size: NonNegativeInt = 0
    conv_group_size: PositiveInt = 16
    selector_rank: NonNegativeInt = 0
    selector_top_k: PositiveInt = 16
    # DSpark's bias.
    markov_rank: NonNegativeInt = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"

    @property
    def kind(self) -> str:
        return "DSpark" if self.markov_rank else "DFlash 2" if self.selector_rank else "DFlash"

    @property
    def scores_again(self) -> bool:
        """Whether a row's logits depend on the token before it."""
        return bool(self.markov_rank or self.selector_rank)

    @model_validator(mode="after")
    def _check_scoring(self) -> Self:
        if self.markov_rank and self.selector_rank:
            raise ValueError("markov_rank and selector_rank cannot go together")
        if self.selector_rank and self.selector_top_k > self.vocab_size:
            raise ValueError("selector_top_k exceeds the vocabulary")
        if self.conv_kernel_size and self.hidden_size % self.conv_group_size:
            raise ValueError("conv_group_size does not divide hidden_size")
        if self.conv_kernel_size > self.block_size:
            raise ValueError("conv_kernel_size exceeds block_size")
        return self

    @model_validator(mode="after")
    def _check_block(self) -> Self:
        if self.block_size < 2:
            raise ValueError("a block of one row drafts nothing")
        if self.mask_token_id >= self.vocab_size:
            raise ValueError("mask_token_id is outside the vocabulary")
        if any(window and window < self.block_size for window in self.sliding_windows):
            raise ValueError("sliding_window is shorter than block_size")
        return self
