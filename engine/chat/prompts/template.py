"""The checkpoint's chat template, rendered in a sandbox with the settings that transformers uses."""

import datetime
import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.chat.dialects import HERMES, dialect_of
from engine.chat.prompts.described import with_calls_as_text, with_tools_described
from engine.chat.prompts.messages import plain_messages, with_a_user, with_one_call_each, with_one_system
from engine.chat.prompts.switches import Switches
from engine.errors import RequestError
from models.checkpoint.checkpoint import Checkpoint
from models.errors import ModelError

_ASKING = {"role": "user", "content": "?"}
_INSTRUCTING = {"role": "system", "content": "!"}
_PROBED_CALLS = "call_0001", "call_0002"
_PROBED_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, file: Path | None = None) -> None:
        """A `file` replaces the checkpoint's own."""
        config = checkpoint.json("tokenizer_config.json")
        self.special_tokens = _special_tokens(config)
        source = _read(file) if file else checkpoint.text("chat_template.jinja") or config.get("chat_template")
        listed = source if isinstance(source, list) else [{"name": "default", "template": source}]
        sources = {entry.get("name"): entry.get("template") for entry in listed if isinstance(entry, dict)}
        plain = sources.get("default")
        with_tools = sources.get("tool_use", plain)
        try:
            self._plain = _compile(plain) if isinstance(plain, str) else None
            self._with_tools = _compile(with_tools) if isinstance(with_tools, str) else None
        except jinja2.TemplateSyntaxError as error:
            origin = file or checkpoint.name
            raise ModelError(f"the chat template of {origin}, line {error.lineno}: {error.message}") from None
        self.dialect = dialect_of(str(with_tools))
        self.reasons = self.dialect.marks.closer in str(plain)
        roles = "user", "assistant", "system", "user"
        self._keeps_later_system = "(system)" in self._probe([{"role": role, "content": f"({role})"} for role in roles])
        self._needs_user = not self._probe([_INSTRUCTING]) and bool(self._probe([_INSTRUCTING, _ASKING]))
        # Many a template mentions reasoning only to strip it from old turns. One that can switch it off expects it.
        self._switches = Switches(functools.partial(self._probe, [_ASKING]), self.dialect.marks)
        self.expects_reasoning = self._switches.can_switch_off
        self.reasoning_end = self._space_before_closer() + self.dialect.marks.closer
        shown = self._probe([_ASKING, _calling(*_PROBED_CALLS)], [_PROBED_TOOL])
        # SmolLM3's lists the tools, and then drops every past call.
        self._drops_calls = self.dialect == HERMES and bool(shown) and _PROBED_CALLS[0] not in shown
        self._shows_several_calls = all(name in shown for name in _PROBED_CALLS)

    @property
    def exists(self) -> bool:
        return self._plain is not None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] = (),
        quote: Callable[[Any], Any] = lambda value: value,
        continues: bool = False,
    ) -> str:
        """`quote` gets all that the client wrote. A prompt that `continues` ends within its last message."""
        for name in "messages", "tools":
            if name in variables:
                raise RequestError("chat_template_kwargs", f"it cannot replace the {name}")
        plain = [self._quoted(message, quote) for message in plain_messages(messages)]
        tools = quote(tools)
        variables = {name: value if name.endswith("_token") else quote(value) for name, value in variables.items()}
        variables = self._switches.translated(variables)
        if self.dialect.described:
            plain = with_tools_described(with_calls_as_text(plain), tools)
            tools = ()
        elif self._drops_calls:
            plain = with_calls_as_text(plain)
        elif not self._shows_several_calls:
            plain = with_one_call_each(plain)
        if not self._keeps_later_system:
            plain = with_one_system(plain)
        if self._needs_user:
            plain = with_a_user(plain)
        if continues:
            return self._render_unfinished(plain, variables, tools)
        return self._render(plain, variables, tools)

    def _quoted(self, message: dict[str, Any], quote: Callable[[Any], Any]) -> dict[str, Any]:
        """Some clients send a reply's reasoning back at the start of its content. Those two tags are real."""
        content = message["content"]
        may_reason = self.reasons and message["role"] == "assistant" and not message.get("reasoning_content")
        marks = self.dialect.marks
        if not may_reason or not content.lstrip().startswith(marks.opener):
            return dict(quote(message))
        space, _, rest = content.partition(marks.opener)
        reasoning, closer, text = rest.partition(marks.closer)
        # Qwen3.5's template looks for the tags only if there is no `reasoning_content`, not even an empty one.
        others = {name: value for name, value in message.items() if name not in ("content", "reasoning_content")}
        return {**quote(others), "content": space + marks.opener + quote(reasoning) + closer + quote(text)}

    def _render_unfinished(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any], tools: Sequence[Mapping[str, Any]]
    ) -> str:
        *earlier, last = messages
        if last.get("tool_calls"):
            raise RequestError("messages", "the last cannot be continued, because it has tool calls")
        end = secrets.token_hex(8)
        marked = [*earlier, last | {"content": last["content"] + end}]
        text, found, _ = self._render(marked, {**variables, "add_generation_prompt": False}, tools).partition(end)
        if not found:
            raise RequestError("messages", "the last cannot be continued, because the chat template leaves it out")
        return text

    def _render(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any], tools: Sequence[Mapping[str, Any]]
    ) -> str:
        template = self._with_tools if tools else self._plain
        if template is None:
            raise RequestError("messages", "this model has no chat template; use /v1/completions, or --chat-template")
        defaults = {**self.special_tokens, "add_generation_prompt": True, "documents": None}
        try:
            return template.render({**defaults, **variables, "messages": messages, "tools": list(tools) or None})
        except Exception as error:  # A template is a program, and fails as any program does.
            raise RequestError("messages", f"the model's chat template refused them: {error}") from None

    def _space_before_closer(self) -> str:
        """Without the newline that it always writes there, SmolLM3 takes no notice of the mark, and reasons on."""
        opener, closer = self.dialect.marks
        past = self._probe([_ASKING, {"role": "assistant", "content": "!", "reasoning_content": "(why)"}])
        shown = past if "(why)" in past else self._probe([_ASKING], enable_thinking=False)
        return "\n" if re.search(rf"(\(why\)|{opener})\n+{closer}", shown) else ""

    def _probe(self, messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]] = (), **variables: Any) -> str:
        try:
            return self._render(messages, variables, tools)
        except RequestError:
            return ""


def _calling(*names: str) -> dict[str, Any]:
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": {}}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _special_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    """A tokenizer's config gives each as its text, or as an object that holds the text."""
    tokens: dict[str, Any] = {}
    for name, value in config.items():
        if name.endswith("_token") and isinstance(value, str):
            tokens[name] = value
        elif name.endswith("_token") and isinstance(value, dict):
            tokens[name] = value.get("content")
    return tokens


def _read(file: Path) -> str:
    try:
        return file.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not text; save it as UTF-8"
        raise ModelError(f"--chat-template {file}: {cause}") from None


def _compile(source: str) -> jinja2.Template:
    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML.

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= {
        "raise_exception": raise_exception,
        "strftime_now": lambda form: datetime.datetime.now().strftime(form),
    }
    # `generation` blocks only mark the assistant's text for training.
    tags = {"generation": "if true", "endgeneration": "endif"}
    return sandbox.from_string(
        re.sub(r"(\{%-?\s*)(\w*generation)(?=\s*-?%\})", lambda m: m[1] + tags.get(m[2], m[2]), source)
    )
