"""The input items and tools of /v1/responses, and their translation into the chat route's messages."""

import base64
import binascii
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from engine.api.bodies import AsText, Items, Json, TextPart, tool_call
from engine.api.openai.response_items import SEALED
from engine.chat.prompts.messages import placeholder
from engine.errors import RequestError

FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
SEARCH = "tool_search"  # The name under which the model knows the client's search for tools.


class Function(BaseModel):
    """A custom tool takes free text, which the model writes as one string argument."""

    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = Field(default=None, exclude=True)  # It is shown only once a search has found it.


class Namespace(BaseModel):
    type: Literal["namespace"]
    name: str
    tools: Items[Function]


class ToolSearch(BaseModel):
    """The client's is a function to the model. In place of the server's, the model is shown every tool."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: Json | None = None


class WebSearch(BaseModel):
    """Agents offer it unasked. The model is not told of it, and so never uses it."""

    type: Literal["web_search", "web_search_preview"]


Tool = Annotated[Function | Namespace | ToolSearch | WebSearch, Field(discriminator="type")]


class Media(BaseModel):
    type: Literal["input_image", "input_file", "input_audio", "input_video"]

    @property
    def text(self) -> str:
        return placeholder(self.type)


class Refusal(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content = Annotated[Items[Annotated[TextPart | Media | Refusal, Field(discriminator="type")]], AsText]


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class Said(BaseModel):
    text: str


class Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: Items[Said] | None = None
    summary: Items[Said] | None = None
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        if self.encrypted_content and self.encrypted_content.startswith(SEALED):
            try:
                return base64.b64decode(self.encrypted_content.removeprefix(SEALED)).decode(errors="replace")
            except (binascii.Error, ValueError):
                raise RequestError("input", "a reasoning item's encrypted_content is damaged") from None
        return "".join(part.text for part in self.content or self.summary or ())


class CallItem(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None

    @property
    def call(self) -> Json:
        arguments = {"input": self.input or ""} if self.type == "custom_tool_call" else self.arguments or ""
        return tool_call(self.call_id, qualified(self.namespace, self.name), arguments)


class CallOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content | None = None

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.output or ())


class SearchCall(BaseModel):
    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: str | Json | None = None

    @property
    def call(self) -> Json:
        return tool_call(self.call_id or "", SEARCH, self.arguments or "")


class SearchOutput(BaseModel):
    type: Literal["tool_search_output"]
    call_id: str | None = None
    tools: Items[Tool] = []

    @property
    def text(self) -> str:
        names = [qualified(namespace, function.name) for namespace, function in functions_of(self.tools)]
        return f"These tools are now available: {', '.join(names)}." if names else "No tool was found."


class AdditionalTools(BaseModel):
    type: Literal["additional_tools"]
    tools: Items[Tool]


class HostedCall(BaseModel):
    """Of a conversation that began on OpenAI's servers. What it found is in the reply that follows it."""

    type: Literal["web_search_call", "file_search_call", "image_generation_call", "code_interpreter_call"]


class Reference(BaseModel):
    """To an item of an earlier response's output."""

    type: Literal["item_reference"]
    id: str


Item = Annotated[
    MessageItem
    | Reasoning
    | CallItem
    | CallOutput
    | SearchCall
    | SearchOutput
    | AdditionalTools
    | HostedCall
    | Reference,
    Field(discriminator="type"),
]


def typed_items(items: Any) -> Any:
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list):
        return items
    return [_typed(item) if isinstance(item, dict) else item for item in items]


def _typed(item: Json) -> Json:
    """Messages and references may leave their type out."""
    if item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def functions_of(tools: Sequence[Tool]) -> Iterator[tuple[str | None, Function]]:
    """Each with its namespace."""
    for tool in tools:
        if isinstance(tool, Function):
            yield None, tool
        elif isinstance(tool, Namespace):
            yield from ((tool.name, function) for function in tool.tools)


def messages_of(items: Sequence[Item]) -> list[Json]:
    """The items of one reply become one message again."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, CallOutput | SearchOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.text})
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": "\n\n".join(part.text for part in item.content)})
        elif not isinstance(item, AdditionalTools | HostedCall):
            assert not isinstance(item, Reference), "references are replaced first"
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": []})
            _add_to_reply(messages[-1], item)
    return messages


def _add_to_reply(reply: Json, item: MessageItem | Reasoning | CallItem | SearchCall) -> None:
    if isinstance(item, MessageItem):
        reply["content"] += [{"type": "text", "text": part.text} for part in item.content]
    elif isinstance(item, Reasoning):
        reply["reasoning_content"] = item.text
    else:
        reply.setdefault("tool_calls", []).append(item.call)
