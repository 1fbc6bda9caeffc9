"""What all bodies and writers have in common. Unknown fields pass; known ones that we cannot honour are refused."""

import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from engine.api.json_response import Json as Json
from engine.chat.prompts import Prompt, Prompter
from engine.config.sampling import Sampling
from engine.config.speculation import Speculation
from engine.errors import RequestError, first_fault
from engine.text.generation import Piece
from engine.text.tokenizer import Tokenizer

Events = Iterator[str]
MAX_DEPTH = 64  # Of a body's JSON.

# All ASCII, so no client splits an event at U+2028. `json.dumps` would make a new encoder for each.
compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

AsText = BeforeValidator(lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content)


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"] = "text"
    text: str


Texts = Annotated[list[TextPart], AsText]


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

    def whole(self, replies: Sequence[Piece]) -> Json: ...


class Parsed(BaseModel):
    model_config = ConfigDict(extra="allow")

    # Each with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise RequestError(None, f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise RequestError(None, "the body is not a JSON object")
        _check_depth(fields)
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.UNSUPPORTED.items():
            if name in fields and fields[name] not in harmless:
                raise RequestError(name, "this server does not support it")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise RequestError(*first_fault(error)) from None


class Body(Parsed):
    """A request for replies."""

    model: str | None = None
    stream: bool = False
    speculation: Speculation | None = None
    cache_salt: str | None = Field(default=None, max_length=1024)
    prediction: Prediction | None = None

    @property
    def choices(self) -> int:
        """For each prompt."""
        return 1

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        raise NotImplementedError

    def writer(self, model: str, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> Writer:
        raise NotImplementedError

    def sampling(self, **own: Any) -> Sampling:
        given = {name: value for name, value in (self.model_extra or {}).items() if name in Sampling.model_fields}
        try:
            return Sampling(**given | own)
        except ValidationError as error:
            raise RequestError(*first_fault(error)) from None


def thinks(effort: str | None) -> Json:
    """A template's variables for an effort. Our models reason or do not; they have no degrees."""
    return {"enable_thinking": effort not in ("none", "minimal"), "reasoning_effort": effort} if effort else {}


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


def _check_depth(fields: Json) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        members = (member for each in level for member in (each.values() if isinstance(each, dict) else each))
        level = [member for member in members if isinstance(member, dict | list)]
        if not level:
            return
    raise RequestError(None, f"the body is nested over {MAX_DEPTH} deep")
