"""What every family's `config.json` has in common. Fields carry that file's names.

The fields make up the fingerprint that trained heads and packages store. Read `fingerprint.py` before changing one.
"""

import math
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from models.cache import INDEX_KEYS, KV, CacheSpec, DeltaShape, KvShape, Sparsity
from models.sharding import Shard


class Scales(NamedTuple):
    """How a family scales what enters and leaves the residual stream."""

    stream_epsilon: float  # Of the norms that read the stream.
    embedding: float = 1.0
    final_state: float = 1.0  # After the last norm, and so of the logits too.
    final_gain_offset: float = 0.0  # Added to the last norm's weights.
    boundary_state: float = 1.0  # From our stream to transformers', which is what a draft head was trained on.


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    rope_type: Literal["default", "llama3", "yarn"] = "default"
    rope_theta: PositiveFloat
    partial_rotary_factor: PositiveFloat
    # Llama 3's scaling. YaRN has `factor` and `original_max_position_embeddings` too.
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    divisors: tuple[PositiveFloat, ...] = Field(default=(), exclude=True)  # That scaling as GGUF has it.
    # YaRN, which slows the rotations that the training context saw too few turns of.
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    attn_factor: PositiveFloat = 1.0  # vLLM's, which multiplies the usual `attention_factor`.
    truncate: bool = True

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Radians per position of each rotated pair, rounded as transformers rounds them."""
        rotated = round(head_dim * self.partial_rotary_factor)
        exponents = np.arange(0, rotated, 2, dtype=np.float32) / np.float32(rotated)
        plain = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.rope_type == "default":
            return plain / np.array(self.divisors or 1, np.float32)
        if self.rope_type == "yarn":
            slowed = self._yarn_ramp(rotated)
            return (plain * (1 - slowed) + plain / self.factor * slowed).astype(np.float32)
        turns = self.original_max_position_embeddings * plain / (2 * math.pi)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return (plain * kept + plain / self.factor * (1 - kept)).astype(np.float32)

    @property
    def score_factor(self) -> float:
        """YaRN lengthens both queries and keys."""
        if self.rope_type != "yarn":
            return 1.0
        length = self.attention_factor or self.attn_factor * (1 + 0.1 * math.log(max(self.factor, 1)))
        return length**2

    def _yarn_ramp(self, rotated: int) -> np.ndarray:
        """For each pair, from 0 if it keeps its speed to 1 if it is slowed by the whole factor."""
        low = self._pair_with(self.beta_fast, rotated)
        high = self._pair_with(self.beta_slow, rotated)
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, rotated - 1)
        return np.clip((np.arange(-(-rotated // 2)) - low) / max(high - low, 1e-3), 0, 1)

    def _pair_with(self, turns: float, rotated: int) -> float:
        """The pair that makes so many turns in the original context."""
        radians_per_position = turns * 2 * math.pi / self.original_max_position_embeddings
        return rotated / 2 * math.log(radians_per_position) / -math.log(self.rope_theta)

    @model_validator(mode="after")
    def _check_yarn(self) -> Self:
        if self.rope_type != "yarn" and (self.attention_factor not in (None, 1) or self.attn_factor != 1):
            raise ValueError("attention_factor and attn_factor apply only to YaRN")
        if self.rope_type == "yarn" and self.partial_rotary_factor != 1:
            raise ValueError("YaRN is supported only over the whole head")
        if self.rope_type == "yarn" and self.rope_theta <= 1:
            raise ValueError("YaRN needs a rope_theta above 1")
        return self


def _with_yarn(fields: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    """Qwen's model cards add YaRN to a config and leave its length alone. As in vLLM, the context is the longer one."""
    length = fields.get("max_position_embeddings")
    if not isinstance(length, int):
        return fields | {"rope_parameters": rope}
    rope = {name: value for name, value in rope.items() if value is not None}
    original = rope.setdefault("original_max_position_embeddings", length)
    if isinstance(original, int) and original > 0:
        factor = rope.setdefault("factor", length / original)
        if isinstance(factor, int | float) and math.isfinite(original * factor):
            length = max(length, int(original * factor))
    return fields | {"rope_parameters": rope, "max_position_embeddings": length}


class ModelConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat
    rope_parameters: Rope
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    dtype: str = "bfloat16"

    @property
    def routing(self) -> tuple[int, int]:
        """The experts that a row picks, and how many there are."""
        return 1, 1

    @property
    def scales(self) -> Scales:
        return Scales(stream_epsilon=self.rms_norm_eps)

    @property
    def streams(self) -> int:
        """Of the residual, each as wide as the hidden size."""
        return 1

    @property
    def residual_size(self) -> int:
        """The values of a row between two layers, and so on a link."""
        return self.streams * self.hidden_size

    def has_experts(self, index: int) -> bool:
        return False

    def kv_shape(self, shard: Shard) -> KvShape:
        return KvShape(shard.heads(self.num_attention_heads, self.num_key_value_heads)[1].length, self.head_dim)

    def caches(self, layers: range, shard: Shard) -> list[CacheSpec]:
        """What a stage with these layers keeps, on one of its devices."""
        specs = []
        if attending := tuple(index for index in layers if not self.is_recurrent(index)):
            specs.append(CacheSpec(KV, self.kv_shape(shard), attending))
        if (shape := self.delta_shape(shard)) and (recurrent := tuple(filter(self.is_recurrent, layers))):
            specs += shape.caches(recurrent)
        if (sparsity := self.sparsity(shard)) and (indexing := tuple(filter(self.has_indexer, layers))):
            specs.append(CacheSpec(INDEX_KEYS, sparsity.key_shape, indexing))
        return specs

    def delta_shape(self, shard: Shard) -> DeltaShape | None:
        """Of its recurrent layers, if it has any."""
        return None

    def is_recurrent(self, index: int) -> bool:
        """Whether a layer keeps a state, and no KV."""
        return False

    def attention_output(self, index: int) -> str:
        """The name of a matrix that every layer has."""
        return f"model.layers.{index}.self_attn.o_proj.weight"

    def sparsity(self, shard: Shard) -> Sparsity | None:
        return None

    def has_indexer(self, index: int) -> bool:
        return False

    def shares_selection(self, index: int) -> bool:
        """Whether a layer attends to the positions that the layer before it did. No stage can start with it."""
        return False

    def cuts(self) -> list[int]:
        """The layers that a stage may start with, and then the model's depth."""
        return [index for index in range(self.num_hidden_layers + 1) if not self.shares_selection(index)]

    def is_sparse(self, index: int) -> bool:
        return self.has_indexer(index) or self.shares_selection(index)

    def attention_types(self) -> list[str]:
        """As transformers names them."""
        return [
            "linear_attention"
            if self.is_recurrent(n)
            else "indexed_attention"
            if self.is_sparse(n)
            else "full_attention"
            for n in range(self.num_hidden_layers)
        ]

    def query_heads(self, shard: Shard) -> int:
        return shard.heads(self.num_attention_heads, self.num_key_value_heads)[0].length

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields

    @classmethod
    def rope_defaults(cls) -> dict[str, float]:
        return {"rope_theta": 10000.0, "partial_rotary_factor": 1.0}

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Brings the spellings of older transformers to the current ones, and fills in what is derived."""
        fields = cls.respell({name: value for name, value in given.items() if value is not None})
        if "torch_dtype" in fields:
            fields.setdefault("dtype", fields["torch_dtype"])
        heads = fields.get("num_attention_heads")
        hidden = fields.get("hidden_size")
        if isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
            fields.setdefault("num_key_value_heads", heads)
            fields.setdefault("head_dim", hidden // heads)
        rope: dict[str, Any] = cls.rope_defaults()
        if isinstance(fields.get("rotary_dim"), int) and fields.get("head_dim"):
            rope["partial_rotary_factor"] = fields["rotary_dim"] / fields["head_dim"]
        rope |= {name: fields[name] for name in rope if name in fields}
        rope |= fields.get("rope_scaling", {}) | fields.get("rope_parameters", {})
        rope.setdefault("rope_type", rope.pop("type", "default"))
        if rope["rope_type"] == "yarn":
            return _with_yarn(fields, rope)
        return fields | {"rope_parameters": rope}

    @model_validator(mode="after")
    def _check_picks(self) -> Self:
        top_k, experts = self.routing
        if top_k > experts:
            raise ValueError(f"num_experts_per_tok exceeds the {experts} experts")
        return self

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if 2 * len(self.rope_parameters.frequencies(self.head_dim)) > self.head_dim:
            raise ValueError("the rotated features do not fit in head_dim")
        return self
