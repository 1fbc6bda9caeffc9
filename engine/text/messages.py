"""Checks OpenAI's messages, and brings them to the one form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import RequestError

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if not messages or isinstance(messages, str):
        raise RequestError("messages", "give a list of at least one message")
    return [_plain(message, f"messages.{index}") for index, message in enumerate(messages)]


def _plain(message: Mapping[str, Any], field: str) -> dict[str, Any]:
    """A message as templates expect it: its content one string, and its calls' arguments mappings."""
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in ROLES:
        raise RequestError(f"{field}.role", f"must be one of {', '.join(ROLES)}")
    content = message.get("content")
    if content is None and role != "assistant":
        raise RequestError(f"{field}.content", "is required")
    if isinstance(content, list):
        content = "".join(_text_of(part, f"{field}.content.{index}") for index, part in enumerate(content))
    if not isinstance(content, str | None):
        raise RequestError(f"{field}.content", "must be a string, or a list of text parts")
    plain = {name: value for name, value in message.items() if value is not None}
    if plain.get("tool_calls"):
        try:
            plain["tool_calls"] = [call | {"function": _parsed(call["function"])} for call in plain["tool_calls"]]
        except (KeyError, TypeError, ValueError, RecursionError):
            raise RequestError(f"{field}.tool_calls", "each needs a function whose arguments are JSON") from None
    return plain | {"role": ROLES[role], "content": content or ""}


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"]
    return function | {"arguments": json.loads(arguments or "{}") if isinstance(arguments, str) else arguments}


def _text_of(part: object, field: str) -> str:
    if isinstance(part, dict) and part.get("type") == "text" and isinstance(text := part.get("text"), str):
        return text
    raise RequestError(field, 'only parts such as {"type": "text", "text": "…"} are supported')
