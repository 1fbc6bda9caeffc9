"""From what a client asks to a prompt: its tokens, how to read the reply, and the grammar that holds it."""

import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from engine.chat.dialects import Dialect, Marks
from engine.chat.grammars.forms import Form, form_of, only_form
from engine.chat.grammars.guidance import Free, GrammarSpec
from engine.chat.grammars.reply_grammar import chat_grammar, text_grammar, tool_refusal
from engine.chat.grammars.schema_limits import check_limits
from engine.chat.grammars.schemas import SchemaError
from engine.chat.grammars.worker import Spelling
from engine.chat.parsers.parser import ReplyParser, Thinking
from engine.chat.prompts.quoting import Markup, Quoter
from engine.chat.prompts.template import ChatTemplate
from engine.chat.prompts.tool_choice import offer_of
from engine.chat.tools import Tool, read_tools
from engine.errors import ContextError, RequestError
from engine.tokenizer import Tokenizer

Json = Mapping[str, Any]
MAX_TOOLS = 2048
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
    form: Form | None = None  # One that another field asks for.
    continues: bool = False  # The reply goes on with the last message.


@dataclasses.dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    field: str = "prompt"  # What an error should call it.
    parser: Callable[[], ReplyParser] | None = None  # Each choice has its own.
    grammar: GrammarSpec | None = None
    banned: Sequence[int] = ()
    reasons: bool = False  # The reply starts in its reasoning.
    opens_reasoning: bool = False  # And the prompt has already opened that, which the model may otherwise skip.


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
        self._marks = template.dialect.marks
        tags = [*self._marks] if template.reasons else []
        tags += template.dialect.tags
        self._tags = {tokenizer.token_id(tag) for tag in tags}
        self._markup = Markup(tokenizer, self._marks)
        self._context = context

    def spell(self, token: int) -> bytes:
        """A token's share of the reply's text."""
        hidden = token in self._stops or (self._tokenizer.is_special(token) and token not in self._tags)
        return b"" if hidden else self._tokenizer.token_bytes(token)

    def spelling(self) -> Spelling:
        """`spell`, for another process."""
        hidden = {token for token in (*self._tokenizer.added_tokens(), *self._stops) if not self.spell(token)}
        return Spelling(self._tokenizer.source, self._size, self._stops, hidden)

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

    def text(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Prompt:
        """Token ids are taken as they are."""
        if isinstance(prompt, str):
            return Prompt(self.encode(prompt, "prompt", add_special_tokens))
        return Prompt(list(prompt))

    def texts(
        self, prompts: Sequence[str | Sequence[int]], form: Form | None, add_special_tokens: bool
    ) -> list[Prompt]:
        """They share one grammar."""
        _check_form(form)
        grammar = GrammarSpec(form.field, functools.partial(text_grammar, form)) if form else None
        return [dataclasses.replace(self.text(prompt, add_special_tokens), grammar=grammar) for prompt in prompts]

    def with_special_tokens(self, prompt: Prompt) -> Prompt:
        """Within the tokens that plain text gets, such as a BOS."""
        first, last = self._tokenizer.around_text
        return dataclasses.replace(prompt, tokens=[*first, *prompt.tokens, *last])

    def chat(self, chat: Chat) -> Prompt:
        dialect = self._template.dialect
        if len(chat.tools) > MAX_TOOLS:
            raise RequestError("tools", f"there may be at most {MAX_TOOLS:,}")
        check_finite(chat.tools, "tools")
        tools = read_tools(chat.tools)
        form = only_form(form_of(chat.response_format), chat.form)
        offered, required, single = offer_of(tools, chat.tool_choice)
        parallel = chat.parallel_tool_calls and not single
        if required:
            form = None
        _check_form(form)
        _check_strict_tools(list(tools), offered)

        quote = Quoter(self._markup).quote
        text = self._template.render(chat.messages, chat.variables, chat.tools, quote, chat.continues)
        thinking = self._thinking_within(text) if chat.continues else self._thinking(text)
        is_narrowed = 0 < len(offered) < len(tools)  # The prompt shows tools that may not be called.
        holds_calls = is_narrowed or any(tool.strict or dialect.described for tool in offered.values())
        or_text = holds_calls and dialect.text_in_grammar and not required and form is None
        held = required or form is not None or or_text  # From the end of the reasoning, and not only within a call.
        if held and thinking == "possible" and not self._template.expects_reasoning:
            thinking = "never"
        if held and thinking == "possible":
            text = text.removesuffix("\n") + f"\n{self._marks.opener}"
            thinking = "open"  # As the model would begin, if the grammar let it.
        tokens = self.encode(text, "messages")

        grammar = None
        if held or holds_calls:
            options = {"required": required, "parallel": parallel, "gap": thinking != "never", "or_text": or_text}
            write = functools.partial(chat_grammar, form, dialect, list(tools), offered, **options)
            free = _free(thinking, held, self._marks, dialect if offered else None)
            grammar = GrammarSpec(form.field if form else "tools", write, free)
        opener_token = self._tokenizer.token_id(dialect.tags[0]) if tools and not offered else None
        return Prompt(
            tokens,
            field="messages",
            parser=lambda: ReplyParser(thinking, dialect, offered, most_calls=None if parallel else 1),
            grammar=grammar,
            banned=() if opener_token is None else [opener_token],
            reasons=thinking in ("open", "possible"),
            opens_reasoning=thinking == "open",
        )

    def _thinking(self, prompt: str) -> Thinking:
        if not self._template.reasons:
            return "never"
        end = prompt[-64:].rstrip()
        if end.endswith(self._marks.opener):
            return "open"
        return "closed" if end.endswith(self._marks.closer) else "possible"

    def _thinking_within(self, prompt: str) -> Thinking:
        """Of a message that is being continued. In the midst of its text even a newline counts."""
        opened, closed = map(prompt.rfind, self._marks)
        return "open" if self._template.reasons and opened > closed else "never"


def check_finite(value: object, field: str) -> None:
    try:
        json.dumps(value, allow_nan=False, default=str)
    except ValueError:
        raise RequestError(field, "it holds NaN or an infinity, which JSON does not have") from None


def _check_form(form: Form | None) -> None:
    if form is None:
        return
    try:
        form.check_limits()
    except SchemaError as error:
        raise RequestError(form.field, f"it cannot be enforced: {error}") from None


def _check_strict_tools(names: Sequence[str], offered: Mapping[str, Tool]) -> None:
    for tool in offered.values():
        try:
            if tool.strict:
                check_limits(tool.parameters)
        except SchemaError as error:
            raise tool_refusal(names, tool, error) from None


def _free(thinking: Thinking, held: bool, marks: Marks, dialect: Dialect | None) -> Free | None:
    """The stretches before the grammar, as the parser will read them. With no `dialect` there will be no call."""
    opener, closer = (mark.encode() for mark in marks)
    into_call = {dialect.opener.encode(): dialect.opener.encode()} if dialect and dialect.opener else {}
    text = None if held else Free(may_stop=True, exits=into_call)
    exits: dict[bytes, Free | bytes] = {closer: text or b""}
    # A call in the reasoning may be only a thought, so no grammar holds it. Then it must not be the reply's end.
    exits |= dict.fromkeys(into_call, Free(may_stop=False, exits=dict(exits)))
    reasoning = Free(may_stop=not held, exits=exits)
    if thinking == "possible":
        return Free(may_stop=True, exits={opener: reasoning, closer: text or b"", **into_call})
    return reasoning if thinking == "open" else text
