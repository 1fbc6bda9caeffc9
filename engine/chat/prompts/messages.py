"""Checks OpenAI's messages, and brings them to the one form that chat templates expect."""

import collections
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_core

from engine.errors import RequestError

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# One agent starts its system prompt with this line, and changes it on every request. No prefix would ever match.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
HALF_A_PAIR = re.compile("[\ud800-\udfff]")
MAX_MESSAGES = 16_384
TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # By a part's type.
MEDIA = dict.fromkeys(["image", "image_url", "input_image", "image_embeds"], "image")
MEDIA |= dict.fromkeys(["document", "file", "input_file"], "document")
MEDIA |= dict.fromkeys(["audio", "audio_url", "input_audio"], "audio")
MEDIA |= dict.fromkeys(["video", "video_url", "input_video"], "video")
# JSON has no NaN or infinity, so whatever would read as one stays text.
_FINITE = json.JSONDecoder(
    parse_constant=str, parse_float=lambda text: float(text) if math.isfinite(float(text)) else text
)


def plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if not messages or isinstance(messages, str):
        raise RequestError("messages", "give a list of at least one message")
    if len(messages) > MAX_MESSAGES:
        raise RequestError("messages", f"there may be at most {MAX_MESSAGES:,}")
    plain = [_plain(message, f"messages.{index}") for index, message in enumerate(messages)]
    return _with_results_in_order(_with_notes_in_results(plain))


def placeholder(kind: str) -> str:
    """Stands for what a model of text cannot read. A refusal would fail every later turn of the conversation too."""
    return f"[{MEDIA.get(kind, kind[:40])} omitted: this model reads only text]"


def _with_notes_in_results(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A system message after a tool's result joins it. As a turn, it would make templates drop earlier reasoning."""
    groups: list[list[dict[str, Any]]] = []
    for message in messages:
        if message["role"] == "system" and groups and groups[-1][0]["role"] == "tool":
            groups[-1].append(message)
        else:
            groups.append([message])
    return [group[0] | {"content": "\n\n".join(filter(None, (each["content"] for each in group)))} for group in groups]


def _with_results_in_order(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Templates show no ids, so only its place says which call a result answers."""
    ordered: list[dict[str, Any]] = []
    for are_results, run in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
        members = list(run)
        if are_results and ordered:
            members = _in_order_of(ordered[-1].get("tool_calls") or [], members)
        ordered += members
    return ordered


def _in_order_of(calls: Sequence[Mapping[str, Any]], results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Unless ids are missing or repeated, which leaves the client's order as the best guess."""
    places = {call["id"]: place for place, call in enumerate(calls) if isinstance(call.get("id"), str)}
    answered = [result.get("tool_call_id") for result in results]
    if len(places) < len(calls) or not all(isinstance(each, str) and each in places for each in answered):
        return results
    return sorted(results, key=lambda result: places[result["tool_call_id"]])


def with_one_system(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that drops or refuses any system message but the first. Later ones become the user's."""
    leading = _leading_systems(messages)
    text = "\n\n".join(message["content"] for message in messages[:leading])
    rest = [message | {"role": "user"} if message["role"] == "system" else message for message in messages[leading:]]
    return [messages[0] | {"content": text}, *rest] if leading else rest


def with_a_user(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that insists on a user's message. An empty one comes first, so that all reasoning is kept."""
    if any(message["role"] == "user" for message in messages):
        return list(messages)
    leading = _leading_systems(messages)
    return [*messages[:leading], {"role": "user", "content": ""}, *messages[leading:]]


def _leading_systems(messages: Sequence[dict[str, Any]]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def with_one_call_each(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that shows only one call in a message. Each call gets a message, which its result follows."""
    split = list[dict[str, Any]]()
    waiting = collections.deque[dict[str, Any]]()
    for message in messages:
        if message["role"] != "tool":
            split += waiting
            waiting.clear()
        first, *others = message.get("tool_calls") or [None]
        split.append(message | {"tool_calls": [first]} if others else message)
        if message["role"] == "tool" and waiting:
            split.append(waiting.popleft())
        waiting += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in others)
    return [*split, *waiting]


def read_arguments(text: str) -> dict[str, Any]:
    """Of a call that was cut short, or is not JSON, as much as is whole: a client may send any reply of ours back."""
    try:
        arguments = _FINITE.decode(text)
    except (ValueError, RecursionError):
        try:
            partial = pydantic_core.from_json(text.encode(errors="replace"), allow_partial=True)
            arguments = _FINITE.decode(json.dumps(partial))
        except ValueError:
            arguments = None
    if isinstance(arguments, dict):
        return arguments
    return {"arguments": text} if text.strip() else {}


def _plain(message: Mapping[str, Any], field: str) -> dict[str, Any]:
    """A message as templates expect it: its content one string, and its calls' arguments mappings."""
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in ROLES:
        raise RequestError(f"{field}.role", f"must be one of {', '.join(ROLES)}")
    content = message.get("content")
    if content is None and role not in ("assistant", "tool"):
        raise RequestError(f"{field}.content", "is required")
    if not isinstance(content, str | list | None):
        raise RequestError(f"{field}.content", "must be a string, or a list of text parts")
    parts: list[Any] = [content] if isinstance(content, str) else content or []
    texts = [_text_of(part, f"{field}.content.{index}") for index, part in enumerate(parts)]
    if role == "tool":  # A JavaScript agent that shortens a result may cut an emoji in two.
        texts = [HALF_A_PAIR.sub("\ufffd", text) for text in texts]
    if texts and ROLES[role] == "system":
        texts[0] = BILLING_LINE.sub("", texts[0])
    plain = {name: value for name, value in message.items() if value is not None}
    if isinstance(reasoning := plain.get("reasoning"), str):  # As some clients call it.
        plain.setdefault("reasoning_content", reasoning)
    if thoughts := [part["thinking"] for part in parts if _is_thought(part)]:
        plain.setdefault("reasoning_content", "".join(thoughts))
    if plain.get("tool_calls"):
        try:
            plain["tool_calls"] = [call | {"function": _parsed(call["function"])} for call in plain["tool_calls"]]
        except (KeyError, TypeError, AttributeError):
            raise RequestError(f"{field}.tool_calls", "each needs a function with a name") from None
    return plain | {"role": ROLES[role], "content": "".join(texts)}


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments")
    if arguments is None or arguments == "null":
        arguments = {}
    return function | {"arguments": read_arguments(arguments) if isinstance(arguments, str) else arguments}


def _is_thought(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking" and isinstance(part.get("thinking"), str)


def _text_of(part: object, field: str) -> str:
    if isinstance(part, str):
        return part
    if _is_thought(part):
        return ""
    kind = str(part.get("type")) if isinstance(part, dict) else "None"
    if kind in MEDIA:
        return placeholder(kind)
    if isinstance(part, dict) and kind in TEXT_FIELDS and isinstance(text := part.get(TEXT_FIELDS[kind]), str):
        return text
    raise RequestError(field, f"it is neither text nor media that we know, but {kind[:40]!r}")
