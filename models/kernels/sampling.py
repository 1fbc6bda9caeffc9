"""The sampler's inputs and results. The next token is argmax(filtered logits + Gumbel noise).

The noise is a hash of the lane's key, the new token's position and its id, so a position's token is
the same whenever and in whatever window it is computed. The steps run in transformers' order: bias,
penalties, grammar, temperature, top-k, top-p, min-p. Tokens that tie at a filter's edge are all kept.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from models.cache import HISTORY, CacheSpec, Line
from models.kernels.storage import floats, integers
from models.limits import MAX_BIASES, MAX_TOP_LOGPROBS, NUM_ALTERNATIVES

# One lane's row of the settings table; `Settings` in the C++ and the CUDA. Every field is one 32-bit word.
SETTINGS = np.dtype(
    [(name, "f4") for name in ("temperature", "top_p", "min_p")]
    + [(name, "f4") for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")]
    + [(name, "i4") for name in ("top_k", "prompt_length", "logprobs", "biases")]
    + [("key_low", "u4"), ("key_high", "u4")]
)

Forbidden = Int[Array, "rows words"]  # A bit for each token that a grammar rules out, lowest first.


class Lanes(NamedTuple):
    """How each lane samples."""

    settings: UInt32[Array, "lanes words"]
    bias_tokens: Int[Array, "lanes biases"]
    bias_values: Float[Array, "lanes biases"]


# What the sampler keeps. Those by lane are named as the fields of `Lanes`.
SAMPLER_CACHES = (
    CacheSpec(HISTORY, Line((), "int32"), holds_drafts=True),
    CacheSpec("settings", Line((SETTINGS.itemsize // 4,), "uint32"), kept_by="lane"),
    CacheSpec("bias_tokens", Line((MAX_BIASES,), "int32"), kept_by="lane"),
    CacheSpec("bias_values", Line((MAX_BIASES,), "float32"), kept_by="lane"),
)


class Sampled(NamedTuple):
    """Logprobs are the model's own, and valid for lanes that ask. NaN marks a row with non-finite logits."""

    tokens: Int[Array, "rows"]
    logprobs: Float[Array, "rows"]
    top_tokens: Int[Array, "rows top"]
    top_logprobs: Float[Array, "rows top"]
    confidences: Float[Array, "rows"]  # The winner's share of a softmax over the final scores, noise included.
    alternatives: Int[Array, "rows alternatives"]  # The next best by those scores.
    alternative_confidences: Float[Array, "rows alternatives"]
    ranks: Int[Array, "rows"]  # The winner's place among the model's own logits, from 1. Valid where logprobs are.

    @staticmethod
    def shapes(rows: int, vocabulary: int) -> dict[str, Any]:
        """Of each field, in order."""
        top = min(MAX_TOP_LOGPROBS, vocabulary)
        return {
            "tokens": integers(rows),
            "logprobs": floats(rows),
            "top_tokens": integers(rows, top),
            "top_logprobs": floats(rows, top),
            "confidences": floats(rows),
            "alternatives": integers(rows, NUM_ALTERNATIVES),
            "alternative_confidences": floats(rows, NUM_ALTERNATIVES),
            "ranks": integers(rows),
        }
