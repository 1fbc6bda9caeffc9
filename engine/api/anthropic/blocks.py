"""The messages and tools of /v1/messages, and their translation into the chat route's."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from engine.api.bodies import AsText, Items, Json, function_tool, tool_call
from engine.chat.prompts.messages import placeholder


class AnthropicTool(BaseModel):
    type: Literal["custom"] | None = None  # The others are run by Anthropic's servers, or known only to its models.
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    defer_loading: bool | None = None  # The model learns of it only once the conversation refers to it.


class AnthropicToolSearch(BaseModel):
    """Asks the server to search the deferred tools. The model is shown them all instead."""

    type: str


def _kind_of_tool(tool: Any) -> str:
    is_search = isinstance(tool, dict) and str(tool.get("type")).startswith("tool_search_tool_")
    return "search" if is_search else "custom"


AnyTool = Annotated[
    Annotated[AnthropicTool, Tag("custom")] | Annotated[AnthropicToolSearch, Tag("search")],
    Discriminator(_kind_of_tool),
]


class Text(BaseModel):
    text: str


class Thought(BaseModel):
    thinking: str = ""


class ToolUse(BaseModel):
    id: str
    name: str
    input: Json | None = None


class ToolReference(BaseModel):
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


class NamedTool(BaseModel):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(BaseModel):
    type: Literal["tool_definition"]
    definition: AnthropicTool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChange(BaseModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: NamedTool | DefinedTool = Field(discriminator="type")

    @property
    def text(self) -> str:
        return f"The tool {self.tool.name} is {'now' if self.type == 'tool_addition' else 'no longer'} available."


class Other(BaseModel):
    """An image, a document, or a block that only Anthropic's servers make. Any plain text in it is kept."""

    type: str
    source: Any = None
    content: Any = None

    @property
    def text(self) -> str:
        source = self.source if isinstance(self.source, dict) else {}
        if source.get("type") == "text" and isinstance(source.get("data"), str):
            return str(source["data"])
        content = source.get("content", self.content)
        parts = content if isinstance(content, list) else [{"text": content}]
        texts = [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
        return "\n\n".join(texts) or placeholder(self.type)


def _kind_of_part(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else None
    return kind if kind in ("text", "tool_reference") else "other"


Part = Annotated[
    Annotated[Text, Tag("text")] | Annotated[ToolReference, Tag("tool_reference")] | Annotated[Other, Tag("other")],
    Discriminator(_kind_of_part),
]


class ToolResult(BaseModel):
    tool_use_id: str
    content: Annotated[Items[Part], AsText] | None = None


def _kind_of_block(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind in ("thinking", "redacted_thinking"):
        return "thinking"
    if kind in ("tool_addition", "tool_removal"):
        return "tool_change"
    return kind if kind in ("tool_use", "tool_result") else _kind_of_part(block)


Block = Annotated[
    Annotated[Text, Tag("text")]
    | Annotated[Thought, Tag("thinking")]
    | Annotated[ToolUse, Tag("tool_use")]
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[ToolReference, Tag("tool_reference")]
    | Annotated[ToolChange, Tag("tool_change")]
    | Annotated[Other, Tag("other")],
    Discriminator(_kind_of_block),
]
Said = Text | ToolReference | ToolChange | Other  # The blocks that are text to the model.


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], AsText]

    def translated(self) -> Iterator[Json]:
        if any(isinstance(block, ToolResult) for block in self.content):
            yield from self._results()
            return
        reasoning = "".join(block.thinking for block in self.content if isinstance(block, Thought))
        uses = [block for block in self.content if isinstance(block, ToolUse)]
        yield {
            "role": self.role,
            "content": _joined([block.text for block in self.content if isinstance(block, Said)]),
            "reasoning_content": reasoning or None,
            "tool_calls": [tool_call(use.id, use.name, use.input or {}) for use in uses] or None,
        }

    def _results(self) -> Iterator[Json]:
        """Text joins the result before it. As a user's turn, it would make templates drop all earlier reasoning."""
        leading: list[str] = []
        results: list[tuple[str, list[str]]] = []
        for block in self.content:
            if isinstance(block, ToolResult):
                results.append((block.tool_use_id, [part.text for part in block.content or ()]))
            elif isinstance(block, Said):
                (results[-1][1] if results else leading).append(block.text)
        results[0][1].extend(leading)
        for identity, texts in results:
            yield {"role": "tool", "tool_call_id": identity, "content": _joined(texts)}


def current_tools(
    tools: Sequence[AnthropicTool | AnthropicToolSearch], messages: Sequence[Message], chosen: str | None
) -> list[Json]:
    """Those that the model may call at the end of the conversation. Later ones go last, in the order that they came."""
    shows_all = any(isinstance(tool, AnthropicToolSearch) for tool in tools)
    known = {tool.name: tool for tool in tools if isinstance(tool, AnthropicTool)}
    shown = {name: None for name, tool in known.items() if shows_all or not tool.defer_loading or name == chosen}
    for block in _all_blocks(messages):
        if isinstance(block, ToolReference):
            shown[block.tool_name] = None
        elif isinstance(block, ToolUse):  # The reference to it may have been compacted away.
            shown[block.name] = None
        elif isinstance(block, ToolChange) and block.type == "tool_removal":
            shown.pop(block.tool.name, None)
        elif isinstance(block, ToolChange):
            shown[block.tool.name] = None
            if isinstance(block.tool, DefinedTool):
                known[block.tool.name] = block.tool.definition
    current = [known[name] for name in shown if name in known]
    return [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in current]


def _all_blocks(messages: Sequence[Message]) -> Iterator[BaseModel]:
    for message in messages:
        for block in message.content:
            yield block
            if isinstance(block, ToolResult):
                yield from block.content or ()


def _joined(texts: Sequence[str]) -> str:
    return "\n\n".join(text for text in texts if text)
