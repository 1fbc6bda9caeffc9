"""What all bodies and writers have in common. Unknown fields pass; known ones that we cannot honour are refused."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from engine.api.guided import guided_form
from engine.api.json_response import Json as Json
from engine.api.json_response import compact_json as compact_json
from engine.api.reading import read_fields
from engine.api.reasoning import Effort, Thinking, thinks
from engine.chat.grammars.forms import Form, form_of, only_form
from engine.chat.prompts.prompter import Prompt, Prompter
from engine.config.sampling import Sampling
from engine.config.speculation import Speculation
from engine.errors import RequestError, first_fault
from engine.text.generation import Piece
from engine.tokenizer import Tokenizer

Events = Iterator[str]
Member = TypeVar("Member")
Items = Annotated[list[Member], Field(fail_fast=True)]  # Only the first fault is told, so no more are collected.

UNSET = -1  # For llama-server a limit or a seed of -1 is none.
Limit = Annotated[PositiveInt | None, BeforeValidator(lambda limit: None if limit == UNSET else limit)]
# Other servers' names for the fields of `Sampling`.
SYNONYMS = {
    "n_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "reasoning_budget": "thinking_token_budget",
}

AsText = BeforeValidator(lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content)


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"] = "text"
    text: str


Texts = Annotated[Items[TextPart], AsText]


def text_of(parts: Sequence[TextPart], between: str = "") -> str:
    return between.join(part.text for part in parts)


class Prediction(BaseModel):
    type: Literal["content"] = "content"
    content: Texts


class Writer(Protocol):
    """A request's replies in one protocol: as the events of a stream, or whole."""

    def opening(self) -> Events: ...

    def piece(self, index: int, piece: Piece) -> Events: ...

    def idle(self) -> Events:
        """Something that says nothing. Clients do not count SSE's comments as activity."""

    def closing(self) -> Events: ...

    def failure(self, error: Exception) -> Events: ...

    def whole(self, replies: Sequence[Piece]) -> Json:
        """For `json_parts`."""

    def end(self) -> None:
        """A stream is over, however it ended."""
        return None


class Parsed(BaseModel):
    model_config = ConfigDict(extra="allow")

    # Each with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        fields = read_fields(data)
        for name, harmless in cls.UNSUPPORTED.items():
            if name in fields and fields[name] not in harmless:
                raise RequestError(name, "this server does not support it")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise RequestError(*first_fault(error)) from None


class Body(Parsed):
    """A request for replies."""

    UNSUPPORTED = {
        "bad_words": ([],),
        "structural_tag": (),
        "guided_whitespace_pattern": (),
        "grammar_lazy": (False,),
        "stop_regex": ([], ""),
        "include_stop_str_in_output": (False,),
        "logits_processors": ([],),
        "use_beam_search": (False,),
        "truncate_prompt_tokens": (),
    }
    LEAST_MAX_TOKENS: ClassVar[int] = 1
    DEFAULT_SAMPLING: ClassVar[Json] = {}

    model: str | None = None
    stream: bool = False
    speculation: Speculation | None = None
    cache_salt: str | None = Field(default=None, max_length=1024)
    prediction: Prediction | None = None
    response_format: Json | None = None
    chat_template_kwargs: Json = {}
    reasoning: Effort = Effort()
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    thinking: Thinking | None = None

    @property
    def reports_progress(self) -> bool:
        return False

    @property
    def choices(self) -> int:
        """For each prompt."""
        return 1

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        raise NotImplementedError

    def writer(self, model: str, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> Writer:
        raise NotImplementedError

    def form(self) -> Form | None:
        """What `response_format`, or another server's field, demands of the reply."""
        return only_form(form_of(self.response_format), guided_form(self.model_extra or {}))

    def variables(self) -> Json:
        """For the chat template."""
        variables = thinks(self.reasoning_effort) | self.reasoning.variables
        if self.thinking:
            variables |= self.thinking.variables
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        variables |= self.chat_template_kwargs
        if self.thinking and self.thinking.type == "adaptive" and variables["enable_thinking"]:
            variables.setdefault("thinking_mode", "adaptive")
        return variables

    def sampling(self, **own: Any) -> Sampling:
        extra = self.model_extra or {}
        given = self.DEFAULT_SAMPLING | {ours: extra[theirs] for theirs, ours in SYNONYMS.items() if theirs in extra}
        for budget in self.thinking and self.thinking.budget_tokens, self.reasoning.budget:
            if budget is not None:
                given["thinking_token_budget"] = budget
        given |= {name: extra[name] for name in Sampling.model_fields if name in extra}
        for name in "max_tokens", "thinking_token_budget", "seed":
            if given.get(name) == UNSET:
                del given[name]
        if isinstance(given.get("logit_bias"), list):
            given["logit_bias"] = _biases_of(given["logit_bias"])
        try:
            sampling = Sampling(**given | own)
        except ValidationError as error:
            raise RequestError(*first_fault(error)) from None
        if sampling.max_tokens is not None and sampling.max_tokens < self.LEAST_MAX_TOKENS:
            raise RequestError("max_tokens", f"it must be at least {self.LEAST_MAX_TOKENS}")
        return sampling


def _biases_of(pairs: list[Any]) -> dict[int, Any]:
    """llama-server's clients list them, and give false to ban a token."""
    if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int for pair in pairs):
        raise RequestError("logit_bias", "as a list, it must hold pairs of a token id and a bias")
    return {token: -100 if bias is False else bias for token, bias in pairs}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


def tool_call(identity: str, name: str, arguments: str | Json) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def event(body: Json, named: bool = False) -> str:
    data = compact_json(body)
    return f"event: {body['type']}\ndata: {data}\n\n" if named else f"data: {data}\n\n"
