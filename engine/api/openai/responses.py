"""The body of OpenAI's /v1/responses, in which each request brings its whole conversation, or references to it."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, PrivateAttr, TypeAdapter

from engine.api.bodies import Body, Items, Json, Limit, function_tool
from engine.api.openai.item_store import MOST_BYTES, TenantItems
from engine.api.openai.response_input import (
    FREE_TEXT,
    QUERY,
    SEARCH,
    AdditionalTools,
    Item,
    Reference,
    SearchOutput,
    Tool,
    ToolSearch,
    functions_of,
    messages_of,
    qualified,
    typed_items,
)
from engine.api.openai.response_items import CUSTOM, FUNCTION, TOOL_SEARCH, Callee, ResponseWriter
from engine.chat.grammars.forms import form_of, only_form
from engine.chat.prompts.messages import MAX_MESSAGES
from engine.chat.prompts.prompter import Chat, Prompt, Prompter, check_finite
from engine.config.sampling import Sampling
from engine.errors import RequestError
from engine.tokenizer import Tokenizer

ITEM: TypeAdapter[Item] = TypeAdapter(Item)


class TextConfig(BaseModel):
    format: Json | None = None


class ResponsesBody(Body):
    UNSUPPORTED = Body.UNSUPPORTED | {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "truncation": ("disabled",),
    }

    input: Annotated[Items[Item], Field(max_length=MAX_MESSAGES), BeforeValidator(typed_items)]
    instructions: str | None = None
    tools: Items[Tool] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    include: Items[str] = []
    max_output_tokens: Limit = None
    store: bool = True
    _items: TenantItems | None = PrivateAttr(default=None)
    _recalled: dict[int, bytes] = PrivateAttr(default_factory=dict)  # By their places in `input`.

    def recall(self, items: TenantItems) -> int:
        """Finds the items that the input refers to, and returns their bytes. The reply's are kept in the same place."""
        self._items = items
        size = 0
        for place, item in enumerate(self.input):
            if not isinstance(item, Reference):
                continue
            found = items.recall(item.id)
            if found is None:
                cure = "send the item itself, as clients do under `store: false`"
                raise RequestError(f"input.{place}.id", f"no item {item.id[:80]!r} is remembered; {cure}", "not_found")
            self._recalled[place] = found
            size += len(found)
        if size > MOST_BYTES:
            raise RequestError("input", f"the items that it refers to are over {MOST_BYTES >> 20} MiB")
        return size

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        items = list(self.input)
        for place, found in self._recalled.items():
            items[place] = ITEM.validate_python(json.loads(found))
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = Chat(
            messages=system + messages_of(items),
            variables=self.variables(),
            tools=[tool for _, tool in self._current_tools().values()],
            tool_choice=_chat_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            form=only_form(form_of(self.text.format, "text.format"), self.form()),
        )
        return [prompter.chat(chat)]

    def writer(self, model: str, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> ResponseWriter:
        callees = {name: callee for name, (callee, _) in self._current_tools().items()}
        echoed = self.model_dump(
            include={"instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "store"}
        )
        for field, value in echoed.items():
            check_finite(value, field)
        sealed = "reasoning.encrypted_content" in self.include
        summarised = self.reasoning.summary not in (None, "none")
        items = self._items if self.store else None
        return ResponseWriter({"model": model, **echoed}, callees, items, summarised=summarised, sealed=sealed)

    def sampling(self, **own: Any) -> Sampling:
        if self.max_output_tokens:
            own["max_tokens"] = self.max_output_tokens
        return super().sampling(**own)

    def _current_tools(self) -> dict[str, tuple[Callee, Json]]:
        """By the name that the model knows each by: what the client calls it, and what the template is given."""
        declared = list(self.tools)
        found: list[Tool] = []
        for item in self.input:
            if isinstance(item, AdditionalTools):
                declared += item.tools
            elif isinstance(item, SearchOutput):
                found += item.tools
        search = next((tool for tool in declared if isinstance(tool, ToolSearch) and tool.execution == "client"), None)
        shown = [pair for pair in functions_of(declared) if not (search and pair[1].defer_loading)]

        current = {}
        if search:
            described = function_tool(SEARCH, search.description, search.parameters or QUERY, strict=None)
            current[SEARCH] = Callee(SEARCH, shape=TOOL_SEARCH), described
        for namespace, function in (*shown, *functions_of(found)):
            name = qualified(namespace, function.name)
            is_custom = function.type == "custom"
            parameters = FREE_TEXT if is_custom else function.parameters
            callee = Callee(function.name, namespace, CUSTOM if is_custom else FUNCTION)
            current[name] = callee, function_tool(name, function.description, parameters, function.strict)
        return current


def _chat_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools" or not isinstance(choice.get("tools"), list):
        return _named(choice)
    allowed = [tool for tool in choice["tools"] if not _is_web_search(tool)]
    return choice | {"tools": [_named(tool) if isinstance(tool, dict) else tool for tool in allowed]}


def _is_web_search(tool: object) -> bool:
    return isinstance(tool, dict) and str(tool.get("type")).startswith("web_search")


def _named(tool: Json) -> Json:
    name = SEARCH if tool.get("type") == "tool_search" else tool.get("name")
    return {"function": {"name": qualified(tool.get("namespace"), name) if isinstance(name, str) else None}}
