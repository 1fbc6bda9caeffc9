"""The one configuration that the flags, the request field and the Python API all build."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeInt, field_validator, model_validator

from engine.config.options import option
from engine.window import MAX_WINDOW_DRAFTS

Strategy = Literal["auto", "off", "ngram", "mtp", "mtp-ngram", "draft"]
Location = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]

DEFAULTS = {
    "window": MAX_WINDOW_DRAFTS,
    "fixed_window": False,
    "max_in_flight": 8,
    "ngram_size": 32,
    "ngram_min_match": 1,
}
_WINDOW = {"window", "fixed_window"}
_HEAD = {"draft_head", "draft_boundaries"}
_NGRAM = {"max_in_flight", "ngram_size", "ngram_min_match"}
KNOBS: dict[Strategy, set[str]] = {
    "auto": _WINDOW | _NGRAM | _HEAD | {"draft_model"},
    "off": set(),
    "ngram": _WINDOW | _NGRAM,
    "mtp": _WINDOW | _HEAD,  # Its drafts come with outputs, so it has none to send behind a window.
    "mtp-ngram": _WINDOW | _NGRAM | _HEAD,
    "draft": _WINDOW | _NGRAM | {"draft_model"},
}


def _knob(name: str, text: str) -> str:
    return f"{text} (default: {DEFAULTS[name]})"


class Speculation(BaseModel):
    """A knob left as None takes the server's value, or else its default."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    strategy: Strategy = option("auto", None, "auto is the best of what is loaded")
    window: int | None = option(None, "N", _knob("window", "the most draft tokens in a window"), ge=1)
    fixed_window: bool | None = option(None, None, "send the likeliest chain, whatever it costs")
    max_in_flight: int | None = option(
        None, "N", _knob("max_in_flight", "the most windows in flight for one request"), ge=1, le=64
    )
    ngram_size: int | None = option(None, "N", _knob("ngram_size", "the longest suffix matched"), ge=1, le=1024)
    ngram_min_match: int | None = option(None, "N", _knob("ngram_min_match", "the shortest match that may draft"), ge=1)
    draft_head: Location | None = option(
        None, "HEAD", "an MTP, EAGLE-3, DFlash, DFlash 2 or DSpark head: a folder, a Hugging Face id or a GGUF file"
    )
    draft_boundaries: tuple[NonNegativeInt, ...] | None = option(
        None,
        "N,…",
        "the layers, from 0, whose inputs a head other than MTP reads (default: as its config says)",
        min_length=1,
    )
    draft_model: Location | None = option(None, "MODEL", "a small model with the same tokenizer, run on stage 0")

    @classmethod
    def auto(cls, **knobs: Any) -> Self:
        return cls(strategy="auto", **knobs)

    @classmethod
    def off(cls) -> Self:
        return cls(strategy="off")

    @classmethod
    def ngram(cls, **knobs: Any) -> Self:
        return cls(strategy="ngram", **knobs)

    @classmethod
    def mtp(cls, draft_head: str | os.PathLike[str] | None = None, **knobs: Any) -> Self:
        return cls.model_validate({"strategy": "mtp", "draft_head": draft_head, **knobs})

    @classmethod
    def mtp_ngram(cls, draft_head: str | os.PathLike[str] | None = None, **knobs: Any) -> Self:
        return cls.model_validate({"strategy": "mtp-ngram", "draft_head": draft_head, **knobs})

    @classmethod
    def draft(cls, draft_model: str | os.PathLike[str] | None = None, **knobs: Any) -> Self:
        return cls.model_validate({"strategy": "draft", "draft_model": draft_model, **knobs})

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"strategy": given} if isinstance(given, str) else given

    @field_validator("window")
    @classmethod
    def _check_window(cls, window: int | None) -> int | None:
        if window and window > MAX_WINDOW_DRAFTS:
            raise ValueError(f"the widest compiled window holds {MAX_WINDOW_DRAFTS} draft tokens, not {window}")
        return window

    @model_validator(mode="after")
    def _check_knobs(self) -> Self:
        if foreign := sorted(self.knobs.keys() - KNOBS[self.strategy]):
            raise ValueError(f"the strategy {self.strategy} has no {foreign[0]}")
        if self.ngram_size and self.ngram_min_match and self.ngram_min_match > self.ngram_size:
            raise ValueError(f"ngram_min_match ({self.ngram_min_match}) is above ngram_size ({self.ngram_size})")
        return self

    @property
    def knobs(self) -> dict[str, Any]:
        """The knobs that were set."""
        return self.model_dump(exclude={"strategy"}, exclude_none=True)
