"""The bodies of the two completion routes. Unknown fields pass; known ones that we cannot honour are refused."""

import json
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator

from engine.errors import RequestError, first_fault
from engine.sampling import Sampling
from engine.speculation.config import Speculation
from models.limits import MAX_TOP_LOGPROBS

MAX_CHOICES = 16


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TextPart(BaseModel):
    text: str


class Prediction(BaseModel):
    type: Literal["content"] = "content"
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    # Each with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    speculation: Speculation | None = None
    cache_salt: str | None = None
    prediction: Prediction | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise RequestError(None, f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise RequestError(None, "the body is not a JSON object")
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.UNSUPPORTED.items():
            if name in fields and fields[name] not in harmless:
                raise RequestError(name, "this server does not support it")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise RequestError(*first_fault(error)) from None

    def sampling(self, **own: Any) -> Sampling:
        given = {name: value for name, value in (self.model_extra or {}).items() if name in Sampling.model_fields}
        try:
            return Sampling(**given | own)
        except ValidationError as error:
            raise RequestError(*first_fault(error)) from None


class ChatBody(Body):
    UNSUPPORTED = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "audio": (),
    }

    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] = {}
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def sampling(self, **own: Any) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "it needs logprobs to be true")
        if self.max_completion_tokens:
            own["max_tokens"] = self.max_completion_tokens
        return super().sampling(logprobs=self.top_logprobs if self.logprobs else None, **own)


class TextBody(Body):
    UNSUPPORTED = {"echo": (False,), "suffix": ("",), "best_of": (1,)}

    prompt: str | list[StrictInt]
    max_tokens: int = Field(default=16, ge=1)  # OpenAI's default on this route.

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(type(item) is int for item in prompt)):
            raise ValueError("give one prompt, as a string or a list of token ids")
        return prompt

    def sampling(self, **own: Any) -> Sampling:
        return super().sampling(max_tokens=self.max_tokens, **own)
