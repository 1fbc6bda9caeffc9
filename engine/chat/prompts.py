"""From what a client asks to a prompt: its tokens, how to read the reply, and the grammar that holds it."""

import dataclasses
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from engine.chat import grammars
from engine.chat.dialects import THINK, THOUGHT, Dialect
from engine.chat.guidance import Free, GrammarGuide, GrammarVocabulary, compile_grammar
from engine.chat.parser import ReplyParser, Thinking
from engine.chat.schemas import MAX_SCHEMA, SchemaError
from engine.chat.template import ChatTemplate
from engine.chat.tools import Schema, Tool, read_tools
from engine.errors import ContextError, RequestError
from engine.scheduler.guide import Guide
from engine.text.tokenizer import Tokenizer

Json = Mapping[str, Any]
SAMPLE = 1 << 17  # Characters, from which the length of a long text is estimated.


@dataclasses.dataclass(frozen=True)
class Chat:
    """In the shapes of OpenAI's chat route, to which every other route translates."""

    messages: Sequence[Json]
    variables: Json = dataclasses.field(default_factory=dict)  # For the template.
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None


@dataclasses.dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    field: str = "prompt"  # What an error should call it.
    parser: Callable[[], ReplyParser] | None = None  # Each choice has its own.
    guide: Callable[[], Guide] | None = None
    banned: Sequence[int] = ()
    reasons: bool = False  # The reply starts in its reasoning.


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        size: int,
        stops: Collection[int],
        context: Callable[[], int | None],
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._size = size
        self._stops = stops
        tags = [THINK, THOUGHT] if template.reasons else []
        if template.dialect:
            tags += template.dialect.tags
        self._tags = {tokenizer.token_id(tag) for tag in tags}
        self._vocabulary: GrammarVocabulary | None = None
        self._context = context
        self._lock = threading.Lock()

    def spell(self, token: int) -> bytes:
        """A token's share of the reply's text."""
        hidden = token in self._stops or (self._tokenizer.is_special(token) and token not in self._tags)
        return b"" if hidden else self._tokenizer.token_bytes(token)

    def encode(self, text: str, field: str, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(field, "it holds half of a surrogate pair, which is not text") from None
        self._refuse_if_far_too_long(text, field)
        return self._tokenizer.encode(text, add_special_tokens)

    def _refuse_if_far_too_long(self, text: str, field: str) -> None:
        """Such a text is not worth counting, so its length is estimated from 64 evenly spaced stretches."""
        context = self._context()
        if len(text) <= 2 * SAMPLE or not context:
            return
        sample = "".join(text[at : at + SAMPLE // 64] for at in range(0, len(text), len(text) // 64))
        estimate = len(self._tokenizer.encode(sample, add_special_tokens=False)) * len(text) // len(sample)
        if estimate > 3 * context:
            raise ContextError(field, estimate, context)

    def text(self, prompt: str | Sequence[int], response_format: Json | None = None) -> Prompt:
        tokens = self.encode(prompt, "prompt", add_special_tokens=True) if isinstance(prompt, str) else list(prompt)
        schema = _schema_of(response_format)
        if schema is None:
            return Prompt(tokens)
        return Prompt(tokens, guide=self._guide(schema, dialect=None, calls=[], parallel=False, gap=False, free=None))

    def chat(self, chat: Chat) -> Prompt:
        dialect = self._template.dialect
        tools = read_tools(chat.tools)
        schema = _schema_of(chat.response_format)
        if tools and not dialect:
            cure = "it writes calls neither as GLM nor as MiniMax does; see --chat-template"
            raise RequestError("tools", f"this model's chat template has no tools that we can read: {cure}")
        offered, required = _choose(tools, chat.tool_choice)
        parallel = chat.parallel_tool_calls and isinstance(chat.tool_choice, str)
        text = self._template.render(chat.messages, chat.variables, chat.tools)
        thinking = self._thinking(text)
        guide = None
        held = required or schema is not None  # From the end of the reasoning, and not only within a call.
        if held and thinking == "possible":
            text = f"{text}\n{THINK}"
            thinking = "open"  # As the model would begin, if the grammar let it.
        tokens = self.encode(text, "messages")
        if held or any(tool.strict for tool in offered.values()):
            calls = _calls(list(tools), offered, dialect, required) if dialect else []
            free = _free(thinking, held, dialect if offered else None)
            reply_schema = None if required else schema
            guide = self._guide(reply_schema, dialect, calls, parallel, gap=thinking != "never", free=free)
        opener_token = self._tokenizer.token_id(dialect.opener) if dialect and tools and not offered else None
        return Prompt(
            tokens,
            field="messages",
            parser=lambda: ReplyParser(thinking, dialect, offered, most_calls=None if parallel else 1),
            guide=guide,
            banned=() if opener_token is None else [opener_token],
            reasons=thinking in ("open", "possible"),
        )

    def _thinking(self, prompt: str) -> Thinking:
        if not self._template.reasons:
            return "never"
        end = prompt[-64:].rstrip()
        if end.endswith(THINK):
            return "open"
        return "closed" if end.endswith(THOUGHT) else "possible"

    def _guide(
        self,
        schema: Schema | None,
        dialect: Dialect | None,
        calls: Sequence[str],
        parallel: bool,
        gap: bool,
        free: Free | None,
    ) -> Callable[[], Guide]:
        try:
            grammar = grammars.reply_grammar(schema, dialect, calls, parallel, gap)
            with self._lock:
                self._vocabulary = self._vocabulary or GrammarVocabulary(
                    self._tokenizer, self._size, self._stops, self.spell
                )
            vocabulary = self._vocabulary
            matcher = compile_grammar(self._vocabulary, grammar)
        except SchemaError as error:
            field = "tools" if schema is None else "response_format"
            raise RequestError(field, f"the schema cannot be enforced: {error}") from None
        return lambda: GrammarGuide(vocabulary, matcher, free)


def _free(thinking: Thinking, held: bool, dialect: Dialect | None) -> Free | None:
    """The stretches before the grammar, as the parser will read them. With no `dialect` there will be no call."""
    into_call = {dialect.opener.encode(): dialect.opener.encode()} if dialect else {}
    text = None if held else Free(may_stop=True, exits=into_call)
    exits: dict[bytes, Free | bytes] = {THOUGHT.encode(): text or b""}
    if dialect and dialect.hasty:
        exits.update(into_call)
    reasoning = Free(may_stop=not held, exits=exits)
    if thinking == "possible":
        return Free(may_stop=True, exits={THINK.encode(): reasoning, **into_call})
    return reasoning if thinking == "open" else text


def _calls(names: Sequence[str], offered: Mapping[str, Tool], dialect: Dialect, required: bool) -> list[str]:
    """A strict tool keeps to its schema. So does a call that is required, as far as we can enforce the schema."""
    rules = []
    for number, tool in enumerate(offered.values()):
        field = f"tools.{names.index(tool.name)}.function.parameters"
        try:
            rules.append(grammars.call_rules(number, tool, dialect, typed=tool.strict or required))
        except SchemaError as error:
            if tool.strict:
                raise RequestError(field, f"the schema cannot be enforced: {error}") from None
            rules.append(grammars.call_rules(number, tool, dialect, typed=False))
        if sum(map(len, rules)) > MAX_SCHEMA:
            break  # The whole will be refused for its size.
    return rules


def _choose(tools: dict[str, Tool], choice: str | Json) -> tuple[dict[str, Tool], bool]:
    """The tools that may be called, and whether one must."""
    if choice in ("none", "auto"):
        return tools if choice == "auto" else {}, False
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if choice != "required" and not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise RequestError("tool_choice", "must be none, auto, required, or name a function")
    chosen = {name: tool for name, tool in tools.items() if not function or name == function["name"]}
    if not chosen:
        raise RequestError("tool_choice", "it asks for a tool that is not among the tools")
    return chosen, True


def _schema_of(response_format: Json | None) -> Schema | None:
    kind = response_format.get("type") if response_format else "text"
    if kind in ("text", "json_object"):
        return None if kind == "text" else {"type": "object"}
    if kind != "json_schema" or not response_format:
        raise RequestError("response_format.type", "must be text, json_object or json_schema")
    described = response_format.get("json_schema")
    schema = described.get("schema") if isinstance(described, Mapping) else None
    if not isinstance(schema, Mapping):
        raise RequestError("response_format.json_schema.schema", "must be a JSON schema")
    return schema
