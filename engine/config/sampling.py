"""How one reply is sampled, and where it ends."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt

from engine.window import LaneSettings
from models.limits import MAX_BIASES, MAX_TOP_LOGPROBS

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
COLDEST = 1e-5  # A lower temperature is greedy: dividing by it would overflow.
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def _listed_stops(stop: Any) -> Any:
    """An empty string stops nothing, as in llama-server."""
    listed = [stop] if isinstance(stop, str) else stop
    return [each for each in listed if each != ""] if isinstance(listed, list | tuple) else listed


Stops = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)], ...],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(_listed_stops),
]
TokenIds = Annotated[tuple[NonNegativeInt, ...], Field(fail_fast=True)]


class Sampling(BaseModel):
    """Of the first five fields, one left as None takes the checkpoint's default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)  # 0 and -1 keep every token.
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: Mapping[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=MAX_BIASES
    )
    seed: int | None = None
    max_tokens: int | None = Field(default=None, ge=0)  # None fills the context; 0 only reads the prompt.
    stop: Stops = ()
    stop_token_ids: TokenIds = ()  # They end a reply, even under `ignore_eos`, and add no text.
    min_tokens: int = Field(default=0, ge=0)  # Until then nothing but a limit or a complete grammar ends it.
    allowed_token_ids: TokenIds = ()  # If there are any, the reply has no others.
    thinking_token_budget: NonNegativeInt | None = None  # After so many tokens, the reasoning is closed.
    ignore_eos: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)  # How many alternatives go with each.
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)  # Likewise, for the prompt's tokens.

    def lane_settings(self, defaults: "Sampling", prompt_length: int, choice: int) -> LaneSettings:
        chosen: dict[str, Any] = dict(NEUTRAL)
        for source in defaults, self:
            chosen |= {name: value for name in NEUTRAL if (value := getattr(source, name)) is not None}
        if chosen["temperature"] < COLDEST:
            chosen["temperature"] = 0.0
        chosen["top_k"] = max(chosen["top_k"], 0)
        seed = secrets.randbits(64) if self.seed is None else self.seed
        # A stage reports a token's rank only with alternatives, so a prompt that is scored has at least one.
        for_prompt = 0 if self.prompt_logprobs is None else max(self.prompt_logprobs, 1)
        return LaneSettings(
            **chosen,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            prompt_length=prompt_length,
            logprobs=self.logprobs is not None or for_prompt > 0,
            top_logprobs=max(self.logprobs or 0, for_prompt),
            key=int.from_bytes(hashlib.sha256(f"{seed:x}/{choice}".encode()).digest()[:8], "little"),
            bias_tokens=tuple(self.logit_bias),
            bias_values=tuple(self.logit_bias.values()),
        )
