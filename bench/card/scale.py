"""What is run on a card, and the miniature of it that the emulator can finish."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from bench.fixtures.released import DENSE, RELEASED
from models.quant.formats import FORMATS

MINIMAX = "minimax-m2.7"
FLASH = "glm-4.7-flash"
MAIN_FORMATS = "Q4_K", "FP8", "BF16"


class Shape(NamedTuple):
    """Of a window of one sequence."""

    rows: int
    context: int


@dataclasses.dataclass(frozen=True)
class Scale:
    models: Mapping[str, Mapping[str, Any]]  # The fields of each config.json.
    main_formats: tuple[str, ...]  # Timed in every model, and at every shape.
    other_formats: tuple[str, ...]  # Timed in MiniMax, at the short context.
    decode_rows: tuple[int, ...]
    prompt_rows: int
    streamed_rows: tuple[int, ...]  # Of prompts whose experts come from RAM.
    short_context: int
    long_context: int
    depth: int  # Layers. Between two reads of a weight, more must be read than any card's L2 holds.
    passes: int  # Through the layers in one timed graph, so that launching it costs little.
    hand_overs: int  # To the CPU's experts, likewise.
    repeats: int
    reply_tokens: int


FULL = Scale(
    models={name: RELEASED[name] for name in DENSE},
    main_formats=MAIN_FORMATS,
    other_formats=tuple(name for name in FORMATS if name not in (*MAIN_FORMATS, "F32")),
    decode_rows=(1, 8, 24, 64),
    prompt_rows=2048,
    streamed_rows=(2048, 4096),
    short_context=1000,
    long_context=30000,
    depth=4,  # One row reads about 40 MB of a layer of Flash, and an L2 has up to 128.
    passes=6,
    hand_overs=128,
    repeats=7,
    reply_tokens=256,
)

_SMALL = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 512, "num_experts_per_tok": 2}
_SMALL_MINIMAX = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
_SMALL_FLASH = {"num_hidden_layers": 3, "num_attention_heads": 2, "n_routed_experts": 4, "moe_intermediate_size": 64}
_SMALL_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
MINIATURE = Scale(
    models={
        MINIMAX: RELEASED[MINIMAX] | _SMALL | _SMALL_MINIMAX,
        FLASH: RELEASED[FLASH] | _SMALL | _SMALL_FLASH | _SMALL_LATENT,
    },
    main_formats=("Q4_K",),
    other_formats=("FP8",),
    decode_rows=(1, 8),
    prompt_rows=24,
    streamed_rows=(24,),
    short_context=8,
    long_context=70,
    depth=2,
    passes=1,
    hand_overs=2,
    repeats=1,
    reply_tokens=6,
)
