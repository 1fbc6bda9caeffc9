"""The ways in which clients switch reasoning on and off, or limit it."""

from typing import Any, Literal

from pydantic import BaseModel, model_validator

from engine.api.json_response import Json


class Thinking(BaseModel):
    """As Anthropic's and GLM's own APIs have it."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    clear_thinking: bool | None = None
    budget_tokens: int | None = None

    @property
    def variables(self) -> Json:
        switch = {"enable_thinking": self.type != "disabled"}
        return switch | self.model_dump(include={"clear_thinking"}, exclude_none=True)


class Effort(BaseModel):
    """As /v1/responses has it, with OpenRouter's additions."""

    effort: str | None = None
    summary: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, given: Any) -> Any:
        if isinstance(given, bool):
            return {"enabled": given}
        return {"effort": given} if isinstance(given, str) else given

    @property
    def variables(self) -> Json:
        return thinks(self.effort) | ({} if self.enabled is None else {"enable_thinking": self.enabled})

    @property
    def budget(self) -> int | None:
        """One of nothing ends the reasoning even of a model whose template cannot switch it off."""
        return 0 if self.enabled is False else self.max_tokens


def thinks(effort: str | None) -> Json:
    """A template's variables for an effort."""
    return {"enable_thinking": effort not in ("none", "minimal"), "reasoning_effort": effort} if effort else {}
