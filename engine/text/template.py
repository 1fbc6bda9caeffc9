"""The checkpoint's chat template, rendered in a sandbox with the settings that transformers uses."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.errors import RequestError
from engine.text.messages import plain_messages
from models.checkpoint.checkpoint import Checkpoint
from models.errors import ModelError


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.json("tokenizer_config.json")
        named = {
            name: value for name, value in config.items() if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.special_tokens = {
            name: value if isinstance(value, str) else value.get("content") for name, value in named.items()
        }
        source = checkpoint.text("chat_template.jinja") or config.get("chat_template")
        if isinstance(source, list):
            source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
        try:
            self._template = _compile(source) if isinstance(source, str) else None
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"the chat template of {checkpoint.name}, line {error.lineno}: {error.message}") from None

    @property
    def exists(self) -> bool:
        return self._template is not None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        if self._template is None:
            raise RequestError("messages", "this model has no chat template; use /v1/completions")
        if "messages" in variables:
            raise RequestError("chat_template_kwargs", "it cannot replace the messages")
        plain = plain_messages(messages)
        try:
            return self._template.render(
                {**self.special_tokens, "add_generation_prompt": True, **variables, "messages": plain}
            )
        except Exception as error:  # A template is a program, and fails as any program does.
            raise RequestError("messages", f"the model's chat template refused them: {error}") from None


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
